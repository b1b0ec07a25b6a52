"""One shard of the store: the maps of consecutive input lines, as a safetensors file (see docs/formats.md)."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from attnkern._core.errors import InputError
from attnkern._studies.checksums import digest
from attnkern._studies.runs import FORMAT_VERSION, Json
from attnkern._studies.tensor_files import matches_checksum, with_checksum
from attnkern._studies.tokens import Pair
from attnkern.attribution._guards import FLAGS, Reduced

PATTERN = "shard-*.safetensors"


def shard_path(folder: Path, index: int) -> Path:
    return folder / PATTERN.replace("*", f"{index:06d}")


def shard_count(settings: Json) -> int:
    return -(-settings["lines"] // settings["shard_size"])


def _identity(settings: Json, index: int) -> dict[str, str]:
    """Tells the shard from one of another run, or from another place in this one."""
    return {"format_version": str(FORMAT_VERSION), "run": digest(settings), "shard": str(index)}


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
    metadata = {**_identity(settings, index), "notes": json.dumps(notes, sort_keys=True)}
    return safetensors.torch.save(tensors, with_checksum(tensors, metadata))


@contextlib.contextmanager
def opened(folder: Path, settings: Json, index: int, verify: bool = False) -> Iterator[Any]:
    """`verify` reads the whole shard, to look for damage."""
    path = shard_path(folder, index)
    remedy = "Run the same `attnkern attribute` command again to compute it."
    try:
        with safetensors.safe_open(path, "pt") as file:
            if not _identity(settings, index).items() <= (file.metadata() or {}).items():
                raise InputError(f"{path} belongs to another run. {remedy}")
            if verify and not _is_intact(file, settings["methods"]):
                raise InputError(f"{path} is damaged. {remedy}")
            yield file
    except FileNotFoundError:
        raise InputError(f"{path} is missing. {remedy}") from None
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged. {remedy}") from error


def is_whole(folder: Path, settings: Json, index: int) -> bool:
    try:
        with opened(folder, settings, index, verify=True):
            return True
    except (ValueError, KeyError):
        return False


def _is_intact(file: Any, methods: Sequence[str]) -> bool:
    if (verdict := matches_checksum(file)) is not None:
        return verdict
    # Without a checksum, a block of zeros still shows: in the index, in a source, or as rows that were not flagged.
    _, widths, heights = file.get_tensor("index").long().T
    if (widths < 1).any() or (heights < 1).any() or _count_zeroed(file.get_tensor("source_ids"), widths) != 0:
        return False
    flagged, rows = json.loads(file.metadata()["notes"])["flagged"], widths.repeat_interleave(heights)
    constant = {method: flagged[method].get("constant", {"rows": 0})["rows"] for method in methods}
    return all(_count_zeroed(file.get_tensor(f"maps.{method}"), rows) <= constant[method] for method in methods)


def _count_zeroed(values: Tensor, lengths: Tensor) -> float:
    """How many of the consecutive parts hold only zeros. Infinite if the parts do not add up to `values`."""
    if lengths.sum() != len(values):
        return math.inf
    nonzero_so_far = (values != 0).cumsum(0)[lengths.cumsum(0) - 1]
    return int((nonzero_so_far.diff(prepend=lengths.new_zeros(1)) == 0).sum())


def read_notes(folder: Path, settings: Json, index: int) -> Json | None:
    """The shard's counts, or None if it has still to be computed."""
    try:
        with opened(folder, settings, index) as file:
            return json.loads(file.metadata()["notes"])
    except (ValueError, KeyError):
        return None
