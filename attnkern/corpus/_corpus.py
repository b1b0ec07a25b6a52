"""A checked corpus that can be walked through in constant memory."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from attnkern._errors import InputError
from attnkern.corpus._text import clean, is_text, read_lines

Source = str | os.PathLike[str] | Iterable[str]

SAMPLE = Path(__file__).with_name("sample.en.txt")  # model-written


class Line(NamedTuple):
    number: int  # from 1
    text: str  # empty for a blank line


@dataclass(frozen=True)
class Corpus:
    name: str
    lines: int
    digest: str  # of the cleaned lines, so that a change of encoding or line ends is not a change of corpus
    _copy: IO[bytes]

    def __iter__(self) -> Iterator[Line]:
        self._copy.seek(0)
        return (Line(number, json.loads(line)) for number, line in enumerate(self._copy, 1))


@contextlib.contextmanager
def open_corpus(source: Source, *, language: str | None = None) -> Iterator[Corpus]:
    """Read a file, or sentences given directly, to the end.

    A fault on the last line thus shows before any work is done. The work reads a temporary copy, so the source may be
    a pipe or a generator, and may change meanwhile.
    """
    if isinstance(source, str | os.PathLike):
        name, texts = os.fspath(source), read_lines(Path(source))
    else:
        name, texts = "the given list", _checked(source)
    digest = hashlib.sha256()
    lines = blank = 0
    with tempfile.TemporaryFile() as copy:
        for text in texts:
            entry = json.dumps(text).encode() + b"\n"
            copy.write(entry)
            digest.update(entry)
            lines += 1
            blank += not text
        if lines == blank:
            raise InputError(f"{name} holds no sentences.")
        yield Corpus(name, lines, digest.hexdigest(), copy)


def _checked(sentences: Iterable[str]) -> Iterator[str]:
    for number, text in enumerate(sentences, 1):
        if not isinstance(text, str):
            raise TypeError(f"sentence {number} must be a string, not {type(text).__name__}")
        if not is_text(text):
            raise InputError(f"sentence {number} holds a NUL or a lone surrogate, which is not text.")
        yield clean(text)
