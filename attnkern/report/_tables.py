"""One description of a table, and its forms: plain text, CSV and LaTeX. Whatever a cell holds stays text in each."""

import csv
import io
import itertools
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from attnkern._studies.runs import Json, write_text

FOLDER = "tables"
_PREAMBLE = "% Needs \\usepackage{booktabs}, and with pdfLaTeX \\usepackage[T1]{fontenc}.\n"


class Column(NamedTuple):
    label: str
    group: str = ""  # a heading that neighbouring columns share
    text: bool = False  # words, set flush left, and not figures


class Cell(NamedTuple):
    text: str
    detail: str = ""  # in small type
    shade: float = 0.0  # from -1 to 1, on a page


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()
    stacked: bool = False  # details stand below their text, and not beside it
    choice: Mapping[str, str] = field(default_factory=dict)  # picks it from its siblings, on a page

    @property
    def groups(self) -> list[tuple[str, int]]:
        """Each shared heading and its width; none if no column has one."""
        names = [column.group for column in self.columns]
        return [(name, len(list(run))) for name, run in itertools.groupby(names)] if any(names) else []


class Sheet(NamedTuple):
    """The same figures twice: as records for a program, and as tables for a reader."""

    records: Sequence[Json]
    tables: Sequence[Table]


def figure(value: float | None, form: str = ".1f") -> str:
    if value is None:
        return "-"
    # A small loss keeps its sign, as "−0.0". The noise of subtracting equal scores does not.
    return format(round(value, 9) + 0.0, form).replace("-", "−")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def file_names(names: Iterable[str]) -> list[str]:
    return [f"{FOLDER}/{name}.{suffix}" for name in names for suffix in ("csv", "tex")]


def write_sheets(folder: Path, sheets: Mapping[str, Sheet]) -> None:
    """An empty sheet has no files, and loses those that an earlier report left."""
    (folder / FOLDER).mkdir(exist_ok=True)
    for name, sheet in sheets.items():
        values, typeset = (folder / path for path in file_names([name]))
        if sheet.records:
            write_text(values, to_csv(list(sheet.records[0]), sheet.records))
            write_text(typeset, _PREAMBLE + "\n".join(map(to_latex, sheet.tables)))
        else:
            values.unlink(missing_ok=True)
            typeset.unlink(missing_ok=True)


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
    text = _visible(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _visible(text: str) -> str:
    """Control characters and line breaks as Python writes them, such as `\\n`."""
    return "".join(repr(mark)[1:-1] if unicodedata.category(mark) in ("Cc", "Zl", "Zp") else mark for mark in text)


_LATEX = str.maketrans(
    {
        **{mark: f"\\{mark}" for mark in "#$%&_{}"},
        **{mark: f"{{{mark}}}" for mark in "[]*`"},  # or they would join a \\ or a ! before them
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "▁": r"\textvisiblespace{}",
        "±": r"$\pm$",
        "−": "$-$",
        "†": r"\dag{}",
        "‡": r"\ddag{}",
    }
)


def _tex(text: str) -> str:
    return re.sub(r"([-',])(?=\1)", r"\1{}", _visible(text).translate(_LATEX))  # no dashes or quotes from pairs


def to_latex(table: Table) -> str:
    def cell(entry: Cell, column: Column) -> str:
        if not entry.detail:
            return _tex(entry.text)
        parts = _tex(entry.text), rf"{{\scriptsize {_tex(entry.detail)}}}"
        if table.stacked:
            return rf"\begin{{tabular}}[t]{{@{{}}{_side(column)}@{{}}}}{parts[0]}\\{parts[1]}\end{{tabular}}"
        return " ".join(parts)

    head = [[rf"\multicolumn{{{width}}}{{c}}{{{_tex(name)}}}" for name, width in table.groups]] if table.groups else []
    head.append([_tex(column.label) for column in table.columns])
    body = [list(map(cell, row, table.columns)) for row in table.rows]
    sides = [
        r"p{0.5\linewidth}" if any(len(row[index].text) > 80 for row in table.rows) else _side(column)
        for index, column in enumerate(table.columns)
    ]
    size = r"\scriptsize" if len(table.columns) > 8 else r"\footnotesize"
    lines = [
        r"\begin{table*}",
        rf"\centering{size}\setlength{{\tabcolsep}}{{3pt}}",
        rf"\caption{{{_tex(table.title)}}}\smallskip",
        rf"\begin{{tabular}}{{{''.join(sides)}}}",
        r"\toprule",
        *(" & ".join(row) + r" \\" for row in head),
        r"\midrule",
        *(" & ".join(row) + r" \\" for row in body),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    if table.notes:
        lines.append(rf"\par\smallskip\parbox{{\linewidth}}{{\scriptsize {_tex(' '.join(table.notes))}}}")
    return "\n".join([*lines, r"\end{table*}", ""])


def _side(column: Column) -> str:
    return "l" if column.text else "r"
