"""The loops of the forward pass over the keys, for one tile of query rows. A value for each row is `[M, 1]`."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.backends._triton._head import Head
from attnkern.backends._triton._memory import Matrix, hold, load, mix
from attnkern.backends._triton._ranges import Range, extent, step, tile_start
from attnkern.backends._triton._stats import finite
from attnkern.backends._triton._steps import NEG_INF, compose, dropout, exp, forbid, move, read_map, score
from attnkern.backends._triton._terms import Block, is_key


class Softmax(NamedTuple):
    """Sums that are not yet normalised.

    With `needs.top` they leave out the top key, and `row_max` is the runner-up's score. Subtracting the top key
    afterwards would leave noise in a row where it leads by far.
    """

    row_max: tl.tensor
    row_sum: tl.tensor  # of exp(score - row_max)
    mixed: tl.tensor  # the values under those weights
    moved: tl.tensor  # the same under the derangement
    top: tl.tensor  # with `needs.top`: the top key, or -1, and its score
    top_score: tl.tensor


class Count(NamedTuple):
    """What needs no scores."""

    allowed: tl.tensor  # the number of allowed keys
    last: tl.tensor  # the last of them, or -1
    summed: tl.tensor  # their values


@triton.jit
def key_block(rows: tl.tensor, tiles: Range, offset: tl.tensor, interior: tl.constexpr, spec: tl.constexpr) -> Block:
    return _block_at(rows, tile_start(tiles, offset, interior), step(spec.block_n, interior, spec.loops))


@triton.jit
def _block_at(rows: tl.tensor, start: tl.tensor, width: tl.constexpr) -> Block:
    return Block(rows, start + tl.arange(0, width)[None, :], start)


@triton.jit
def softmax_pass(
    at: Head,
    table: Matrix,
    permuted: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tiles: Range,
    spec: tl.constexpr,
    needs: tl.constexpr,
) -> Softmax:
    """The pass that all kinds share. It is an online softmax, unless `_find_top` has found the maximum first."""
    query = hold(at.query, rows, spec.head_dim, spec.key_chunk)
    row_max, row_sum = tl.full([spec.block_m], NEG_INF, tl.float32), tl.zeros([spec.block_m], tl.float32)
    top, top_score = tl.full([spec.block_m], -1, tl.int32), row_max
    if needs.top:
        top, top_score, row_max = _find_top(at, query, rows, tiles, spec)
    mixed = tl.zeros([spec.block_m, spec.value_chunk], tl.float32)
    moved = mixed

    for interior in tl.static_range(spec.loops):
        for offset in range(0, extent(tiles, interior), step(spec.block_n, interior, spec.loops)):
            block = key_block(rows, tiles, offset, interior, spec)
            e, allowed = read_map(at, block, interior, spec), forbid(at, block, interior, spec)
            scores = tl.where(allowed, score(at, query, block, e, interior, spec).composed, NEG_INF)
            if needs.top:
                p = tl.where(is_key(block, top[:, None]), 0.0, exp(at, scores - finite(row_max)[:, None], spec))
                row_sum += tl.sum(p, 1)
            else:
                old_max, row_max = row_max, tl.maximum(row_max, tl.max(scores, 1))
                p, fade = exp(at, scores - finite(row_max)[:, None], spec), exp(at, old_max - finite(row_max), spec)
                row_sum = tl.fma(row_sum, fade, tl.sum(p, 1))
                mixed, moved = mixed * fade[:, None], moved * fade[:, None]
            if needs.mixed:
                # Of the operators on weights, only `multiply` commutes with normalising. `map_pass` serves the rest.
                multiplies: tl.constexpr = spec.on == "weights" and spec.op == "multiply"
                weights = compose(at, p, tl.where(allowed, e, 0.0), spec) if multiplies else p
                mixed = _mix_values(at, mixed, weights, rows, block.keys, columns, interior, spec)
            if needs.moved:
                targets = move(at, table, permuted, rows, block.keys, spec)
                moved = _mix_values(at, moved, p, rows, targets, columns, interior, spec)
    return Softmax(row_max[:, None], row_sum[:, None], mixed, moved, top[:, None], top_score[:, None])


@triton.jit
def _find_top(
    at: Head, query: tl.tensor, rows: tl.tensor, tiles: Range, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's top key or -1, its score, and the runner-up's score.

    The loop only keeps the scores of each row's best tile. The key is looked for in those once, afterwards.
    """
    top_score = tl.full([spec.block_m], NEG_INF, tl.float32)
    runner_up, best_start = top_score, tl.zeros([spec.block_m], tl.int32)
    best = tl.full([spec.block_m, spec.block_n], NEG_INF, tl.float32)
    for interior in tl.static_range(spec.loops):
        for offset in range(0, extent(tiles, interior), spec.block_n):
            block = _block_at(rows, tile_start(tiles, offset, interior), spec.block_n)
            scores = score(at, query, block, read_map(at, block, interior, spec), interior, spec).composed
            scores = tl.where(forbid(at, block, interior, spec), scores, NEG_INF)
            tile_max = tl.max(scores, 1)
            wins = (tile_max > top_score) | ((tile_max == top_score) & (block.start < best_start))
            runner_up = tl.maximum(runner_up, tl.where(wins, top_score, tile_max))
            top_score, best_start = tl.where(wins, tile_max, top_score), tl.where(wins, block.start, best_start)
            best = tl.where(wins[:, None], scores, best)

    places = tl.arange(0, spec.block_n)[None, :]
    place = tl.min(tl.where(best == top_score[:, None], places, spec.block_n), 1)
    runner_up = tl.maximum(runner_up, tl.max(tl.where(places == place[:, None], NEG_INF, best), 1))
    return tl.where(top_score == NEG_INF, -1, best_start + place), top_score, runner_up


@triton.jit
def map_pass(at: Head, rows: tl.tensor, columns: tl.tensor, tiles: Range, spec: tl.constexpr) -> tl.tensor:
    """The values mixed by the map itself. `add`, `average` and `replace` on the weights are linear in that."""
    total = tl.zeros([spec.block_m, spec.value_chunk], tl.float32)
    # Not pipelined: Triton 3.6 would load the next tile of the map into registers that a product is still reading.
    for offset in tl.range(0, tiles.end - tiles.start, spec.block_n, num_stages=1):
        block = _block_at(rows, tiles.start + offset, spec.block_n)
        e = tl.where(forbid(at, block, False, spec), read_map(at, block, False, spec), 0.0)
        e = tl.broadcast_to(e, [spec.block_m, spec.block_n])
        total = _mix_values(at, total, e, rows, block.keys, columns, False, spec)
    return total


@triton.jit
def count_pass(
    at: Head, rows: tl.tensor, columns: tl.tensor, tiles: Range, spec: tl.constexpr, needs: tl.constexpr
) -> Count:
    count, last = tl.zeros([spec.block_m], tl.int32), tl.full([spec.block_m], -1, tl.int32)
    summed = tl.zeros([spec.block_m, spec.value_chunk], tl.float32)
    for offset in range(0, tiles.end - tiles.start, spec.block_n):
        block = _block_at(rows, tiles.start + offset, spec.block_n)
        allowed = forbid(at, block, False, spec)
        count += tl.sum(allowed.to(tl.int32), 1)
        last = tl.maximum(last, tl.max(tl.where(allowed, block.keys, -1), 1))
        if needs.summed:
            ones = tl.broadcast_to(tl.where(allowed, 1.0, 0.0), [spec.block_m, spec.block_n])
            summed = _mix_values(at, summed, ones, rows, block.keys, columns, False, spec)
    return Count(count[:, None], last[:, None], summed)


@triton.jit
def _mix_values(
    at: Head,
    total: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    columns: tl.tensor,
    interior: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    weights = dropout(at, weights, rows, keys, spec)
    return mix(total, weights, at.value, keys, columns, spec.value_dim, interior, spec.precision, again=False)


@triton.jit
def value_of(at: Head, rows: tl.tensor, key: tl.tensor, columns: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """What a weight of 1 on each row's `key` adds to its output. Zeros where `key` is -1."""
    if spec.value_dim == 0:
        found = tl.zeros([key.shape[0], spec.value_chunk], tl.float32)
    else:
        key = tl.where(key < 0, at.seqlen_k, key)
        weight = tl.full(key.shape, 1.0, tl.float32)
        if spec.on == "weights" and spec.op == "multiply":
            e = tl.where(key < at.seqlen_k, read_map(at, Block(rows, key, None), False, spec), 0.0)
            weight = compose(at, weight, e, spec)
        value = load(at.value, key, columns[None, :], spec.value_dim)
        found = dropout(at, weight, rows, key, spec) * value.to(tl.float32)
    return found


@triton.jit
def moved_value_of(
    at: Head,
    table: Matrix,
    permuted: tl.tensor,
    rows: tl.tensor,
    key: tl.tensor,
    columns: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """The same, once the derangement has moved that weight."""
    target = move(at, table, permuted, rows, tl.where(key < 0, at.seqlen_k, key), spec)
    return value_of(at, rows, target, columns, spec)
