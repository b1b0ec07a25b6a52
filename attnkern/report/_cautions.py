"""What a reader of a sweep's scores must know of the maps and the students behind them.

The summaries of the first release lack these fields.
"""

from attnkern._runs.runs import Json
from attnkern.report._variants import finished, variants


def cautions(task: Json) -> list[str]:
    cells, found = finished(task), []
    if len({frozenset(variant.cells) for variant in variants(task)}) > 1:
        found.append("Not every score is over the same seeds, so the means are not comparable. The ranking is.")
    for method, counts in task.get("flagged", {}).items():
        if flags := ", ".join(f"{rows:,} {flag}" for flag, rows in counts["flags"].items()):
            found.append(f"Of the {counts['rows']:,} rows of the {method} maps, some are flagged: {flags}.")
    if most := max((cell.get("cut") or 0 for cell in cells), default=0):
        found.append(f"Up to {most:,} of a student's {task['pairs']['test']:,} translations hit the length cap.")
    precisions = sorted({name for cell in cells for name in (cell.get("precision") or "").split("+") if name})
    if len(precisions) > 1:
        found.append(f"The students were not trained alike: some in {' and some in '.join(precisions)}.")
    return found
