"""The kernels of the backward pass. Each result has one writer and a fixed order of sums, so none needs atomics."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.backends._triton._arguments import HeadSet, Inputs, View, includes, reveal
from attnkern.backends._triton._derangement import locate_table
from attnkern.backends._triton._memory import (
    Matrix,
    chunk_columns,
    hold,
    load,
    load_field,
    locate,
    mix,
    split,
    store,
    store_field,
)
from attnkern.backends._triton._recompute import differentiate, recompute, softmax_gradient, weights_gradient
from attnkern.backends._triton._steps import Head, Stats, dropout, end_of_keys, load_stats, move, open_head


class Upstream(NamedTuple):
    """What the backward kernels read beside the inputs."""

    grad: View
    stats: View
    sums: View | None  # float32 [B, H, T, 2]: each row's `mean` and `spread`, which `queries_kernel` writes
    heads: HeadSet
    table: View | None  # the derangement's targets; its sources when the values' gradient is computed


class Counts(NamedTuple):
    """Hidden sizes along the four axes of the scores, with rows and keys counted in tiles."""

    batch: int
    heads: int
    rows: int
    keys: int


class Flow(NamedTuple):
    """One head of `Upstream`."""

    grad: Matrix
    stats: Matrix
    sums: Matrix
    chosen: tl.tensor
    table: Matrix


@triton.jit
def _open_flow(up: Upstream, x: Inputs, batch: tl.tensor, head: tl.tensor) -> Flow:
    rows = reveal(x.end_row)
    return Flow(
        locate(up.grad, batch, head, rows),
        locate(up.stats, batch, head, rows),
        locate(up.sums, batch, head, rows),
        includes(up.heads, head),
        locate_table(up.table, x, batch, head),
    )


@triton.jit
def _hold_values(x: Matrix, down: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return hold(x, down, plan.value_width, plan.value_chunk) if plan.value_width > 0 else down


@triton.jit
def _load_sums(flow: Flow, rows: tl.tensor, plan: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if plan.softmax:
        mean, spread = load_field(flow.sums, rows, 0), load_field(flow.sums, rows, 1)
    else:
        mean, spread = tl.zeros(rows.shape, tl.float32), tl.zeros(rows.shape, tl.float32)
    return mean, spread


@triton.jit
def _sums_by_tile(
    at: Head,
    flow: Flow,
    query: tl.tensor,
    grad: tl.tensor,
    stats: Stats,
    rows: tl.tensor,
    end: tl.tensor,
    plan: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    mean, spread, n = (
        tl.zeros([plan.rows], tl.float32),
        tl.zeros([plan.rows], tl.float32),
        tl.zeros([plan.rows], tl.int32),
    )
    for start in range(0, end, plan.keys):
        keys = start + tl.arange(0, plan.keys)[None, :]
        tile = recompute(at, query, stats, flow.chosen, rows, keys, plan)
        targets = move(at, flow.table, flow.chosen, rows, keys, plan)
        d_weights = weights_gradient(at, tile, grad, flow.grad, rows, targets, plan)
        terms = tile.p * softmax_gradient(at, tile, d_weights, plan)
        if plan.kinds[0] == "keep_max_uniform":
            terms = tl.where(flow.chosen, tile.weights * d_weights, terms)
            others = tile.allowed & (keys != stats.key)
            spread += tl.sum(tl.where(others, d_weights, 0.0), 1)
            n += tl.sum(others.to(tl.int32), 1)
        mean += tl.sum(terms, 1)
    return mean, spread / tl.maximum(n, 1).to(tl.float32)


@triton.jit
def _sums_from_output(output: Matrix, flow: Flow, rows: tl.tensor, plan: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where the output is linear in the softmax, `mean` is its product with its gradient."""
    mean = tl.zeros([plan.rows], tl.float32)
    for start in range(0, plan.value_width, plan.value_chunk):
        columns = start + tl.arange(0, plan.value_chunk)[None, :]
        grad = load(flow.grad, rows, columns, plan.value_width).to(tl.float32)
        mean += tl.sum(grad * load(output, rows, columns, plan.value_width).to(tl.float32), 1)
    return mean, tl.zeros_like(mean)


@triton.jit
def queries_kernel(x: Inputs, up: Upstream, output: View | None, d_query: View | None, plan: tl.constexpr) -> None:
    """The rows' sums, from `output` if it is given, and then the gradient of the queries."""
    chunks: tl.constexpr = 1 if d_query is None else (plan.width + plan.key_chunk - 1) // plan.key_chunk
    tiles = tl.cdiv(reveal(x.end_row) - reveal(x.first_row), plan.rows)
    program, chunk = split(tl.program_id(0), chunks)
    program, head = split(program, reveal(x.heads))
    batch, row_tile = split(program, tiles)
    first = reveal(x.first_row) + (tiles - 1 - row_tile) * plan.rows
    row_list = first + tl.arange(0, plan.rows)
    rows = row_list[:, None]
    at, flow = open_head(x, batch, head), _open_flow(up, x, batch, head)
    end = end_of_keys(at, first + plan.rows, plan)
    query, grad = hold(at.query, rows, plan.width, plan.key_chunk), _hold_values(flow.grad, rows, plan)
    stats = load_stats(flow.stats, rows)

    if output is None:
        mean, spread = _sums_by_tile(at, flow, query, grad, stats, rows, end, plan)
    else:
        mean, spread = _sums_from_output(locate(output, batch, head, at.rows), flow, rows, plan)
    sums = locate(up.sums, batch, head, tl.where(chunk == 0, at.rows, 0))
    store_field(sums, row_list, 0, mean)
    store_field(sums, row_list, 1, spread)

    if d_query is not None:
        columns = chunk_columns(chunk, plan.width, plan.key_chunk)
        total = tl.zeros([plan.rows, plan.key_chunk], tl.float32)
        for start in range(0, end, plan.keys):
            keys = start + tl.arange(0, plan.keys)[None, :]
            tile = recompute(at, query, stats, flow.chosen, rows, keys, plan)
            targets = move(at, flow.table, flow.chosen, rows, keys, plan)
            d_weights = weights_gradient(at, tile, grad, flow.grad, rows, targets, plan)
            others = flow.chosen & (keys != stats.key)
            d_scores, _ = differentiate(at, tile, d_weights, mean[:, None], spread[:, None], others, plan)
            total = mix(total, d_scores, at.key, keys, columns, plan.width, plan.precision, plan.merges)
        store(locate(d_query, batch, head, at.rows), rows, columns[None, :], plan.width, total * at.scale)


@triton.jit
def keys_kernel(
    x: Inputs, up: Upstream, d_key: View | None, d_value: View | None, chunks: tl.constexpr, plan: tl.constexpr
) -> None:
    """The gradients of the keys and the values, on tiles of keys by queries. Under a derangement, only one of them."""
    length = reveal(x.keys) * x.key_unit
    program, chunk = split(tl.program_id(0), chunks)
    program, key_head = split(program, reveal(x.heads) // x.group)
    batch, key_tile = split(program, tl.cdiv(length, plan.keys))
    own = key_tile * plan.keys + tl.arange(0, plan.keys)[:, None]
    key_columns = chunk_columns(chunk, plan.width, plan.key_chunk)
    value_columns = chunk_columns(chunk, plan.value_width, plan.value_chunk)
    key_total = tl.zeros([plan.keys, plan.key_chunk], tl.float32)
    value_total = tl.zeros([plan.keys, plan.value_chunk], tl.float32)
    first = reveal(x.first_row)
    if plan.causal:
        first = tl.maximum(first, key_tile * plan.keys - reveal(x.diagonal))

    for member in range(x.group):
        head = key_head * x.group + member
        at, flow = open_head(x, batch, head), _open_flow(up, x, batch, head)
        keys, targets = own, own  # the weight of each of `keys` lands on the value at `targets`
        if plan.moves == "shared":
            keys, targets = _pair_up(at, flow, own, own, d_value is not None, plan)
        key, value = hold(at.key, keys, plan.width, plan.key_chunk), _hold_values(at.value, targets, plan)
        for start in range(first, at.rows, plan.rows):
            rows = start + tl.arange(0, plan.rows)[None, :]
            tile_keys, tile_targets = keys, targets
            if plan.moves == "by_row":
                tile_keys, tile_targets = _pair_up(at, flow, rows, own, d_value is not None, plan)
            stats = load_stats(flow.stats, rows)
            tile = recompute(at, key, stats, flow.chosen, rows, tile_keys, plan)
            if d_value is not None:
                kept = dropout(at, tile.weights, rows, tile_targets, plan)
                value_total = mix(
                    value_total, kept, flow.grad, rows, value_columns, plan.value_width, plan.precision, plan.merges
                )
            if d_key is not None:
                d_weights = weights_gradient(at, tile, value, flow.grad, rows, tile_targets, plan)
                mean, spread = _load_sums(flow, rows, plan)
                d_scores, _ = differentiate(at, tile, d_weights, mean, spread, flow.chosen & (own != stats.key), plan)
                key_total = mix(
                    key_total, d_scores, at.query, rows, key_columns, plan.width, plan.precision, plan.merges
                )

    if d_key is not None:
        into = locate(d_key, batch, key_head, tl.where(chunk * plan.key_chunk < plan.width, length, 0))
        store(into, own, key_columns[None, :], plan.width, key_total * x.scale)
    if d_value is not None:
        into = locate(d_value, batch, key_head, tl.where(chunk * plan.value_chunk < plan.value_width, length, 0))
        store(into, own, value_columns[None, :], plan.value_width, value_total * x.dropout_gain)


@triton.jit
def _pair_up(
    at: Head, flow: Flow, rows: tl.tensor, own: tl.tensor, owns_values: tl.constexpr, plan: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Keys and their targets, where the program owns one side and the table gives the other."""
    other = move(at, flow.table, flow.chosen, rows, own, plan)
    if owns_values:
        keys, targets = other, own
    else:
        keys, targets = own, other
    return keys, targets


@triton.jit
def term_kernel(
    x: Inputs,
    up: Upstream,
    into: View,
    kept: Counts,
    summed: Counts,
    parts: int,
    of_map: tl.constexpr,
    one_row: tl.constexpr,
    one_key: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """Add one tile of the gradient of a mask, bias or map to `into`, summing over the axes that it broadcasts along.

    On each axis either `kept` or `summed` is 1. The sum is shared among `parts` programs, each with a copy of `into`.
    """
    program, own_keys = split(tl.program_id(0), reveal(kept.keys))
    program, own_rows = split(program, reveal(kept.rows))
    copy_and_batch, own_head = split(program, reveal(kept.heads))
    part, own_batch = split(copy_and_batch, reveal(kept.batch))
    down, across = tl.arange(0, plan.rows)[:, None], tl.arange(0, plan.keys)[None, :]
    own_down, own_across = reveal(x.first_row) + own_rows * plan.rows + down, own_keys * plan.keys + across

    total = tl.zeros([plan.rows, plan.keys], tl.float32)
    steps = reveal(summed.batch) * reveal(summed.heads) * reveal(summed.rows) * reveal(summed.keys)
    for step in range(part, steps, reveal(parts)):
        outer, key_tile = split(step, reveal(summed.keys))
        outer, row_tile = split(outer, reveal(summed.rows))
        batch, head = split(outer, reveal(summed.heads))
        batch, head = batch + own_batch, head + own_head
        rows, keys = own_down + row_tile * plan.rows, own_across + key_tile * plan.keys
        at, flow = open_head(x, batch, head), _open_flow(up, x, batch, head)

        stats = load_stats(flow.stats, rows)
        tile = recompute(at, hold(at.query, rows, plan.width, plan.key_chunk), stats, flow.chosen, rows, keys, plan)
        targets = move(at, flow.table, flow.chosen, rows, keys, plan)
        d_weights = weights_gradient(at, tile, _hold_values(flow.grad, rows, plan), flow.grad, rows, targets, plan)
        mean, spread = _load_sums(flow, rows, plan)
        d_scores, d_map = differentiate(at, tile, d_weights, mean, spread, flow.chosen & (keys != stats.key), plan)
        total += d_map if of_map else d_scores

    if one_row:
        total, own_down = tl.sum(total, 0, keep_dims=True), tl.zeros([1, 1], tl.int32)
    if one_key:
        total, own_across = tl.sum(total, 1, keep_dims=True), tl.zeros([1, 1], tl.int32)
    gradient, length = locate(into, copy_and_batch, own_head, reveal(x.end_row)), reveal(x.keys) * x.key_unit
    store(gradient, own_down, own_across, length, load(gradient, own_down, own_across, length) + total)
