"""The statistics that are taken from the finished weights, and what every statistic adds to the backward pass.

The forward kernel finds those that fade with its running maximum. The kernels here then rebuild the weights tile by
tile from the rows' statistics: for `received`, the top `k`, `pooled`, and a `mass` with many groups or key weights.

Each statistic is a sum over its row of `p` times something, so each adds a term to the gradient of `p`. Whatever would
be the same for every key is left out, as the softmax takes it away. The log-sum-exp acts through the row's `delta`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attnkern._core.call import Call
from attnkern._core.stats import Read, Readings
from attnkern.backends import _buffers
from attnkern.backends._triton import tiling
from attnkern.backends._triton.arguments import Inputs, View, constant, constants, entries, fields, line, packer, term
from attnkern.backends._triton.block_info import (
    assign,
    extent,
    key_block,
    keys_in_groups,
    keys_of,
    open_rows,
    query_range,
    row_block,
    step,
)
from attnkern.backends._triton.launch import Launcher
from attnkern.backends._triton.memory import (
    Block,
    Matrix,
    dot,
    gather,
    hold,
    is_key,
    load,
    load_field,
    load_labels,
    load_line,
    locate,
    locate_fields,
    locate_line,
    peel,
    round_down,
    store,
)
from attnkern.backends._triton.score_mod import (
    ENTROPY,
    LN_2,
    NEG_INF,
    ROW_SUM,
    TOP_WEIGHT,
    WEIGHT_AT,
    Head,
    Stats,
    Tile,
    as_factor,
    exp,
    forbid,
    load_stats,
    log2_softmax,
    masses_of,
    one_hot,
    open_head,
    read_map,
    score,
    sum_by_group,
)
from attnkern.backends._triton.spec import FAST_GROUPS, group_chunk, specify, sums_mass_later

_ROWS = tl.constexpr(128)  # a step of `pool_kernel`
_MOST_TOP = tl.constexpr(32)
_UNRANKED = tl.constexpr(-(2**63))


class Rebuilding:
    """Those launches, for the reading passes with one signature."""

    def __init__(self, call: Call, wanted: Read, readings: Readings) -> None:
        device = call.query.device
        self._pack, self._groups, self._key_weights = packer(call), line(wanted.groups), term(wanted.key_weights)
        self._sums_mass, self._row_groups = sums_mass_later(wanted), line(wanted.row_groups)
        self._views = [entries(x if x.numel() > 0 else None) for x in readings]
        self._received = KeySums(call, Read(), readings.received) if wanted.received else None
        self._rank_spec, self._sum_spec = specify(call, "term", read=Read()), specify(call, "table", read=Read())
        self._rank = Launcher(rank_kernel, device, self._rank_spec.warps, stages=1)
        self._sum_mass, self._sum_pooled = (
            Launcher(mass_kernel, device, self._sum_spec.warps, self._sum_spec.stages) for _ in range(2)
        )
        self._pool = Pooling(call, readings.pooled) if wanted.row_groups is not None else None

    def __call__(self, call: Call, wanted: Read, stats: View, readings: Readings) -> None:
        x, batch = self._pack(call), call.query.shape[0]
        views = Readings(*(view(buffer) for view, buffer in zip(self._views, readings, strict=True)))
        groups, key_weights = self._groups(wanted.groups), self._key_weights(wanted.key_weights)
        if self._received is not None:
            self._received(x, stats, None, readings.received)
        if wanted.top_k:
            programs = batch * x.heads * -(-x.end_row // self._rank_spec.block_m)
            into = (views.top_keys, views.top_weights, wanted.top_k)
            self._rank(programs, x, stats, key_weights, *into, constants(self._rank_spec))
        tiles, spec = batch * x.heads * -(-x.end_row // self._sum_spec.block_m), constants(self._sum_spec)
        if self._sums_mass:
            programs = tiles * tiling.chunks(wanted.num_groups, FAST_GROUPS)
            sizes: tuple[Any, ...] = (wanted.num_groups, 0, constant(FAST_GROUPS), constant(False))
            self._sum_mass(programs, x, stats, groups, key_weights, views.rows, *sizes, spec)
        if self._pool is not None:
            readings.pooled.zero_()
            for by_row, *chunk in self._pool(x, self._row_groups(wanted.row_groups), readings.pooled):
                sizes = (wanted.pooled_columns, *chunk, constant(True))
                self._sum_pooled(tiles, x, stats, groups, key_weights, by_row, *sizes, spec)


@triton.jit
def _final_scores(at: Head, held: tl.tensor, block: Block, interior: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    scores = score(at, held, block, read_map(at, block, interior, spec), interior, spec).composed
    return tl.where(forbid(at, block, interior, spec), scores, NEG_INF)


@triton.jit
def rank_kernel(
    x: Inputs, stats: View, key_weights: View | None, top_keys: View, top_weights: View, k: int, spec: tl.constexpr
) -> None:
    """Each row holds its best `k` so far, in no order. A tile hands over its best keys for as long as any gets in."""
    place = assign(x, tl.program_id(0), 1, 1, spec)
    at, rows, places = open_rows(x, place, spec), place.rows, tl.arange(0, _MOST_TOP)[None, :]
    row, tiles = (
        load_stats(locate_fields(stats, place.batch, place.head, x.end_row), rows),
        keys_of(at, place, None, spec),
    )
    query, factors = (
        hold(at.query, rows, spec.head_dim, spec.key_chunk),
        locate(key_weights, place.batch, place.head, 0),
    )
    # No two places hold the same rank. Those beyond `k` are never the worst.
    held = tl.broadcast_to(
        tl.where(places < k, places.to(tl.int64) + _UNRANKED, -1 - _UNRANKED), [spec.block_m, _MOST_TOP]
    )
    held_weights = tl.zeros([spec.block_m, _MOST_TOP], tl.float32)
    for offset in range(0, tiles.end - tiles.start, spec.block_n):
        block = key_block(rows, tiles, offset, spec.block_n, False, spec)
        scores = _final_scores(at, query, block, False, spec)
        weights = exp(at, scores - row.row_max, spec) * row.inverse_sum
        if key_weights is not None:
            factor = load_line(factors.data, block.keys, at.seqlen_k)
            weights *= factor
            scores = (scores * at.scale if spec.late_scale else scores) + tl.log(factor)
        ranks = tl.where((scores > NEG_INF) & (rows < x.end_row), _rank(scores, block.keys), _UNRANKED)
        best, worst = tl.max(ranks, 1, keep_dims=True), tl.min(held, 1, keep_dims=True)
        while tl.max((best > worst).to(tl.int32)) > 0:
            is_best, gives_way = ranks == best, (held == worst) & (best > worst)
            held_weights = tl.where(gives_way, tl.sum(tl.where(is_best, weights, 0.0), 1, keep_dims=True), held_weights)
            held, ranks = tl.where(gives_way, best, held), tl.where(is_best, _UNRANKED, ranks)
            best, worst = tl.max(ranks, 1, keep_dims=True), tl.min(held, 1, keep_dims=True)

    held = tl.where(places < k, held, _UNRANKED)
    weight = tl.full([spec.block_m, 1], float("inf"), tl.float32)
    found_keys, found_weights = tl.zeros_like(held), held_weights
    for i in range(k):
        best = tl.max(held, 1, keep_dims=True)
        # Rounding may order two weights otherwise than their ranks.
        weight = tl.minimum(weight, tl.sum(tl.where(held == best, held_weights, 0.0), 1, keep_dims=True))
        key = tl.where(best < _UNRANKED + _MOST_TOP, -1, ~best & 0x7FFFFFFF)
        found_keys, found_weights = tl.where(places == i, key, found_keys), tl.where(places == i, weight, found_weights)
        held = tl.where(held == best, _UNRANKED, held)
    store(locate(top_keys, place.batch, place.head, x.end_row), rows, places, k, found_keys)
    store(locate(top_weights, place.batch, place.head, x.end_row), rows, places, k, found_weights)


@triton.jit
def _rank(scores: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """An int64 that rises with the score, and on a tie falls with the key. Adding 0 turns -0 into +0."""
    bits = (scores + 0.0).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64) << 32 | (keys ^ 0x7FFFFFFF).to(tl.int64)


@triton.jit
def mass_kernel(
    x: Inputs,
    stats: View,
    groups: View,
    key_weights: View | None,
    into: View,
    num_groups: int,
    first_group: int,
    chunk: tl.constexpr,
    pools: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    """The weights of each row, summed over `chunk` groups of keys.

    If it `pools`, those from `first_group` go to a buffer, with the sink's share taken off. Otherwise each chunk has a
    program, and `into` is `Readings.rows`.
    """
    program, part = peel(tl.program_id(0), 1 if pools else tl.cdiv(num_groups, chunk))
    place, first_group = assign(x, program, 1, 1, spec), first_group + part * chunk
    at, rows, columns = open_rows(x, place, spec), place.rows, tl.arange(0, chunk)[None, :]
    row, line = (
        load_stats(locate_fields(stats, place.batch, place.head, x.end_row), rows),
        locate_line(groups, place.batch),
    )
    query, factors = (
        hold(at.query, rows, spec.head_dim, spec.key_chunk),
        locate(key_weights, place.batch, place.head, 0),
    )
    tiles = keys_in_groups(at, place, line, num_groups, first_group, chunk, spec)
    total = tl.zeros([spec.block_m, chunk], tl.float32)
    for interior in tl.static_range(spec.loops):
        for offset in range(0, extent(tiles, interior, spec), step(spec.block_n, interior, spec.loops)):
            block = key_block(rows, tiles, offset, step(spec.block_n, interior, spec.loops), interior, spec)
            r = exp(at, _final_scores(at, query, block, interior, spec) - row.row_max, spec)
            if key_weights is not None:
                r *= load_line(factors.data, block.keys, at.seqlen_k, interior)
            labels = load_labels(line, tl.trans(block.keys), at.seqlen_k, num_groups, interior)
            total += sum_by_group(at, r, labels, first_group + columns, True, spec)
    result = locate(into, place.batch, place.head, x.end_row)
    if pools:
        store(result, rows, columns, chunk, total * row.level)
    else:
        store(masses_of(result), rows, first_group + columns, num_groups, total * row.inverse_sum)


class Pooling:
    """Adds sums over groups of queries to a table `[B, H, Gq, Gk]`, a chunk of its columns at a time."""

    def __init__(self, call: Call, table: Tensor) -> None:
        self._chunk, self._by_row, self._table = group_chunk(table.shape[3]), fields(call, unit=4), entries(table)
        self._launch = Launcher(pool_kernel, table.device, warps=4, stages=1)

    def __call__(self, x: Inputs, labels: View, table: Tensor) -> Iterator[tuple[View, int, tl.constexpr]]:
        """Yields a buffer for each row's sums over a chunk, its first group and its width. The caller fills it."""
        (batch, heads, query_groups, key_groups), chunk = table.shape, constant(self._chunk)
        by_row = self._by_row(_buffers.empty(table, (batch, heads, x.end_row - x.first_row, self._chunk)))
        for first_group in range(0, key_groups, self._chunk):
            yield by_row, first_group, chunk
            sizes = (heads, x.first_row, x.end_row, query_groups, key_groups, first_group, chunk)
            self._launch(batch * heads * query_groups, by_row, labels, self._table(table), *sizes)


@triton.jit
def pool_kernel(
    by_row: View,
    labels: View,
    into: View,
    heads: int,
    first_row: int,
    end_row: int,
    table_rows: int,
    table_columns: int,
    first_group: int,
    chunk: tl.constexpr,
) -> None:
    """Add the rows of one group of queries to their row of `into`. Other groups' rows are not loaded."""
    program, group = peel(tl.program_id(0), table_rows)
    batch, head = peel(program, heads)
    count, columns = end_row - first_row, tl.arange(0, chunk)[None, :]
    sums, line = locate(by_row, batch, head, count), locate_line(labels, batch) + first_row
    total = tl.zeros([_ROWS, chunk], tl.float32)
    for start in range(0, count, _ROWS):
        rows = start + tl.arange(0, _ROWS)[:, None]
        is_member = load_labels(line, rows, count, table_rows) == group
        total += load(sums, tl.where(is_member, rows, count), columns, chunk)
    table, row = locate(into, batch, head, table_rows), group + tl.zeros([1, 1], tl.int32)
    columns += first_group
    store(
        table, row, columns, table_columns, load(table, row, columns, table_columns) + tl.sum(total, 0, keep_dims=True)
    )


class ReadUpstream(NamedTuple):
    grad_rows: View
    rows: View  # `Readings.rows`
    groups: View | None
    at: View | None
    row_groups: View | None
    key_weights: View | None
    grad_pooled: View | None
    grad_sinks: View | None
    num_groups: int  # of keys
    num_row_groups: int
    unused: None = None  # as in `Edits`


class ReadFlow(NamedTuple):
    """One head of `ReadUpstream`."""

    grad_rows: Matrix
    rows: Matrix
    groups: tl.tensor
    at: tl.tensor
    row_groups: tl.tensor
    key_weights: Matrix
    grad_pooled: Matrix
    num_groups: tl.tensor


@triton.jit
def open_read_flow(up: ReadUpstream, batch: tl.tensor, head: tl.tensor, end_row: tl.tensor) -> ReadFlow:
    return ReadFlow(
        locate(up.grad_rows, batch, head, end_row),
        locate(up.rows, batch, head, end_row),
        locate_line(up.groups, batch),
        locate_line(up.at, batch),
        locate_line(up.row_groups, batch),
        locate(up.key_weights, batch, head, 1),
        locate(up.grad_pooled, batch, head, up.num_row_groups),
        up.num_groups,
    )


@triton.jit
def add_statistics(
    at: Head,
    flow: ReadFlow,
    d_p: tl.tensor,
    tile: Tile,
    stats: Stats,
    block: Block,
    interior: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    rows = block.rows
    rows_exist: tl.constexpr = interior and rows.shape[1] > 1
    if spec.key_weights or spec.pools or spec.many_groups:
        d_p += _key_weighted(at, flow, _gradient_by_group(at, flow, stats, block, spec), block, spec)
    elif spec.groups > 0:
        d_p = _add_masses(at, flow, d_p, block, rows_exist, interior, spec)
    if spec.entropy:
        logs = tl.where(tile.p > 0, log2_softmax(at, tile.scores.composed, stats, spec), 0.0)
        d_p = tl.fma(logs, load_field(flow.grad_rows, rows, ENTROPY, rows_exist) * -LN_2, d_p)
    if spec.top_weight:
        d_p = tl.where(is_key(block, stats.key), d_p + load_field(flow.grad_rows, rows, TOP_WEIGHT, rows_exist), d_p)
    if spec.weight_at:
        is_asked = is_key(block, load_line(flow.at, rows, at.end_row, rows_exist))
        d_p = tl.where(is_asked, d_p + load_field(flow.grad_rows, rows, WEIGHT_AT, rows_exist), d_p)
    return d_p


@triton.jit
def _add_masses(
    at: Head,
    flow: ReadFlow,
    d_p: tl.tensor,
    block: Block,
    rows_exist: tl.constexpr,
    interior: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    """Each key gets the gradient of its group's mass. For few groups that is a product with one-hot labels."""
    d_mass, groups = masses_of(flow.grad_rows), tl.arange(0, spec.groups)
    labels = load_labels(flow.groups, block.keys, at.seqlen_k, flow.num_groups, interior)
    if block.rows.shape[1] == 1:
        given = as_factor(at, load(d_mass, block.rows, groups[None, :], flow.num_groups), spec)
        d_p = dot(given, one_hot(labels, groups[:, None], given.dtype), d_p, spec.precision)
    else:
        given = as_factor(at, load(d_mass, block.rows, groups[:, None], flow.num_groups, rows_exist), spec)
        d_p = dot(one_hot(labels, groups[None, :], given.dtype), given, d_p, spec.precision)
    return d_p


@triton.jit
def _gradient_by_group(at: Head, flow: ReadFlow, stats: Stats, block: Block, spec: tl.constexpr) -> tl.tensor:
    """The gradient of each weighted weight, from `mass` and `pooled`, with any number of groups."""
    found = _pooled_gradient(at, flow, stats, block) if spec.pools else 0.0
    if spec.groups > 0:
        d_mass = masses_of(flow.grad_rows)
        lines = d_mass.data + tl.minimum(block.rows, at.end_row - 1) * d_mass.row
        found += gather(lines + load_labels(flow.groups, block.keys, at.seqlen_k, flow.num_groups))
    return found


@triton.jit
def _pooled_gradient(at: Head, flow: ReadFlow, stats: Stats, block: Block) -> tl.tensor:
    table = flow.grad_pooled
    lines = table.data + load_labels(flow.row_groups, block.rows, at.end_row, table.length) * table.row
    labels = load_labels(flow.groups, block.keys, at.seqlen_k, flow.num_groups)
    return gather(lines + labels) * tl.where(block.rows < at.end_row, share_of(stats), 0.0)


@triton.jit
def share_of(stats: Stats) -> tl.tensor:
    """What the sink leaves of a row's weight. Without one it is exactly 1."""
    return tl.where(stats.level == stats.inverse_sum, 1.0, stats.level / stats.inverse_sum)


@triton.jit
def _key_weighted(at: Head, flow: ReadFlow, x: tl.tensor, block: Block, spec: tl.constexpr) -> tl.tensor:
    return x * load_line(flow.key_weights.data, block.keys, at.seqlen_k) if spec.key_weights else x


@triton.jit
def pooled_terms(at: Head, flow: ReadFlow, p: tl.tensor, stats: Stats, block: Block, spec: tl.constexpr) -> tl.tensor:
    """What each weight adds to `pooled`, times the gradient of that. A row's sum flows back through its share."""
    return p * _key_weighted(at, flow, _pooled_gradient(at, flow, stats, block), block, spec)


@triton.jit
def delta_of_statistics(at: Head, flow: ReadFlow, rows: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The row's sum of `p` times what `add_statistics` adds, which is each statistic times its gradient."""
    delta = tl.zeros(rows.shape, tl.float32)
    if spec.entropy:
        delta += _times_gradient(flow, rows, ENTROPY)
    if spec.top_weight:
        delta += _times_gradient(flow, rows, TOP_WEIGHT)
    if spec.weight_at:
        delta += _times_gradient(flow, rows, WEIGHT_AT)
    if spec.groups > 0:
        for start in range(0, flow.num_groups, spec.groups):
            groups = start + tl.arange(0, spec.groups)[None, :]
            d_mass = load(masses_of(flow.grad_rows), rows, groups, flow.num_groups)
            if not spec.many_groups and not spec.key_weights:
                d_mass = as_factor(at, d_mass, spec).to(tl.float32)
            delta += tl.sum(d_mass * load(masses_of(flow.rows), rows, groups, flow.num_groups), 1, keep_dims=True)
    return delta


@triton.jit
def lse_gradient(flow: ReadFlow, rows: tl.tensor) -> tl.tensor:
    return _times_gradient(flow, rows, ROW_SUM)


@triton.jit
def _times_gradient(flow: ReadFlow, rows: tl.tensor, column: tl.constexpr) -> tl.tensor:
    return load_field(flow.rows, rows, column) * load_field(flow.grad_rows, rows, column)


class KeySums:
    """`received`; or with a `ReadUpstream`, the gradient of the key weights."""

    def __init__(self, call: Call, wanted: Read, into: Tensor) -> None:
        spec = specify(call, "sums", read=wanted)
        self._spec, self._block_n, self._into = constants(spec), spec.block_n, entries(into)
        self._launch = Launcher(key_sums_kernel, into.device, spec.warps, spec.stages)

    def __call__(self, x: Inputs, stats: View, up: ReadUpstream | None, into: Tensor) -> None:
        self._launch(
            into.shape[0] * x.heads * -(-x.seqlen_k // self._block_n), x, stats, up, self._into(into), self._spec
        )


@triton.jit
def key_sums_kernel(x: Inputs, stats: View, up: ReadUpstream | None, into: View, spec: tl.constexpr) -> None:
    """On tiles of keys by queries. The tiles are added up in float64, since there may be thousands."""
    program, head = peel(tl.program_id(0), x.heads)
    batch, key_tile = peel(program, tl.cdiv(x.seqlen_k, spec.block_n))
    first_key = key_tile * spec.block_n
    keys = first_key + tl.arange(0, spec.block_n)[:, None]
    at = open_head(x, batch, head, head // x.group, 0, x.end_row, spec)
    fields = locate_fields(stats, batch, head, round_down(x.end_row + 3, 4))
    tiles, key = query_range(at, first_key, 0, spec), hold(at.key, keys, spec.head_dim, spec.key_chunk)

    total = tl.zeros([spec.block_n], tl.float64)
    for interior in tl.static_range(spec.loops):
        for offset in range(0, extent(tiles, interior, spec), step(spec.block_m, interior, spec.loops)):
            block = row_block(keys, first_key, tiles, offset, interior, spec)
            row = load_stats(fields, block.rows, interior)
            factor = row.level
            if spec.key_weights:
                flow = open_read_flow(up, batch, head, x.end_row)
                factor = row.inverse_sum * _gradient_by_group(at, flow, row, block, spec)
            terms = exp(at, _final_scores(at, key, block, interior, spec) - row.row_max, spec) * factor
            total += tl.sum(terms if interior else tl.where(block.rows < x.end_row, terms, 0.0), 1).to(tl.float64)
    store(locate(into, batch, head, 1), tl.zeros([1, 1], tl.int32), keys, x.seqlen_k, total[:, None])
