"""A sweep's finished cells, gathered over their seeds and compared with the baseline."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from attnkern._runs.methods import BASELINE, CONTROLS
from attnkern._runs.runs import Json

METRICS = {"bleu": "BLEU", "chrf": "chrF"}
LEVEL = 0.05


class Setting(NamedTuple):
    """All that tells one student from another, but for its seed. The defaults are the paper's."""

    method: str
    op: str | None = None
    site: str | None = None
    heads: str | None = "all"
    rows: str | None = "source"
    on: str | None = "scores"
    normalise: str | None = "minmax"
    layers: str | None = "all"

    @property
    def departures(self) -> str:
        """Where it leaves the paper's setting, such as `heads even, rows target`."""
        usual = Setting(self.method, self.op, self.site)
        fields = zip(self._fields, self, usual, strict=True)
        return ", ".join(f"{name} {value}" for name, value, default in fields if value not in (None, default))

    @property
    def name(self) -> str:
        """All but the method, such as `multiply at encoder, heads even`."""
        return ", ".join(filter(None, [f"{self.op} at {self.site}", self.departures]))

    @property
    def label(self) -> str:
        if self.method in CONTROLS:
            return f"{self.method} (control)"
        return "no maps" if self.method == BASELINE else self.method


class Score(NamedTuple):
    mean: float
    spread: float | None  # the sample standard deviation over seeds
    gain: float | None  # over the baseline, on the seeds that both have
    p: float | None  # the largest of those seeds'
    significant: bool


class Variant(NamedTuple):
    setting: Setting
    seeds: int
    uses_reference: str
    scores: dict[str, Score]  # by metric
    cells: dict[int, Json]  # by seed


def finished(task: Json) -> list[Json]:
    return [cell for cell in task["cells"] if cell["status"] == "done"]


def variants(task: Json) -> list[Variant]:
    """The baseline first and the controls last; otherwise in the sweep's order."""
    groups: dict[Setting, dict[int, Json]] = {}
    for cell in sorted(finished(task), key=lambda cell: (cell["method"] != BASELINE, cell["method"] in CONTROLS)):
        groups.setdefault(Setting(*(cell[name] for name in Setting._fields)), {})[cell["seed"]] = cell
    baselines = {cell["seed"]: cell for cell in finished(task) if cell["method"] == BASELINE}
    return [
        Variant(
            setting,
            len(cells),
            max((cell["uses_reference"] for cell in cells.values()), key=("no", "length", "yes").index),
            {metric: _score(metric, cells, {} if setting.method == BASELINE else baselines) for metric in METRICS},
            cells,
        )
        for setting, cells in groups.items()
    ]


def paired(first: Mapping[int, Json], second: Mapping[int, Json]) -> list[tuple[Json, Json]]:
    """The two cells of each seed that both have. A seed can move a score by more than a method does."""
    return [(first[seed], second[seed]) for seed in sorted(first) if seed in second]


def mean_difference(pairs: Sequence[tuple[Json, Json]], metric: str) -> float | None:
    return statistics.fmean(first[metric] - second[metric] for first, second in pairs) if pairs else None


def _score(metric: str, cells: Mapping[int, Json], baselines: Mapping[int, Json]) -> Score:
    values, pairs = [cell[metric] for cell in cells.values()], paired(cells, baselines)
    mean, spread = statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None
    gain, tests = mean_difference(pairs, metric), [cell[f"{metric}_p"] for cell, _ in pairs]
    if gain is None or None in tests:
        return Score(mean, spread, gain, None, False)
    # The test is two-sided, so a seed that is clearly worse has a small p too.
    agree = all((cell[metric] - baseline[metric]) * gain > 0 for cell, baseline in pairs)
    return Score(mean, spread, gain, max(tests), agree and max(tests) < LEVEL)
