"""What flows back into a tile's weights: from the output, from the weights themselves, and from their statistics."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkern.backends._triton._arguments import HeadSet, Inputs, View, includes
from attnkern.backends._triton._derangement import locate_table
from attnkern.backends._triton._head import Head
from attnkern.backends._triton._memory import Matrix, load_field, locate, locate_fields, products, round_down
from attnkern.backends._triton._read_gradients import ReadUpstream, add_statistics, open_read_flow
from attnkern.backends._triton._recompute import Tile
from attnkern.backends._triton._stats import Stats
from attnkern.backends._triton._steps import dropout
from attnkern.backends._triton._terms import Block, load_term


class Upstream(NamedTuple):
    """What the backward kernels read beside the inputs."""

    grad: View | None  # `None` in a reading pass whose output has no gradient
    stats: View
    sums: View | None  # float32 [B, H, 2, T]: each row's `delta` and `pooled`, which `queries_kernel` writes
    heads: HeadSet
    table: View | None  # the derangement's targets; its sources when the values' gradient is computed
    reading: ReadUpstream | None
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
        includes(up.heads, head),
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
        landed = block if spec.moves == "" else Block(block.rows, targets, None)
        given = load_term(flow.grad, landed, at.seqlen_k, tl.full([], 1, tl.int1), spec.grad, interior)
        d_weights = tl.where(live, given.to(tl.float32), 0.0)
    if spec.dropout:
        d_weights = dropout(at, d_weights * at.dropout_gain, block.rows, targets, spec)
    if spec.reading:
        d_weights = add_statistics(at, flow.reading, d_weights, tile, stats, block, interior, spec)
    return d_weights
