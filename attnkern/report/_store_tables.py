"""The agreement between a store's methods: as records, in a sentence, a table and a chart."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from attnkern._runs.methods import FORWARD_ONLY, METHODS
from attnkern._runs.runs import Json
from attnkern.report._bootstrap import RESAMPLES, means, rounded
from attnkern.report._figures import SMALL, name_rows, one_column
from attnkern.report._tables import Cell, Column, Sheet, Table, estimate, figure, listed

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SCORES = ("as stored", "absolute")
_GRADIENTS = [method for method in METHODS if method not in FORWARD_ONLY]
_DEGREES = ((0.6, "agrees well"), (0.3, "agrees in part"), (0.1, "agrees weakly"))  # each from that τ on
_TAU = (
    "Each figure is Kendall's τ, which is 1 if two methods put the source tokens in the same order of importance, 0 if "
    "their orders are unrelated, and −1 if they are opposite."
)
_METHOD = (
    "For each target token, Kendall's τ-b compares how two methods order the source tokens: 1 is the same order, 0 is "
    "unrelated, and −1 is the reverse. The overlap is the share of the top three source tokens that both have. Figures "
    "are means over the target tokens for which neither method is constant. "
    f"Brackets are 95% intervals, from {RESAMPLES:,} resamples of the pairs."
)


def records(methods: Sequence[str], sums: np.ndarray, bounds: np.ndarray) -> list[Json]:
    """From `sums` `[2, scores, measure, method, method]`, and the intervals of their ratios."""
    ratios = means(sums)
    signed = not np.array_equal(sums[:, 0], sums[:, 1])  # otherwise the absolute values would say the same again
    found = []
    for index, scores in enumerate(SCORES[: 1 + signed]):
        for first, second in itertools.combinations(range(len(methods)), 2):
            record: Json = {"scores": scores, "first": methods[first], "second": methods[second]}
            for measure, name in enumerate(("tau", "overlap")):
                place = index, measure, first, second
                low, high = map(rounded, bounds[place])
                record |= {name: rounded(ratios[place]), f"{name}_low": low, f"{name}_high": high}
                record[f"{name}_rows"] = int(sums[1][place])
            found.append(record | {"chance_overlap": rounded(ratios[index, 2, first, second])})
    return found


def _cell(record: Json, name: str) -> Cell:
    return estimate({"mean": record[name], "low": record[f"{name}_low"], "high": record[f"{name}_high"]}, "mean", ".2f")


def sheet(found: Sequence[Json]) -> Sheet:
    tables = []
    for scores, group in itertools.groupby(found, lambda record: record["scores"]):
        members = list(group)
        rows = [
            [Cell(x["first"], f"and {x['second']}"), _cell(x, "tau")._replace(shade=x["tau"] or 0), _cell(x, "overlap")]
            for x in members
        ]
        columns = [Column("methods", text=True), Column("Kendall's τ"), Column("top-3 overlap")]
        title = "Agreement between the methods" + (", on absolute values" if scores == "absolute" else "")
        tables.append(Table(title, columns, rows, [_METHOD, *_chance(members)], True, {"Scores": scores}))
    return Sheet(found, tables)


def _chance(found: Sequence[Json]) -> list[str]:
    chances = [record["chance_overlap"] for record in found if record["chance_overlap"] is not None]
    return [f"By chance the overlap would be {_span(chances)}."] if chances else []


def _span(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(figure(value, ".2f") for value in (min(values), max(values))))


def finding(found: Sequence[Json]) -> list[str]:
    """Whether attention agrees with the gradients, and which two methods agree most and least."""
    stored, absolute = ([x for x in found if x["scores"] == scores and x["tau"] is not None] for scores in SCORES)
    if not stored:
        return []

    def with_gradients(some: Sequence[Json]) -> dict[str, float]:
        by_pair = {frozenset((record["first"], record["second"])): record["tau"] for record in some}
        return {method: by_pair[key] for method in _GRADIENTS if (key := frozenset(("attention", method))) in by_pair}

    def pair(record: Json) -> str:
        return f"{record['first']} and {record['second']}"

    sentences = []
    if taus := with_gradients(stored):
        clauses: dict[str, list[str]] = {}
        for method, tau in sorted(taus.items(), key=lambda entry: -entry[1]):
            clauses.setdefault(_degree(tau), []).append(f"{method} ({figure(tau, '.2f')})")
        sentences.append(f"Attention {listed(f'{degree} with {listed(names)}' for degree, names in clauses.items())}.")
        if (sizes := with_gradients(absolute)) and sizes != taus:
            sentences.append(f"On the gradients' absolute values, the figure is {_span(list(sizes.values()))}.")
    best, worst = (choose(stored, key=lambda record: record["tau"]) for choose in (max, min))
    if best is not worst:
        sentences.append(
            f"{pair(best)} agree most ({figure(best['tau'], '.2f')}), and {pair(worst)} least "
            f"({figure(worst['tau'], '.2f')})."
        )
    answer, *rest = sentences or [
        f"{best['first']} {_degree(best['tau'])} with {best['second']} ({figure(best['tau'], '.2f')})."
    ]
    return [answer, _TAU, *rest]


def _degree(tau: float) -> str:
    return next((words for least, words in _DEGREES if tau >= least), "does not agree")


def chart(methods: Sequence[str], found: Sequence[Json]) -> "Figure | None":
    """A matrix with Kendall's τ below the diagonal and the top-3 overlap above it, for the scores as stored."""
    if not found:
        return None
    values = np.full((len(methods), len(methods)), np.nan)
    for record in found:
        if record["scores"] == SCORES[0]:
            first, second = methods.index(record["first"]), methods.index(record["second"])
            values[second, first], values[first, second] = np.array([record["tau"], record["overlap"]], float)
    picture = one_column(0.55 + 0.27 * len(methods))
    axes, places = picture.subplots(), range(len(methods))
    axes.pcolormesh(places, places, values, cmap="RdBu", vmin=-1, vmax=1, shading="nearest", edgecolor="white")
    for (row, column), value in np.ndenumerate(values):
        if not np.isnan(value):
            text, ink = figure(value, ".2f").replace("0.", "."), "white" if abs(value) > 0.6 else "black"
            axes.text(column, row, text, ha="center", va="center", fontsize=SMALL, color=ink)
    name_rows(axes, [f"{method} {number}" for number, method in enumerate(methods, 1)])
    axes.set_xticks(places, [str(place + 1) for place in places])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    picture.supxlabel("Kendall's τ below the diagonal, top-3 overlap above", fontsize=SMALL)
    return picture
