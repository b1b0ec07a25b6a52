"""The probe's results for a terminal."""

from collections.abc import Iterable

from attnkern._runs import Json
from attnkern.report._table import CLASSES, facts, percent, percentages, remarks


def describe(summary: Json) -> str:
    tokens, words = summary["tokens"], summary["words"]
    by_word = percentages(words)
    lines = [f"{name + ':':<9}{fact}" for name, fact in facts(summary).items()]
    lines += ["", f"{'':<18}{' tokens ':-^28}  {' whole words ':-^28}", _row("% preserved", CLASSES * 2)]
    lines += [_row(row, map(percent, shares + by_word[row])) for row, shares in percentages(tokens).items()]
    lines.append(_row("out of", (f"{unit['counted'][label]:,}" for unit in (tokens, words) for label in CLASSES)))
    if found := remarks(summary):
        lines += ["", *found]
    return "\n".join(lines)


def _row(name: str, cells: Iterable[str]) -> str:
    return f"{name:<16}" + "".join(f"{cell:>10}" for cell in cells)
