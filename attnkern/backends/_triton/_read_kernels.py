"""The kernels of a reading pass: plain attention with statistics of each row, and the weight that each key receives."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attnkern.backends._triton._arguments import Inputs, View
from attnkern.backends._triton._assignment import Assignment, assign
from attnkern.backends._triton._head import Head, open_head
from attnkern.backends._triton._labels import load_line, locate_line
from attnkern.backends._triton._memory import hold, locate, locate_fields, peel, round_down, store
from attnkern.backends._triton._ranges import Range, extent, key_range, query_range, step, tile_start
from attnkern.backends._triton._read_scan import NO_KEY, RowSums, merge_row_sums, read_pass, store_row_sums
from attnkern.backends._triton._split import Parts, split_range
from attnkern.backends._triton._stats import (
    ENTROPY,
    MASS,
    ROW_MAX,
    ROW_SUM,
    TOP_WEIGHT,
    WEIGHT_AT,
    finite,
    load_stats,
    masses_of,
    softmax_stats,
    store_stats,
)
from attnkern.backends._triton._steps import LN_2, exp, forbid, read_map, score
from attnkern.backends._triton._terms import Block


class ReadViews(NamedTuple):
    """A `Read`, and where the pass writes."""

    groups: View | None
    at: View | None
    sinks: Tensor | None
    num_groups: int
    output: View | None
    stats: View  # `key` is the top key, and `level` is `inverse_sum` with any sink
    rows: View
    top_key: View | None
    unused: None = None  # as in `Edits`


@triton.jit
def _groups_of(chunk: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    return tl.arange(0, max(spec.groups, 1))[None, :] + chunk * spec.groups


@triton.jit
def _read(at: Head, read: ReadViews, place: Assignment, groups: tl.tensor, tiles: Range, spec: tl.constexpr) -> RowSums:
    asked_key = 0
    if spec.weight_at:
        asked_key = load_line(locate_line(read.at, place.batch), place.rows, at.end_row)
    labels = locate_line(read.groups, place.batch)
    return read_pass(at, place.rows, place.columns, asked_key, labels, groups, read.num_groups, tiles, spec)


@triton.jit
def split_read_kernel(
    x: Inputs, read: ReadViews, buffer: View, splits: int, split_keys: int, spec: tl.constexpr
) -> None:
    """The pass of `read_kernel` over `split_keys` of the keys. All the groups fit in one chunk."""
    program, split = peel(tl.program_id(0), splits)
    place, groups = assign(x, program, spec), _groups_of(0, spec)
    at = open_head(x, place.batch, place.head, place.key_head, place.first_row, place.end_row, spec)
    found = _read(at, read, place, groups, split_range(at, place.first_row, split, split_keys, spec), spec)
    parts = Parts(locate(buffer, place.batch, place.head, x.end_row * splits), place.rows * splits + split)
    store_row_sums(parts, place.chunk, place.columns, groups, found, spec)


@triton.jit
def read_kernel(x: Inputs, read: ReadViews, buffer: View | None, splits: int, spec: tl.constexpr) -> None:
    """Each chunk of the groups has a program. With a `buffer`, a tile is one row, and is merged from there."""
    program, group_chunk = peel(tl.program_id(0), tl.cdiv(read.num_groups, spec.groups) if spec.many_groups else 1)
    place, groups = assign(x, program, spec), _groups_of(group_chunk, spec)
    batch, head = place.batch, place.head
    at = open_head(x, batch, head, place.key_head, place.first_row, place.end_row, spec)
    if buffer is None:
        tiles = key_range(at, place.first_row, tl.full([], 0, tl.int32), x.seqlen_k, spec)
        found = _read(at, read, place, groups, tiles, spec)
    else:
        parts = Parts(locate(buffer, batch, head, place.end_row * splits), place.first_row * splits)
        found = merge_row_sums(at, parts, place.columns, groups, spec)
    _write(at, read, place, group_chunk, groups, found, spec)


@triton.jit
def _write(
    at: Head,
    read: ReadViews,
    place: Assignment,
    group_chunk: tl.tensor,
    groups: tl.tensor,
    found: RowSums,
    spec: tl.constexpr,
) -> None:
    """Every chunk of the output and of the groups finds the same numbers for a row, and the first stores them."""
    batch, head, rows = place.batch, place.head, place.rows
    is_empty, top = found.row_sum == 0, tl.where(found.top < NO_KEY, found.top, -1)
    row_max = found.row_max * at.scale if spec.late_scale else found.row_max
    row_sum = tl.where(is_empty, 1.0, found.row_sum)
    with_sink = row_sum
    if read.sinks is not None:
        with_sink += tl.exp(tl.load(read.sinks + head) - finite(row_max))
    stats = softmax_stats(found.row_max, found.row_sum, top, 1 / with_sink)

    # As one tile: stores of single columns make Triton 3.6 fail in its pass on layouts.
    columns = tl.arange(0, 8)[None, :]
    scalars = tl.where(columns == ROW_MAX, row_max, tl.where(columns == ROW_SUM, row_sum, 0.0))
    if spec.entropy:
        entropy = tl.log(row_sum) - found.weighted_logs * LN_2 * stats.inverse_sum
        scalars = tl.where(columns == ENTROPY, entropy, scalars)
    if spec.top_weight:
        scalars = tl.where(columns == TOP_WEIGHT, tl.where(is_empty, 0.0, stats.inverse_sum), scalars)
    if spec.weight_at:
        scalars = tl.where(columns == WEIGHT_AT, found.weight_at * stats.inverse_sum, scalars)

    end_row = tl.where((place.chunk == 0) & (group_chunk == 0), at.end_row, 0)
    store_stats(locate_fields(read.stats, batch, head, end_row), rows, stats)
    if spec.top_weight:
        tl.store(locate(read.top_key, batch, head, end_row).data + rows, top.to(tl.int64), rows < end_row)
    store(locate(read.rows, batch, head, end_row), rows, columns, MASS, scalars)
    if spec.groups > 0:
        masses = masses_of(locate(read.rows, batch, head, tl.where(place.chunk == 0, at.end_row, 0)))
        store(masses, rows, groups, read.num_groups, found.mass * stats.inverse_sum)
    if read.output is not None:
        output = locate(read.output, batch, head, tl.where(group_chunk == 0, at.end_row, 0))
        store(output, rows, place.columns[None, :], spec.value_dim, found.mixed * stats.inverse_sum)


@triton.jit
def received_kernel(x: Inputs, stats: View, received: View, spec: tl.constexpr) -> None:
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
        for offset in range(0, extent(tiles, interior), step(spec.block_m, interior, spec.loops)):
            rows = tile_start(tiles, offset, interior) + tl.arange(0, step(spec.block_m, interior, spec.loops))[None, :]
            block, row = Block(rows, keys, first_key), load_stats(fields, rows, interior)
            allowed = forbid(at, block, interior, spec)
            if not interior:
                allowed = allowed & (rows < x.end_row)
            scores = score(at, key, block, read_map(at, block, interior, spec), interior, spec).composed
            total += tl.sum(tl.where(allowed, exp(at, scores - row.row_max, spec) * row.level, 0.0), 1).to(tl.float64)
    store(locate(received, batch, head, 1), tl.zeros([1, 1], tl.int32), keys, x.seqlen_k, total[:, None])
