"""How spread out each method's maps are: a table, paired tests between the methods, and violins."""

import base64
import io
import itertools
from collections.abc import Sequence

import numpy as np

from attnkern._studies.runs import Json
from attnkern.report._student_tables import CAVEAT
from attnkern.report._tables import Cell, Column, Sheet, Table, figure
from attnkern.report._variants import LEVEL


def _samples(task: Json) -> dict[str, np.ndarray]:
    """Lowest mean first, on the pairs for which every method has an entropy. A map that is all zeros has none."""
    if not task["entropy"]:
        return {}
    bits = np.array(list(task["entropy"].values()), dtype=float)  # [method, pair]
    bits = bits[:, np.isfinite(bits).all(axis=0)]
    if not bits.size:
        return {}
    return dict(sorted(zip(task["entropy"], bits, strict=True), key=lambda entry: entry[1].mean()))


def entropy(task: Json) -> Sheet:
    records: list[Json] = [
        {"task": task["name"], "method": method, "maps": len(bits), "mean": float(bits.mean())}
        | dict(zip(("q1", "median", "q3"), np.percentile(bits, [25, 50, 75]).tolist(), strict=True))
        | {"note": CAVEAT}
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
            CAVEAT,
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


def entropy_tests(task: Json) -> Sheet:
    samples = _samples(task)
    pairs = {pair: samples[pair[1]] - samples[pair[0]] for pair in itertools.combinations(samples, 2)}
    tests = [_wilcoxon(differences) for differences in pairs.values()]
    records, rows = [], []
    for (lower, higher), (statistic, p), corrected in zip(pairs, tests, holm([p for _, p in tests]), strict=True):
        shift = float(np.median(pairs[lower, higher]))
        records.append(
            {"task": task["name"], "lower": lower, "higher": higher, "median_difference": shift}
            | {"statistic": statistic, "p": p, "p_holm": corrected, "note": CAVEAT}
        )
        figures = figure(shift, "+.2f"), figure(statistic), _p(p), _p(corrected) + "*" * (corrected < LEVEL)
        rows.append([Cell(lower), Cell(higher), *map(Cell, figures)])
    columns = [Column("lower mean", text=True), Column("higher mean", text=True)]
    columns += map(Column, ("median difference", "W", "p", "corrected p"))
    note = f"Two-sided, on the same pairs. * Below {LEVEL} after Holm's correction for all the rows of this table."
    table = Table(f"{task['name']}: Wilcoxon signed-rank tests of entropy", columns, rows, [note, CAVEAT])
    return Sheet(records, [table] if rows else [])


def _p(value: float) -> str:
    return "< 0.001" if value < 0.001 else figure(value, ".3f")


def violins(task: Json) -> str | None:
    """An SVG picture, as a data address."""
    if not (samples := _samples(task)):
        return None
    import matplotlib
    from matplotlib.figure import Figure

    ink, blue = "#77828c", "#3f83c4"  # legible on a light page and on a dark one
    style = {
        "svg.hashsalt": "attnkern",  # the same file every time
        "text.parse_math": False,
        "text.usetex": False,
        "font.size": 9,
        **dict.fromkeys(("axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), ink),
    }
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        picture = Figure(figsize=(8, 0.7 + 0.5 * len(samples)), layout="constrained")
        axes = picture.subplots()
        for place, bits in enumerate(samples.values()):
            if np.ptp(bits) > 1e-9:  # equal values have no density
                parts = axes.violinplot(bits, [place], orientation="horizontal", widths=0.85, showextrema=False)
                parts["bodies"][0].set(facecolor=blue, alpha=0.4)  # type: ignore[index]
            low, median, high = np.percentile(bits, [25, 50, 75])
            axes.plot([low, high], [place, place], color=blue, linewidth=3)
            axes.plot(median, place, "o", color="white", markeredgecolor=blue, markersize=6)
        axes.set_yticks(range(len(samples)), list(samples))
        axes.set(xlabel="entropy of a map, in bits", ylim=(len(samples) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
        picture.savefig(file := io.BytesIO(), format="svg", transparent=True, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()
