"""Tells what a folder holds, and writes its report."""

import os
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

_NO_REPORT = {
    "attribute": "a store of maps, which has no report. Open it with attnkern.attribution.open_maps, or train students "
    "on it with `attnkern sweep`.",
    "train": f"one run of `attnkern train`, which has no page; see its {SUMMARY}. `attnkern sweep` trains students "
    "beside their baseline and writes a report, and `attnkern probe --model` reports on a model.",
}


def report(folder: str | os.PathLike[str]) -> Path:
    """Write the page and the tables of a probe or a sweep again, from its stored files alone.

    Args:
        folder: the folder of a finished `attnkern probe`, or of `attnkern sweep`.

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
        raise InputError(f"{folder} {found}. Give the folder that `attnkern probe` or `attnkern sweep` wrote.")
    if (command := known["command"].split(" ")[0]) not in ("probe", "sweep"):
        other = f"a run of `attnkern {command}`, which has no report."
        raise InputError(f"{folder} holds {_NO_REPORT.get(command, other)}")
    try:
        return for_probe(folder, manifest, summary) if command == "probe" else _sweep(folder, summary)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, FileNotFoundError) as error:
        raise InputError(f"{folder} is damaged: reading it gave {type(error).__name__}: {error}.") from error


def for_probe(folder: Path, manifest: Json | None, summary: Json | None) -> Path:
    from attnkern.report import for_probe

    if manifest is None:
        raise InputError(f"{folder} is damaged: it has lost its {MANIFEST}.")
    done, total = manifest["progress"].get("lines", 0), manifest["progress"].get("total")
    # A run that recorded no total is known to be finished by its summary, which is written last.
    finished = summary is not None if total is None else done >= total
    if not finished:
        share = f"{done:,} lines" if total is None else f"{done:,} of {total:,} lines"
        raise InputError(
            f"the probe in {folder} is not finished: {share} are done. The same `attnkern probe` command resumes it."
        )
    with holding(folder, ".lock", timeout=0):
        fresh = for_probe.read(folder, manifest)
        page = for_probe.write(folder, fresh)
        if summary is None:
            write_json(folder / SUMMARY, fresh)
    return page


def _sweep(folder: Path, summary: Json | None) -> Path:
    from attnkern.report import for_sweep

    if summary is None:
        raise InputError(f"the sweep in {folder} has no results yet. The same `attnkern sweep` command resumes it.")
    with taking_turns(folder):  # a running sweep writes the same files
        return for_sweep.write(folder)
