"""The range of keys that a tile of queries needs, and of queries that a tile of keys needs.

A range has an interior, whose tiles lie wholly inside it, and where no row starts or ends and there is no padding.
Its loop needs no test of those. The tiles on both sides of it are its edges, and share a second loop:

    for interior in tl.static_range(spec.loops):
        for offset in range(0, extent(tiles, interior), step(side, interior, spec.loops)):
            start = tile_start(tiles, offset, interior)
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.backends._triton._head import SCAN_STEP, Head
from attnkern.backends._triton._labels import load_line
from attnkern.backends._triton._memory import round_down
from attnkern.backends._triton._steps import permits


class Range(NamedTuple):
    start: tl.tensor
    interior_start: tl.tensor
    interior_end: tl.tensor
    end: tl.tensor


@triton.jit
def key_range(at: Head, first_row: tl.tensor, low: tl.tensor, high: tl.tensor, spec: tl.constexpr) -> Range:
    """The keys from `low` up to `high` that some row of a tile may see.

    `at` was opened for the tile's rows, and `low` is a multiple of the tile's width.
    """
    if spec.window or spec.first_keys:
        low = tl.maximum(low, at.key.first)
    if spec.causal:
        high = tl.minimum(high, at.key.length)
    if spec.key_mask:
        low, high, _ = _allowed_span(at, at.edits.key_mask, 1, low, high, SCAN_STEP)
    start, end, gapless = _unpadded(at, low, high, SCAN_STEP, spec)
    all_see_from, all_see_to = start, tl.where(gapless, end, 0)
    if spec.window or spec.first_keys:
        all_see_from = tl.maximum(start, at.edits.latest_first_key)
    if spec.causal:
        all_see_to = tl.minimum(all_see_to, first_row + at.diagonal + 1)
    return _tiled(round_down(start, spec.block_n), all_see_from, all_see_to, end, spec.block_n, spec)


@triton.jit
def query_range(at: Head, first_key: tl.tensor, first_row: tl.tensor, spec: tl.constexpr) -> Range:
    """The rows from `first_row` on that may see some key of a tile."""
    end_key = first_key + spec.block_n
    low, high, gapless = _unpadded(at, first_key, tl.minimum(end_key, at.seqlen_k), spec.block_n, spec)
    whole = gapless & (high - low == spec.block_n)
    if spec.key_mask:
        low, high, _ = _allowed_span(at, at.edits.key_mask, 1, low, high, spec.block_n)
    start, end = first_row, tl.where(low < high, at.end_row, 0)
    sees_all_from, sees_all_to = first_row, tl.where(whole, end, 0)
    if spec.causal:
        start = tl.maximum(first_row, round_down(low - at.diagonal, spec.block_m))
        sees_all_from = tl.maximum(first_row, end_key - 1 - at.diagonal)
    if spec.window:
        end = tl.minimum(end, high - at.edits.lower_diagonal)
        sees_all_to = tl.minimum(sees_all_to, first_key + 1 - at.edits.lower_diagonal)
    if spec.first_keys:
        end, first_late = _rows_by_first_key(at, start, end, first_key, high)
        sees_all_to = tl.minimum(sees_all_to, first_late)
    return _tiled(start, sees_all_from, sees_all_to, end, spec.block_m, spec)


@triton.jit
def _rows_by_first_key(
    at: Head, first_row: tl.tensor, end_row: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The end of the rows whose first key lies before `high`, and the first row whose first key lies after `low`."""
    end = tl.zeros([SCAN_STEP], tl.int32)
    first_late = end + end_row
    for start in tl.range(first_row, end_row, SCAN_STEP, num_stages=1):
        rows = start + tl.arange(0, SCAN_STEP)
        first_keys = load_line(at.edits.first_keys, rows, end_row)
        end = tl.where((rows < end_row) & (first_keys < high), rows + 1, end)
        first_late = tl.where(first_keys > low, tl.minimum(first_late, rows), first_late)
    return tl.max(end), tl.min(first_late)


@triton.jit
def _unpadded(
    at: Head, low: tl.tensor, high: tl.tensor, size: tl.constexpr, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`low` and `high` without the padding of a mask that the rows share, and whether it allows all between."""
    gapless = tl.full([], 1, tl.int1)
    if spec.mask == "shared":
        low, high, gapless = _allowed_span(at, at.mask.data, at.mask.column, low, high, size)
    return low, high, gapless


@triton.jit
def _allowed_span(
    at: Head, mask: tl.tensor, stride: tl.tensor, low: tl.tensor, high: tl.tensor, size: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Within `low` and `high`: the first key that `mask` allows, the end of those keys, and whether they have no gap.

    If it allows none, the first is at or after the end.
    """
    count = tl.zeros([size], tl.int32)
    first, end = count + tl.maximum(low, high), count + tl.minimum(low, high)
    for start in tl.range(low, high, size, num_stages=1):
        keys = start + tl.arange(0, size)
        allowed = permits(at, tl.load(mask + keys * stride, keys < high, other=0)) & (keys < high)
        first, end = tl.where(allowed, tl.minimum(first, keys), first), tl.where(allowed, keys + 1, end)
        count += allowed.to(tl.int32)
    low, high = tl.min(first), tl.max(end)
    return low, high, tl.sum(count) == high - low


@triton.jit
def _tiled(
    start: tl.tensor, low: tl.tensor, high: tl.tensor, end: tl.tensor, size: tl.constexpr, spec: tl.constexpr
) -> Range:
    """Tiles of `size` from `start` up to `end`, where those that lie between `low` and `high` are interior."""
    if spec.loops == 1:
        interior_start, interior_end = start, start
    else:
        interior_start = start + round_down(low - start + size - 1, size)
        interior_end = tl.maximum(interior_start, start + round_down(tl.maximum(high - start, 0), size))
    return Range(start, interior_start, interior_end, end)


@triton.jit
def only_if(tiles: Range, wanted: tl.tensor) -> Range:
    """Empty unless some row has `wanted`."""
    factor = tl.where(wanted, 1, 0)
    if len(factor.shape) > 0:
        factor = tl.max(factor)
    return Range(tiles.start * factor, tiles.interior_start * factor, tiles.interior_end * factor, tiles.end * factor)


@triton.constexpr_function
def step(side: int, interior: int, loops: int) -> int:
    """The tests on an edge take registers, so a long side of a tile is halved there."""
    return side // 2 if loops == 2 and not interior and side > 32 else side


@triton.jit
def extent(tiles: Range, interior: tl.constexpr) -> tl.tensor:
    """Loops count from 0 up to this. Triton 3.9 forgets every alignment in a loop whose start came from a reduction."""
    inner = tiles.interior_end - tiles.interior_start
    return inner if interior else tiles.end - tiles.start - inner


@triton.jit
def tile_start(tiles: Range, offset: tl.tensor, interior: tl.constexpr) -> tl.tensor:
    """The loop over the edges jumps the interior."""
    if interior:
        start = tiles.interior_start + offset
    else:
        start = tiles.start + offset
        start += tl.where(start < tiles.interior_start, 0, tiles.interior_end - tiles.interior_start)
    return start
