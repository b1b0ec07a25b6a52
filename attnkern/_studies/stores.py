"""What both the writer of a store of maps and the students that read it know of its folder."""

from pathlib import Path

from attnkern._core.errors import InputError
from attnkern._studies.checksums import digest
from attnkern._studies.runs import SKIPPED, Json, read_log

ATTRIBUTE_AGAIN = "Run the same `attnkern attribute` command again."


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
