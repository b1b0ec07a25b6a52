"""A finished run."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attnkern._studies.runs import REPORT, SUMMARY, read_log, read_manifest, write_json
from attnkern.report import for_probe
from attnkern.report.for_probe import OUTPUTS, TOKENS

__all__ = ["OUTPUTS", "TOKENS", "ProbeResult", "finish"]


@dataclass(frozen=True, repr=False)
class ProbeResult:
    """What `probe` found. Printing it gives the table, and a notebook shows the tables and a chart.

    Attributes:
        folder: where the run's files are.
        summary: the contents of `summary.json`. Under `torchrun` it is empty on a rank that finished before another.
    """

    folder: Path
    summary: dict[str, Any]

    def sentences(self) -> Iterator[dict[str, Any]]:
        """The records of `tokens.jsonl`, read one at a time."""
        return read_log(self.folder / TOKENS)

    def __repr__(self) -> str:
        if not self.summary:
            return f"This rank's share of {self.folder} is done. The last rank to finish writes the report."
        return f"{for_probe.describe(self.summary)}\n\nReport: {self.folder / REPORT}"

    def _repr_html_(self) -> str | None:
        return for_probe.fragment(self.summary, self.folder / REPORT) if self.summary else None


def finish(folder: Path) -> ProbeResult:
    """Write the summary, the page and the tables of a run whose logs are complete."""
    summary = for_probe.read(folder, read_manifest(folder, "probe"))
    write_json(folder / SUMMARY, summary)
    for_probe.write(folder, summary)
    return ProbeResult(folder, summary)
