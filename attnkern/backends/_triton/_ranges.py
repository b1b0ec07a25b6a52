"""The range of keys that a tile of queries needs, and of queries that a tile of keys needs.

A range has an interior, whose tiles lie wholly inside it, and where neither the causal rule nor padding forbids
anything. Its loop needs no test of those. The tiles on both sides of it are its edges, and share a second loop:

    for interior in tl.static_range(spec.loops):
        for offset in range(0, extent(tiles, interior), step(side, interior, spec.loops)):
            start = tile_start(tiles, offset, interior)
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.backends._triton._memory import round_down
from attnkern.backends._triton._steps import Head, permits

_MASK_STEP = tl.constexpr(512)


class Range(NamedTuple):
    start: tl.tensor
    interior_start: tl.tensor
    interior_end: tl.tensor
    end: tl.tensor


@triton.jit
def key_range(
    at: Head, first_row: tl.tensor, end_row: tl.tensor, low: tl.tensor, high: tl.tensor, spec: tl.constexpr
) -> Range:
    """The keys from `low` up to `high` that some row of a tile may see. `low` is a multiple of the tile's width."""
    start, end, gapless = _unpadded(at, low, high, _MASK_STEP, spec)
    seen_by_all = tl.where(gapless, end, 0)
    if spec.causal:
        end = tl.minimum(end, tl.minimum(end_row, at.end_row) + at.diagonal)
        seen_by_all = tl.minimum(seen_by_all, first_row + at.diagonal + 1)
    return _tiled(round_down(start, spec.block_n), start, seen_by_all, end, spec.block_n, spec)


@triton.jit
def query_range(at: Head, first_key: tl.tensor, first_row: tl.tensor, spec: tl.constexpr) -> Range:
    """The rows from `first_row` on that may see some key of a tile."""
    end_key = first_key + spec.block_n
    low, high, gapless = _unpadded(at, first_key, tl.minimum(end_key, at.seqlen_k), spec.block_n, spec)
    start, sees_all = first_row, first_row
    if spec.causal:
        start = tl.maximum(first_row, round_down(low - at.diagonal, spec.block_m))
        sees_all = tl.maximum(first_row, end_key - 1 - at.diagonal)
    whole = gapless & (high - low == spec.block_n)
    return _tiled(
        start, sees_all, tl.where(whole, at.end_row, 0), tl.where(low < high, at.end_row, 0), spec.block_m, spec
    )


@triton.jit
def _unpadded(
    at: Head, low: tl.tensor, high: tl.tensor, size: tl.constexpr, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`low` and `high` without the padding of a mask that the rows share, and whether it allows all between."""
    gapless = tl.full([], 1, tl.int1)
    if spec.mask == "shared":
        count = tl.zeros([size], tl.int32)
        first, end = count + high, count + low
        for start in tl.range(low, high, size, num_stages=1):
            keys = start + tl.arange(0, size)
            allowed = permits(at, tl.load(at.mask.data + keys * at.mask.column, keys < high, other=0)) & (keys < high)
            first, end = tl.where(allowed, tl.minimum(first, keys), first), tl.where(allowed, keys + 1, end)
            count += allowed.to(tl.int32)
        low, high = tl.min(first), tl.max(end)
        gapless = tl.sum(count) == high - low
    return low, high, gapless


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
