"""One shard of the store: the maps of consecutive input lines, as a safetensors file (see docs/formats.md)."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from attnkern._errors import InputError
from attnkern._runs import FORMAT_VERSION, Json
from attnkern.attribution._guards import FLAGS, Reduced
from attnkern.attribution._tokens import Pair

PATTERN = "shard-*.safetensors"


def shard_path(folder: Path, index: int) -> Path:
    return folder / PATTERN.replace("*", f"{index:06d}")


def shard_count(settings: Json) -> int:
    return -(-settings["lines"] // settings["shard_size"])


def _identity(settings: Json, index: int) -> dict[str, str]:
    """Tells the shard from one of another run, or from another place in this one."""
    run = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return {"format_version": str(FORMAT_VERSION), "run": run, "shard": str(index)}


def pack(
    settings: Json, index: int, pairs: Sequence[Pair], maps: Mapping[tuple[int, str], Reduced], notes: Json
) -> bytes:
    """The file's bytes. `maps` is keyed by line and method."""
    sources = [[pair.source[column] for column in pair.columns] for pair in pairs]
    entries = [(pair.line, len(source), len(pair.target)) for pair, source in zip(pairs, sources, strict=True)]
    tensors = {
        "index": torch.tensor(entries, dtype=torch.int32).reshape(-1, 3),
        "source_ids": torch.tensor([token for source in sources for token in source], dtype=torch.int32),
        "target_ids": torch.tensor([token for pair in pairs for token in pair.target], dtype=torch.int32),
    }
    flagged = {}
    for method in settings["methods"]:
        found = [maps[pair.line, method] for pair in pairs]
        bits = [sum(1 << FLAGS.index(name) for name in one.flagged) for one in found]
        tensors[f"maps.{method}"] = torch.cat([torch.empty(0, dtype=torch.float32), *(x.map.flatten() for x in found)])
        tensors[f"flags.{method}"] = torch.tensor(bits, dtype=torch.uint8)
        counts = {name: [one.flagged[name] for one in found if name in one.flagged] for name in FLAGS}
        flagged[method] = {name: {"maps": len(rows), "rows": sum(rows)} for name, rows in counts.items() if rows}
    notes = {"pairs": len(pairs), "rows": len(tensors["target_ids"]), "flagged": flagged, **notes}
    return safetensors.torch.save(tensors, {**_identity(settings, index), "notes": json.dumps(notes, sort_keys=True)})


@contextlib.contextmanager
def opened(folder: Path, settings: Json, index: int) -> Iterator[Any]:
    path = shard_path(folder, index)
    remedy = "Run the same `attnkern attribute` command again to compute it."
    try:
        with safetensors.safe_open(path, "pt") as file:
            if not _identity(settings, index).items() <= (file.metadata() or {}).items():
                raise InputError(f"{path} belongs to another run. {remedy}")
            yield file
    except FileNotFoundError:
        raise InputError(f"{path} is missing. {remedy}") from None
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged. {remedy}") from error


def read_notes(folder: Path, settings: Json, index: int) -> Json | None:
    """The shard's counts, or None if it has still to be computed."""
    try:
        with opened(folder, settings, index) as file:
            return json.loads(file.metadata()["notes"])
    except (ValueError, KeyError):
        return None
