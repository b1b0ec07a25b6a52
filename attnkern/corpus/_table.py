"""What every kind of input is reduced to: named columns, and rows."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from attnkern._core.errors import InputError
from attnkern.corpus.language_codes import language_key
from attnkern.corpus.text import MAX_LINE, clean, is_text

ABSENT = object()  # in place of a cell that its row lacks


class WantedSide(NamedTuple):
    """One side of a corpus, and what tells its column."""

    role: str  # "source" or "target"
    language: str | None = None
    column: str | None = None  # a header, or a number from 1
    optional: bool = False

    def check_language(self, stated: str | None, where: str, override: str) -> None:
        if self.language and stated and stated != language_key(self.language):
            fault = f"{where} says that the {self.role} is in {stated}, but `{self.role}_lang` is {self.language}"
            raise InputError(f"{fault}. Correct the input or the language, or say what to read, as {override}.")


class Row(NamedTuple):
    line: int  # where it starts in the file, for messages
    cells: Sequence[Any]  # none in a blank row


class InputTable(NamedTuple):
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
        if not row.cells or (cell := row.cells[column]) is None:
            return ""
        if cell is ABSENT:
            fault = f"is missing. Give it in every {self.unit}, as null where there is no sentence"
        elif not isinstance(cell, str):
            fault = "is not a string. Put it in quotes, or name another column"
        elif not is_text(cell):
            fault = "holds a NUL or a lone surrogate, which is not text. Remove it"
        elif len(cell) > MAX_LINE:
            fault = f"is longer than {MAX_LINE:,} characters. Put one sentence in each row"
        else:
            return clean(cell).replace("\r\n", " ").replace("\n", " ")
        raise InputError(f"{self.place(row.line)}: {self.columns[column]!r} {fault}.")
