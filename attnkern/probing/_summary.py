"""The counts behind every table, taken in one pass over the stored sentences."""

from collections import Counter
from collections.abc import Iterable, Sequence

from attnkern._runs import Json
from attnkern.report._table import AGGREGATED, CLASSES, with_aggregate

_LINES_LISTED = 100


def summarise(sentences: Iterable[Json], skipped: Iterable[Json], kinds: Sequence[str]) -> Json:
    rows = [*kinds]
    if set(AGGREGATED) <= set(kinds):
        rows.insert(len(AGGREGATED), "aggregate")
    units: Json = {
        unit: {"counted": _zeros(), "preserved": {row: _zeros() for row in rows}} for unit in ("tokens", "words")
    }
    totals: Counter[str] = Counter()
    lines: dict[str, list[int]] = {"cut": [], "blank": [], "too_long": []}

    def note(what: str, line: int) -> None:
        totals[what] += 1
        if len(lines[what]) < _LINES_LISTED:
            lines[what].append(line)

    for entry in skipped:
        note(entry["reason"], entry["line"])
    for sentence in sentences:
        totals["probed"] += 1
        totals["forced"] += sum(sentence["forced"])
        if sentence["cut"]:
            note("cut", sentence["line"])
        preserved = with_aggregate(sentence["preserved"])
        words: dict[int, list[int]] = {}
        for step, forced in enumerate(sentence["forced"]):
            if not forced:
                words.setdefault(sentence["words"][step], []).append(step)
        tokens = [[step] for word in words.values() for step in word]
        for unit, groups in (("tokens", tokens), ("words", words.values())):
            for steps in groups:
                for label in (sentence["classes"][steps[0]], "all"):
                    units[unit]["counted"][label] += 1
                    for row in rows:
                        units[unit]["preserved"][row][label] += all(preserved[row][step] for step in steps)
    return {
        "sentences": {name: totals[name] for name in ("probed", *lines)},
        "first_lines": lines,
        "forced_tokens": totals["forced"],
        **units,
    }


def _zeros() -> dict[str, int]:
    return dict.fromkeys(CLASSES, 0)
