"""A finished run."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attnkern._runs import read_log
from attnkern.report._text import describe

TOKENS = "tokens.jsonl"
SKIPPED = "skipped.jsonl"
SUMMARY = "summary.json"
REPORT = "report.html"


@dataclass(frozen=True, repr=False)
class ProbeResult:
    """What `probe` found. Printing it gives the table.

    Attributes:
        folder: where the run's files are.
        summary: the contents of `summary.json`.
    """

    folder: Path
    summary: dict[str, Any]

    def sentences(self) -> Iterator[dict[str, Any]]:
        """The records of `tokens.jsonl`, read one at a time."""
        return read_log(self.folder / TOKENS)

    def __repr__(self) -> str:
        return f"{describe(self.summary)}\n\nReport: {self.folder / REPORT}"
