"""Writing a file, and reading it as the commands do. The sentences are model-written."""

from pathlib import Path

from attnkern.corpus.pairs import open_pairs
from attnkern.corpus.sentences import open_corpus

PAIRS = [
    ("My sister paints boats.", "Meine Schwester malt Boote."),
    ("The soup needs more salt.", "Die Suppe braucht mehr Salz."),
    ("Who left the gate open?", "Wer ließ das Tor offen?"),
    ("Two owls live in the barn.", "Zwei Eulen leben in der Scheune."),
]
ENGLISH, GERMAN = map(list, zip(*PAIRS, strict=True))


def lines(row, header=None):
    """A line for each pair, from a template with `{en}`, `{de}` and the row's number, `{n}`."""
    rows = [row.format(en=en, de=de, n=n) for n, (en, de) in enumerate(PAIRS)]
    return "".join(f"{line}\n" for line in ([header] if header else []) + rows)


def write(given, content):
    if content is not None:
        name = given.split("#")[0].split(":")[-1]
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def read(source, content=None, target=None, languages=("en", "de"), need_target=True):
    write(source, content)
    with open_pairs(source, target, languages=languages, need_target=need_target) as pairs:
        assert [pair.number for pair in pairs] == list(range(1, pairs.source.lines + 1))
        return [pair[1:] for pair in pairs]


def read_source(source, content=None):
    """As the probe does."""
    write(source, content)
    with open_corpus(source, language="en", into="de") as corpus:
        return [line.text for line in corpus]
