"""The kernels of the backward pass. Each result has one writer and a fixed order of sums, so none needs atomics."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.backends._triton._arguments import Inputs, View
from attnkern.backends._triton._head import Head, open_head
from attnkern.backends._triton._memory import (
    Matrix,
    chunk_columns,
    hold,
    load,
    locate,
    locate_fields,
    mix,
    peel,
    round_down,
    store,
    store_field,
)
from attnkern.backends._triton._ranges import Range, extent, key_range, query_range, step, tile_start
from attnkern.backends._triton._read_gradients import delta_of_statistics, lse_gradient
from attnkern.backends._triton._recompute import differentiate, recompute, softmax_gradient
from attnkern.backends._triton._scan import key_block
from attnkern.backends._triton._stats import Stats, load_stats
from attnkern.backends._triton._steps import dropout, move
from attnkern.backends._triton._terms import Block
from attnkern.backends._triton._upstream import Flow, Upstream, load_sums, open_flow, weights_gradient


class Counts(NamedTuple):
    """Sizes along the four axes of the scores, with rows and keys counted in tiles."""

    batch: int
    heads: int
    rows: int
    keys: int


@triton.jit
def _sums_by_tile(
    at: Head,
    flow: Flow,
    query: tl.tensor,
    grad: tl.tensor,
    stats: Stats,
    rows: tl.tensor,
    tiles: Range,
    spec: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    delta = tl.zeros([spec.block_m], tl.float32)
    pooled, count = delta, tl.zeros([spec.block_m], tl.int32)
    for interior in tl.static_range(spec.loops):
        for offset in range(0, extent(tiles, interior), step(spec.block_n, interior, spec.loops)):
            block = key_block(rows, tiles, offset, interior, spec)
            tile = recompute(at, query, stats, flow.chosen, block, interior, spec)
            targets = move(at, flow.table, flow.chosen, rows, block.keys, spec)
            d_weights = weights_gradient(at, flow, tile, stats, grad, block, targets, interior, spec)
            terms = tile.p * softmax_gradient(at, tile, d_weights, spec)
            if spec.levels and spec.kind_gradient:
                terms = tl.where(flow.chosen, tile.weights * d_weights, terms)
                others = tile.allowed & (block.keys != stats.key)
                pooled += tl.sum(tl.where(others, d_weights, 0.0), 1)
                count += tl.sum(others.to(tl.int32), 1)
            delta += tl.sum(terms, 1)
    return delta[:, None], (pooled / tl.maximum(count, 1).to(tl.float32))[:, None]


@triton.jit
def _sums_from_results(
    at: Head, output: Matrix, flow: Flow, rows: tl.tensor, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where the output is linear in the softmax, `delta` is its product with its gradient."""
    delta = tl.zeros(rows.shape, tl.float32)
    if spec.value_dim > 0:
        for start in range(0, spec.value_dim, spec.value_chunk):
            columns = start + tl.arange(0, spec.value_chunk)[None, :]
            grad = load(flow.grad, rows, columns, spec.value_dim).to(tl.float32)
            delta += tl.sum(grad * load(output, rows, columns, spec.value_dim).to(tl.float32), 1, keep_dims=True)
    if spec.reading:
        delta += delta_of_statistics(at, flow.reading, rows, spec)
    return delta, tl.zeros(rows.shape, tl.float32)


@triton.jit
def queries_kernel(x: Inputs, up: Upstream, output: View | None, d_query: View | None, spec: tl.constexpr) -> None:
    """The rows' sums, and then the gradient of the queries."""
    chunks: tl.constexpr = 1 if d_query is None else (spec.head_dim + spec.key_chunk - 1) // spec.key_chunk
    row_tiles = tl.cdiv(x.end_row - x.first_row, spec.block_m)
    program, chunk = peel(tl.program_id(0), chunks)
    program, head = peel(program, x.heads)
    batch, row_tile = peel(program, row_tiles)
    first = x.first_row + (row_tiles - 1 - row_tile) * spec.block_m
    rows = first + tl.arange(0, spec.block_m)[:, None]
    at = open_head(x, batch, head, head // x.group, first, first + spec.block_m, spec)
    flow = open_flow(up, x, batch, head, spec)
    tiles = key_range(at, first, tl.full([], 0, tl.int32), x.seqlen_k, spec)
    query = hold(at.query, rows, spec.head_dim, spec.key_chunk)
    grad = hold(flow.grad, rows, spec.value_dim, spec.value_chunk)
    stats = load_stats(flow.stats, rows)

    if spec.sums_from_results:
        delta, pooled = _sums_from_results(at, locate(output, batch, head, x.end_row), flow, rows, spec)
    else:
        delta, pooled = _sums_by_tile(at, flow, query, grad, stats, rows, tiles, spec)
    if spec.reading:
        delta -= lse_gradient(flow.reading, rows)
    sums = locate_fields(up.sums, batch, head, tl.where(chunk == 0, x.end_row, 0))
    store_field(sums, rows, 0, delta)
    store_field(sums, rows, 1, pooled)

    if d_query is not None:
        columns = chunk_columns(chunk, spec.head_dim, spec.key_chunk)
        total = tl.zeros([spec.block_m, spec.key_chunk], tl.float32)
        for interior in tl.static_range(spec.loops):
            for offset in range(0, extent(tiles, interior), step(spec.block_n, interior, spec.loops)):
                block = key_block(rows, tiles, offset, interior, spec)
                tile = recompute(at, query, stats, flow.chosen, block, interior, spec)
                targets = move(at, flow.table, flow.chosen, rows, block.keys, spec)
                d_weights = weights_gradient(at, flow, tile, stats, grad, block, targets, interior, spec)
                others = flow.chosen & (block.keys != stats.key)
                d_products, _, _ = differentiate(at, tile, d_weights, delta, pooled, others, spec)
                total = mix(
                    total, d_products, at.key, block.keys, columns, spec.head_dim, interior, spec.precision, spec.merges
                )
        store(locate(d_query, batch, head, x.end_row), rows, columns[None, :], spec.head_dim, total * x.scale)


@triton.jit
def keys_kernel(x: Inputs, up: Upstream, d_key: View | None, d_value: View | None, spec: tl.constexpr) -> None:
    """The gradients of the keys and the values, on tiles of keys by queries. Under a derangement, only one of them."""
    key_chunks: tl.constexpr = 0 if d_key is None else (spec.head_dim + spec.key_chunk - 1) // spec.key_chunk
    value_chunks: tl.constexpr = 0 if d_value is None else (spec.value_dim + spec.value_chunk - 1) // spec.value_chunk
    program, chunk = peel(tl.program_id(0), max(key_chunks, value_chunks))
    program, key_head = peel(program, x.heads // x.group)
    batch, key_tile = peel(program, tl.cdiv(x.seqlen_k, spec.block_n))
    first_key = key_tile * spec.block_n
    own = first_key + tl.arange(0, spec.block_n)[:, None]
    key_columns = chunk_columns(chunk, spec.head_dim, spec.key_chunk)
    value_columns = chunk_columns(chunk, spec.value_dim, spec.value_chunk)
    key_total = tl.zeros([spec.block_n, spec.key_chunk], tl.float32)
    value_total = tl.zeros([spec.block_n, spec.value_chunk], tl.float32)
    scattered: tl.constexpr = spec.moves != "" and d_value is not None  # the keys whose weights land on `own`
    first_row = x.first_row if spec.moves == "strided" else 0  # only those have bands; a constant keeps tiles aligned
    side: tl.constexpr = spec.block_m
    # Weights that come straight from a load are not pipelined, for the reason given in `map_pass`.
    stages: tl.constexpr = None if d_key is not None or spec.softmax else 1

    for member in range(x.group):
        head = key_head * x.group + member
        at, flow = open_head(x, batch, head, key_head, first_row, x.end_row, spec), open_flow(up, x, batch, head, spec)
        tiles = query_range(at, first_key, first_row, spec)
        keys, targets = own, own  # the weight of each of `keys` lands on the value at `targets`
        if spec.moves == "shared":
            keys, targets = _pair_up(at, flow, own, own, scattered, spec)
        key = hold(at.key, keys, spec.head_dim, spec.key_chunk)
        value = hold(at.value, targets, spec.value_dim, spec.value_chunk)
        for interior in tl.static_range(spec.loops):
            for offset in tl.range(0, extent(tiles, interior), step(side, interior, spec.loops), num_stages=stages):
                start = tile_start(tiles, offset, interior)
                rows = start + tl.arange(0, step(side, interior, spec.loops))[None, :]
                tile_keys, tile_targets = keys, targets
                if spec.moves == "strided":
                    tile_keys, tile_targets = _pair_up(at, flow, rows, own, scattered, spec)
                stats = load_stats(flow.stats, rows, interior)
                block = Block(rows, tile_keys, None if scattered else first_key)
                tile = recompute(at, key, stats, flow.chosen, block, interior, spec)
                if d_value is not None:
                    kept = dropout(at, tile.weights, rows, tile_targets, spec)
                    value_total = mix(
                        value_total, kept, flow.grad, rows, value_columns, spec.value_dim,
                        interior, spec.precision, spec.merges,
                    )  # fmt: skip
                if d_key is not None:
                    d_weights = weights_gradient(at, flow, tile, stats, value, block, tile_targets, interior, spec)
                    delta, pooled = load_sums(at, flow, rows, interior, spec)
                    others = flow.chosen & (own != stats.key)
                    d_products, _, _ = differentiate(at, tile, d_weights, delta, pooled, others, spec)
                    key_total = mix(
                        key_total, d_products, at.query, rows, key_columns, spec.head_dim,
                        interior, spec.precision, spec.merges,
                    )  # fmt: skip

    if d_key is not None:
        into = locate(d_key, batch, key_head, tl.where(chunk < key_chunks, x.seqlen_k, 0))
        store(into, own, key_columns[None, :], spec.head_dim, key_total * x.scale)
    if d_value is not None:
        into = locate(d_value, batch, key_head, tl.where(chunk < value_chunks, x.seqlen_k, 0))
        store(into, own, value_columns[None, :], spec.value_dim, value_total * x.dropout_gain)


@triton.jit
def _pair_up(
    at: Head, flow: Flow, rows: tl.tensor, own: tl.tensor, owns_values: tl.constexpr, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Keys and their targets, where the program owns one side and the table gives the other."""
    other = move(at, flow.table, flow.chosen, rows, own, spec)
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
    spec: tl.constexpr,
) -> None:
    """Add one tile of the gradient of a mask, bias or map to `into`, summing over the axes that it broadcasts along.

    On each axis either `kept` or `summed` is 1. The sum is shared among `parts` programs, each with a copy of `into`.
    """
    program, own_keys = peel(tl.program_id(0), kept.keys)
    program, own_rows = peel(program, kept.rows)
    copy_and_batch, own_head = peel(program, kept.heads)
    part, own_batch = peel(copy_and_batch, kept.batch)
    down = x.first_row + own_rows * spec.block_m + tl.arange(0, spec.block_m)[:, None]
    across = tl.arange(0, spec.block_n)[None, :]

    total = tl.zeros([spec.block_m, spec.block_n], tl.float32)
    for turn in range(part, summed.batch * summed.heads * summed.rows * summed.keys, parts):
        outer, key_tile = peel(turn, summed.keys)
        outer, row_tile = peel(outer, summed.rows)
        batch, head = peel(outer, summed.heads)
        batch, head = batch + own_batch, head + own_head
        rows, start = down + row_tile * spec.block_m, (own_keys + key_tile) * spec.block_n
        block = Block(rows, start + across, start)
        first_row = x.first_row + (own_rows + row_tile) * spec.block_m
        at = open_head(x, batch, head, head // x.group, first_row, first_row + spec.block_m, spec)
        flow = open_flow(up, x, batch, head, spec)

        stats = load_stats(flow.stats, rows)
        query = hold(at.query, rows, spec.head_dim, spec.key_chunk)
        tile = recompute(at, query, stats, flow.chosen, block, False, spec)
        targets = move(at, flow.table, flow.chosen, rows, block.keys, spec)
        grad = hold(flow.grad, rows, spec.value_dim, spec.value_chunk)
        d_weights = weights_gradient(at, flow, tile, stats, grad, block, targets, False, spec)
        delta, pooled = load_sums(at, flow, rows, False, spec)
        others = flow.chosen & (block.keys != stats.key)
        _, d_bias, d_map = differentiate(at, tile, d_weights, delta, pooled, others, spec)
        total += d_map if of_map else d_bias

    across += own_keys * spec.block_n
    if one_row:
        total, down = tl.sum(total, 0, keep_dims=True), tl.zeros([1, 1], tl.int32)
    if one_key:
        total, across = tl.sum(total, 1, keep_dims=True), tl.zeros([1, 1], tl.int32)
    gradient, width = locate(into, copy_and_batch, own_head, x.end_row), round_down(x.seqlen_k, into.unit)
    store(gradient, down, across, width, load(gradient, down, across, width) + total)
