"""The probe's charts for a paper, from the records of its tables."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from attnkern._runs.runs import Json
from attnkern.report._charts import with_bars
from attnkern.report._exports import Drawing
from attnkern.report._figures import BLUE, CELLS, ORANGE, SMALL, name_rows, one_column
from attnkern.report._kinds import KEEPS_TOP, UNITS, class_name, marked
from attnkern.report._tables import Sheet

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NAMES = ("preservation_tokens", "preservation_words", "logprob_change", "sweep")

_MOST_TICKS = 12


def drawings(sheets: Mapping[str, Sheet]) -> dict[str, Drawing]:
    found: dict[str, Drawing] = {}
    for unit, name in UNITS.items():
        records = [record for record in sheets["preservation"].records if record["unit"] == unit]
        found[f"preservation_{unit}"] = functools.partial(_bars, records, "percent", unit, f"% of {name} preserved")
    changes = sheets["logprob_change"].records
    found["logprob_change"] = functools.partial(_bars, changes, "mean", "tokens", "change in log-probability (nats)")
    found["sweep"] = functools.partial(_sweep, sheets["sweep"].records)
    return found


def _bars(records: Sequence[Json], name: str, unit: str, meaning: str) -> "Figure | None":
    """A bar for each kind and class, with its 95% interval."""
    labels, records = with_bars(records, name)
    if not (kinds := list(dict.fromkeys(record["kind"] for record in records))):
        return None
    picture = one_column(0.95 + 0.2 * len(kinds))
    axes, height = picture.subplots(), 0.76 / len(labels)
    for index, (label, colour) in enumerate(zip(labels, (BLUE, ORANGE), strict=False)):
        offset = (index - (len(labels) - 1) / 2) * height
        bars = {kinds.index(record["kind"]) + offset: record for record in records if record["class"] == label}
        if bars:
            axes.barh(list(bars), [x[name] for x in bars.values()], height, color=colour, label=class_name(label, unit))
        if spans := [(place, x["low"], x["high"]) for place, x in bars.items() if x["low"] is not None]:
            axes.hlines(*np.transpose(spans), color="black", linewidth=0.7)
    name_rows(axes, [marked(kind) for kind in kinds])
    if "aggregate" in kinds:
        axes.get_yticklabels()[kinds.index("aggregate")].set_fontweight("bold")
    axes.set_xlabel(meaning, loc="right")
    if name == "percent":
        axes.set_xlim(0, 100)
    axes.grid(axis="x")
    picture.legend(loc="outside upper center", ncols=2, borderpad=0, handlelength=0.8, columnspacing=0.7)
    if set(KEEPS_TOP) & set(kinds):
        picture.supxlabel("† keeps the top source token, so it reads the other way", fontsize=SMALL)
    return picture


def _sweep(records: Sequence[Json]) -> "Figure | None":
    """Counterfactuals by layers; or, if each head was changed alone, layers by heads for the main counterfactual."""
    if not (records := [record for record in records if record["class"] == "all" and record["counted"]]):
        return None
    kinds = list(dict.fromkeys(record["kind"] for record in records))
    kind = None if records[0]["head"] is None else "aggregate" if "aggregate" in kinds else kinds[0]
    down, across = ("layer", "head") if kind else ("kind", "layer")
    cells = {(x[down], x[across]): x["percent"] for x in records if kind in (None, x["kind"])}
    rows, columns = (list(dict.fromkeys(side)) for side in zip(*cells, strict=True))

    picture = one_column(min(4.5, 1.1 + 0.17 * len(rows)))
    axes = picture.subplots()
    values = [[cells.get((row, column), np.nan) for column in columns] for row in rows]
    mesh = axes.pcolormesh(range(len(columns)), range(len(rows)), values, cmap="Oranges_r", vmax=100, **CELLS)
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5), xlabel=across, ylabel=down if kind else "")
    for axis, numbers in [(axes.xaxis, columns), *([(axes.yaxis, rows)] if kind else [])]:
        step = 1 + (len(numbers) - 1) // _MOST_TICKS
        axis.set_ticks(range(0, len(numbers), step), [str(number) for number in numbers[::step]])
    if not kind:
        name_rows(axes, rows)
    meaning = f"% of tokens preserved by {kind}" if kind else "% of tokens preserved"
    picture.colorbar(mesh, ax=axes, location="top", label=meaning, aspect=25)
    return picture
