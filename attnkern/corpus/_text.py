"""Text files, a line at a time, whatever their encoding and line ends, and gzipped or not."""

import codecs
import gzip
import io
import re
import sys
import unicodedata
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from attnkern._errors import InputError

MAX_LINE = 1_000_000  # characters

_HEAD = 1 << 16  # the bytes that decide the encoding and the line end
_GZIP = b"\x1f\x8b"
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32"),
    (codecs.BOM_UTF32_BE, "UTF-32"),
    (codecs.BOM_UTF16_LE, "UTF-16"),
    (codecs.BOM_UTF16_BE, "UTF-16"),
)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

# A decoder works ahead of the lines, so its own error cannot name one. This leaves a mark that no valid text holds.
codecs.register_error("attnkern.mark", lambda error: ("\udc80", error.end))  # type: ignore[attr-defined]


def clean(text: str) -> str:
    """Without byte-order marks (joined files have them inside) or surrounding space, and with accents composed."""
    return unicodedata.normalize("NFC", text.replace("\ufeff", "").strip())


def is_text(text: str) -> bool:
    return _NOT_TEXT.search(text) is None


def read_lines(path: Path) -> Iterator[str]:
    """Every line, cleaned, blank ones too."""
    return map(clean, raw_lines(path, str(path)))


def raw_lines(path: Path | None, name: str) -> Generator[str, None, None]:
    """The lines of a file, or of standard input, without their ends. It is read once, so it may be a pipe.

    A line ends at LF or CRLF. A lone CR ends one only in a file that starts out with no LF.
    """
    if path is None:
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("- reads standard input, but nothing is piped in. Pipe the text in, or name a file.")
        yield from _decode(sys.stdin.buffer, name)
        return
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}. Check the path.") from error
    with file:
        yield from _decode(file, name)


class _Peeked(io.RawIOBase):
    """A stream whose start is known. A pipe's own `peek` may give a single byte."""

    def __init__(self, stream: Any) -> None:
        self.head: bytes = stream.read(_HEAD)
        self._start, self._rest = io.BytesIO(self.head), stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._start.readinto(buffer) or self._rest.readinto(buffer)


def _decode(stream: Any, name: str) -> Iterator[str]:
    number = 0
    try:
        raw = _Peeked(stream)
        if raw.head.startswith(_GZIP):
            raw = _Peeked(gzip.GzipFile(fileobj=io.BufferedReader(raw)))
        encoding = _encoding(raw.head)
        start = raw.head.decode(encoding, "ignore")
        newline = "\r" if "\r" in start[:-1] and "\n" not in start else "\n"
        file = io.TextIOWrapper(io.BufferedReader(raw), encoding, errors="attnkern.mark", newline=newline)
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 3), ""), 1):
            if not is_text(line):
                raise InputError(f"{name}, line {number} is not {encoding} text. Save the file as plain UTF-8.")
            text = line.rstrip("\r\n")
            if len(line) > MAX_LINE + 2 or len(text) > MAX_LINE:
                raise InputError(
                    f"{name}, line {number} is longer than {MAX_LINE:,} characters. Put one sentence on each line."
                )
            yield text.replace("\ufeff", "")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(
            f"{name} is a gzip file that is damaged or cut short, at line {number + 1} or later. Get it again."
        ) from error


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 with no mark shows in its spaces, digits and Latin letters, which each have a zero byte on the same side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) >= max(4, len(head) / 20, 4 * min(even, odd)):
        return "UTF-16-BE" if even > odd else "UTF-16-LE"
    return "UTF-8"
