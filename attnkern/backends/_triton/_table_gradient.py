"""The gradient of a `GroupMap`'s table: each row's sums over the groups of keys, then those over the groups of rows."""

import triton
import triton.language as tl
from torch import Tensor

from attnkern._core.call import Call
from attnkern.backends import _buffers
from attnkern.backends._triton._arguments import Inputs, View, constant, constants, entries, fields
from attnkern.backends._triton._groups import sum_by_group
from attnkern.backends._triton._head import open_head
from attnkern.backends._triton._labels import load_labels, locate_line
from attnkern.backends._triton._launcher import Launcher
from attnkern.backends._triton._memory import hold, load, locate, peel, store
from attnkern.backends._triton._ranges import extent, key_range, only_if, step
from attnkern.backends._triton._recompute import differentiate, recompute
from attnkern.backends._triton._scan import key_block
from attnkern.backends._triton._spec import Spec, group_chunk
from attnkern.backends._triton._stats import load_stats
from attnkern.backends._triton._steps import move
from attnkern.backends._triton._upstream import Upstream, load_sums, open_flow, weights_gradient

_ROWS = tl.constexpr(128)  # a step of `table_kernel`


class TableGradient:
    """For calls with one signature. A table that is wider than a chunk takes a pass over the scores for each."""

    name = "map"

    def __init__(self, call: Call, spec: Spec, gradient: Tensor) -> None:
        self._spec, self._block_m, self._chunk = constants(spec), spec.block_m, group_chunk(gradient.shape[3])
        self._by_row, self._gradient = fields(call, unit=4), entries(gradient)
        self._sum_keys = Launcher(group_sums_kernel, gradient.device, spec.warps, spec.stages)
        self._sum_rows = Launcher(table_kernel, gradient.device, warps=4, stages=1)

    def __call__(self, x: Inputs, up: Upstream, batch: int, gradient: Tensor) -> None:
        rows, (query_groups, key_groups) = x.end_row - x.first_row, gradient.shape[2:]
        by_row = self._by_row(_buffers.empty(gradient, (batch, x.heads, rows, self._chunk)))
        for first_group in range(0, key_groups, self._chunk):
            tiles = batch * x.heads * -(-rows // self._block_m)
            self._sum_keys(tiles, x, up, by_row, first_group, constant(self._chunk), self._spec)
            table_rows = batch * x.heads * query_groups
            self._sum_rows(table_rows, x, by_row, self._gradient(gradient), first_group, constant(self._chunk))


@triton.jit
def group_sums_kernel(
    x: Inputs, up: Upstream, by_row: View, first_group: int, chunk: tl.constexpr, spec: tl.constexpr
) -> None:
    """The gradient of the map, summed over each of `chunk` groups of keys. `by_row` starts at `x.first_row`."""
    row_tiles = tl.cdiv(x.end_row - x.first_row, spec.block_m)
    program, head = peel(tl.program_id(0), x.heads)
    batch, row_tile = peel(program, row_tiles)
    first = x.first_row + (row_tiles - 1 - row_tile) * spec.block_m
    rows, columns = first + tl.arange(0, spec.block_m)[:, None], tl.arange(0, chunk)[None, :]
    at = open_head(x, batch, head, head // x.group, first, first + spec.block_m, spec)
    flow = open_flow(up, x, batch, head, spec)
    tiles = only_if(key_range(at, first, tl.full([], 0, tl.int32), x.seqlen_k, spec), at.composed)
    query = hold(at.query, rows, spec.head_dim, spec.key_chunk)
    grad = hold(flow.grad, rows, spec.value_dim, spec.value_chunk)
    stats = load_stats(flow.stats, rows)
    delta, pooled = load_sums(at, flow, rows, False, spec)

    total = tl.zeros([spec.block_m, chunk], tl.float32)
    for interior in tl.static_range(spec.loops):
        for offset in range(0, extent(tiles, interior), step(spec.block_n, interior, spec.loops)):
            block = key_block(rows, tiles, offset, interior, spec)
            tile = recompute(at, query, stats, flow.chosen, block, interior, spec)
            targets = move(at, flow.table, flow.chosen, rows, block.keys, spec)
            d_weights = weights_gradient(at, flow, tile, stats, grad, block, targets, interior, spec)
            others = flow.chosen & (block.keys != stats.key)
            _, _, d_map = differentiate(at, tile, d_weights, delta, pooled, others, spec)
            keys = tl.trans(block.keys)
            labels = load_labels(at.edits.key_groups, keys, at.seqlen_k, at.edits.table_columns, interior)
            total += sum_by_group(at, d_map, labels, first_group + columns, False, spec)
    store(locate(by_row, batch, head, x.end_row - x.first_row), rows - x.first_row, columns, chunk, total)


@triton.jit
def table_kernel(x: Inputs, by_row: View, into: View, first_group: int, chunk: tl.constexpr) -> None:
    """Add the rows of one group of queries to their row of `into`. Other groups' rows are not loaded."""
    program, group = peel(tl.program_id(0), x.edits.table_rows)
    batch, head = peel(program, x.heads)
    count, columns = x.end_row - x.first_row, tl.arange(0, chunk)[None, :]
    sums, labels = locate(by_row, batch, head, count), locate_line(x.edits.query_groups, batch) + x.first_row
    total = tl.zeros([_ROWS, chunk], tl.float32)
    for start in range(0, count, _ROWS):
        rows = start + tl.arange(0, _ROWS)[:, None]
        is_member = load_labels(labels, rows, count, x.edits.table_rows) == group
        total += load(sums, tl.where(is_member, rows, count), columns, chunk)
    table, row = locate(into, batch, head, x.edits.table_rows), group + tl.zeros([1, 1], tl.int32)
    columns, width = first_group + columns, x.edits.table_columns
    store(table, row, columns, width, load(table, row, columns, width) + tl.sum(total, 0, keep_dims=True))
