"""One description of a table, with its forms as plain text and CSV. Whatever a cell holds stays text in each."""

import csv
import io
import itertools
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from attnkern._runs.runs import Json
from attnkern.report._bootstrap import RESAMPLES

BRACKETS = f"Brackets are 95% intervals, from {RESAMPLES:,} resamples of the sentences."


class Column(NamedTuple):
    label: str
    group: str = ""  # a heading that neighbouring columns share
    text: bool = False  # words, set flush left, and not figures


class Cell(NamedTuple):
    text: str
    detail: str = ""  # in small type
    shade: float = 0.0  # from -1 to 1, on a page
    bold: bool = False
    link: str = ""  # an address within the page


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()
    stacked: bool = False  # details stand below their text, and not beside it
    choice: Mapping[str, str] = field(default_factory=dict)  # picks it from its siblings, on a page
    typeset: bool = True  # it goes into the LaTeX file too
    subject: str = ""  # the model that it is about, for a caption that stands far from the report
    run: str = ""  # a short digest, which tells two runs of one model apart

    @property
    def groups(self) -> list[tuple[str, int]]:
        """Each shared heading and its width; none if no column has one."""
        names = [column.group for column in self.columns]
        return [(name, len(list(run))) for name, run in itertools.groupby(names)] if any(names) else []


class Sheet(NamedTuple):
    """The same figures twice: as records for a program, and as tables for a reader."""

    records: Sequence[Json]
    tables: Sequence[Table]
    without_paper: Sequence[Table] = ()  # the same tables, without the columns that a paper gave


def percentage(count: float, total: float) -> float | None:
    return 100 * count / total if total else None


def bounds(interval: Sequence[float] | None) -> Json:
    """As fields of a record."""
    return dict(zip(("low", "high"), interval or (None, None), strict=True))


def figure(value: float | None, form: str = ".1f") -> str:
    if value is None:
        return "-"
    # A small loss keeps its sign, as "−0.0". The noise of subtracting equal scores does not.
    return format(round(value, 9) + 0.0, form).replace("-", "−")


def points(difference: float) -> str:
    """A difference between scores, with a second decimal if it is small."""
    return figure(difference, ".2f" if abs(difference) < 0.995 else ".1f")


def estimate(record: Json, name: str, form: str = ".1f") -> Cell:
    """`record[name]`, with the interval from its `low` to its `high`."""
    interval = "" if record["low"] is None else f"[{figure(record['low'], form)}, {figure(record['high'], form)}]"
    return Cell(figure(record[name], form), interval)


def slug(text: str) -> str:
    """For a file's name or a LaTeX label."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Iterable[str], joint: str = "and") -> str:
    """`a, b and c`."""
    *rest, last = names
    return f"{', '.join(rest)} {joint} {last}" if rest else last


def to_text(table: Table, details: bool = True) -> str:
    """The title and the cells, without the notes."""
    rows = [[f"{column.group} {column.label}".strip() for column in table.columns]]
    rows += [[f"{cell.text} {cell.detail * details}".strip().replace("−", "-") for cell in row] for row in table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    forms = [f"{'<' if column.text else '>'}{width}" for column, width in zip(table.columns, widths, strict=True)]
    return "\n".join([table.title, *("  ".join(map(format, row, forms)).rstrip() for row in rows)])


def wrapped(notes: Iterable[str]) -> str:
    return "\n".join(textwrap.fill(note, 100) for note in notes)


def to_csv(names: Sequence[str], records: Iterable[Json]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(names)
    writer.writerows([_for_spreadsheet(record[name]) for name in names] for record in records)
    return text.getvalue()


def _for_spreadsheet(value: object) -> object:
    if isinstance(value, float):
        return float(f"{value:.10g}")  # drops the noise of subtracting two scores
    if not isinstance(value, str):
        return value
    text = visible(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def visible(text: str) -> str:
    """Control characters and line breaks as Python writes them, such as `\\n`."""
    return "".join(repr(mark)[1:-1] if unicodedata.category(mark) in ("Cc", "Zl", "Zp") else mark for mark in text)
