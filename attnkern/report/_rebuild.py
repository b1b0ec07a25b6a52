"""Tells what a folder holds, and writes its report."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from pathlib import Path

from attnkern._core.errors import InputError
from attnkern._studies.runs import (
    MANIFEST,
    SUMMARY,
    Json,
    holding,
    read_manifest,
    read_summary,
    taking_turns,
    write_json,
)

# The module that reports on each command's run. One is imported only when it is needed: a store's loads torch.
_WRITERS = {"probe": "for_probe", "sweep": "for_sweep", "attribute": "for_store", "train": "for_training"}


def report(folder: str | os.PathLike[str]) -> Path:
    """Write a run's page, tables and figures, from its stored files alone.

    Args:
        folder: the folder of a finished `attnkern probe`, `attribute` or `train`, or of `attnkern sweep`.

    Returns:
        The path of `report.html`.

    Raises:
        ValueError: if the folder holds something else, or a run that is unfinished, damaged or of a newer format.
    """
    folder = Path(folder)
    manifest = read_manifest(folder) if (folder / MANIFEST).is_file() else None
    summary = read_summary(folder)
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


@contextlib.contextmanager
def refusing_damage(folder: Path) -> Iterator[None]:
    """Turns what a stored file with a missing or misshapen field would raise into one line."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, FileNotFoundError) as error:
        raise InputError(f"{folder} is damaged: reading it gave {type(error).__name__}: {error}.") from error


def check_probe_finished(folder: Path, manifest: Json, summary: Json | None) -> None:
    done, total = manifest["progress"].get("lines", 0), manifest["progress"].get("total")
    # A run that recorded no total is known to be finished by its summary, which is written last.
    finished = summary is not None if total is None else done >= total
    if not finished:
        share = f"{done:,} lines" if total is None else f"{done:,} of {total:,} lines"
        raise InputError(
            f"the probe in {folder} is not finished: {share} are done. The same `attnkern probe` command resumes it."
        )


def _probe(folder: Path, manifest: Json | None, summary: Json | None) -> Path:
    from attnkern.report import for_probe

    if manifest is None:
        raise InputError(f"{folder} is damaged: it has lost its {MANIFEST}.")
    check_probe_finished(folder, manifest, summary)
    with holding(folder, ".lock", timeout=0):
        fresh = for_probe.read(folder, manifest)
        page = for_probe.write(folder, fresh)
        if summary is None:
            write_json(folder / SUMMARY, fresh)
    return page
