"""A sweep's rankings as sentences, tables and charts."""

import itertools
import statistics
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from attnkern._runs.methods import CONTROLS
from attnkern._runs.runs import Json
from attnkern.report._figures import BLUE, GREY, SMALL, name_rows, one_column
from attnkern.report._ranking import Step, methods, rankings, step, steps
from attnkern.report._student_tables import LEGEND, MARKS, disclosure, score_cell
from attnkern.report._tables import Cell, Column, Sheet, Table, figure, listed, points
from attnkern.report._variants import LEVEL, Variant

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RULE = (
    "A lead is the mean difference in BLEU over the seeds that both have. A method beats the next if it is ahead for "
    f"each of those seeds, with p < {LEVEL} in a paired bootstrap (uncorrected). p is the range over the seeds. It "
    "reflects the choice of test sentences, not of seeds."
)
_UNTESTED = "The same `attnkern sweep` command adds the missing tests, where both have a seed in common."
_MARKERS = "os^vDP<>Xp"  # one for each seed


def _all_seeds(ranking: Sequence[Variant]) -> list[int]:
    return sorted({seed for variant in ranking for seed in variant.cells})


def _shared_seeds(ranking: Sequence[Variant]) -> list[int]:
    return [seed for seed in _all_seeds(ranking) if all(seed in variant.cells for variant in ranking)]


def _seeds_are_equal(ranking: Sequence[Variant]) -> bool:
    return _shared_seeds(ranking) == _all_seeds(ranking)


def _on(seeds: Sequence[int]) -> str:
    return f"on seed{'s' * (len(seeds) > 1)} {listed(map(str, seeds))}"


def _p_range(found: Step) -> str:
    ends = min(found.p_values), max(found.p_values)
    return " to ".join(dict.fromkeys(figure(p, ".2f" if p >= 0.095 else ".3f") for p in ends))


def answer(task: Json) -> str:
    """Which method teaches most, and by how much, in one sentence."""
    found = {setting: ranking for setting, ranking in rankings(task).items() if methods(ranking)}
    if not found:
        return "No method can be compared yet: that needs a finished student with its maps, and one with no maps."
    setting, ranking = next(iter(found.items()))
    best, *others = methods(ranking)
    name, gain = f"{best.setting.method}, with {setting},", best.scores["bleu"].gain
    if gain is None:
        lead = step(task, best, others[0]).lead if others else None
        ahead = "" if lead is None else f", but {name} is {points(lead)} BLEU ahead of {others[0].setting.method}"
        return f"No gain is known yet, for want of a baseline with the same seed{ahead}."
    size = f"{points(abs(gain))} BLEU {'below' if gain < 0 else 'above'}"
    if not _gains(best):
        if winner := next((x for ranked in found.values() for x in methods(ranked) if _gains(x)), None):
            return (
                f"{winner.setting.method}, with {winner.setting.name}, beats the baseline by "
                f"{points(winner.scores['bleu'].gain or 0)} BLEU; {name} is {size} it, but that may be chance."
            )
        doubt = ", untested" if best.scores["bleu"].p is None else ", which may be chance" if gain > 0 else ""
        return f"No method beats the baseline: the best, {name} is {size} it{doubt}."
    text = f"The {best.setting.method} method teaches most: with {setting}, its student is {size} the baseline"
    for control in (variant for variant in ranking if variant.setting.method in CONTROLS):
        if (lead := step(task, control, best).lead) is not None and lead >= 0:
            return f"{text}, but the control {control.setting.method} does as well or better."
    if others and not (close := step(task, best, others[0])).beats:
        doubt = "not clearly ahead of" if close.p_values else "untested against"
        return f"{text}, though {doubt} that of {others[0].setting.method}."
    return f"{text}."


def _gains(variant: Variant) -> bool:
    return variant.scores["bleu"].significant and (variant.scores["bleu"].gain or 0) > 0


def sentences(task: Json) -> list[str]:
    """One for each ranking. Where the seeds differ it gives leads, since the means would not be comparable."""
    found = []
    for setting, ranking in rankings(task).items():
        equal = _seeds_are_equal(ranking)
        scores = [figure(x.scores["bleu"].mean) + MARKS[x.uses_reference] for x in ranking]
        text = f"By BLEU, with {setting}, {ranking[0].setting.label}" + f" ({scores[0]})" * equal
        for index, (one, lower) in enumerate(zip(steps(task, ranking), ranking[1:], strict=True)):
            verb = "beats" if one.beats else "is not clearly ahead of" if one.p_values else "is untested against"
            lead = "no seed in common" if one.lead is None else f"+{points(one.lead)} {_on(one.seeds)}"
            p = f"; p {_p_range(one)}" if one.p_values else ""
            text += (
                f"{', which' * bool(index)} {verb} {lower.setting.label} ({scores[index + 1] if equal else lead}{p})"
            )
        found.append(f"{text}.")
    return found


def sheet(task: Json) -> Sheet:
    records, tables = [], []
    for setting, ranking in rankings(task).items():
        found, shared = steps(task, ranking), _shared_seeds(ranking)
        for rank, (variant, one) in enumerate(zip(ranking, [*found, Step([], None, [], False)], strict=True), 1):
            bleu = statistics.fmean(variant.cells[seed]["bleu"] for seed in shared) if shared else None
            records.append(
                {"task": task["name"], "setting": setting, "rank": rank, "method": variant.setting.method}
                | {"seeds": len(shared), "bleu": bleu, "lead": one.lead, "lead_seeds": len(one.seeds)}
                | {"beats_next": one.beats if one.p_values else None}
                | {"least_p": min(one.p_values, default=None), "largest_p": max(one.p_values, default=None)}
                | disclosure(variant.uses_reference)
            )
        tables.append(_table(task, setting, ranking, found))
    return Sheet(records, tables)


def _table(task: Json, setting: str, ranking: Sequence[Variant], found: Sequence[Step]) -> Table:
    if _seeds_are_equal(ranking):
        columns, note = [Column("BLEU")], "Scores are the mean ± standard deviation over seeds."
        scores = [[Cell(score_cell(variant, "bleu").text)] for variant in ranking]
    else:
        seeds, note = _all_seeds(ranking), "The methods do not all have the same seeds, so no means are given."
        columns = [Column(str(seed), "BLEU by seed") for seed in seeds]
        scores = [
            [Cell(figure(x.cells[seed]["bleu"]) + MARKS[x.uses_reference] if seed in x.cells else "") for seed in seeds]
            for x in ranking
        ]
    rows = []
    for variant, row, one in zip(ranking, scores, [*found, None], strict=True):
        lead = Cell("" if one is None or one.lead is None else f"+{points(one.lead)}")
        verdict = Cell("" if one is None else "untested")
        if one and one.p_values:
            verdict = Cell("yes" if one.beats else "no", f"(p {_p_range(one)})")
        rows.append([Cell(variant.setting.label), *row, lead, verdict])
    return Table(
        f"{task['name']}: the methods in order of BLEU, with {setting}",
        [Column("method", text=True), *columns, Column("lead"), Column("beats the next", text=True)],
        rows,
        [note, _RULE, *LEGEND, *([] if all(one.p_values for one in found) else [_UNTESTED])],
        choice={"Setting": setting},
    )


def chart(task: Json, setting: str) -> "Figure":
    """Each seed's BLEU, their mean if all have the same seeds, and a bracket with the test of each two neighbours."""
    ranking = rankings(task)[setting]
    picture = one_column(1.25 + 0.26 * len(ranking))
    axes = picture.subplots()
    for seed, marker in zip(_all_seeds(ranking), itertools.cycle(_MARKERS), strict=False):
        scores = [(x.cells[seed]["bleu"], row) for row, x in enumerate(ranking) if seed in x.cells]
        style = {"color": BLUE, "alpha": 0.6, "markersize": 4, "markeredgewidth": 0}
        axes.plot(*zip(*scores, strict=True), marker, label=f"seed {seed}", **style)  # type: ignore[arg-type]
    if _seeds_are_equal(ranking) and ranking[0].seeds > 1:
        means = [variant.scores["bleu"].mean for variant in ranking]
        axes.plot(means, range(len(means)), "|", color="black", markersize=9, label="mean")
    margin = axes.get_yaxis_transform()
    for row, one in enumerate(steps(task, ranking)):
        ink, ends = "black" if one.beats else GREY, np.array([0.1, 0.1, 0.9, 0.9])
        axes.plot([1.02, 1.05, 1.05, 1.02], row + ends, color=ink, linewidth=0.6, transform=margin, clip_on=False)
        verdict = "*" if one.beats else "n.s." if one.p_values else "?"
        axes.text(1.07, row + 0.5, verdict, color=ink, va="center", fontsize=SMALL, transform=margin)
    name_rows(axes, [variant.setting.label + MARKS[variant.uses_reference] for variant in ranking])
    axes.set_xlabel(textwrap.fill(f"BLEU, with {setting}", 30), loc="right")
    axes.grid(axis="x")
    picture.legend(loc="outside upper center", ncols=4, borderpad=0)
    notes = ["* clearly ahead,  n.s. not clearly,  ? untested"]
    notes += ["† The test maps were made from the reference."] * any(x.uses_reference == "yes" for x in ranking)
    notes += ["‡ The test maps took only the reference's length."] * any(x.uses_reference == "length" for x in ranking)
    picture.supxlabel("\n".join(notes), fontsize=SMALL)
    return picture
