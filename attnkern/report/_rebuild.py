"""Tells what a folder holds, and writes its report."""

import importlib
import os
from pathlib import Path

from attnkern._core.errors import InputError
from attnkern._runs.runs import (
    MANIFEST,
    SUMMARY,
    Json,
    holding,
    read_manifest,
    read_summary,
    refusing_damage,
    taking_turns,
    write_json,
)

# The module that reports on each command's run. One is imported only when it is needed: a store's loads torch.
_WRITERS = {"probe": "for_probe", "sweep": "for_sweep", "attribute": "for_store", "train": "for_training"}


def report(folder: str | os.PathLike[str]) -> Path:
    """Write a run's page, tables and figures, from its stored files alone.

    Args:
        folder: the folder of a finished `attnkern probe`, `attribute` or `train`, or of `attnkern sweep`. That of a
            sweep's task gives the sweep's report.

    Returns:
        The path of `report.html`.

    Raises:
        ValueError: if the folder holds something else, or a run that is unfinished, damaged or of a newer format.
    """
    folder = Path(folder)
    manifest = read_manifest(folder) if (folder / MANIFEST).is_file() else None
    summary = read_summary(folder)
    if summary is None and manifest and manifest["command"] == "sweep" and "teacher" in manifest["inputs"]:
        return report(_sweep_of(folder))
    if (known := manifest or summary) is None:
        found = "holds no run" if folder.is_dir() else "is not a folder"
        raise InputError(f"{folder} {found}. Give the folder that a command of attnkern wrote.")
    if (command := known["command"].split(" ")[0]) not in _WRITERS:
        raise InputError(f"{folder} holds a run of `attnkern {command}`, which has no report.")
    with refusing_damage(folder):
        if command == "probe":
            return _probe(folder, manifest, summary)
        if summary is None:
            state = (
                f"sweep in {folder} has no results yet" if command == "sweep" else f"run in {folder} is not finished"
            )
            raise InputError(f"the {state}. The same `attnkern {command}` command resumes it.")
        with taking_turns(folder):  # a running sweep writes the same files
            return importlib.import_module(f"attnkern.report.{_WRITERS[command]}").write(folder, read_summary(folder))


def _sweep_of(task: Path) -> Path:
    """A task's results are in the summary of its sweep, one folder up."""
    folder = task.resolve().parent
    if not any((folder / name).is_file() for name in (MANIFEST, SUMMARY)):
        raise InputError(f"{task} is one task of a sweep, whose folder has the results. Give that folder.")
    return folder


def _probe(folder: Path, manifest: Json | None, summary: Json | None) -> Path:
    from attnkern.report import for_probe

    if manifest is None:
        raise InputError(f"{folder} is damaged: it has lost its {MANIFEST}.")
    for_probe.check_finished(folder, manifest, summary)
    with holding(folder, ".lock", timeout=0):
        fresh = for_probe.read(folder, manifest)
        page = for_probe.write(folder, fresh)
        if summary is None:
            write_json(folder / SUMMARY, fresh)
    return page
