"""The words that every command uses for its text inputs."""

SOURCE = "the sentences: a text file, a table or a named data set (see below)"
TARGET = "their translations, line for line; not needed if --source holds both sides"
TRUNCATE = "cut a sentence that is over the limit, in place of skipping it"

INPUTS = (
    "Text may be given as a file with one sentence on each line; as a .tsv, .csv or .jsonl table; as - for standard "
    "input; as hf:NAME[:CONFIG]:SPLIT for a Hugging Face data set; or as sacrebleu:NAME for a test set. Files may be "
    "gzipped. A table's columns are found by the languages, or by headers such as source and target. To name them, "
    "write FILE#COLUMN or FILE#SOURCE,TARGET."
)
