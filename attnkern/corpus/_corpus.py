"""A checked corpus that can be walked through in constant memory."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from attnkern._errors import InputError
from attnkern.corpus._address import Address, parse
from attnkern.corpus._read import read
from attnkern.corpus._table import Wanted
from attnkern.corpus._text import clean, is_text

Source = str | os.PathLike[str] | Iterable[str]

SAMPLE = Path(__file__).with_name("sample.en.txt")  # model-written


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
def open_corpus(
    source: Source, *, language: str | None = None, into: str | None = None, role: str = "source"
) -> Iterator[Corpus]:
    """Read one side of an input, or sentences given directly, to the end.

    A fault on the last line thus shows before any work is done. The work reads a temporary copy, so the source may be
    a pipe or a generator, and may change meanwhile.

    Args:
        language: the source's, which picks a table's column.
        into: the target's, which with `language` picks a test set's pair.
        role: the side to read, `"source"` or `"target"`.
    """
    if isinstance(source, str | os.PathLike):
        address, side = parse(source), role == "target"
        column = address.columns[-1 if side else 0] if address.columns else None
        rows = read(address, [Wanted(role, into if side else language, column)], (language, into))
        name = name_of(source, address)
    else:
        name, rows = "the given list", _checked(source)
    with copied(rows, [name]) as (corpus,):
        yield corpus


def name_of(given: str | os.PathLike[str], address: Address) -> str:
    return "standard input" if address.is_stdin else os.fspath(given)


@contextlib.contextmanager
def copied(rows: Iterable[Sequence[str]], names: Sequence[str]) -> Iterator[list[Corpus]]:
    """A corpus for each column of `rows`, which may have fewer columns than there are `names`."""
    with contextlib.ExitStack() as stack:
        copies = [stack.enter_context(tempfile.TemporaryFile()) for _ in names]
        digests = [hashlib.sha256() for _ in names]
        filled = [False] * len(names)
        lines, width = 0, 1
        for row in rows:
            lines, width = lines + 1, len(row)
            for index, text in enumerate(row):
                entry = json.dumps(text).encode() + b"\n"
                copies[index].write(entry)
                digests[index].update(entry)
                filled[index] |= bool(text)
        if not all(filled[:width]):
            side = " on its target side" if filled[0] else ""
            raise InputError(f"{names[filled.index(False)]} holds no sentences{side}. Give an input that has some.")
        yield [Corpus(names[index], lines, digests[index].hexdigest(), copies[index]) for index in range(width)]


def _checked(sentences: Iterable[str]) -> Iterator[list[str]]:
    for number, text in enumerate(sentences, 1):
        if not isinstance(text, str):
            raise TypeError(f"sentence {number} must be a string, not {type(text).__name__}")
        if not is_text(text):
            raise InputError(f"sentence {number} holds a NUL or a lone surrogate, which is not text.")
        yield [clean(text)]
