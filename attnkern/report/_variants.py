"""A sweep's finished cells, gathered over their seeds and compared with the baseline."""

import statistics
from collections.abc import Sequence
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
    def label(self) -> str:
        if self.method in CONTROLS:
            return f"{self.method} (control)"
        return "no maps" if self.method == BASELINE else self.method


class Score(NamedTuple):
    mean: float
    spread: float | None  # the sample standard deviation over seeds
    gain: float | None  # over the baseline's mean
    p: float | None  # the largest of the seeds'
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
    groups: dict[Setting, list[Json]] = {}
    for cell in sorted(finished(task), key=lambda cell: (cell["method"] != BASELINE, cell["method"] in CONTROLS)):
        groups.setdefault(Setting(*(cell[name] for name in Setting._fields)), []).append(cell)
    baselines = [cell for cell in finished(task) if cell["method"] == BASELINE]
    return [
        Variant(
            setting,
            len(cells),
            max((cell["uses_reference"] for cell in cells), key=("no", "length", "yes").index),
            {metric: _score(metric, cells, () if setting.method == BASELINE else baselines) for metric in METRICS},
            {cell["seed"]: cell for cell in cells},
        )
        for setting, cells in groups.items()
    ]


def _score(metric: str, cells: Sequence[Json], baselines: Sequence[Json]) -> Score:
    values = [cell[metric] for cell in cells]
    mean, spread = statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None
    if not baselines:
        return Score(mean, spread, None, None, False)
    gain = mean - statistics.fmean(cell[metric] for cell in baselines)
    tests = [cell[f"{metric}_p"] for cell in cells]
    if None in tests:
        return Score(mean, spread, gain, None, False)
    # The test is two-sided, so a seed that is clearly worse has a small p too.
    paired = {cell["seed"]: cell for cell in baselines}
    agree = all((cell[metric] - paired[cell["seed"]][metric]) * gain > 0 for cell in cells)
    return Score(mean, spread, gain, max(tests), agree and max(tests) < LEVEL)
