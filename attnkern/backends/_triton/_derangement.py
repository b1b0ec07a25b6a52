"""The tables of `random_permute`: for each key, how far its weight moves, and how far away its new weight comes from.

Rows that share their allowed keys share one row of a table. Otherwise the queries are served in bands, each with a
small table of its own.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnkern.backends import _buffers
from attnkern.backends._call import Call
from attnkern.backends._triton._arguments import Inputs, View, constants, hide, reveal, term, varies
from attnkern.backends._triton._device import ceil_div, launch
from attnkern.backends._triton._hash import absorb, seeded
from attnkern.backends._triton._memory import Matrix, locate, split
from attnkern.backends._triton._plan import differs_by_row, is_causal, reach
from attnkern.backends._triton._steps import Head, end_of_keys, forbid, open_head

_BAND_ENTRIES = 2**21
_KEYS = tl.constexpr(64)
_FARTHEST = tl.constexpr(2**31 - 1)


class Band(NamedTuple):
    """Query rows that one launch serves."""

    rows: range
    inputs: Inputs
    targets: View | None  # int32 [B, H or 1, rows or 1, S]: target minus key
    sources: View | None


class _Rule(NamedTuple):
    """The part of a `Plan` that `forbid` reads."""

    mask: str
    bias: str
    causal: bool


def bands(call: Call, x: Inputs, seeds: Tensor | None) -> Iterator[Band]:
    """`seeds` is `[B]`, or `None` where no table is needed. A band's tables last until the next band is drawn."""
    batch, heads, rows, _ = call.query.shape
    if seeds is None:
        yield Band(range(rows), x, None, None)
        return
    keys = call.key.shape[2]
    per_head = varies(call.mask, 1) or varies(call.bias, 1)
    heads = heads if per_head else 1
    height, step = 1, rows
    if differs_by_row(call):
        # With a table for each head, one band of all the rows would be as large as the scores.
        height = step = max(1, min(_BAND_ENTRIES // (batch * heads * keys), rows // 4 if per_head else rows))
    targets, sources = (term(_buffers.empty(call.query, (batch, heads, height, keys), torch.int32)) for _ in range(2))
    rule = constants(_Rule(reach(call.mask), reach(call.bias), is_causal(call)))
    for start in range(0, rows, step):
        band = range(start, min(start + step, rows))
        x, filled = x._replace(first_row=hide(band.start), end_row=hide(band.stop)), min(height, len(band))
        programs = batch * heads * filled * ceil_div(keys, _KEYS.value)
        arguments = (x, seeds, targets, sources, hide(heads), hide(filled), rule)
        launch(derangement_kernel, call.query.device, programs, *arguments, warps=4, stages=1)
        yield Band(band, x, targets, sources)


@triton.jit
def locate_table(view: View | None, x: Inputs, batch: tl.tensor, head: tl.tensor) -> Matrix:
    """Indexed by query row, although it starts at the band's first."""
    table = locate(view, batch, head, reveal(x.end_row))
    if view is not None:
        stride = table.row.to(tl.int64)
        table = Matrix(table.data - reveal(x.first_row) * stride, stride, table.column, table.length)
    return table


@triton.jit
def _allowed(at: Head, row: tl.tensor, start: tl.tensor, rule: tl.constexpr) -> tl.tensor:
    """1 for each allowed key in the block at `start`."""
    return forbid(at, row + tl.zeros([1], tl.int32), start + tl.arange(0, _KEYS), rule).to(tl.int32)


@triton.jit(do_not_specialize_on_alignment=["seeds"])
def derangement_kernel(
    x: Inputs, seeds: tl.tensor, targets: View, sources: View, heads: int, height: int, rule: tl.constexpr
) -> None:
    """Each allowed key gives its weight to the one with the next larger hash, and the largest to the smallest.

    No sort is needed for that: in wrapping arithmetic it is the key whose hash is the shortest way ahead.
    """
    program, block = split(tl.program_id(0), tl.cdiv(reveal(x.keys) * x.key_unit, _KEYS))
    program, row = split(program, reveal(height))
    batch, head = split(program, reveal(heads))
    row += reveal(x.first_row)
    at = open_head(x, batch, head)
    end, first = end_of_keys(at, row + 1, rule), block * _KEYS

    n, earlier = tl.full([], 0, tl.int32), 0
    for start in range(0, end, _KEYS):
        found = tl.sum(_allowed(at, row, start, rule))
        n += found
        earlier += tl.where(start < first, found, 0)
    state = absorb(seeded(tl.load(seeds + batch)), n)
    keys, allowed = first + tl.arange(0, _KEYS), _allowed(at, row, first, rule)
    # With this offset, signed order puts the next hash first and the key's own hash last.
    origin = absorb(state, earlier + tl.cumsum(allowed, 0) - 1) + 0x80000001

    target, shortest, seen = keys, tl.full([_KEYS], _FARTHEST, tl.int32), 0
    for start in range(0, tl.where(first < end, end, 0), _KEYS):
        others = _allowed(at, row, start, rule)
        hashes = absorb(state, seen + tl.cumsum(others, 0) - 1)
        gaps = (hashes[None, :] - origin[:, None]).to(tl.int32, bitcast=True)
        gap, nearest = tl.min(tl.where(others[None, :] != 0, gaps, _FARTHEST), 1, return_indices=True)
        target = tl.where((allowed != 0) & (gap < shortest), start + nearest, target)
        shortest = tl.minimum(shortest, gap)
        seen += tl.sum(others)

    forth, back = locate_table(targets, x, batch, head), locate_table(sources, x, batch, head)
    tl.store(forth.data + row * forth.row + keys, target - keys, keys < at.keys)
    tl.store(back.data + row * back.row + target, keys - target, keys < at.keys)
