"""Reading a store, one map at a time."""

import bisect
import itertools
import json
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, overload

import numpy as np
from torch import Tensor

from attnkern._core.errors import InputError, check_format
from attnkern._runs.runs import FORMAT_VERSION, MANIFEST, SUMMARY, Json
from attnkern._runs.shards import read_pairs
from attnkern._runs.stores import ATTRIBUTE_AGAIN
from attnkern._runs.vocabulary import StoredVocabulary
from attnkern.report import frames, heat_maps

# Of `Maps.to_pandas`, with their types.
_COLUMNS = {
    "line": "int32", "target_position": "int32", "target_token": "category",
    "source_position": "int32", "source_token": "category", "score": "float32",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class AttributionMap:
    """Row t of `map`, float32 `[target, source]` and not normalised, explains the prediction of `target_ids[t]`."""

    line: int  # of the input, from 1
    source_ids: list[int]
    target_ids: list[int]
    map: Tensor
    flags: tuple[str, ...]  # those of noise, constant, unconverged, saturated, cut and truncated that apply to any row
    _vocabulary: StoredVocabulary = field(repr=False)

    @property
    def source_tokens(self) -> list[str]:
        """`source_ids` as the teacher's tokenizer spells them."""
        return self._vocabulary.tokens("source", self.source_ids)

    @property
    def target_tokens(self) -> list[str]:
        """`target_ids` as the teacher's tokenizer spells them."""
        return self._vocabulary.tokens("target", self.target_ids)

    def plot(self, ax: Any = None, *, scale_rows: bool = True) -> Any:
        """Draw the map with its tokens, and return the matplotlib `Axes`.

        Args:
            ax: where to draw. By default in a new figure, which is one column wide unless the tokens need more.
            scale_rows: divide each row by its largest magnitude, since the sizes of a gradient's rows differ widely.
        """
        source, target, values = self.source_tokens, self.target_tokens, self.map.detach().cpu().numpy()
        values = heat_maps.scale_rows(values) if scale_rows else values
        ax = heat_maps.new_axes(source, target)[0] if ax is None else ax
        mesh = heat_maps.draw(ax, values, source, target, np.abs(values).max() or 1)
        heat_maps.add_scale(mesh, ax, "score ÷ the row's largest" if scale_rows else "score")
        return ax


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

    def to_pandas(self, lines: Iterable[int] | None = None) -> Any:
        """A `pandas.DataFrame` with a row for each cell of each map, or of the maps of these input lines."""
        pandas = frames.pandas()
        wanted = None if lines is None else set(lines)
        entries = [entry for entry in self if wanted is None or entry.line in wanted]
        if missing := sorted((wanted or set()) - {entry.line for entry in entries}):
            raise InputError(f"{self.folder} has no map for line {missing[0]}.")
        cells = [_cells(entry) for entry in entries]
        frame = pandas.DataFrame({name: np.concatenate([[], *(x[name] for x in cells)]) for name in _COLUMNS})
        frame.insert(0, "method", self.method)
        return frame.astype({"method": "category", **_COLUMNS})

    def _read(self, shard: int, rows: Sequence[int]) -> list[AttributionMap]:
        verify, method = len(rows) > 1 or shard not in self._verified, self.method
        pairs = read_pairs(self.folder, self.summary, shard, rows, [method], verify)
        self._verified.add(shard)
        vocabulary = StoredVocabulary.of(self.folder, self.summary)
        return [AttributionMap(*pair[:3], pair.maps[method], pair.flags[method], vocabulary) for pair in pairs]


def _cells(entry: AttributionMap) -> dict[str, np.ndarray]:
    rows, columns = np.indices(entry.map.shape, np.int32).reshape(2, -1)
    target, source = (np.array(tokens, object) for tokens in (entry.target_tokens, entry.source_tokens))
    values = np.full_like(rows, entry.line), rows, target[rows], columns, source[columns], entry.map.numpy().ravel()
    return dict(zip(_COLUMNS, values, strict=True))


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
