"""A finished run."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from attnkern._core.errors import InputError
from attnkern._runs.runs import (
    REPORT,
    SUMMARY,
    Json,
    read_log,
    read_manifest,
    read_summary,
    refusing_damage,
    write_json,
)
from attnkern.probing._records import found_weights
from attnkern.report import for_probe, frames, sentence
from attnkern.report.for_probe import OUTPUTS, TOKENS

__all__ = ["OUTPUTS", "TOKENS", "ProbeResult", "finish", "open_probe"]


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

    def to_pandas(self) -> Any:
        """A `pandas.DataFrame` with a row for each token and kind, the aggregate among them.

        The rates of the tables are the means of `preserved` over the rows that are `counted`.
        """
        pandas, kinds = frames.pandas(), self._kinds
        rows = (row for record in self.sentences() for row in sentence.rows(record, kinds))
        return pandas.DataFrame(rows, columns=list(sentence.COLUMNS)).astype(sentence.COLUMNS)

    def attention(self, line: int | Mapping[str, Any], kind: str | None = None) -> np.ndarray:
        """A sentence's weights, float32 `[tokens, source_tokens]`, averaged over the changed layers and heads.

        They were stored in a byte each, so they are within 0.004 of the model's.

        Args:
            line: the number of an input line, from 1, or a record of `sentences()`, which saves searching for it.
            kind: a counterfactual. Row t is then what step t was given when it was tested. By default the original.
        """
        return sentence.attention(self._record(line), self._kinds, kind)

    def plot(self, line: int | Mapping[str, Any], token: int, kind: str | None = None) -> Any:
        """A matplotlib `Figure` of the original and the counterfactual heat map for one token, side by side.

        Args:
            line: as in `attention`.
            token: its position in the translation, from 0.
            kind: by default the search or a part of the aggregate, and one that preserved the token if any did.
        """
        return sentence.plot(self._record(line), self._kinds, token, kind)

    def found(self, line: int | Mapping[str, Any], token: int) -> list[tuple[int, np.ndarray]] | None:
        """The counterfactual that the search found for one token, or None if it found none.

        Each entry is a changed layer and its weights, float32 `[changed heads, keys]`. The keys are the sentence's
        under `keys="sentence"`, and otherwise all of `source_ids`. To replay it, give those keys these shares of
        their total weight, at this token's step alone.

        Args:
            line: as in `attention`.
            token: its position in the translation, from 0.
        """
        record = self._record(line)
        if "search" not in record:
            raise InputError(f"the run in {self.folder} made no search. Probe again with `search`.")
        if not -(count := len(record["tokens"])) <= token < count:
            raise InputError(f"line {record['line']} has tokens 0 to {count - 1}, and no token {token}.")
        return None if record["search"]["steps"][token] is None else found_weights(record, token % count)

    @property
    def _kinds(self) -> list[str]:
        if not self.summary:
            raise InputError("this rank has only its share of the run. Call `open_probe` once all ranks are done.")
        return for_probe.with_weights(self.summary["settings"])

    def _record(self, line: int | Mapping[str, Any]) -> Json:
        if isinstance(line, Mapping):
            return dict(line)
        record = next((record for record in self.sentences() if record["line"] >= line), None)
        if record is None or record["line"] != line:
            raise InputError(f"line {line} is not in {self.folder}: it was skipped, or the input has no such line.")
        return record

    def __repr__(self) -> str:
        if not self.summary:
            return f"This rank's share of {self.folder} is done. The last rank to finish writes the report."
        return f"{for_probe.describe(self.summary)}\n\nReport: {self.folder / REPORT}"

    def _repr_html_(self) -> str | None:
        return for_probe.fragment(self.summary, self.folder / REPORT) if self.summary else None


def open_probe(folder: str | os.PathLike[str]) -> ProbeResult:
    """The result that `probe` stored in `folder`, counted afresh from its logs. It needs no model, and writes nothing.

    Raises:
        ValueError: if the folder holds something else, or a run that is unfinished, damaged or of a newer format.
    """
    folder = Path(folder)
    manifest = read_manifest(folder, "probe")
    for_probe.check_finished(folder, manifest, read_summary(folder))
    with refusing_damage(folder):
        return ProbeResult(folder, for_probe.read(folder, manifest))


def finish(folder: Path) -> ProbeResult:
    """Write the summary, the page, the tables and the figures of a run whose logs are complete."""
    summary = for_probe.read(folder, read_manifest(folder, "probe"))
    write_json(folder / SUMMARY, summary)
    for_probe.write(folder, summary)
    return ProbeResult(folder, summary)
