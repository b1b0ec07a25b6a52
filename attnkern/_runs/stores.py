"""What the writer of a store of maps, its report and the students that read it all know of its folder."""

from pathlib import Path

from attnkern._core.errors import InputError
from attnkern._runs.checksums import digest
from attnkern._runs.runs import SKIPPED, Json, read_log

ATTRIBUTE_AGAIN = "Run the same `attnkern attribute` command again."

_FLAGGED = {
    "noise": "are rounding noise: their terms cancel (try the l2 reduction)",
    "constant": "are constant",
    "unconverged": "did not converge (try more steps)",
    "saturated": "are over 1% off, as Inseq's are, because their probability is near 1 (try the exact softmax)",
    "cut": "belong to targets that were cut at a length limit",
    "truncated": "belong to sources that were truncated",
}


def flagged_rows(summary: Json) -> list[str]:
    """A sentence for each method and each flag that some of its rows have."""
    return [
        f"{method}: {count['rows']:,} of {summary['rows']:,} rows, in {count['maps']:,} maps, {_FLAGGED[name]}."
        for method, flags in summary["flagged"].items()
        for name, count in flags.items()
        if count["rows"]
    ]


def skipped_lines(folder: Path, summary: Json) -> set[int]:
    """The input lines that have no map."""
    path = folder / SKIPPED
    try:
        lines = sorted(entry["line"] for entry in read_log(path))
        complete = len(lines) + sum(summary["shards"]) == summary["settings"]["lines"]
        if complete and summary.get("skipped_digest") in (None, digest(lines)):
            return set(lines)
    except (FileNotFoundError, InputError, LookupError, TypeError):
        pass
    raise InputError(f"{path} is damaged or missing. {ATTRIBUTE_AGAIN}")
