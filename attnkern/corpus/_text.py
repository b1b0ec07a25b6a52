"""Plain text files, a line at a time."""

import codecs
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from attnkern._errors import InputError

MAX_LINE = 1_000_000  # characters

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
    """Every line, cleaned, blank ones too. The file is read once, so it may be a pipe.

    A line ends at LF or CRLF. A lone CR ends one only in a file that starts out with no LF.
    """
    try:
        raw = path.open("rb", buffering=1 << 16)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    with raw:
        assert isinstance(raw, io.BufferedReader)
        head = raw.peek()
        encoding = next((name for mark, name in _MARKS if head.startswith(mark)), "UTF-8")
        start = head.decode(encoding, "ignore")
        newline = "\r" if "\r" in start[:-1] and "\n" not in start else "\n"
        with io.TextIOWrapper(raw, encoding, errors="attnkern.mark", newline=newline) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 3), ""), 1):
                if not is_text(line):
                    raise InputError(f"{path}, line {number} is not {encoding} text. Save the file as plain UTF-8.")
                if len(line) > MAX_LINE + 2 or len(line.rstrip("\r\n")) > MAX_LINE:
                    raise InputError(
                        f"{path}, line {number} is longer than {MAX_LINE:,} characters. Put one sentence on each line."
                    )
                yield clean(line)
