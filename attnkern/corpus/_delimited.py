"""TSV and CSV: finding the separator and the header, and holding every row to the header's width."""

import collections
import contextlib
import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from attnkern._errors import InputError
from attnkern.corpus._cells import Cells, split_plain, split_quoted, unquote
from attnkern.corpus._columns import named
from attnkern.corpus._headers import meaning
from attnkern.corpus._table import Row, Table

TAB = "\t"
SEPARATORS = (TAB, ",", ";")
_ONE_COLUMN = "\0"  # a separator that no text holds
_TITLE_LINES = 10
_MOST_CELLS = 1000  # that are read as headers


class Layout(NamedTuple):
    separator: str
    line: int  # of `cells`
    cells: list[str]
    headed: bool

    @property
    def columns(self) -> list[str]:
        return self.cells[: _width(self.cells)]


def find_header(
    head: Sequence[str], names: Sequence[str], languages: Sequence[str], expected: bool, name: str
) -> Layout | None:
    """The line most like a header, with any title above it. Unless one is `expected`, two cells must be known."""
    found: dict[tuple[int, int, int], Layout] = {}
    buried = None
    for separator in SEPARATORS:
        above = 0  # lines that look like rows, and would be lost as a title
        for line, cells in _sample(head[: _TITLE_LINES + 1], separator):
            known = _known(cells, names, languages) if len(cells) > 1 else 0
            if known and separator != TAB and _is_prose(cells, separator):  # such as `I speak Dutch, English, German`
                phrases = [cell for cell in cells if " " in cell.strip()]
                if known == 1 or (known < len(cells) and any(not any(meaning(x, languages)) for x in phrases)):
                    continue
            layout = Layout(separator, line, cells, True)
            meanings = {meaning(cell, languages) for cell in cells[:_MOST_CELLS]} if known else set()
            if known > len(cells) or (known > 1 and above <= 1):
                apt = sum(bool(one.role) or one.language in languages for one in meanings)
                found.setdefault((known, apt, line), layout)  # the later of two, since a title may name languages too
            elif known and expected and not above:
                found.setdefault((1, 0, -line), layout)
            elif expected and len({one.language for one in meanings}.intersection(languages)) > 1:
                buried = buried or line
            above += _is_row(cells, separator)
    if found or not expected:
        return found[max(found)] if found else None
    if buried:
        raise InputError(
            f"{name}, line {buried} looks like a header, but the lines above it look like rows. If it is the header, "
            f"name its columns, as {name}#SOURCE,TARGET. If not, put a header on the first line."
        )
    for line, cells in _sample(head, _ONE_COLUMN)[:2]:
        if _known(cells, names, languages) and not find_columns(head[line:], SEPARATORS, certain=False):
            return Layout(_ONE_COLUMN, line, cells, True)
        if cells[0].rstrip().endswith((".", "!", "?")):  # a sentence, and no title
            break
    return None


def find_columns(head: Sequence[str], separators: Sequence[str], certain: bool) -> Layout | None:
    """The layout of a table with no header that is known. Unless it is `certain` to be one, this may be plain text."""
    for separator in separators:
        rows = _sample(head, separator)
        widths = collections.Counter(len(cells) for _, cells in rows)
        width = max(widths, key=lambda width: (widths[width], width), default=0)
        split = [(line, cells) for line, cells in rows if len(cells) == width > 1]
        if 2 * sum(certain or not _is_prose(cells, separator) for _, cells in split) > len(rows):
            line, cells = max(split, key=lambda row: _width(row[1]))
            return Layout(separator, line, cells, False)
    # A spreadsheet quotes a cell that holds a comma or a quote, even in a single column.
    quoted = "," in separators and any(set(unquote(line) or "").intersection(',;"') for line in head)
    if (certain or quoted) and (rows := _sample(head, _ONE_COLUMN)):
        return Layout(_ONE_COLUMN, *rows[0], False)
    return None


def read(lines: Iterable[str], layout: Layout, name: str) -> Table:
    first = layout.line + 1 if layout.headed else 1
    body = itertools.islice(lines, first - 1, None)
    if layout.separator == TAB:
        rows = _tab_rows(body, first, layout, name)
    else:
        rows = _checked(split_quoted(body, layout.separator, name, first), layout, name)
    columns = [unquote(cell) or cell for cell in layout.columns]
    return Table(name, columns, rows, layout.line, layout.headed)


def _sample(head: Sequence[str], separator: str) -> list[Cells]:
    """The lines that are not blank, each split on its own, since a title need not be well formed."""
    rows = []
    for number, line in enumerate(head, 1):
        cells = line.split(separator)
        if separator != TAB:
            with contextlib.suppress(InputError):
                [(_, cells)] = split_quoted([line], separator, "")
        if _width(cells):
            rows.append((number, cells))
    return rows


def _is_prose(cells: Sequence[str], separator: str) -> bool:
    """In a sentence a space follows a comma, and a tab at either end is a stray one."""
    return not (cells[0].strip() and cells[1].strip()) if separator == TAB else cells[1].startswith(" ")


def _is_row(cells: Sequence[str], separator: str) -> bool:
    return _width(cells) > 1 and not _is_prose(cells, separator)


def _known(cells: Sequence[str], names: Sequence[str], languages: Sequence[str]) -> int:
    """How many cells are headers. A lone language counts only if it is in use, since `No` and `Hi` are codes too."""
    cells = [unquote(cell) or cell for cell in cells[:_MOST_CELLS]]
    if names and all(named(cells, name) for name in names):
        return len(cells) + 1
    meanings = {one for one in (meaning(cell, languages) for cell in cells) if any(one)}
    return len(meanings) if len(meanings) > 1 or any(one.role or one.language in languages for one in meanings) else 0


def _width(cells: Sequence[str]) -> int:
    """Without the empty cells that a spreadsheet leaves at the end."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1].strip()), 0)


def _checked(rows: Iterable[Cells], layout: Layout, name: str) -> Iterator[Row]:
    expected = len(layout.columns)
    # Beyond two columns the last may be empty, so that one more separator is a shift even where nothing follows it.
    most = len(layout.cells) if expected > 2 else math.inf
    for line, cells in rows:
        width = _width(cells)
        if width and not width <= expected <= len(cells) <= most:
            raise InputError(
                f"{name}, line {line} has {len(cells)} {'cells' if len(cells) > 1 else 'cell'}, but line {layout.line} "
                f"has {expected}. Give each row every column, and put a sentence that holds the separator in quotes."
            )
        yield Row(line, cells if width else [])


def _tab_rows(lines: Iterable[str], first: int, layout: Layout, name: str) -> Iterator[Row]:
    """`paste` writes quotes as they are, and a spreadsheet quotes its cells. Only the whole file tells which it was."""
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n") as copy:
        copy.writelines(f"{line}\n" for line in lines)

        def rows(split: Callable[..., Iterator[Cells]], *more: str) -> Iterator[Row]:
            copy.seek(0)
            return _checked(split((line[:-1] for line in copy), TAB, *more, first), layout, name)

        try:
            quoted = _is_quoted(rows(split_plain), layout)
        except InputError as uneven:  # which a tab or a line end in quotes would explain
            try:
                collections.deque(rows(split_quoted, name), maxlen=0)
            except InputError:
                raise uneven from None
            quoted = True
        yield from rows(split_quoted, name) if quoted else rows(split_plain)


def _is_quoted(rows: Iterable[Row], layout: Layout) -> bool:
    """Whether every quote is one that a spreadsheet would write, and some quote can be nothing else."""
    proper, telling = True, layout.headed and any(map(unquote, layout.columns))
    for row in rows:
        for cell in map(str, row.cells):
            if proper and '"' in cell:
                inside = unquote(cell)
                proper, telling = inside is not None, telling or '"' in (inside or "")
    return proper and telling
