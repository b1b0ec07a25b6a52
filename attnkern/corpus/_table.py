"""What every kind of input is reduced to: named columns, and rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from attnkern._errors import InputError
from attnkern.corpus._text import MAX_LINE, clean, is_text

ABSENT = object()  # in place of a cell that its row lacks


class Wanted(NamedTuple):
    """One side of a corpus, and what tells its column."""

    role: str  # "source" or "target"
    language: str | None = None
    column: str | None = None  # a header, or a number from 1
    optional: bool = False


class Row(NamedTuple):
    line: int  # where it starts in the file, for messages
    cells: Sequence[object]  # none in a blank row


@dataclass(frozen=True)
class Table:
    name: str
    columns: Sequence[str]  # the header, or else the cells of the first row
    rows: Iterator[Row]
    line: int = 1  # of `columns`
    headed: bool = True
    unit: str = "line"  # what `line` counts

    def place(self, line: int) -> str:
        return f"{self.name}, {self.unit} {line}"

    def sentence(self, row: Row, column: int) -> str:
        """A cell's text, cleaned and on one line."""
        cell = row.cells[column] if row.cells else None
        if cell is None:
            return ""
        if cell is ABSENT:
            fault = "is missing. Give it on every line, as null where there is no sentence"
        elif not isinstance(cell, str):
            fault = "is not a string. Put it in quotes, or name another column"
        elif not is_text(cell):
            fault = "holds a NUL or a lone surrogate, which is not text. Remove it"
        elif len(cell) > MAX_LINE:
            fault = f"is longer than {MAX_LINE:,} characters. Put one sentence in each row"
        else:
            return clean(cell).replace("\r\n", " ").replace("\n", " ")
        raise InputError(f"{self.place(row.line)}: {self.columns[column]!r} {fault}.")
