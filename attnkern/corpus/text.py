"""Text files, a line at a time, whatever their compression, Unicode encoding and line ends."""

import contextlib
import io
import json
import re
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from attnkern._core.errors import InputError, first_line
from attnkern._core.imports import require

MAX_LINE = 1_000_000  # characters

_NOT_TEXT = re.compile("[\0\ud800-\udfff\u0a00]")  # the last is no character, but a line feed in the wrong byte order
_SAVE = "Save it as UTF-8 text, TSV or CSV. Unpack an archive first, and export a workbook as CSV UTF-8."


def clean(text: str) -> str:
    """Without byte-order marks (joined files have them inside) or surrounding space, and with accents composed."""
    return unicodedata.normalize("NFC", text.replace("\ufeff", "").strip())


def is_text(text: str) -> bool:
    return _NOT_TEXT.search(text) is None


def read_lines(path: Path | None) -> Iterator[str]:
    """Every line of a file or of standard input, cleaned, blank ones too."""
    with open_bytes(path, name := str(path or "stdin")) as file:
        yield from map(clean, decode(file, name))


class _Borrowed(io.BufferedReader):
    def close(self) -> None:
        """Leave the stream open: it may be standard input."""


@contextlib.contextmanager
def open_bytes(path: Path | None, name: str) -> Iterator[io.BufferedReader]:
    """The decompressed bytes of a file, or of standard input. They are read once, so the file may be a pipe."""
    if path is None and (sys.stdin is None or sys.stdin.isatty()):
        raise InputError("- reads standard input, but nothing is piped in. Pipe the text in, or name a file.")
    try:
        opened: Any = contextlib.nullcontext(sys.stdin.buffer) if path is None else path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}. Check the path.") from error
    with opened as stream:
        try:  # a pipe's own `peek` may give a single byte
            yield _Borrowed(require("xopen", "reading a file").xopen(_Borrowed(stream), "rb", threads=0), 1 << 16)
        except Exception as error:  # each decompressor has a class of its own
            is_theirs = isinstance(error, OSError | EOFError) or type(error).__module__ != "builtins"
            if isinstance(error, InputError) or getattr(error, "errno", None) or not is_theirs:
                raise
            raise InputError(f"{name} is damaged or cut short: {first_line(error)} Get it again.") from error


def start_of(file: io.BufferedReader) -> str:
    return file.peek().decode(json.detect_encoding(file.peek()), "ignore")


def decode(file: io.BufferedReader, name: str, longest: int = MAX_LINE) -> Iterator[str]:
    """The lines, which end at LF or CRLF. A lone CR ends one only in a file that starts out with no LF."""
    start, number = start_of(file), 0
    newline = "\r" if "\r" in start[:-1] and "\n" not in start else "\n"
    stream = io.TextIOWrapper(
        file, json.detect_encoding(file.peek()), newline=newline
    )  # it tells UTF-8, 16 and 32 apart
    try:
        for number, line in enumerate(iter(lambda: stream.readline(longest + 3), ""), 1):
            if not is_text(line):
                raise InputError(f"{name}, line {number} is not UTF-8 text, or holds a NUL. {_SAVE}")
            if len(line) > longest + 2 or len(text := line.rstrip("\r\n")) > longest:
                raise InputError(
                    f"{name}, line {number} is longer than {longest:,} characters. Give one sentence a line."
                )
            yield text.replace("\ufeff", "")
    except UnicodeDecodeError as error:
        number += 1 + error.object[: error.start].decode(error.encoding, "ignore").count(newline)
        raise InputError(f"{name}, line {number} is not {error.encoding.upper()} text. {_SAVE}") from None
