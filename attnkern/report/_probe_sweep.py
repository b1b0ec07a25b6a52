"""Each layer or head changed alone: where attention matters, in a sentence, tables and a chart."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from attnkern._runs.runs import Json
from attnkern.report._figures import BLUE, CELLS, SMALL, name_rows, one_column
from attnkern.report._kinds import KEEPS_TOP, OTHER_WAY_SHORT, classes, marked, other_way, witness
from attnkern.report._tables import BRACKETS, Cell, Column, Sheet, Table, bounds, estimate, figure, percentage

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_TICKS = 12
_MEASURES = {"percent": "preserved", "logprob_change": "log-probability"}


def _records(summary: Json) -> list[Json]:
    totals = summary["tokens"]["counted"]
    return [
        {"layer": cell["layer"], "head": cell["head"], "kind": kind, "class": label}
        | {"preserved": preserved[label], "counted": totals[label]}
        | {"percent": percentage(preserved[label], totals[label])}
        | bounds(cell["intervals"][kind][label] if "intervals" in cell else None)
        | {"logprob_change": cell["logprob_change"].get(kind, {}).get(label)}
        for cell in summary.get("sweep", ())
        for kind, preserved in cell["preserved"].items()
        for label in classes(summary)
    ]


def _main(summary: Json) -> list[Json]:
    """The records of all tokens, for the counterfactual that the finding goes by."""
    if not (cells := summary.get("sweep")) or not summary["tokens"]["counted"]["all"]:
        return []
    kind = witness(cells[0]["preserved"]) or next(iter(cells[0]["preserved"]))
    return [record for record in _records(summary) if (record["kind"], record["class"]) == (kind, "all")]


def finding(summary: Json) -> list[str]:
    """Names the layer or head whose change costs most tokens."""
    if len(records := sorted(_main(summary), key=lambda record: record["percent"])) < 2:
        return []

    def place(record: Json) -> str:
        return f"layer {record['layer']}" + ("" if record["head"] is None else f", head {record['head']}")

    first, second, last = records[0], records[1], records[-1]
    rate, interval = estimate(first, "percent")[:2]
    kind, part = first["kind"], "layer" if first["head"] is None else "head"
    if first["percent"] == last["percent"]:
        return [f"No {part} stands out: with any one of them changed, {kind} preserves {rate}% of tokens."]
    lead = "The top source token is least enough" if kind in KEEPS_TOP else "Attention matters most"
    text = (
        f"{lead} in {place(first)}: with that {part} alone changed, {kind} preserves "
        f"{f'{rate}% {interval}'.strip()} of tokens, against {figure(last['percent'])}% for {place(last)}."
    )
    close = first["high"] is not None and first["high"] >= second["low"]
    return [text + f" Its interval overlaps that of {place(second)}." * close]


def sheet(summary: Json) -> Sheet:
    """Layers by heads for each counterfactual, or layers by counterfactuals."""
    records, groups = _records(summary), dict[tuple[str | None, str], list[Json]]()
    for record in records:
        groups.setdefault((None if record["head"] is None else record["kind"], record["class"]), []).append(record)
    main = next((record["kind"] for record in _main(summary)), None)
    order = sorted(groups, key=lambda key: (key[1] != "all", key[0] != main))
    return Sheet(records, [_table(measure, *key, groups[key]) for measure in _MEASURES for key in order])


def _table(measure: str, kind: str | None, label: str, records: Sequence[Json]) -> Table:
    unchanged = 100 if measure == "percent" else 0
    losses = [0 if record[measure] is None else min(record[measure] - unchanged, 0) for record in records]
    rows: dict[int, list[Cell]] = {}
    for record, loss in zip(records, losses, strict=True):
        cell = estimate(record, measure) if measure == "percent" else Cell(figure(record[measure], "+.2f"))
        row = rows.setdefault(record["layer"], [Cell(str(record["layer"]))])
        row.append(cell._replace(shade=loss / (-min(losses) or 1)))
    first = [record for record in records if record["layer"] == records[0]["layer"]]
    columns = [Column(str(record["head"]), "head") if kind else Column(marked(record["kind"])) for record in first]
    notes = ["The lower a figure, the more that attention matters there; on a page, the deeper its shade."]
    if measure == "percent":
        title, notes = f"Per cent of {label} tokens preserved", [*notes, BRACKETS]
    else:
        title = f"Mean change in the log-probability of {label} tokens"
    return Table(
        f"{title}, with " + (f"{marked(kind)} in one head" if kind else "one layer changed"),
        [Column("layer"), *columns],
        list(rows.values()),
        [*notes, *other_way(record["kind"] for record in first)],
        stacked=True,
        typeset=measure == "percent" and (kind is None or label == "all"),  # LaTeX holds only so many floats
        choice={"Figure": _MEASURES[measure], **({"Counterfactual": marked(kind)} if kind else {}), "Tokens": label},
    )


def chart(summary: Json) -> "Figure | None":
    """The finding's counterfactual: each layer with its 95% interval, or layers by heads."""
    if not (records := _main(summary)):
        return None
    layers, heads = (list(dict.fromkeys(record[name] for record in records)) for name in ("layer", "head"))
    picture = one_column(min(4.5, 1.0 + 0.17 * len(layers)))
    axes, meaning = picture.subplots(), f"% of tokens preserved by {marked(records[0]['kind'])}"
    if heads == [None]:
        axes.plot([record["percent"] for record in records], range(len(layers)), "o", color=BLUE, markersize=3.5)
        if spans := [(row, x["low"], x["high"]) for row, x in enumerate(records) if x["low"] is not None]:
            axes.hlines(*np.transpose(spans), color=BLUE, linewidth=0.9)
        axes.set_xlabel(meaning, loc="right")
        axes.grid(axis="x")
    else:
        cells = {(record["layer"], record["head"]): record["percent"] for record in records}
        values = [[cells.get((layer, head), np.nan) for head in heads] for layer in layers]
        mesh = axes.pcolormesh(range(len(heads)), range(len(layers)), values, cmap="Oranges_r", vmax=100, **CELLS)
        step = 1 + (len(heads) - 1) // _MOST_TICKS
        axes.set_xticks(range(0, len(heads), step), [str(head) for head in heads[::step]])
        axes.set(xlim=(-0.5, len(heads) - 0.5), xlabel="head")
        picture.colorbar(mesh, ax=axes, location="top", label=meaning, aspect=25)
    step = 1 + (len(layers) - 1) // (2 * _MOST_TICKS)
    name_rows(axes, [str(layer) * (row % step == 0) for row, layer in enumerate(layers)])
    axes.set_ylabel("layer")
    if records[0]["kind"] in KEEPS_TOP:
        picture.supxlabel(OTHER_WAY_SHORT, fontsize=SMALL)
    return picture
