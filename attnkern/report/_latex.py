"""A table as LaTeX that fits one column of a two-column paper. Whatever a cell holds stays text."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

from attnkern.report._tables import Cell, Column, Table, slug, visible

_PREAMBLE = "% Needs \\usepackage{booktabs,graphicx}, and with pdfLaTeX \\usepackage[T1]{fontenc}.\n"

# Widths are counted in digits of the table's type, which is 4.5 pt in an 11 pt paper. A table wider than
# the column is scaled down to it, and one that would need a scale under 0.75 is split.
_COLUMN = 48  # of ACL's style
_WIDEST = 64
_PADDING = 4 / 3
_DETAIL_SIZE = 8 / 9
_LONG_TEXT = 32  # a longer text is set as a paragraph

_ESCAPES = str.maketrans(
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
        "τ": r"$\tau$",
        "†": r"\dag{}",
        "‡": r"\ddag{}",
    }
)


def to_latex(name: str, tables: Sequence[Table]) -> str:
    """A file of floats. Each label has the run and `name`, so that one paper can hold the tables of several runs."""
    floats, labels = [], set[str]()
    for table in (table for table in tables if table.typeset):
        stem = "-".join(filter(None, map(slug, [name, *table.choice.values(), table.run])))
        for part in _fitted(table):
            numbered = (f"{stem}-{number}" for number in itertools.count(2))
            label = next(label for label in itertools.chain([stem], numbered) if label not in labels)
            labels.add(label)
            floats.append(_float(part, label))
    return _PREAMBLE + "\n".join(floats)


def _fitted(table: Table) -> Iterator[Table]:
    """The table as it is, or with its details below their text, or in parts that each repeat the rows' names."""
    every, stacked = range(len(table.columns)), dataclasses.replace(table, stacked=True)
    if _width(table, every) <= _COLUMN:
        yield table
    elif _width(stacked, every) <= _WIDEST:
        yield stacked
    else:
        parts = _split(table)
        for number, part in enumerate(parts, 1):
            yield dataclasses.replace(
                table,
                title=table.title + (f" (part {number} of {len(parts)})" if len(parts) > 1 else ""),
                columns=[table.columns[index] for index in part],
                rows=[[row[index] for index in part] for row in table.rows],
            )


def _split(table: Table) -> list[list[int]]:
    """The columns of the fewest even parts that fit. A group of columns stays together if it can."""
    every = range(len(table.columns))
    first = next((index for index in every[1:] if table.columns[index].group or not table.columns[index].text), None)
    names, pieces = list(every[:first]), []
    for _, members in itertools.groupby(every[len(names) :], lambda index: table.columns[index].group):
        group = list(members)
        pieces += [group] if _width(table, names + group) <= _WIDEST else [[index] for index in group]
    parts = [names]
    for size in range(len(pieces), 0, -1):
        count = -(-len(pieces) // size)
        cuts = itertools.pairwise(-(-len(pieces) * part // count) for part in range(count + 1))
        parts = [[*names, *itertools.chain(*pieces[start:stop])] for start, stop in cuts]
        if all(_width(table, part) <= _WIDEST for part in parts):
            break
    return parts


def _width(table: Table, columns: Sequence[int]) -> float:
    def of_cell(cell: Cell) -> float:
        text, detail = min(_length(cell.text), _LONG_TEXT), _DETAIL_SIZE * _length(cell.detail)
        return max(text, detail) if table.stacked else text + detail

    def of_column(index: int) -> float:
        return _PADDING + max([_length(table.columns[index].label), *(of_cell(row[index]) for row in table.rows)])

    groups = itertools.groupby(columns, lambda index: table.columns[index].group)
    return sum(max(_PADDING + _length(name), sum(map(of_column, members))) for name, members in groups)


def _length(text: str) -> float:
    return sum(0.6 if mark in " .,[]fijlrt" else 1 for mark in text)


def _tex(text: str) -> str:
    return re.sub(r"([-',])(?=\1)", r"\1{}", visible(text).translate(_ESCAPES))  # no dashes or quotes from pairs


def _side(column: Column) -> str:
    return "l" if column.text else "r"


def _float(table: Table, label: str) -> str:
    def cell(entry: Cell, column: Column) -> str:
        text = rf"\textbf{{{_tex(entry.text)}}}" if entry.bold else _tex(entry.text)
        if not entry.detail:
            return text
        detail = rf"{{\scriptsize {_tex(entry.detail)}}}"
        if table.stacked:
            return rf"\begin{{tabular}}[t]{{@{{}}{_side(column)}@{{}}}}{text}\\[-1pt]{detail}\end{{tabular}}"
        return f"{text} {detail}"

    head = [[rf"\multicolumn{{{width}}}{{c}}{{{_tex(name)}}}" for name, width in table.groups]] if table.groups else []
    head.append([_tex(column.label) for column in table.columns])
    sides = [
        r"p{0.55\linewidth}" if any(_length(row[index].text) > _LONG_TEXT for row in table.rows) else _side(column)
        for index, column in enumerate(table.columns)
    ]
    gap = r" \addlinespace[2pt]" if table.stacked else ""
    caption = f"{table.title}, for {table.subject} (run {table.run})." if table.subject else f"{table.title}."
    lines = [
        r"\begin{table}",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{_tex(caption)}}}\label{{tab:{label}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{@{{}}{''.join(sides)}@{{}}}}",
        r"\toprule",
        *(" & ".join(row) + r" \\" for row in head),
        r"\midrule",
        *(" & ".join(map(cell, row, table.columns)) + r" \\" + gap for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
    ]
    if table.notes:
        lines.append(rf"\par\smallskip\parbox{{\linewidth}}{{\scriptsize\raggedright {_tex(' '.join(table.notes))}}}")
    return "\n".join([*lines, r"\end{table}", ""])
