"""A run's folder: one writer at a time, resumable after a kill, and never mixed with another run."""

import contextlib
import json
import math
import os
import platform
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock

from attnkern._core.errors import InputError, check_format
from attnkern._core.version import VERSION
from attnkern._runs.checksums import file_checksum

FORMAT_VERSION = 1
MANIFEST = "run.json"
SUMMARY = "summary.json"
REPORT = "report.html"
SKIPPED = "skipped.jsonl"
SAMPLE_OUTPUT = "sample_output"  # the one extra setting that rounding may move
_FIELDS = {"command": str, "inputs": dict, "settings": dict, "environments": list, "progress": dict, "logs": dict}

Json = dict[str, Any]


def versions() -> dict[str, str]:
    found = {"attnkern": VERSION, "python": platform.python_version()}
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
        check_format(manifest["format_version"], FORMAT_VERSION, folder)
        sound = all(isinstance(manifest.get(name), kind) for name, kind in _FIELDS.items())
        sound &= all(isinstance(manifest.get(name, {}), dict) for name in ("extra_settings", "checksums"))
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{folder} holds no {MANIFEST}. Give the folder that a command wrote.") from None
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        sound = False
    if not sound:
        remedy = remedy or "Restore it, or run its command again with `overwrite`."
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
        check_format(summary["format_version"], FORMAT_VERSION, folder)
        sound = isinstance(summary.get("command"), str)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        sound = False
    if not sound:
        raise InputError(f"{path} is damaged, or is not attnkern's. Delete it, and run its command again.")
    return summary


@contextlib.contextmanager
def refusing_damage(folder: Path) -> Iterator[None]:
    """Turns what a stored file with a missing or misshapen field would raise into one line."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, FileNotFoundError) as error:
        raise InputError(f"{folder} is damaged: reading it gave {type(error).__name__}: {error}.") from error


def read_log(path: Path, size: int | None = None) -> Iterator[Json]:
    """The records, or those in the first `size` bytes, which must end with one."""
    with path.open("rb") as file:
        for number, line in enumerate(file if size != 0 else (), 1):
            if size is not None and file.tell() > size:
                raise _changed(path)
            try:
                yield json.loads(line)
            except ValueError:
                raise InputError(f"{path}, line {number} is damaged. Pass `overwrite` to start again.") from None
            if size is not None and file.tell() == size:
                return


def check_records(folder: Path, manifest: Json, name: str) -> None:
    """Refuse a finished log whose records are not those that were written. Their spacing may have changed."""
    path, stored = folder / name, manifest.get("checksums", {}).get(name)
    if stored is None or stored == file_checksum(path):
        return
    checksum = 0
    for entry in read_log(path):
        checksum = zlib.crc32(_one_line(entry), checksum)
    if checksum != stored:
        raise _changed(path)


def extra_differences(first: Json, second: Json) -> list[str]:
    """The names of the extra settings that both have, and that differ."""
    shared = [name for name in first if name in second and first[name] != second[name]]
    return [name for name in shared if name != SAMPLE_OUTPUT or not _are_close(first[name], second[name])]


class Run:
    """An open run. Its logs are JSON Lines files that only grow, and the manifest says how much of each is final."""

    def __init__(self, folder: Path, manifest: Json, extra_settings: Json | None = None) -> None:
        self.folder = folder
        self.manifest = manifest
        self._extra_settings = extra_settings or {}

    @property
    def progress(self) -> Json:
        """What the last `commit` was given; empty in a new run."""
        return self.manifest["progress"]

    def commit(self, records: Mapping[str, Iterable[Json]], progress: Json, environment: Json) -> None:
        """Append to the logs and move the progress on, as one step. `environment` is what computed the records."""
        checksums = {name: self._committed_checksum(name) for name in records}
        for name, entries in records.items():
            with (self.folder / name).open("rb+") as file:
                file.seek(file.truncate(self.manifest["logs"][name]))  # drops what a killed process left uncommitted
                for line in map(_one_line, entries):
                    file.write(line)
                    checksums[name] = zlib.crc32(line, checksums[name])
                file.flush()
                os.fsync(file.fileno())
                self.manifest["logs"][name] = file.tell()
        self.manifest.setdefault("checksums", {}).update(checksums)
        self.manifest["progress"] = progress
        if environment not in self.manifest["environments"]:
            self.manifest["environments"].append(environment)
        self.save()

    def seal(self, names: Iterable[str]) -> None:
        """Record the checksums of finished files, for `check_outputs`."""
        self.manifest["checksums"] = {name: file_checksum(self.folder / name) for name in names}
        self.save()

    def check_outputs(self, needed: Sequence[str], remedy: str) -> None:
        """Refuse a finished run that lacks a `needed` file, or whose sealed files are not as it left them."""
        checksums = self.manifest.get("checksums", {})
        for name in dict.fromkeys([*needed, *checksums]):
            if not (path := self.folder / name).is_file():
                raise InputError(f"{path} is missing. {remedy}")
            if name in checksums and file_checksum(path) != checksums[name]:
                raise InputError(f"{path} is damaged, or has been changed. {remedy}")

    def save(self) -> None:
        """A run that was stored without some extra settings takes them on here, and is held to them from now on."""
        self.manifest["extra_settings"] = {**self._extra_settings, **self.manifest.get("extra_settings", {})}
        write_json(self.folder / MANIFEST, self.manifest)

    def check_log(self, name: str) -> int:
        """Refuse a log whose committed bytes have changed. Returns their checksum."""
        found = file_checksum(self.folder / name, self.manifest["logs"][name])
        if found != self.manifest.get("checksums", {}).get(name, found):
            raise _changed(self.folder / name)
        return found

    def _committed_checksum(self, name: str) -> int:
        """The log is read only if some of it is about to be dropped, or if it has no checksum yet."""
        stored = self.manifest.get("checksums", {}).get(name)
        grown = (self.folder / name).stat().st_size > self.manifest["logs"][name]
        return self.check_log(name) if grown or stored is None else stored


@contextlib.contextmanager
def holding(folder: Path, name: str, timeout: float = -1) -> Iterator[None]:
    """Create `folder` and hold the lock of this name in it. A timeout of -1 waits for ever."""
    lock = filelock.FileLock(folder / name, timeout=timeout)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"another process is writing to {folder}. Wait for it, or choose another `out`.") from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Choose another `out`.") from error
    try:
        yield
    finally:
        lock.release()


def check_idle(folder: Path, pattern: str) -> None:
    """Refuse `folder` if another process holds one of the locks that match."""
    for path in folder.glob(pattern):
        with holding(folder, path.name, timeout=0):
            pass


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
    extra_settings: Json | None = None,
    overwrite: bool = False,
) -> Iterator[Run]:
    """Start a run in `folder`, or take up the same one where it stopped, which changes none of its files.

    Args:
        settings: everything that decides the results. A run with other settings is a different run.
        inputs: the names under which the inputs were given. They are recorded and not compared.
        logs: the files that `Run.commit` appends to.
        outputs: the other files that the run will write. No file beside these and the logs is ever touched.
        extra_settings: more that decides the results, which an older run may lack. They are compared where it has them.
        overwrite: discard whatever run is there.
    """
    with holding(folder, ".lock", timeout=0):
        # Tuples become the lists that they are read back as.
        settings, extra = json.loads(json.dumps([settings, extra_settings or {}]))
        if (folder / MANIFEST).exists() and not overwrite:
            manifest = _resume(folder, command, settings, extra, logs)
        else:
            _clear(folder, [MANIFEST, *logs, *outputs], overwrite)
            manifest = {
                "format_version": FORMAT_VERSION,
                "command": command,
                "inputs": inputs,
                "settings": settings,
                "extra_settings": extra,
                "environments": [],
                "progress": {},
                "logs": dict.fromkeys(logs, 0),
            }
            write_json(folder / MANIFEST, manifest)
        for name in logs:
            if not (folder / name).exists():
                (folder / name).touch()
        yield Run(folder, manifest, extra)


def _one_line(entry: Json) -> bytes:
    text = json.dumps(entry, ensure_ascii=False, separators=(",", ":"))
    for mark in "\x85\u2028\u2029":  # legal in JSON, but str.splitlines() would cut the record there
        text = text.replace(mark, f"\\u{ord(mark):04x}")
    return f"{text}\n".encode()


def _clear(folder: Path, names: Sequence[str], overwrite: bool) -> None:
    present = [name for name in names if (folder / name).exists()]
    if present and not overwrite:
        raise InputError(f"{folder} already holds {', '.join(present)}. Choose another `out`, or pass `overwrite`.")
    for name in present:
        (folder / name).unlink()


def _resume(folder: Path, command: str, settings: Json, extra: Json, logs: Sequence[str]) -> Json:
    remedy = "Choose another `out`, or pass `overwrite` to discard it."
    manifest = read_manifest(folder, command, remedy)
    if not all(isinstance(manifest["logs"].get(name), int) for name in logs):
        raise InputError(f"{folder / MANIFEST} is damaged. {remedy}")
    stored = manifest["settings"]
    changed = [name for name in {**settings, **stored} if stored.get(name) != settings.get(name)]
    if changed := changed or extra_differences(extra, manifest.get("extra_settings", {})):
        raise InputError(f"{folder} holds a different run: it differs in {', '.join(changed)}. {remedy}")
    for name in logs:
        path = folder / name
        if (path.stat().st_size if path.exists() else 0) < manifest["logs"][name]:
            raise InputError(f"{path} has lost results that were written to it. Pass `overwrite` to start again.")
    return manifest


def _are_close(first: Sequence[float | None], second: Sequence[float | None]) -> bool:
    """Of log-probabilities, which float32 rounding moves by about 1e-5. None stands for one that is not finite."""
    pairs = zip(first, second, strict=False)
    return all(a == b if a is None or b is None else math.isclose(a, b, rel_tol=1e-3, abs_tol=0.01) for a, b in pairs)


def _changed(path: Path) -> InputError:
    return InputError(f"{path} is damaged, or has been changed. Restore it, or run its command with `overwrite`.")
