"""How spread out each method's maps are: a table, paired tests between the methods, and violins."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from attnkern._runs.runs import Json
from attnkern.report import _figures
from attnkern.report._tables import Cell, Column, Sheet, Table, figure
from attnkern.report._variants import LEVEL

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _samples(task: Json) -> dict[str, np.ndarray]:
    """Lowest mean first, on the pairs for which every method has an entropy. A map that is all zeros has none."""
    if not task["entropy"]:
        return {}
    bits = np.array(list(task["entropy"].values()), dtype=float)  # [method, pair]
    bits = bits[:, np.isfinite(bits).all(axis=0)]
    if not bits.size:
        return {}
    return dict(sorted(zip(task["entropy"], bits, strict=True), key=lambda entry: entry[1].mean()))


def entropy(task: Json, caveat: str) -> Sheet:
    """`task` is a sweep's, or anything else with a `name` and each method's `entropy`."""
    records: list[Json] = [
        {"task": task["name"], "method": method, "maps": len(bits), "mean": float(bits.mean())}
        | dict(zip(("q1", "median", "q3"), np.percentile(bits, [25, 50, 75]).tolist(), strict=True))
        | {"note": caveat}
        for method, bits in _samples(task).items()
    ]
    names = ("mean", "q1", "median", "q3")
    table = Table(
        f"{task['name']}: entropy of the maps, in bits",
        [Column("method", text=True), *map(Column, ("maps", *names))],
        [
            [Cell(record["method"]), Cell(f"{record['maps']:,}"), *(Cell(figure(record[n], ".2f")) for n in names)]
            for record in records
        ],
        [
            "Each min-maxed row is scaled to sum to 1, and a map's entropy is the mean over its rows that are not all "
            "zero. The paper found that the better methods have lower entropy.",
            caveat,
        ],
    )
    return Sheet(records, [table] if records else [])


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down correction, which bounds the chance of any false finding among the tests."""
    corrected, floor = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values)):
        corrected[index] = floor = min(1.0, max(floor, (len(p_values) - rank) * p_values[index]))
    return corrected


def _wilcoxon(differences: np.ndarray) -> tuple[float, float]:
    from scipy import stats

    if not differences.any():  # the test has no ranks to work with
        return 0.0, 1.0
    result = stats.wilcoxon(differences)
    return float(result.statistic), float(result.pvalue)


def entropy_tests(task: Json, caveat: str) -> Sheet:
    samples = _samples(task)
    pairs = {pair: samples[pair[1]] - samples[pair[0]] for pair in itertools.combinations(samples, 2)}
    tests = [_wilcoxon(differences) for differences in pairs.values()]
    records, rows = [], []
    for (lower, higher), (statistic, p), corrected in zip(pairs, tests, holm([p for _, p in tests]), strict=True):
        shift = float(np.median(pairs[lower, higher]))
        records.append(
            {"task": task["name"], "lower": lower, "higher": higher, "median_difference": shift}
            | {"statistic": statistic, "p": p, "p_holm": corrected, "note": caveat}
        )
        figures = figure(shift, "+.2f"), figure(statistic), _p(p), _p(corrected) + "*" * (corrected < LEVEL)
        rows.append([Cell(lower, f"under {higher}"), *map(Cell, figures)])
    columns = [Column("lower mean", text=True), *map(Column, ("gap", "W", "p", "Holm's p"))]
    note = (
        "Two-sided, on the same pairs. The gap is the median difference. "
        f"* Below {LEVEL} after Holm's correction for all the rows of this table."
    )
    table = Table(f"{task['name']}: Wilcoxon signed-rank tests of entropy", columns, rows, [note, caveat], stacked=True)
    return Sheet(records, [table] if rows else [])


def _p(value: float) -> str:
    return "< 0.001" if value < 0.001 else figure(value, ".3f")


def violins(task: Json) -> "Figure | None":
    return _figures.violins(_samples(task), "entropy of a map (bits)")
