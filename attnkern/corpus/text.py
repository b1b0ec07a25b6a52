"""Text files, a line at a time, whatever their encoding, line ends and compression."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from attnkern._core.errors import InputError
from attnkern._core.imports import require
from attnkern.corpus._formats import refuse_binary

MAX_LINE = 1_000_000  # characters

_HEAD = 1 << 16  # the bytes that `peek` shows. They decide the format, the encoding and the line end
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {  # the first bytes, and what opens the file
    "a gzip": (rb"\x1f\x8b", gzip.open),
    "a bzip2": (rb"BZh\d(1AY&SY|\x17rE8P)", bz2.open),
    "an xz": (rb"\xfd7zXZ\0|\]\0\0[^\0]", lzma.open),
    "a zstd": (rb"\(\xb5/\xfd|P\*M\x18", lambda file: require("pyarrow", "zstd").CompressedInputStream(file, "zstd")),
}

# A decoder works ahead of the lines, so its own error cannot name one. This leaves a mark that no valid text holds.
codecs.register_error("attnkern.mark", lambda error: ("\udc80", error.end))  # type: ignore[attr-defined]


def clean(text: str) -> str:
    """Without byte-order marks (joined files have them inside) or surrounding space, and with accents composed."""
    return unicodedata.normalize("NFC", text.replace("\ufeff", "").strip())


def is_text(text: str) -> bool:
    return _NOT_TEXT.search(text) is None


def read_lines(path: Path) -> Iterator[str]:
    """Every line, cleaned, blank ones too."""
    with open_file(path, str(path)) as file:
        yield from map(clean, decode(file, str(path)))


class _Borrowed(io.BufferedReader):
    def close(self) -> None:
        """Leave the stream open: it may be standard input."""


@contextlib.contextmanager
def open_file(path: Path | None, name: str) -> Iterator[io.BufferedReader]:
    """The decompressed bytes of a file, or of standard input. They are read once, so the file may be a pipe."""
    if path is None and (sys.stdin is None or sys.stdin.isatty()):
        raise InputError("- reads standard input, but nothing is piped in. Pipe the text in, or name a file.")
    try:
        opened: Any = contextlib.nullcontext(sys.stdin.buffer) if path is None else path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}. Check the path.") from error
    with opened as stream:
        file = _Borrowed(stream, _HEAD)  # a pipe's own `peek` may give a single byte
        kind = next((kind for kind, (magic, _) in _COMPRESSIONS.items() if re.match(magic, file.peek())), None)
        try:
            file = _Borrowed(_COMPRESSIONS[kind][1](file), _HEAD) if kind else file
            refuse_binary(file.peek(), name)
            yield file
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if kind is None or getattr(error, "errno", None):  # the system's own errors have a number
                raise
            raise InputError(f"{name} is {kind} file that is damaged or cut short. Get it again.") from error


def start_of(file: io.BufferedReader) -> str:
    return file.peek().decode(_encoding(file.peek()), "ignore").removeprefix("\ufeff")


def decode(file: io.BufferedReader, name: str, longest: int = MAX_LINE) -> Iterator[str]:
    """The lines, which end at LF or CRLF. A lone CR ends one only in a file that starts out with no LF."""
    encoding, start = _encoding(file.peek()), start_of(file)
    newline = "\r" if "\r" in start[:-1] and "\n" not in start else "\n"
    stream = io.TextIOWrapper(file, encoding, errors="attnkern.mark", newline=newline)
    for number, line in enumerate(iter(lambda: stream.readline(longest + 3), ""), 1):
        if not is_text(line):
            raise InputError(f"{name}, line {number} is not {encoding} text. Save the file as plain UTF-8.")
        text = line.rstrip("\r\n")
        if len(line) > longest + 2 or len(text) > longest:
            raise InputError(f"{name}, line {number} is longer than {longest:,} characters. Give one sentence a line.")
        yield text.replace("\ufeff", "")


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return "UTF-32" if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)) else "UTF-16"
    # UTF-16 with no mark shows in its spaces, digits and Latin letters, which each have a zero byte on the same side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) >= max(4, len(head) / 20, 4 * min(even, odd)):
        return "UTF-16-BE" if even > odd else "UTF-16-LE"
    return "UTF-8"
