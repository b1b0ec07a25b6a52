"""A run's folder: one writer at a time, resumable after a kill, and never mixed with another run."""

import contextlib
import json
import os
import platform
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock

import attnkern
from attnkern._errors import InputError

FORMAT_VERSION = 1
MANIFEST = "run.json"
SUMMARY = "summary.json"
SKIPPED = "skipped.jsonl"
_FIELDS = {"command": str, "inputs": dict, "settings": dict, "environments": list, "progress": dict, "logs": dict}

Json = dict[str, Any]


def versions() -> dict[str, str]:
    found = {"attnkern": attnkern.__version__, "python": platform.python_version()}
    for name in ("torch", "transformers", "triton"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which then becomes `path`. A reader, or a kill, sees the old file or the new one."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()  # on a full disk, its room is needed
        raise


def write_bytes(path: Path, content: bytes | Iterable[bytes]) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        file.writelines([content] if isinstance(content, bytes) else content)


def write_text(path: Path, text: str | Iterable[str]) -> None:
    parts = [text] if isinstance(text, str) else text
    write_bytes(path, (part.encode(errors="backslashreplace") for part in parts))


def write_json(path: Path, content: Json) -> None:
    write_text(path, json.dumps(content, ensure_ascii=False, indent=2) + "\n")


def read_manifest(folder: Path, command: str | None = None, remedy: str | None = None) -> Json:
    """The sound `run.json` of a run, which must be of `command` if that is given. `remedy` ends a refusal."""
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
        sound = all(isinstance(manifest.get(name), kind) for name, kind in _FIELDS.items())
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{folder} holds no {MANIFEST}. Give the folder that a command wrote with --out.") from None
    except (ValueError, KeyError, TypeError):
        newer = sound = False
    if newer:
        raise InputError(f"{folder} was written by a newer attnkern. Upgrade attnkern to use it.")
    if not sound:
        remedy = remedy or "Restore it, or run its command again with --overwrite."
        raise InputError(f"{path} is damaged, or is not attnkern's. {remedy}")
    if command is not None and manifest["command"] != command:
        remedy = remedy or f"Give a folder that `attnkern {command}` wrote."
        raise InputError(f"{folder} holds a run of `attnkern {manifest['command']}`. {remedy}")
    return manifest


def read_summary(folder: Path) -> Json | None:
    """None if the run has written none."""
    path = folder / SUMMARY
    try:
        summary = json.loads(path.read_bytes())
        newer = summary["format_version"] > FORMAT_VERSION
        sound = isinstance(summary.get("command"), str)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError):
        newer = sound = False
    if newer:
        raise InputError(f"{folder} was written by a newer attnkern. Upgrade attnkern to use it.")
    if not sound:
        raise InputError(f"{path} is damaged, or is not attnkern's. Delete it, and run its command again.")
    return summary


def read_log(path: Path) -> Iterator[Json]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                yield json.loads(line)
            except ValueError:
                raise InputError(f"{path}, line {number} is damaged. Pass --overwrite to start again.") from None


class Run:
    """An open run. Its logs are JSON Lines files that only grow, and the manifest says how much of each is final."""

    def __init__(self, folder: Path, manifest: Json) -> None:
        self.folder = folder
        self.manifest = manifest

    @property
    def progress(self) -> Json:
        """What the last `commit` was given; empty in a new run."""
        return self.manifest["progress"]

    def commit(self, records: Mapping[str, Iterable[Json]], progress: Json, environment: Json) -> None:
        """Append to the logs and move the progress on, as one step. `environment` is what computed the records."""
        for name, entries in records.items():
            with (self.folder / name).open("ab") as file:
                for entry in entries:
                    file.write(_one_line(entry).encode())
                file.flush()
                os.fsync(file.fileno())
                self.manifest["logs"][name] = file.tell()
        self.manifest["progress"] = progress
        if environment not in self.manifest["environments"]:
            self.manifest["environments"].append(environment)
        write_json(self.folder / MANIFEST, self.manifest)


@contextlib.contextmanager
def holding(folder: Path, name: str, timeout: float = -1) -> Iterator[None]:
    """Create `folder` and hold the lock of this name in it. A timeout of -1 waits for ever."""
    lock = filelock.FileLock(folder / name, timeout=timeout)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"another process is writing to {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Choose another --out.") from error
    try:
        yield
    finally:
        lock.release()


def taking_turns(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Waits until no other process is changing the files in `folder` that all share."""
    return holding(folder, ".ranks.lock")


@contextlib.contextmanager
def open_run(
    folder: Path,
    command: str,
    settings: Json,
    *,
    inputs: Json,
    logs: Sequence[str],
    outputs: Sequence[str],
    overwrite: bool = False,
) -> Iterator[Run]:
    """Start a run in `folder`, or take up the same one where it stopped.

    Args:
        settings: everything that decides the results. A run with other settings is a different run.
        inputs: the names under which the inputs were given. They are recorded and not compared.
        logs: the files that `Run.commit` appends to.
        outputs: the other files that the run will write. No file beside these and the logs is ever touched.
        overwrite: discard whatever run is there.
    """
    with holding(folder, ".lock", timeout=0):
        settings = json.loads(json.dumps(settings))  # tuples become the lists that they are read back as
        if (folder / MANIFEST).exists() and not overwrite:
            manifest = _resume(folder, command, settings, logs)
        else:
            _clear(folder, [MANIFEST, *logs, *outputs], overwrite)
            manifest = {
                "format_version": FORMAT_VERSION,
                "command": command,
                "inputs": inputs,
                "settings": settings,
                "environments": [],
                "progress": {},
                "logs": dict.fromkeys(logs, 0),
            }
            write_json(folder / MANIFEST, manifest)
        for name in logs:
            _keep_committed(folder / name, manifest["logs"][name])
        yield Run(folder, manifest)


def _one_line(entry: Json) -> str:
    text = json.dumps(entry, ensure_ascii=False, separators=(",", ":"))
    for mark in "\x85\u2028\u2029":  # legal in JSON, but str.splitlines() would cut the record there
        text = text.replace(mark, f"\\u{ord(mark):04x}")
    return text + "\n"


def _clear(folder: Path, names: Sequence[str], overwrite: bool) -> None:
    present = [name for name in names if (folder / name).exists()]
    if present and not overwrite:
        raise InputError(f"{folder} already holds {', '.join(present)}. Choose another --out, or pass --overwrite.")
    for name in present:
        (folder / name).unlink()


def _resume(folder: Path, command: str, settings: Json, logs: Sequence[str]) -> Json:
    remedy = "Choose another --out, or pass --overwrite to discard it."
    manifest = read_manifest(folder, command, remedy)
    if not all(isinstance(manifest["logs"].get(name), int) for name in logs):
        raise InputError(f"{folder / MANIFEST} is damaged. {remedy}")
    stored = manifest["settings"]
    if changed := [name for name in {**settings, **stored} if stored.get(name) != settings.get(name)]:
        raise InputError(f"{folder} holds a different run: it differs in {', '.join(changed)}. {remedy}")
    return manifest


def _keep_committed(path: Path, size: int) -> None:
    """Drop what a killed process wrote after its last commit."""
    if (path.stat().st_size if path.exists() else 0) < size:
        raise InputError(f"{path} has lost results that were written to it. Pass --overwrite to start again.")
    with path.open("ab") as file:
        file.truncate(size)
