"""The probe's charts for a paper, from the records of its tables."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from attnkern._runs.runs import Json
from attnkern.report import _probe_sweep
from attnkern.report._exports import Drawing
from attnkern.report._figures import BLUE, ORANGE, SMALL, name_rows, one_column
from attnkern.report._kinds import KEEPS_TOP, OTHER_WAY_SHORT, UNIONS, UNITS, class_name, marked
from attnkern.report._tables import Sheet

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NAMES = ("preservation_tokens", "preservation_words", "logprob_change", "sweep")


def drawings(summary: Json, sheets: Mapping[str, Sheet]) -> dict[str, Drawing]:
    found: dict[str, Drawing] = {}
    for unit, name in UNITS.items():
        records = [record for record in sheets["preservation"].records if record["unit"] == unit]
        found[f"preservation_{unit}"] = functools.partial(_bars, records, "percent", unit, f"% of {name} preserved")
    changes = sheets["logprob_change"].records
    found["logprob_change"] = functools.partial(_bars, changes, "mean", "tokens", "change in log-probability (nats)")
    found["sweep"] = functools.partial(_probe_sweep.chart, summary)
    return found


def _bars(records: Sequence[Json], name: str, unit: str, meaning: str) -> "Figure | None":
    """A bar for each kind and class, with its 95% interval and any figure of the paper's."""
    labels = [label for label in ("function", "content") if any(x["class"] == label for x in records)] or ["all"]
    records = [record for record in records if record["class"] in labels and record[name] is not None]
    if not (kinds := list(dict.fromkeys(record["kind"] for record in records))):
        return None
    picture = one_column(1.05 + 0.2 * len(kinds))
    axes, height, published = picture.subplots(), 0.76 / len(labels), []
    for index, (label, colour) in enumerate(zip(labels, (BLUE, ORANGE), strict=False)):
        offset = (index - (len(labels) - 1) / 2) * height
        bars = {kinds.index(record["kind"]) + offset: record for record in records if record["class"] == label}
        if bars:
            axes.barh(list(bars), [x[name] for x in bars.values()], height, color=colour, label=class_name(label, unit))
        if spans := [(place, x["low"], x["high"]) for place, x in bars.items() if x["low"] is not None]:
            axes.hlines(*np.transpose(spans), color="black", linewidth=0.7)
        published += [(x["paper"], place) for place, x in bars.items() if x.get("paper") is not None]
    if published:
        dots = {"color": "white", "markeredgecolor": "black", "markeredgewidth": 0.6, "markersize": 3}
        axes.plot(*np.transpose(published), "o", label="the paper's LSTM", **dots)  # type: ignore[arg-type]
    name_rows(axes, [marked(kind) for kind in kinds])
    for kind, text in zip(kinds, axes.get_yticklabels(), strict=True):
        text.set_fontweight("bold" if kind in UNIONS else "normal")
    axes.set_xlabel(meaning, loc="right")
    if name == "percent":
        axes.set_xlim(0, 100)
    axes.grid(axis="x")
    handles = [*axes.containers, *axes.lines]
    picture.legend(
        handles=handles, loc="outside upper center", ncols=2, borderpad=0, handlelength=0.8, columnspacing=0.7
    )
    if set(KEEPS_TOP) & set(kinds):
        picture.supxlabel(OTHER_WAY_SHORT, fontsize=SMALL)
    return picture
