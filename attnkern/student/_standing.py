"""How a sweep stands: its summary.json, from which the report is made."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attnkern._core.errors import InputError
from attnkern._runs.methods import BASELINE, DRAWN, uses_reference
from attnkern._runs.runs import (
    FORMAT_VERSION,
    REPORT,
    SUMMARY,
    Json,
    Run,
    read_manifest,
    read_summary,
    taking_turns,
    versions,
    write_json,
)
from attnkern.report import for_sweep as report
from attnkern.report import frames
from attnkern.student._job import check_student
from attnkern.student._study import GridCell, Study, Task
from attnkern.student._task import OpenTask
from attnkern.student._testing import decoding_name

FAILURE = "failure.txt"  # in a student's folder, with the message on its first line

_OUTCOME = ("bleu", "chrf", "epochs", "bleu_p", "chrf_p", "bleu_interval", "cut", "precision")


@dataclass(frozen=True)
class SweepResult:
    """`summary` is what summary.json holds."""

    folder: Path
    summary: Json

    @property
    def failed(self) -> dict[str, str]:
        """The error of each cell that failed, under `TASK/CELL`."""
        cells = ((task["name"], cell) for task in self.summary["tasks"] for cell in task["cells"])
        return {f"{task}/{cell['name']}": cell["error"] for task, cell in cells if cell["status"] == "failed"}

    def to_pandas(self) -> Any:
        """A `pandas.DataFrame` with a row for each cell of each task. One that is not done has no scores."""
        names = ["task", "name", *report.SETTING, "seed", "status", "error", "uses_reference", *_OUTCOME]
        rows = [{"task": task["name"], **cell} for task in self.summary["tasks"] for cell in task["cells"]]
        numbers = dict.fromkeys(_OUTCOME[:-1], "float64") | dict.fromkeys(("epochs", "cut"), "Int64")
        return frames.pandas().DataFrame(rows, columns=names).astype(numbers)

    def __str__(self) -> str:
        return f"{report.describe(self.summary)}\n\nThe report is {self.folder / REPORT}"

    def _repr_html_(self) -> str:
        return report.fragment(self.summary)


def open_sweep(folder: str | os.PathLike[str]) -> SweepResult:
    """The results that `sweep` has stored in `folder` so far.

    Raises:
        ValueError: if the folder holds something else, or a sweep that has no results yet.
    """
    folder = Path(folder)
    summary = read_summary(folder)
    if summary is None or summary["command"] != "sweep":
        read_manifest(folder, "sweep")  # says what the folder holds instead
        raise InputError(f"the sweep in {folder} has no results yet. The same `attnkern sweep` command resumes it.")
    return SweepResult(folder, summary)


def finished(task: OpenTask, cell: GridCell) -> Json | None:
    """The student's summary, if it has been scored as the study asks."""
    with contextlib.suppress(InputError):
        summary = read_summary(task.student(cell))
        test = summary and summary["test"]
        if test and test["decoding"] == task.test.decoding and not (task.student(cell) / FAILURE).exists():
            task.test.read(task.student(cell), test)  # raises if they are lost or changed
            return summary
    return None


def is_intact(folder: Path) -> bool:
    """Whether a finished student still has the files that it wrote. This reads them all."""
    try:
        check_student(Run(folder, read_manifest(folder)))
    except InputError:
        return False
    return True


def record(folder: Path, study: Study, task: OpenTask, last: bool = False) -> Json:
    """Bring one task's part of the summary up to date.

    The entropies take long, and the ranking changes with each student, so only the `last` call computes and tests them.
    """
    bits = task.entropies() if last else None
    with taking_turns(folder):
        entries, name = _stored(folder), task.task.name
        if bits is None:
            bits = entries.get(name, {}).get("entropy", {})
        entries[name] = {**_entry(study, task), "entropy": bits}
        if last:
            entries[name]["comparisons"] = _comparisons(study, task, entries[name])
        return _write(folder, study, entries)


def record_failure(folder: Path, study: Study, task: Task, error: str) -> Json:
    """For a task that could not be opened. What its students scored before stays."""
    with taking_turns(folder):
        entries = _stored(folder)
        for cell in entries.setdefault(task.name, _untouched(study, task))["cells"]:
            if cell["status"] != "done":
                cell.update(status="failed", error=error)
        return _write(folder, study, entries)


def _write(folder: Path, study: Study, entries: dict[str, Json]) -> Json:
    summary = {
        "format_version": FORMAT_VERSION,
        "command": "sweep",
        "title": study.title,
        "versions": versions(),
        "tasks": [entries.get(task.name) or _untouched(study, task) for task in study.tasks],
    }
    write_json(folder / SUMMARY, summary)
    return summary


def _stored(folder: Path) -> dict[str, Json]:
    try:
        return {task["name"]: task for task in (read_summary(folder) or {})["tasks"]}
    except (InputError, LookupError, TypeError):
        return {}  # all of it can be made again from the students' folders


def _untouched(study: Study, task: Task) -> Json:
    pending = {"status": "pending", "error": None, **dict.fromkeys(_OUTCOME)}
    return {
        **{name: getattr(task, name) for name in ("name", "teacher", "source_lang", "target_lang")},
        "size": study.size,
        "head_count": study.shape.heads,
        "pairs": dict.fromkeys(task.texts, 0),
        "skipped_test_lines": 0,
        "decoding": decoding_name(study.beams),
        "signatures": {},
        "entropy": {},
        "flagged": {},
        "cells": [
            {
                "name": cell.name,
                **cell.labels,
                "seed": cell.seed,
                "uses_reference": uses_reference(cell.guidance.method),
                **pending,
            }
            for cell in study.cells
        ],
    }


def _comparisons(study: Study, task: OpenTask, entry: Json) -> list[Json]:
    """The paired bootstrap of each student against the one that has its seed and the next method in the ranking."""
    cells, found = {cell.name: cell for cell in study.cells}, []
    for higher, lower in report.neighbours(entry):
        if summary := finished(task, cells[higher]):
            translations = task.student(cells[higher]) / summary["test"]["translations"]
            paired = task.test.against(translations, task.test.translations_of(task.student(cells[lower])))
            found.append({"cells": [higher, lower], "bleu_p": paired["bleu_p"], "chrf_p": paired["chrf_p"]})
    return found


def _entry(study: Study, task: OpenTask) -> Json:
    entry = _untouched(study, task.task)
    entry["pairs"] = {name: len(split.examples) for name, split in task.splits.items()}
    entry["skipped_test_lines"] = task.splits["test"].skipped.total()
    summaries = [finished(task, cell) for cell in study.cells]
    baselines = {
        cell.seed: task.test.translations_of(task.student(cell))
        for cell, summary in zip(study.cells, summaries, strict=True)
        if summary and cell.guidance.method == BASELINE
    }
    for cell, summary, row in zip(study.cells, summaries, entry["cells"], strict=True):
        folder = task.student(cell)
        if summary is None:
            if (folder / FAILURE).exists():
                row.update(status="failed", error=(folder / FAILURE).read_text(encoding="utf-8").split("\n")[0])
            continue
        test = summary["test"]
        row.update(status="done", bleu=test["bleu"], chrf=test["chrf"], epochs=len(summary["epochs"]))
        row.update(cut=test["cut"], precision="+".join(sorted({x["precision"] for x in summary["environments"]})))
        entry["signatures"] |= test["signatures"]
        if (method := cell.guidance.method) not in (BASELINE, *DRAWN, *entry["flagged"]):
            entry["flagged"][method] = task.flagged(method)
        if cell.seed in baselines and cell.guidance.method != BASELINE:
            paired = task.test.against(folder / test["translations"], baselines[cell.seed])
            row.update({name: paired[name] for name in ("bleu_p", "chrf_p", "bleu_interval")})
            entry["signatures"]["paired"] = paired["signature"]
    return entry
