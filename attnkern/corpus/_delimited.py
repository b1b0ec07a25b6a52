"""TSV and CSV: splitting lines into cells, and holding every row to the header's width."""

import csv
import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from attnkern._core.errors import InputError
from attnkern.corpus._table import InputTable, Row
from attnkern.corpus.text import MAX_LINE

ONE_COLUMN = "\ud800"  # a separator that no text holds


class Layout(NamedTuple):
    separator: str
    line: int  # of `cells`
    cells: Sequence[str]  # the header, or else the first row
    headed: bool = False
    marks: str = "\t"  # the separators for which a spreadsheet would have put a cell of this file in quotes


def read(lines: Iterable[str], layout: Layout, name: str) -> InputTable:
    first = layout.line + 1 if layout.headed else 1
    columns = [unquote(cell) or cell for cell in layout.cells[: width(layout.cells)]]
    body = itertools.islice(lines, first - 1, None)
    rows = (
        _rows(body, first, layout, name, True) if layout.separator in ",;" else _maybe_quoted(body, first, layout, name)
    )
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


def _quoting(cell: str, marks: str) -> str:
    """A spreadsheet leaves no `stray` quote, and an `open` one only where a cell holds a line end."""
    if (inside := unquote(cell)) is not None:
        return "needed" if re.search(f'^$|["{marks}]', inside) else "around"
    return "none" if '"' not in cell else "open" if re.fullmatch('"?(?:[^"]++|"")*"?', cell.strip()) else "stray"


def _rows(lines: Iterable[str], first: int, layout: Layout, name: str, quoted: bool) -> Iterator[Row]:
    expected = width(layout.cells)
    for line, cells in split(lines, layout.separator, quoted, name, first):
        # Beyond two columns the last may be empty, so that one more separator is a shift even where nothing follows it.
        is_shifted = expected > 2 and len(cells) > len(layout.cells)
        if (filled := width(cells)) and (is_shifted or not filled <= expected <= len(cells)):
            fault = f"line {line} has {len(cells)} cell{'s' * (len(cells) > 1)}, but line {layout.line} has {expected}"
            raise InputError(f"{name}, {fault}. Give each row every column, and put a cell with a separator in quotes.")
        yield Row(line, cells if filled else [])


def _maybe_quoted(lines: Iterable[str], first: int, layout: Layout, name: str) -> Iterator[Row]:
    """`paste` writes quotes as they are, and a spreadsheet quotes its cells. Only the whole file tells which it was."""
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n") as copy:
        copy.writelines(f"{line}\n" for line in lines)

        def rows(quoted: bool) -> Iterator[Row]:
            copy.seek(0)
            return _rows((line[:-1] for line in copy), first, layout, name, quoted)

        def can_be_quoted() -> bool:
            try:
                return all(True for _ in rows(True))
            except InputError:
                return False

        try:
            seen = {
                _quoting(cell, layout.marks) for row in rows(False) for cell in row.cells if cell.strip(" 0123456789")
            }
        except InputError:  # rows of other widths, which a tab or a line end in quotes would explain
            if not (quoted := can_be_quoted()):
                raise
        else:
            in_header = layout.headed and any(map(unquote, layout.cells))
            quoted = "stray" not in seen and ("needed" in seen or in_header or seen == {"around"})
            if "open" in seen:  # with several columns, a line end in a cell would have shown in the widths
                quoted = "stray" not in seen and layout.separator == ONE_COLUMN and can_be_quoted()
        yield from rows(quoted)
