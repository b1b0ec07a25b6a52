"""A sweep's methods in order of BLEU, each tested against the next: in a sentence, a table and a chart."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from attnkern._runs.methods import BASELINE, CONTROLS
from attnkern._runs.runs import Json
from attnkern.report._figures import BLUE, GREY, SMALL, name_rows, one_column
from attnkern.report._student_tables import LEGEND, MARKS, disclosure, score_cell
from attnkern.report._tables import Cell, Column, Sheet, Table, figure
from attnkern.report._variants import LEVEL, Setting, Variant, variants

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RULE = (
    f"A method beats the next if it is ahead for every seed that both have, with p < {LEVEL} in a paired bootstrap "
    "(uncorrected). p is the range over those seeds. It reflects the choice of test sentences, not of seeds."
)
_UNTESTED = "The same `attnkern sweep` command adds the missing tests, where both have a seed in common."


class Step(NamedTuple):
    """From one method to the next in a ranking."""

    p_values: list[float]  # one for each shared seed; none if any of them is untested
    beats: bool


def rankings(task: Json) -> dict[str, list[Variant]]:
    """By the name of a setting, such as `multiply at encoder`: its methods and the baseline, best first.

    The setting with most methods comes first. One with a single method ranks nothing, unless there is no other.
    """
    found, groups = variants(task), dict[Setting, list[Variant]]()
    baseline = [variant for variant in found if variant.setting.method == BASELINE]
    for variant in found:
        if variant.setting.method not in (BASELINE, *CONTROLS):
            groups.setdefault(variant.setting._replace(method=""), []).append(variant)
    ordered = sorted(groups.items(), key=lambda group: (-len(group[1]), bool(group[0].departures)))
    return {
        ", ".join(filter(None, [f"{setting.op} at {setting.site}", setting.departures])): sorted(
            [*baseline, *members], key=lambda variant: -variant.scores["bleu"].mean
        )
        for index, (setting, members) in enumerate(ordered)
        if len(members) > 1 or (index == 0 and baseline)
    }


def _by_seed(higher: Variant, lower: Variant) -> list[tuple[Json, Json]]:
    return [(cell, lower.cells[seed]) for seed, cell in higher.cells.items() if seed in lower.cells]


def neighbours(task: Json) -> Iterator[tuple[str, str]]:
    """The names of the cells that a ranking needs tested. Each cell already holds its test against the baseline."""
    for ranking in rankings(task).values():
        for pair in itertools.pairwise(ranking):
            if all(variant.setting.method != BASELINE for variant in pair):
                yield from ((higher["name"], lower["name"]) for higher, lower in _by_seed(*pair))


def _step(task: Json, higher: Variant, lower: Variant) -> Step:
    tested = {tuple(entry["cells"]): entry["bleu_p"] for entry in task.get("comparisons", ())}
    pairs, p_values = _by_seed(higher, lower), []
    for first, second in pairs:
        if BASELINE in (first["method"], second["method"]):
            p_values.append((second if first["method"] == BASELINE else first)["bleu_p"])
        else:
            p_values.append(tested.get((first["name"], second["name"])))
    if not pairs or None in p_values:
        return Step([], False)
    return Step(p_values, max(p_values) < LEVEL and all(first["bleu"] > second["bleu"] for first, second in pairs))


def _steps(task: Json, ranking: Sequence[Variant]) -> list[Step]:
    return [_step(task, *pair) for pair in itertools.pairwise(ranking)]


def _p_range(step: Step) -> str:
    ends = min(step.p_values), max(step.p_values)
    return " to ".join(dict.fromkeys(figure(p, ".2f" if p >= 0.095 else ".3f") for p in ends))


def sentences(task: Json) -> list[str]:
    """One for each ranking."""
    found = []
    for setting, ranking in rankings(task).items():
        names = [f"{x.setting.label} ({figure(x.scores['bleu'].mean)}{MARKS[x.uses_reference]})" for x in ranking]
        text = f"By BLEU, with {setting}, {names[0]}"
        for index, (step, name) in enumerate(zip(_steps(task, ranking), names[1:], strict=True)):
            verb = "beats" if step.beats else "is not clearly ahead of" if step.p_values else "is untested against"
            text += f"{', which' * bool(index)} {verb} {name}"
            text = f"{text[:-1]}; p {_p_range(step)})" if step.p_values else text
        found.append(f"{text}.")
    return found


def sheet(task: Json) -> Sheet:
    records, tables = [], []
    for setting, ranking in rankings(task).items():
        rows, steps = [], _steps(task, ranking)
        for rank, (variant, step) in enumerate(itertools.zip_longest(ranking, steps), 1):
            p_values = step.p_values if step else []
            records.append(
                {"task": task["name"], "setting": setting, "rank": rank, "method": variant.setting.method}
                | {"seeds": variant.seeds, "bleu": variant.scores["bleu"].mean}
                | {"beats_next": step.beats if p_values else None}
                | {"least_p": min(p_values, default=None), "largest_p": max(p_values, default=None)}
                | disclosure(variant.uses_reference)
            )
            verdict = Cell("" if step is None else "untested")
            if p_values:
                verdict = Cell("yes" if step.beats else "no", f"(p {_p_range(step)})")
            rows.append([Cell(variant.setting.label), score_cell(variant, "bleu")._replace(detail=""), verdict])
        columns = [Column("method", text=True), Column("BLEU"), Column("beats the next", text=True)]
        notes = ["Scores are the mean ± standard deviation over seeds.", _RULE, *LEGEND]
        notes += [] if all(step.p_values for step in steps) else [_UNTESTED]
        title = f"{task['name']}: the methods in order of BLEU, with {setting}"
        tables.append(Table(title, columns, rows, notes, choice={"Setting": setting}))
    return Sheet(records, tables)


def chart(task: Json) -> "Figure | None":
    """The first ranking: each seed's BLEU and their mean. A line joins neighbours that the test does not tell apart."""
    if not (found := rankings(task)):
        return None
    setting, ranking = next(iter(found.items()))
    picture = one_column(0.95 + 0.26 * len(ranking))
    axes, means = picture.subplots(), [variant.scores["bleu"].mean for variant in ranking]
    seeds = [(cell["bleu"], row) for row, variant in enumerate(ranking) for cell in variant.cells.values()]
    axes.plot(*zip(*seeds, strict=True), "o", color=BLUE, alpha=0.55, markersize=4, markeredgewidth=0, label="a seed")
    axes.plot(means, range(len(means)), "|", color="black", markersize=9, label="mean")
    tied = [row for row, step in enumerate(_steps(task, ranking)) if step.p_values and not step.beats]
    for row in tied:
        label = "no clear difference" if row == tied[0] else None
        axes.plot(means[row : row + 2], [row, row + 1], color=GREY, linewidth=0.8, linestyle=":", label=label)
    name_rows(axes, [variant.setting.label + MARKS[variant.uses_reference] for variant in ranking])
    axes.set_xlabel(f"BLEU, with {setting}", loc="right")
    axes.grid(axis="x")
    picture.legend(loc="outside upper center", ncols=3, borderpad=0)
    if any(variant.uses_reference == "yes" for variant in ranking):
        picture.supxlabel("† The test maps were made from the reference.", fontsize=SMALL)
    return picture
