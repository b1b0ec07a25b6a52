"""A checked corpus that can be walked through in constant memory."""

import contextlib
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from attnkern._core.errors import InputError
from attnkern.corpus._read import read
from attnkern.corpus._table import WantedSide
from attnkern.corpus.address import parse
from attnkern.corpus.language_codes import Languages
from attnkern.corpus.text import clean, is_text

Source = str | os.PathLike[str] | Iterable[str]

SAMPLE = Path(__file__).with_name("sample.en.txt")  # model-written
_LIST = "the given list"


class Line(NamedTuple):
    number: int  # from 1; in a table, from the first row under the header
    text: str  # empty for a blank line


@dataclass(frozen=True)
class Corpus:
    name: str
    lines: int
    digest: str  # of the cleaned lines, so that a change of format, encoding or line ends is not a change of corpus
    _copy: IO[bytes]

    def __iter__(self) -> Iterator[Line]:
        self._copy.seek(0)
        return (Line(number, json.loads(line)) for number, line in enumerate(self._copy, 1))


@contextlib.contextmanager
def open_corpus(source: Source, *, language: str | None = None, into: str | None = None) -> Iterator[Corpus]:
    """The source alone. Its `language` picks a table's column, and with the target's, `into`, a test set's pair."""
    with open_side(source, "source", (language, into)) as sides:
        show_first(sides)
        yield sides[0]


def open_side(given: Source, role: str, languages: Languages) -> contextlib.AbstractContextManager[list[Corpus]]:
    """The `"source"` or the `"target"` of an input, or sentences given directly."""
    if not isinstance(given, str | os.PathLike):
        return copied(_checked(given), [_LIST])
    address, index = parse(given), -1 if role == "target" else 0
    side = WantedSide(role, languages[index], address.columns[index] if address.columns else None)
    return copied(read(address, [side], languages), [name_of(given)])


def name_of(given: str | os.PathLike[str]) -> str:
    return "standard input" if parse(given).is_stdin else os.fspath(given)


@contextlib.contextmanager
def copied(rows: Iterable[Sequence[str]], names: Sequence[str]) -> Iterator[list[Corpus]]:
    """A corpus for each column of `rows`, which may have fewer columns than there are `names`.

    The rows are read to the end, so a fault on the last line shows before any work is done. The work reads a temporary
    copy, so the input may be a pipe or a generator, and may change meanwhile.
    """
    with contextlib.ExitStack() as stack:
        copies = [stack.enter_context(tempfile.TemporaryFile()) for _ in names]
        digests = [hashlib.sha256() for _ in names]
        filled, lines, width = [False] * len(names), 0, 1
        for row in rows:
            lines, width = lines + 1, len(row)
            for index, text in enumerate(row):
                copies[index].write(entry := json.dumps(text).encode() + b"\n")
                digests[index].update(entry)
                filled[index] |= bool(text)
        if not all(filled[:width]):
            side = " on its target side" if filled[0] else ""
            raise InputError(f"{names[filled.index(False)]} holds no sentences{side}. Give an input that has some.")
        yield [Corpus(names[index], lines, digests[index].hexdigest(), copies[index]) for index in range(width)]


def show_first(sides: Sequence[Corpus]) -> None:
    """Log the first pair that is not blank. No check can tell every wrong column or direction, but a reader can."""
    pairs = zip(*sides, strict=True) if any(side.name != _LIST for side in sides) else ()
    first = next((pair for pair in pairs if all(line.text for line in pair)), ())
    for role, side, (number, text) in zip(("source", "target"), sides, first, strict=False):
        logging.getLogger("attnkern.corpus").info("First %s (%s, line %d): %.300r", role, side.name, number, text)


def _checked(sentences: Iterable[str]) -> Iterator[list[str]]:
    for number, text in enumerate(sentences, 1):
        if not isinstance(text, str):
            raise TypeError(f"sentence {number} must be a string, not {type(text).__name__}")
        if not is_text(text):
            raise InputError(f"sentence {number} holds a NUL or a lone surrogate, which is not text.")
        yield [clean(text)]
