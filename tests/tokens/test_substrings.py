import pytest
import tokenizers
import transformers as tf

import attnkern

TEXTS = ["Zoë met Ann, and Ann left", "Ann left"]


@pytest.fixture(scope="module")
def tokenizer():
    """Each word or mark is one token, whose offsets take in the space before it, as GPT-2's do."""
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<s>": 1, "word": 2}, "word"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", padding_side="left")


def test_labels_follow_padding_and_special_tokens(tokenizer):
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to("cpu")
    labels = attnkern.token_labels(batch, TEXTS, [["Zoë met ", "An"], "left"])
    assert labels.tolist() == [[0, 1, 1, 0, 0, 0, 0, 2], [0, 0, 0, 0, 0, 0, 1, 2]]


@pytest.mark.parametrize(("occurrence", "columns"), [(0, [3]), (-1, [6]), ("all", [3, 6])])
def test_flags_for_a_word_that_occurs_twice(tokenizer, occurrence, columns):
    flags = attnkern.token_flags(tokenizer(TEXTS[0]), TEXTS[0], "Ann", occurrence=occurrence)
    assert flags.tolist() == [[column in columns for column in range(8)]]


@pytest.mark.parametrize(
    ("tokenizing", "arguments", "error", "message"),
    [
        ({}, {"substrings": ["Ann"]}, ValueError, "occurs 2 times in text 0"),
        ({}, {"substrings": ["Zoë"]}, ValueError, "not in text 1"),
        ({}, {"substrings": ["le", "ft"]}, ValueError, "'le' and 'ft' share a token"),
        ({}, {"substrings": [""]}, ValueError, "one character or more"),
        ({}, {"substrings": [["left"]]}, ValueError, "one for each of the 2 texts"),
        ({}, {"substrings": "left"}, TypeError, "must be a list"),
        ({}, {"occurrence": 1}, ValueError, "no occurrence 1"),
        ({}, {"occurrence": "first"}, ValueError, "an index or 'all'"),
        ({}, {"text": TEXTS[::-1]}, ValueError, "not made from text 0"),
        ({}, {"text": TEXTS[0]}, ValueError, "2 rows, but there are 1"),
        ({}, {"batch": {"input_ids": [[1]]}}, TypeError, "no offsets"),
        ({"padding": False}, {}, ValueError, "padding=True"),
        ({"truncation": True, "max_length": 7}, {"substrings": ["Ann left"]}, ValueError, "truncated"),
    ],
)
def test_what_could_flag_the_wrong_tokens_raises(tokenizer, tokenizing, arguments, error, message):
    batch = tokenizer(TEXTS, **{"padding": True, **tokenizing})
    with pytest.raises(error, match=message):
        attnkern.token_labels(**{"batch": batch, "text": TEXTS, "substrings": ["left"], **arguments})
