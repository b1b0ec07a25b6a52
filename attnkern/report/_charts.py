"""Where the bars of a chart lie. The template draws them, so that they take a page's or a notebook's colours."""

from collections.abc import Sequence
from typing import NamedTuple

from attnkern._runs.runs import Json
from attnkern.report._kinds import KEEPS_TOP, OTHER_WAY, class_name, marked
from attnkern.report._tables import figure


class Bar(NamedTuple):
    """Places are in per cent of the axis."""

    label: str  # the class
    start: float
    width: float
    interval: tuple[float, float] | None
    mark: float | None
    hint: str


class Chart(NamedTuple):
    title: str
    labels: dict[str, str]  # the classes that have bars, and their names in the legend
    marks: str  # what they stand for, if there are any
    ticks: list[tuple[str, float]]
    rows: dict[str, list[Bar]]
    note: str


def with_bars(records: Sequence[Json], name: str) -> tuple[list[str], list[Json]]:
    """The classes that get bars, on a page and in a figure alike, and those of their records that have `name`."""
    labels = [label for label in ("function", "content") if any(x["class"] == label for x in records)] or ["all"]
    return labels, [record for record in records if record["class"] in labels and record[name] is not None]


def bars(title: str, records: Sequence[Json], name: str, unit: str, span: tuple[float, float] | None = None) -> Chart:
    """`record[name]` for function and content words by kind, with its interval and any figure of the paper's."""
    labels, records = with_bars(records, name)
    values = [0, *(record[key] or 0 for record in records for key in (name, "low", "high"))]
    ticks = _ticks(*(span or (min(values), max(values))))

    def place(value: float) -> float:
        return round(100 * (value - ticks[0]) / (ticks[-1] - ticks[0]), 2)

    rows: dict[str, list[Bar]] = {}
    for record in records:
        start, end = sorted([place(0), place(record[name])])
        interval = None if record["low"] is None else (place(record["low"]), place(record["high"]))
        mark = None if record.get("paper") is None else place(record["paper"])
        hint = f"{record['kind']}, {class_name(record['class'], unit)}: {figure(record[name], '.2f')}"
        bar = Bar(record["class"], start, round(end - start, 2), interval, mark, hint)
        rows.setdefault(marked(record["kind"]), []).append(bar)
    marks = "the paper's LSTM" if any(record.get("paper") is not None for record in records) else ""
    legend = {label: class_name(label, unit) for label in labels}
    note = OTHER_WAY if any(record["kind"] in KEEPS_TOP for record in records) else ""
    return Chart(title, legend, marks, [(figure(tick, ".4g"), place(tick)) for tick in ticks], rows, note)


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that cover the range in about six steps."""
    from matplotlib.ticker import MaxNLocator  # it takes a moment to load

    return [float(x) for x in MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low, high if high > low else low + 1)]
