"""Reading a store, one map at a time."""

import bisect
import itertools
import json
import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import torch
from torch import Tensor

from attnkern._core.errors import InputError, check_format
from attnkern._studies.runs import FORMAT_VERSION, MANIFEST, SUMMARY, Json
from attnkern._studies.stores import ATTRIBUTE_AGAIN
from attnkern.attribution import _shards
from attnkern.attribution._guards import FLAGS


@dataclass(frozen=True, eq=False)
class AttributionMap:
    """Row t of `map`, float32 `[target, source]` and not normalised, explains the prediction of `target_ids[t]`."""

    line: int  # of the input, from 1
    source_ids: list[int]
    target_ids: list[int]
    map: Tensor
    flags: tuple[str, ...]  # those of noise, constant, unconverged, saturated, cut and truncated that apply to any row


class Maps(Sequence[AttributionMap]):
    """One method's maps, in input order. It keeps no file open, so a DataLoader's workers can share it."""

    def __init__(self, folder: Path, summary: Json, method: str) -> None:
        self.folder, self.summary, self.method = folder, summary, method
        self._starts = [0, *itertools.accumulate(summary["shards"])]
        self._verified: set[int] = set()  # shards, so that reading one map does not read all its neighbours again

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> AttributionMap: ...
    @overload
    def __getitem__(self, index: slice) -> list[AttributionMap]: ...
    def __getitem__(self, index: int | slice) -> AttributionMap | list[AttributionMap]:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no map {index} among {len(self)}")
        index = operator.index(index) % len(self)
        shard = bisect.bisect_right(self._starts, index) - 1
        return self._read(shard, [index - self._starts[shard]])[0]

    def __iter__(self) -> Iterator[AttributionMap]:
        for shard, count in enumerate(self.summary["shards"]):
            yield from self._read(shard, range(count))

    def __repr__(self) -> str:
        return f"<{len(self):,} {self.method} maps in {self.folder}>"

    def _read(self, shard: int, rows: Sequence[int]) -> list[AttributionMap]:
        verify = len(rows) > 1 or shard not in self._verified
        with _shards.opened(self.folder, self.summary["settings"], shard, verify) as file:
            self._verified.add(shard)
            lines, widths, heights = file.get_tensor("index").long().T
            if len(lines) != self.summary["shards"][shard]:
                raise InputError(f"{self.folder / SUMMARY} is damaged. {ATTRIBUTE_AGAIN}")
            sizes = torch.stack([widths, heights, widths * heights], 1)
            places = torch.cat([lines[:, None], sizes, sizes.cumsum(0) - sizes], 1)
            return [self._entry(file, shard, row, places[row].tolist()) for row in rows]

    def _entry(self, file: Any, shard: int, row: int, place: list[int]) -> AttributionMap:
        def part(name: str, first: int, count: int) -> Tensor:
            return file.get_slice(name)[first : first + count]

        line, width, height, size, first_source, first_target, first_cell = place
        cells = part(f"maps.{self.method}", first_cell, size)
        if len(cells) != size or not cells.isfinite().all():
            path = _shards.shard_path(self.folder, shard)
            raise InputError(f"{path} is damaged. Delete it, and run the same `attnkern attribute` command again.")
        bits = int(part(f"flags.{self.method}", row, 1))
        return AttributionMap(
            line,
            part("source_ids", first_source, width).tolist(),
            part("target_ids", first_target, height).tolist(),
            cells.view(height, width).clone(),  # a view would keep the file mapped
            tuple(name for bit, name in enumerate(FLAGS) if bits >> bit & 1),
        )


def open_maps(folder: str | os.PathLike[str], method: str | None = None) -> Maps:
    """The maps that `attribute` stored in `folder`. `method` may be left out if there is only one.

    Raises:
        ValueError: if the store is missing, unfinished, damaged or of a newer format, or lacks the method.
    """
    folder = Path(folder)
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        check_format(summary["format_version"], FORMAT_VERSION, folder)
        if summary["command"] != "attribute":
            raise InputError(f"{folder} holds a run of `attnkern {summary['command']}`, which has no maps.")
        methods = list(summary["settings"]["methods"])
        maps = Maps(folder, summary, methods[0] if method is None else method)
    except (FileNotFoundError, NotADirectoryError):
        if (folder / MANIFEST).exists():
            raise InputError(f"the run in {folder} is not finished. {ATTRIBUTE_AGAIN}") from None
        raise InputError(f"{folder} holds no maps. Give the folder that `attnkern attribute` wrote.") from None
    except (json.JSONDecodeError, UnicodeError, LookupError, TypeError):
        raise InputError(f"{folder / SUMMARY} is damaged. {ATTRIBUTE_AGAIN}") from None
    if method is None and len(methods) > 1:
        raise InputError(f"{folder} holds {', '.join(methods)}. Say which method to open.")
    if maps.method not in methods:
        raise InputError(f"{folder} has no {method!r} maps. It holds {', '.join(methods)}.")
    return maps
