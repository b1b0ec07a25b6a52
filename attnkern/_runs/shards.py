"""Reading a shard of a store: the maps of consecutive input lines, as a safetensors file (see docs/formats.md)."""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from attnkern._core.errors import InputError
from attnkern._runs.checksums import digest
from attnkern._runs.runs import FORMAT_VERSION, SUMMARY, Json
from attnkern._runs.stores import ATTRIBUTE_AGAIN
from attnkern._runs.tensor_files import matches_checksum

PATTERN = "shard-*.safetensors"
FLAGS = ("noise", "constant", "unconverged", "saturated", "cut", "truncated")  # in the order of their stored bits


class StoredPair(NamedTuple):
    line: int
    source_ids: list[int]
    target_ids: list[int]
    maps: dict[str, Tensor]  # by method, [target, source]
    flags: dict[str, tuple[str, ...]]


def shard_path(folder: Path, index: int) -> Path:
    return folder / PATTERN.replace("*", f"{index:06d}")


def shard_count(settings: Json) -> int:
    return -(-settings["lines"] // settings["shard_size"])


def identity(settings: Json, index: int) -> dict[str, str]:
    """Tells the shard from one of another run, or from another place in this one."""
    return {"format_version": str(FORMAT_VERSION), "run": digest(settings), "shard": str(index)}


@contextlib.contextmanager
def opened(folder: Path, settings: Json, index: int, verify: bool = False) -> Iterator[Any]:
    """`verify` reads the whole shard, to look for damage."""
    path = shard_path(folder, index)
    remedy = "Run the same `attnkern attribute` command again to compute it."
    try:
        with safetensors.safe_open(path, "pt") as file:
            if not identity(settings, index).items() <= (file.metadata() or {}).items():
                raise InputError(f"{path} belongs to another run. {remedy}")
            if verify and not _is_intact(file, settings["methods"]):
                raise InputError(f"{path} is damaged. {remedy}")
            yield file
    except FileNotFoundError:
        raise InputError(f"{path} is missing. {remedy}") from None
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged. {remedy}") from error


def read_pairs(
    folder: Path, summary: Json, index: int, rows: Sequence[int], methods: Sequence[str], verify: bool = True
) -> list[StoredPair]:
    """Some of a shard's pairs, by their places in it."""
    with opened(folder, summary["settings"], index, verify) as file:
        lines, widths, heights = file.get_tensor("index").long().T
        if len(lines) != summary["shards"][index]:
            raise InputError(f"{folder / SUMMARY} is damaged. {ATTRIBUTE_AGAIN}")
        sizes = torch.stack([widths, heights, widths * heights], 1)
        places = torch.cat([lines[:, None], sizes, sizes.cumsum(0) - sizes], 1)
        return [_read_pair(file, shard_path(folder, index), methods, row, places[row].tolist()) for row in rows]


def _read_pair(file: Any, path: Path, methods: Sequence[str], row: int, place: list[int]) -> StoredPair:
    def part(name: str, first: int, count: int) -> Tensor:
        return file.get_slice(name)[first : first + count]

    line, width, height, size, first_source, first_target, first_cell = place
    maps, flags = {}, {}
    for method in methods:
        cells = part(f"maps.{method}", first_cell, size)
        if len(cells) != size or not cells.isfinite().all():
            raise InputError(f"{path} is damaged. Delete it, and run the same `attnkern attribute` command again.")
        maps[method] = cells.view(height, width).clone()  # a view would keep the file mapped
        bits = int(part(f"flags.{method}", row, 1))
        flags[method] = tuple(name for bit, name in enumerate(FLAGS) if bits >> bit & 1)
    source, target = part("source_ids", first_source, width), part("target_ids", first_target, height)
    return StoredPair(line, source.tolist(), target.tolist(), maps, flags)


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
