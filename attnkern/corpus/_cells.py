"""Splitting lines into cells.

The `csv` module will not do. It refuses a lone CR in a sentence and a space after a closing quote, and its limit on a
cell's length is one for the whole process.
"""

import re
from collections.abc import Iterable, Iterator

from attnkern._errors import InputError
from attnkern.corpus._text import MAX_LINE

Cells = tuple[int, list[str]]  # the line on which a row starts, and its cells

_OPENING = re.compile(' *+"')
_INSIDE = re.compile('(?:[^"]++|"")*+')


def split_plain(lines: Iterable[str], separator: str, first: int = 1) -> Iterator[Cells]:
    """Quotes are text like any other."""
    return ((number, line.split(separator)) for number, line in enumerate(lines, first))


def split_quoted(lines: Iterable[str], separator: str, name: str, first: int = 1) -> Iterator[Cells]:
    """A cell in quotes may hold separators, line ends and doubled quotes."""
    numbered = enumerate(lines, first)
    for start, line in numbered:
        cells, at = [], 0
        while at <= len(line):
            quoted = None
            if opening := _OPENING.match(line, at):
                quoted, line, at = _to_closing_quote(line, opening.end(), numbered, f"{name}, line {start}")
            end = line.find(separator, at)
            end = len(line) if end < 0 else end
            if quoted is not None and line[at:end].strip():
                raise InputError(
                    f"{name}, line {start} has text after a closing quote. "
                    "Put the whole cell in quotes, and double each quote inside it."
                )
            cells.append(line[at:end] if quoted is None else quoted)
            at = end + 1
        yield start, cells


def unquote(cell: str) -> str | None:
    """What is inside a cell that is wholly and properly in quotes."""
    cell = cell.strip()
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"' and _INSIDE.fullmatch(cell[1:-1])
    return cell[1:-1].replace('""', '"') if is_quoted else None


def _to_closing_quote(line: str, at: int, more: Iterator[tuple[int, str]], place: str) -> tuple[str, str, int]:
    """The cell's text, the line on which it ends, and the position after the quote."""
    parts, size = [], 0
    while True:
        inside = _INSIDE.match(line, at)
        assert inside is not None
        parts.append(inside[0])
        if inside.end() < len(line):
            return "\n".join(parts).replace('""', '"'), line, inside.end() + 1
        size += len(inside[0]) + 1
        if size > MAX_LINE or (following := next(more, None)) is None:
            raise InputError(f"{place} opens a quote that is not closed. Close it, and double each quote inside it.")
        line, at = following[1], 0
