"""TSV and CSV: splitting lines into cells, and holding every row to the header's width."""

import collections
import csv
import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from attnkern._core.errors import InputError
from attnkern.corpus._table import InputTable, Row
from attnkern.corpus.text import MAX_LINE


class Layout(NamedTuple):
    separator: str
    line: int  # of `cells`
    cells: Sequence[str]  # the header, or else the first row
    headed: bool = False
    quoted: bool = True  # a cell in quotes may hold separators, line ends and doubled quotes


def read(lines: Iterable[str], layout: Layout, name: str) -> InputTable:
    first = layout.line + 1 if layout.headed else 1
    columns = [unquote(cell) or cell for cell in layout.cells[: width(layout.cells)]]
    body = itertools.islice(lines, first - 1, None)
    rows = (_tab_rows if layout.separator == "\t" else _rows)(body, first, layout, name)
    if layout.headed and len(columns) > 1:  # files that were joined repeat their header
        rows = (row for row in rows if row.cells[: len(columns)] != columns)
    return InputTable(name, columns, rows, layout.line, layout.headed)


def split(lines: Iterable[str], separator: str, quoted: bool, name: str = "", first: int = 1) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    # `csv` refuses spaces after a closing quote, and a lone CR, which therefore passes through it as a NUL.
    padded = re.compile(f'((?<!")"|[^"{separator}]""") +(?={separator}|$)')
    ready = ((padded.sub(r"\1", line) if '" ' in line else line).replace("\r", "\0") + "\n" for line in lines)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader, line = csv.reader(ready, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True), first
    try:
        for cells in reader:
            yield Row(line, [cell.replace("\0", "\r") for cell in cells])
            line = first + reader.line_num
    except csv.Error as error:
        fault = "has text after a closing quote" if "expected after" in str(error) else "opens a quote that never ends"
        raise InputError(f"{name}, line {line} {fault}. Quote the whole cell, and double each quote in it.") from None


def unquote(cell: str) -> str | None:
    """What is inside a cell that is wholly and properly in quotes."""
    return match[1].replace('""', '"') if (match := re.fullmatch('"((?:[^"]++|"")*+)"', cell.strip())) else None


def width(cells: Sequence[str]) -> int:
    """Without the empty cells that a spreadsheet leaves at the end."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1].strip()), 0)


def _quoting(cell: str) -> str:
    if '"' not in cell:
        return "none"
    return "stray" if (inside := unquote(cell)) is None else "doubled" if '"' in inside else "around"


def _rows(lines: Iterable[str], first: int, layout: Layout, name: str) -> Iterator[Row]:
    expected = width(layout.cells)
    for line, cells in split(lines, layout.separator, layout.quoted, name, first):
        # Beyond two columns the last may be empty, so that one more separator is a shift even where nothing follows it.
        is_shifted = expected > 2 and len(cells) > len(layout.cells)
        if (filled := width(cells)) and (is_shifted or not filled <= expected <= len(cells)):
            fault = f"line {line} has {len(cells)} cell{'s' * (len(cells) > 1)}, but line {layout.line} has {expected}"
            raise InputError(f"{name}, {fault}. Give each row every column, and put a cell with a separator in quotes.")
        yield Row(line, cells if filled else [])


def _tab_rows(lines: Iterable[str], first: int, layout: Layout, name: str) -> Iterator[Row]:
    """`paste` writes quotes as they are, and a spreadsheet quotes its cells. Only the whole file tells which it was."""
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n") as copy:
        copy.writelines(f"{line}\n" for line in lines)

        def rows(quoted: bool) -> Iterator[Row]:
            copy.seek(0)
            return _rows((line[:-1] for line in copy), first, layout._replace(quoted=quoted), name)

        try:  # a spreadsheet's quotes are never stray, and show as doubled, in the header, or around every cell
            seen = {_quoting(cell) for row in rows(False) for cell in row.cells if cell.strip(" 0123456789")}
            in_header = layout.headed and any(map(unquote, layout.cells))
            quoted = "stray" not in seen and ("doubled" in seen or in_header or seen == {"around"})
        except InputError as uneven:  # which a tab or a line end in quotes would explain
            try:
                collections.deque(rows(quoted := True), maxlen=0)
            except InputError:
                raise uneven from None
        yield from rows(quoted)
