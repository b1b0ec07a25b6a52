"""The backward pass, and its launches. Each result has one writer and a fixed order of sums, so none needs atomics."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnkern._core.call import TERMS, Call, Gradients
from attnkern._core.stats import Read
from attnkern.backends import _buffers
from attnkern.backends._triton import tiling
from attnkern.backends._triton.arguments import (
    Inputs,
    View,
    constants,
    entries,
    fields,
    head_flags,
    line,
    matrix,
    packer,
    term,
)
from attnkern.backends._triton.block_info import (
    Range,
    TileLists,
    assign,
    extent,
    find_tile,
    key_block,
    keys_in_groups,
    keys_of,
    only_if,
    open_rows,
    query_range,
    step,
    with_list,
)
from attnkern.backends._triton.derangement import bands_of, locate_table
from attnkern.backends._triton.launch import Launcher
from attnkern.backends._triton.memory import (
    Block,
    Matrix,
    chunk_columns,
    hold,
    includes,
    load,
    load_field,
    load_term,
    locate,
    locate_fields,
    mix,
    peel,
    products,
    round_down,
    store,
    store_field,
)
from attnkern.backends._triton.score_mod import (
    Head,
    Stats,
    Tile,
    differentiate,
    dropout,
    load_stats,
    move,
    open_head,
    recompute,
    softmax_gradient,
    sum_by_group,
    table_labels,
)
from attnkern.backends._triton.spec import Spec, specify
from attnkern.backends._triton.statistics import (
    KeySums,
    Pooling,
    ReadUpstream,
    add_statistics,
    delta_of_statistics,
    lse_gradient,
    open_read_flow,
    pooled_terms,
    share_of,
)


class Upstream(NamedTuple):
    """What the backward kernels read beside the inputs."""

    grad: View | None  # `None` in a reading pass whose output has no gradient
    stats: View
    sums: View | None  # float32 [B, H, 2, T]: each row's `delta` and `pooled`, which `queries_kernel` writes
    heads: View | None
    table: View | None  # the derangement's targets; its sources when the values' gradient is computed
    reading: Any  # `ReadUpstream`, or `None`
    unused: None = None  # as in `Edits`


class Flow(NamedTuple):
    """One head of `Upstream`."""

    grad: Matrix
    stats: Matrix
    sums: Matrix
    chosen: tl.tensor
    table: Matrix
    reading: Any  # `ReadFlow`, or a placeholder


@triton.jit
def open_flow(up: Upstream, x: Inputs, batch: tl.tensor, head: tl.tensor, spec: tl.constexpr) -> Flow:
    padded = round_down(x.end_row + 3, 4)  # as the fields are, so that they load a word at a time
    return Flow(
        locate(up.grad, batch, head, x.end_row),
        locate_fields(up.stats, batch, head, padded),
        locate_fields(up.sums, batch, head, padded),
        includes(up.heads, batch, head),
        locate_table(up.table, x, batch, head),
        open_read_flow(up.reading, batch, head, x.end_row) if spec.reading else 0,
    )


@triton.jit
def load_sums(
    at: Head, flow: Flow, rows: tl.tensor, interior: tl.constexpr, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if spec.softmax:
        delta, pooled = load_field(flow.sums, rows, 0, interior), load_field(flow.sums, rows, 1, interior)
        if not interior:  # the padding was never written
            delta, pooled = tl.where(rows < at.end_row, delta, 0.0), tl.where(rows < at.end_row, pooled, 0.0)
    else:
        delta, pooled = tl.zeros(rows.shape, tl.float32), tl.zeros(rows.shape, tl.float32)
    return delta, pooled


@triton.jit
def weights_gradient(
    at: Head,
    flow: Flow,
    tile: Tile,
    stats: Stats,
    held: tl.tensor,
    block: Block,
    targets: tl.tensor,
    interior: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    """The gradient of a tile's weights, which land on the values `targets`."""
    if spec.value_dim > 0:
        d_weights = products(
            held, flow.grad, block.rows, at.value, targets, spec.value_dim, spec.value_chunk, interior, spec.precision
        )
    elif spec.reading:
        d_weights = tl.zeros_like(tile.p)
    else:
        # A weight that is fixed at 0 passes nothing on, not even the infinity that a logarithm gives it.
        live = tile.allowed & ((tile.weights != 0) | at.composed) if spec.on == "weights" else tile.weights != 0
        landed = block if spec.moves == "" else Block(block.rows, targets, None, 0, 0)
        given = load_term(flow.grad, landed, at.seqlen_k, tl.full([], 1, tl.int1), spec.grad, interior)
        d_weights = tl.where(live, given.to(tl.float32), 0.0)
    if spec.dropout:
        d_weights = dropout(at, d_weights * at.dropout_gain, block.rows, targets, spec)
    if spec.reading:
        d_weights = add_statistics(at, flow.reading, d_weights, tile, stats, block, interior, spec)
    return d_weights


class Counts(NamedTuple):
    """Sizes along the four axes of the scores, with rows and keys counted in tiles."""

    batch: int
    heads: int
    rows: int
    keys: int


@triton.jit
def _differentiate_block(
    at: Head,
    flow: Flow,
    query: tl.tensor,
    grad: tl.tensor,
    stats: Stats,
    rows: tl.tensor,
    block: Block,
    delta: tl.tensor,
    pooled: tl.tensor,
    interior: tl.constexpr,
    spec: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """What `differentiate` gives for one block of keys, in a kernel that holds its rows of queries."""
    tile = recompute(at, query, stats, flow.chosen, block, interior, spec)
    targets = move(at, flow.table, flow.chosen, rows, block.keys, spec)
    d_weights = weights_gradient(at, flow, tile, stats, grad, block, targets, interior, spec)
    others = flow.chosen & (block.keys != stats.key)
    return differentiate(at, tile, d_weights, delta, pooled, others, spec)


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
        for offset in range(0, extent(tiles, interior, spec), step(spec.block_n, interior, spec.loops)):
            block = key_block(rows, tiles, offset, step(spec.block_n, interior, spec.loops), interior, spec)
            tile = recompute(at, query, stats, flow.chosen, block, interior, spec)
            targets = move(at, flow.table, flow.chosen, rows, block.keys, spec)
            d_weights = weights_gradient(at, flow, tile, stats, grad, block, targets, interior, spec)
            terms = tile.p * softmax_gradient(at, tile, d_weights, spec)
            if spec.levels and spec.kind_gradient:
                terms = tl.where(flow.chosen, tile.weights * d_weights, terms)
                others = tile.allowed & (block.keys != stats.key)
                pooled += tl.sum(tl.where(others, d_weights, 0.0), 1)
                count += tl.sum(others.to(tl.int32), 1)
            if spec.pools:
                pooled += tl.sum(pooled_terms(at, flow.reading, tile.p, stats, block, spec), 1)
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
def queries_kernel(
    x: Inputs, up: Upstream, lists: View | None, output: View | None, d_query: View | None, spec: tl.constexpr
) -> None:
    """The rows' sums, and then the gradient of the queries."""
    place = assign(x, tl.program_id(0), 1 if d_query is None else spec.head_dim, spec.key_chunk, spec)
    batch, head, rows, columns = place.batch, place.head, place.rows, place.columns
    at, flow = open_rows(x, place, spec), open_flow(up, x, batch, head, spec)
    tiles = keys_of(at, place, lists, spec)
    query = hold(at.query, rows, spec.head_dim, spec.key_chunk)
    grad = hold(flow.grad, rows, spec.value_dim, spec.value_chunk)
    stats = load_stats(flow.stats, rows)

    if spec.sums_from_results:
        delta, pooled = _sums_from_results(at, locate(output, batch, head, x.end_row), flow, rows, spec)
    else:
        delta, pooled = _sums_by_tile(at, flow, query, grad, stats, rows, tiles, spec)
    if spec.reading:
        delta -= lse_gradient(flow.reading, rows)
    sums = locate_fields(up.sums, batch, head, tl.where(place.chunk == 0, x.end_row, 0))
    if spec.pools:  # the share rises with the log-sum-exp, and falls as much with the sink
        through_share = pooled * (1 - share_of(stats))
        delta -= through_share
        if up.reading.grad_sinks is not None:
            store_field(locate(up.reading.grad_sinks, batch, head, sums.length), rows, 0, -through_share)
    store_field(sums, rows, 0, delta)
    store_field(sums, rows, 1, pooled)

    if d_query is not None:
        total = tl.zeros([spec.block_m, spec.key_chunk], tl.float32)
        for interior in tl.static_range(spec.loops):
            for offset in range(0, extent(tiles, interior, spec), step(spec.block_n, interior, spec.loops)):
                block = key_block(rows, tiles, offset, step(spec.block_n, interior, spec.loops), interior, spec)
                d_products, _, _ = _differentiate_block(
                    at, flow, query, grad, stats, rows, block, delta, pooled, interior, spec
                )
                total = mix(
                    total, d_products, at.key, block.keys, columns, spec.head_dim, interior, spec.precision, spec.merges
                )
        store(locate(d_query, batch, head, x.end_row), rows, columns[None, :], spec.head_dim, total * x.scale)


@triton.jit
def keys_kernel(
    x: Inputs, up: Upstream, lists: View | None, d_key: View | None, d_value: View | None, spec: tl.constexpr
) -> None:
    """The gradients of the keys and the values, on tiles of keys by queries. Under a derangement, only one of them."""
    key_chunks: tl.constexpr = 0 if d_key is None else (spec.head_dim + spec.key_chunk - 1) // spec.key_chunk
    value_chunks: tl.constexpr = 0 if d_value is None else (spec.value_dim + spec.value_chunk - 1) // spec.value_chunk
    chunks: tl.constexpr = max(key_chunks, value_chunks)
    program, chunk = peel(tl.program_id(0), chunks)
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
    halves: tl.constexpr = spec.lists_labels and spec.key_chunk > 64
    # Weights that come straight from a load are not pipelined, for the reason given in `_map_pass`.
    stages: tl.constexpr = None if d_key is not None or spec.softmax else 1

    for member in range(x.group):
        head = key_head * x.group + member
        at, flow = open_head(x, batch, head, key_head, first_row, x.end_row, spec), open_flow(up, x, batch, head, spec)
        tiles = with_list(query_range(at, first_key, first_row, spec), lists, batch, head, key_tile, side)
        keys, targets = own, own  # the weight of each of `keys` lands on the value at `targets`
        if spec.moves == "shared":
            keys, targets = _pair_up(at, flow, own, own, scattered, spec)
        key = hold(at.key, keys, spec.head_dim, spec.key_chunk)
        value = hold(at.value, targets, spec.value_dim, spec.value_chunk)
        for interior in tl.static_range(spec.loops):
            for offset in tl.range(
                0, extent(tiles, interior, spec), _keys_step(side, interior, spec.loops, halves), num_stages=stages
            ):
                start, label, _ = find_tile(tiles, offset, side, interior, spec)
                if interior and _keys_step(side, interior, spec.loops, halves) < side:
                    start += (side - 1) & offset
                rows = start + tl.arange(0, _keys_step(side, interior, spec.loops, halves))[None, :]
                tile_keys, tile_targets = keys, targets
                if spec.moves == "strided":
                    tile_keys, tile_targets = _pair_up(at, flow, rows, own, scattered, spec)
                stats = load_stats(flow.stats, rows, interior)
                block = Block(rows, tile_keys, None if scattered else first_key, label, 0)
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

    if halves:  # the same place, worked out anew so that it holds no registers through the loops
        program, key_head = peel((tl.program_id(0) + tl.minimum(x.seqlen_k, 0)) // chunks, x.heads // x.group)
        batch, key_tile = peel(program, tl.cdiv(x.seqlen_k, spec.block_n))
        own = key_tile * spec.block_n + tl.arange(0, spec.block_n)[:, None]
    if d_key is not None:
        into = locate(d_key, batch, key_head, tl.where(chunk < key_chunks, x.seqlen_k, 0))
        store(into, own, key_columns[None, :], spec.head_dim, key_total * x.scale)
    if d_value is not None:
        into = locate(d_value, batch, key_head, tl.where(chunk < value_chunks, x.seqlen_k, 0))
        store(into, own, value_columns[None, :], spec.value_dim, value_total * x.dropout_gain)


@triton.constexpr_function
def _keys_step(side: int, interior: int, loops: int, halves: bool) -> int:
    """Wide heads leave no registers for a whole tile of a table, so with `halves` mixed tiles take an edge's step."""
    return side // 2 if loops > 1 and side > 32 and (not interior or (halves and interior == 1)) else side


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
        block = Block(rows, start + across, start, 0, 0)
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


class _TableGradient:
    """Each row's sums over a chunk of the groups of keys, and then those over the groups of rows."""

    name = "map"

    def __init__(self, call: Call, spec: Spec, gradient: Tensor) -> None:
        self._spec, self._block_m, self._pool = constants(spec), spec.block_m, Pooling(call, gradient)
        self._launch = Launcher(table_kernel, gradient.device, spec.warps, spec.stages)

    def __call__(self, x: Inputs, up: Upstream, batch: int, gradient: Tensor) -> None:
        for chunk in self._pool(x, x.edits.query_groups, gradient):
            self._launch(batch * x.heads * -(-(x.end_row - x.first_row) // self._block_m), x, up, *chunk, self._spec)


@triton.jit
def table_kernel(
    x: Inputs, up: Upstream, by_row: View, first_group: int, chunk: tl.constexpr, spec: tl.constexpr
) -> None:
    """The gradient of the map, summed over each of `chunk` groups of keys. `by_row` starts at `x.first_row`."""
    place = assign(x, tl.program_id(0), 1, 1, spec)
    batch, head, rows, columns = place.batch, place.head, place.rows, tl.arange(0, chunk)[None, :]
    at, flow = open_rows(x, place, spec), open_flow(up, x, batch, head, spec)
    tiles = keys_in_groups(at, place, at.edits.key_groups, at.edits.table_columns, first_group, chunk, spec)
    tiles = only_if(tiles, at.composed, spec)
    query = hold(at.query, rows, spec.head_dim, spec.key_chunk)
    grad = hold(flow.grad, rows, spec.value_dim, spec.value_chunk)
    stats = load_stats(flow.stats, rows)
    delta, pooled = load_sums(at, flow, rows, False, spec)

    total = tl.zeros([spec.block_m, chunk], tl.float32)
    for interior in tl.static_range(spec.loops):
        for offset in range(0, extent(tiles, interior, spec), step(spec.block_n, interior, spec.loops)):
            block = key_block(rows, tiles, offset, step(spec.block_n, interior, spec.loops), interior, spec)
            _, _, d_map = _differentiate_block(at, flow, query, grad, stats, rows, block, delta, pooled, interior, spec)
            labels = table_labels(at, tl.trans(block.keys), False, interior)
            total += sum_by_group(at, d_map, labels, first_group + columns, False, spec)
    store(locate(by_row, batch, head, x.end_row - x.first_row), rows - x.first_row, columns, chunk, total)


_ENOUGH_PROGRAMS = 512  # to fill a card
_LEAST_STEPS = 4  # that are worth a program of their own


class Backward:
    """All the launches of backward passes with one signature, for one output."""

    def __init__(
        self,
        call: Call,
        grads: Sequence[Tensor],
        outputs: Sequence[Tensor],
        stats: Tensor,
        into: Gradients,
        read: Read | None = None,
        needs_sums: bool = False,
    ) -> None:
        # As after `.sum()`: one copy is cheaper than narrow loads for every tile.
        self._copies_grad = call.value is not None and grads[0].shape[3] > 1 and grads[0].stride(3) != 1
        grad = grads[0].contiguous() if self._copies_grad else grads[0]
        spec_of = functools.partial(specify, call, grad=grad, read=read)
        spec, key_spec = spec_of("queries"), spec_of("keys")
        self._pack, self._bands = packer(call), bands_of(call)
        self._heads = head_flags(call.kind_heads, call.query.device)
        self._grad = term(grad) if call.value is None else matrix(grad, in_loop=True)
        self._stats, self._sums = matrix(stats), fields(call, unit=4)

        self._zeros = [] if spec.softmax else [name for name in ("query", "key") if getattr(into, name) is not None]
        if not spec.softmax:
            into = Gradients(None, None, into.value, None, None, into.map if spec.on == "weights" else None)
        self._queries = None
        if spec.softmax and (needs_sums or any(x is not None for x in into._replace(value=None))):
            self._queries = _Queries(call, spec, outputs[0], into.query)
        # Every band of rows adds to the gradients of all the keys and values.
        self._in_bands = spec.moves == "strided"
        self._wanted = (into.key is not None, into.value is not None)
        d_key, d_value = self._float32((into.key, into.value)) if self._in_bands else (into.key, into.value)
        self._keys = _keys_launches(call, key_spec, d_key, d_value)
        self._key_lists = TileLists(call, key_spec, owns_keys=True) if self._keys and key_spec.listed else None
        self._terms = [
            _TableGradient(call, spec_of("table"), gradient)
            if name == "map" and spec.table
            else _Term(spec_of("term"), name, gradient)
            for name in TERMS
            if (gradient := getattr(into, name)) is not None
        ]

    def __call__(
        self,
        call: Call,
        grads: Sequence[Tensor],
        outputs: Sequence[Tensor],
        stats: Tensor,
        into: Gradients,
        reading: ReadUpstream | None = None,
    ) -> None:
        batch, heads, seqlen_q, _ = call.query.shape
        x, chosen = self._pack(call), self._heads and self._heads()
        grad = self._grad(grads[0].contiguous() if self._copies_grad else grads[0])
        stats_view, sums = self._stats(stats), None
        if self._queries is not None:
            sums = self._sums(_buffers.empty(stats, (batch, heads, 2, (seqlen_q + 3) // 4 * 4)))
        for name in self._zeros:
            getattr(into, name).zero_()
        totals: tuple[Tensor | None, ...] = (into.key, into.value)
        parts = totals
        if self._in_bands:
            parts = self._float32(totals)
            totals = tuple(None if part is None else torch.zeros_like(part) for part in parts)

        for inputs, targets, sources in self._bands(call, x):
            up = tuple.__new__(Upstream, (grad, stats_view, sums, chosen, targets, reading, None))
            if self._queries is not None:
                self._queries(inputs, up, batch, outputs[0], into.query)
            by_key, lists = self._key_lists(inputs, batch) if self._key_lists else (inputs, None)
            for keys in self._keys:
                keys(by_key, up._replace(table=sources) if keys.reads_sources else up, lists, batch, *parts)
            for launch in self._terms:
                launch(inputs, up, batch, getattr(into, launch.name))
            if self._in_bands:
                _add(totals, parts)

        if self._in_bands:
            for gradient, total in zip((into.key, into.value), totals, strict=True):
                if gradient is not None and total is not None:
                    gradient.copy_(total)

    def _float32(self, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        return tuple(
            _buffers.empty(x, x.shape, torch.float32) if x is not None and wanted else None
            for x, wanted in zip(gradients, self._wanted, strict=True)
        )


class ReadBackward:
    """The same kernels, with the gradients of the statistics. `_protocol.py` lists the arguments."""

    def __init__(
        self, call: Call, wanted: Read, grad: Any, grad_rows: Tensor, output: Any, stats: Tensor, *rest: Any
    ) -> None:
        _, _, into, more = rest  # the top key comes from `stats`
        self._backward = Backward(call, [grad], [output], stats, into, wanted, needs_sums=more.sinks is not None)
        self._views = (
            entries(grad_rows), entries(grad_rows), line(wanted.groups), line(wanted.at), line(wanted.row_groups),
            term(wanted.key_weights), entries(more.pooled), entries(more.sinks),
        )  # fmt: skip
        self._key_sums = None
        if more.key_weights is not None:
            call = call._replace(value=None)
            self._key_sums, self._pack, self._stats = (
                KeySums(call, wanted, more.key_weights),
                packer(call),
                matrix(stats),
            )

    def __call__(
        self, call: Call, wanted: Read, grad: Any, grad_rows: Tensor, output: Any, stats: Tensor, *rest: Any
    ) -> None:
        rows, _, into, more = rest
        given = (
            grad_rows,
            rows,
            wanted.groups,
            wanted.at,
            wanted.row_groups,
            wanted.key_weights,
            more.pooled,
            more.sinks,
        )
        views = [view(x) for view, x in zip(self._views, given, strict=True)]
        reading = ReadUpstream._make([*views, wanted.num_groups or wanted.pooled_columns, wanted.pooled_rows, None])
        self._backward(call, [grad], [output], stats, into, reading)
        if self._key_sums is not None:
            self._key_sums(self._pack(call), self._stats(stats), reading, more.key_weights)


def _add(totals: Sequence[Tensor | None], parts: Sequence[Tensor | None]) -> None:
    for total, part in zip(totals, parts, strict=True):
        if total is not None and part is not None:
            total += part


class _Queries:
    def __init__(self, call: Call, spec: Spec, output: Tensor, d_query: Tensor | None) -> None:
        self._output = matrix(output if spec.sums_from_results else None)
        self._d_query, self._spec, self._block_m = matrix(d_query), constants(spec), spec.block_m
        self._per_tile = call.query.shape[1] * (1 if d_query is None else tiling.chunks(spec.head_dim, spec.key_chunk))
        self._lists = TileLists(call, spec) if spec.listed else None
        self._launch = Launcher(queries_kernel, call.query.device, spec.warps, spec.stages)

    def __call__(self, x: Inputs, up: Upstream, batch: int, output: Tensor, d_query: Tensor | None) -> None:
        programs = batch * -(-(x.end_row - x.first_row) // self._block_m) * self._per_tile
        x, lists = self._lists(x, batch) if self._lists else (x, None)
        self._launch(
            programs,
            x,
            up,
            lists,
            self._output(output),
            self._d_query(d_query),
            self._spec,
        )


class _Keys:
    def __init__(self, call: Call, spec: Spec, d_key: Tensor | None, d_value: Tensor | None) -> None:
        self.reads_sources = spec.moves != "" and d_value is not None
        self._d_key, self._d_value = matrix(d_key), matrix(d_value)
        self._spec, self._block_n = constants(spec), spec.block_n
        self._per_tile = call.key.shape[1] * max(
            0 if d_key is None else tiling.chunks(spec.head_dim, spec.key_chunk),
            0 if d_value is None else tiling.chunks(spec.value_dim, spec.value_chunk),
        )
        self._launch = Launcher(keys_kernel, call.key.device, spec.warps, spec.stages)

    def __call__(
        self, x: Inputs, up: Upstream, lists: View | None, batch: int, d_key: Tensor | None, d_value: Tensor | None
    ) -> None:
        programs = batch * -(-x.seqlen_k // self._block_n) * self._per_tile
        self._launch(programs, x, up, lists, self._d_key(d_key), self._d_value(d_value), self._spec)


def _keys_launches(call: Call, spec: Spec, d_key: Tensor | None, d_value: Tensor | None) -> list[_Keys]:
    if d_key is None and d_value is None:
        return []
    if spec.apart and d_key is not None and d_value is not None:
        # To save registers, or because a key's weight lands on another key's value, so that no program owns both.
        return [_Keys(call, spec, d_key, None), _Keys(call, spec, None, d_value)]
    return [_Keys(call, spec, d_key, d_value)]


class _Term:
    def __init__(self, spec: Spec, name: str, gradient: Tensor) -> None:
        self.name, self._spec, self._view = name, spec, matrix(gradient, step=8)
        self._constants = (name == "map", gradient.shape[2] == 1, gradient.shape[3] == 1, constants(self._spec))
        self._launch = Launcher(term_kernel, gradient.device, self._spec.warps, self._spec.stages)

    def __call__(self, x: Inputs, up: Upstream, batch: int, gradient: Tensor) -> None:
        rows = x.end_row - x.first_row
        counts = (batch, x.heads, -(-rows // self._spec.block_m), -(-x.seqlen_k // self._spec.block_n))
        kept = [count if size > 1 else 1 for count, size in zip(counts, gradient.shape, strict=True)]
        summed = [count // own for count, own in zip(counts, kept, strict=True)]
        parts = max(1, min(_ENOUGH_PROGRAMS // math.prod(kept), math.prod(summed) // _LEAST_STEPS))
        if rows < gradient.shape[2]:
            parts = 1  # a copy would hold the rows of the other bands too
        copies = gradient if parts == 1 else gradient.new_zeros(parts * gradient.shape[0], *gradient.shape[1:])
        sizes = (Counts(*kept), Counts(*summed), parts)
        self._launch(parts * math.prod(kept), x, up, self._view(copies), *sizes, *self._constants)
        if parts > 1:
            gradient += copies.unflatten(0, (parts, -1)).sum(0)
