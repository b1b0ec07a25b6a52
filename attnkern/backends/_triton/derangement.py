"""The tables of `random_permute`: for each key, how far its weight moves, and how far away its new weight comes from.

Rows that share their allowed keys share one row of a table. Otherwise the queries are served in bands, each with a
small table of its own.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnkern._core.call import UNLIMITED, Call
from attnkern._core.kinds import TABLE
from attnkern.backends import _buffers
from attnkern.backends._triton.arguments import Inputs, View, constants, has_edits, reach, table
from attnkern.backends._triton.block_info import key_range
from attnkern.backends._triton.launch import Launcher
from attnkern.backends._triton.memory import Block, Matrix, locate, peel
from attnkern.backends._triton.score_mod import Head, absorb, forbid, open_head, seeded
from attnkern.backends._triton.spec import differs_by_head, differs_by_row, is_causal

_BAND_ENTRIES = 2**21
_KEYS = tl.constexpr(64)
_FARTHEST = tl.constexpr(2**31 - 1)


class Band(NamedTuple):
    """Query rows that one launch serves."""

    inputs: Inputs
    targets: View | None  # int32 [B, H or 1, rows or 1, S]: target minus key
    sources: View | None


class _Rule(NamedTuple):
    """The part of a `Spec` that says which keys are allowed."""

    mask: str
    bias: str
    causal: bool
    window: bool
    first_keys: bool
    key_mask: bool
    edits: bool
    softcap: str = ""
    map: str = ""
    packed: bool = False
    shifts: bool = False
    lists_mask: bool = False
    loops: int = 1
    block_n: int = _KEYS.value


class Derangement:
    """For one output of the calls with one signature."""

    def __init__(self, call: Call, output: int) -> None:
        self._output, self._by_head, self._by_row = output, differs_by_head(call), differs_by_row(call)
        limits = (is_causal(call), call.left != UNLIMITED, call.first_keys is not None, call.key_mask is not None)
        self._rule = constants(_Rule(reach(call.mask), reach(call.bias), *limits, has_edits(call)))
        self._launch = Launcher(derangement_kernel, call.query.device, warps=4, stages=1)

    def bands(self, call: Call, x: Inputs) -> Iterator[Band]:
        """A band's tables last until the next band is drawn."""
        batch, heads, rows, keys = call.query.shape[0], x.heads if self._by_head else 1, x.end_row, x.seqlen_k
        height, step = 1, rows
        if self._by_row:
            # With a table for each head, one band of all the rows would be as large as the scores.
            height = step = max(1, min(_BAND_ENTRIES // (batch * heads * keys), rows // 4 if self._by_head else rows))
        strides = (heads * height * keys, height * keys * self._by_head, keys * self._by_row, 1)
        shape = (batch, heads, height, keys)
        targets, sources = (table(_buffers.empty(call.query, shape, torch.int32), strides) for _ in range(2))
        for start in range(0, rows, step):
            x = x._replace(first_row=start, end_row=min(start + step, rows))
            filled = min(height, x.end_row - start)
            programs = batch * heads * filled * -(-keys // _KEYS.value)
            seeds = (call.permute_seeds, self._output * batch)
            self._launch(programs, x, *seeds, targets, sources, heads, filled, self._rule)
            yield Band(x, targets, sources)


def bands_of(call: Call) -> Callable[[Call, Inputs], Iterable[tuple[Inputs, View | None, View | None]]]:
    """For calls with one kind. Without a derangement, all the rows are one band."""
    if TABLE[call.kinds[0]].derangement:
        return Derangement(call, 0).bands
    return lambda call, x: ((x, None, None),)


@triton.jit
def locate_table(view: View | None, x: Inputs, batch: tl.tensor, head: tl.tensor) -> Matrix:
    """Indexed by query row, although it starts at the band's first."""
    found = locate(view, batch, head, x.end_row)
    if view is not None:
        found = Matrix(found.data - x.first_row * found.row, found.row, found.column, found.length)
    return found


@triton.jit
def _allowed(at: Head, row: tl.tensor, start: tl.tensor, rule: tl.constexpr) -> tl.tensor:
    """1 for each allowed key in the block at `start`."""
    block = Block(row + tl.zeros([1], tl.int32), start + tl.arange(0, _KEYS), None, 0, 0)
    return forbid(at, block, False, rule).to(tl.int32)


@triton.jit
def derangement_kernel(
    x: Inputs,
    seeds: tl.tensor,
    first_seed: int,
    targets: View,
    sources: View,
    heads: int,
    height: int,
    rule: tl.constexpr,
) -> None:
    """Each allowed key gives its weight to the one with the next larger hash, and the largest to the smallest.

    No sort is needed for that: in wrapping arithmetic it is the key whose hash is the shortest way ahead.
    """
    program, block = peel(tl.program_id(0), tl.cdiv(x.seqlen_k, _KEYS))
    program, row = peel(program, height)
    batch, head = peel(program, heads)
    row += x.first_row
    at = open_head(x, batch, head, head // x.group, row, row + 1, rule)
    tiles, first = key_range(at, row, tl.full([], 0, tl.int32), x.seqlen_k, rule), block * _KEYS

    n, earlier = tl.full([], 0, tl.int32), 0
    for start in range(tiles.start, tiles.end, _KEYS):
        found = tl.sum(_allowed(at, row, start, rule))
        n += found
        earlier += tl.where(start < first, found, 0)
    state = absorb(seeded(tl.load(seeds + first_seed + batch)), n)
    keys, allowed = first + tl.arange(0, _KEYS), _allowed(at, row, first, rule)
    # With this offset, signed order puts the next hash first and the key's own hash last.
    origin = absorb(state, earlier + tl.cumsum(allowed, 0) - 1) + 0x80000001

    target, shortest, seen = keys, tl.full([_KEYS], _FARTHEST, tl.int32), 0
    for start in range(tiles.start, tl.where(first < tiles.end, tiles.end, 0), _KEYS):
        others = _allowed(at, row, start, rule)
        hashes = absorb(state, seen + tl.cumsum(others, 0) - 1)
        gaps = (hashes[None, :] - origin[:, None]).to(tl.int32, bitcast=True)
        gap, nearest = tl.min(tl.where(others[None, :] != 0, gaps, _FARTHEST), 1, return_indices=True)
        target = tl.where((allowed != 0) & (gap < shortest), start + nearest, target)
        shortest = tl.minimum(shortest, gap)
        seen += tl.sum(others)

    forth, back = locate_table(targets, x, batch, head), locate_table(sources, x, batch, head)
    tl.store(forth.data + row * forth.row + keys, target - keys, keys < at.seqlen_k)
    tl.store(back.data + row * back.row + target, keys - target, keys < at.seqlen_k)
