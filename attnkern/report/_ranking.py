"""A sweep's methods in order of BLEU, each tested against the next. Two are compared only on seeds that both have."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from attnkern._runs.methods import BASELINE, CONTROLS
from attnkern._runs.runs import Json
from attnkern.report._variants import LEVEL, Setting, Variant, mean_difference, paired, variants


class Step(NamedTuple):
    """From one method to the next in a ranking."""

    seeds: list[int]  # that both have
    lead: float | None  # in BLEU, as a mean over those seeds
    p_values: list[float]  # one for each of them; none if any is untested
    beats: bool


def _lead(first: Variant, second: Variant) -> float:
    """Two with no seed in common go by their gains, each over the baseline with its own seeds."""
    if pairs := paired(first.cells, second.cells):
        return mean_difference(pairs, "bleu") or 0
    one, other = first.scores["bleu"].gain, second.scores["bleu"].gain
    return 0 if one is None or other is None else one - other


def in_order(members: Sequence[Variant]) -> list[Variant]:
    """Best first, so that none is behind the next on the seeds that the two share.

    Means over different seeds are not comparable, so the order goes by how many of the others each one leads.
    """

    def wins(variant: Variant) -> int:
        leads = (_lead(variant, other) for other in members)
        return sum((lead > 0) - (lead < 0) for lead in leads)

    order = sorted(members, key=lambda variant: (-wins(variant), -variant.scores["bleu"].mean))
    # With unequal seeds the leads can form a circle. Each swap puts one more pair right, so this ends.
    while behind := [at for at, pair in enumerate(itertools.pairwise(order)) if _lead(*pair) < 0]:
        order.insert(behind[0], order.pop(behind[0] + 1))
    return order


def methods(ranking: Sequence[Variant]) -> list[Variant]:
    """Without the baseline and the controls."""
    return [variant for variant in ranking if variant.setting.method not in (BASELINE, *CONTROLS)]


def rankings(task: Json) -> dict[str, list[Variant]]:
    """By the name of a setting, such as `multiply at encoder`: its methods, its controls and the baseline, best first.

    The setting with the best method comes first, and those that have only controls come last.
    """
    found, groups = variants(task), dict[Setting, list[Variant]]()
    baseline = [variant for variant in found if variant.setting.method == BASELINE]
    for variant in found[len(baseline) :]:
        groups.setdefault(variant.setting._replace(method=""), [*baseline]).append(variant)
    ranked = {setting: in_order(members) for setting, members in groups.items() if len(members) > 1}
    best = in_order([variant for ranking in ranked.values() for variant in methods(ranking)[:1]])
    order = dict.fromkeys([*(variant.setting._replace(method="") for variant in best), *ranked])
    return {setting.name: ranked[setting] for setting in order}


def neighbours(task: Json) -> Iterator[tuple[str, str]]:
    """The names of the cells that a ranking needs tested. Each cell already holds its test against the baseline."""
    for ranking in rankings(task).values():
        for higher, lower in itertools.pairwise(ranking):
            if BASELINE not in (higher.setting.method, lower.setting.method):
                yield from ((first["name"], second["name"]) for first, second in paired(higher.cells, lower.cells))


def step(task: Json, higher: Variant, lower: Variant) -> Step:
    tested = {frozenset(entry["cells"]): entry["bleu_p"] for entry in task.get("comparisons", ())}
    pairs, p_values = paired(higher.cells, lower.cells), []
    for first, second in pairs:
        if BASELINE in (first["method"], second["method"]):
            p_values.append((second if first["method"] == BASELINE else first)["bleu_p"])
        else:
            p_values.append(tested.get(frozenset((first["name"], second["name"]))))
    seeds, lead = [first["seed"] for first, _ in pairs], mean_difference(pairs, "bleu")
    if not pairs or None in p_values:
        return Step(seeds, lead, [], False)
    ahead = all(first["bleu"] > second["bleu"] for first, second in pairs)
    return Step(seeds, lead, p_values, ahead and max(p_values) < LEVEL)


def steps(task: Json, ranking: Sequence[Variant]) -> list[Step]:
    return [step(task, *pair) for pair in itertools.pairwise(ranking)]
