"""What the statistics of a reading pass add to the backward kernels.

Each is a sum over its row of `p` times something, so each adds a term to the gradient of `p`. Whatever would be the
same for every key is left out, as the softmax takes it away. The log-sum-exp acts through the row's `delta`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.backends._triton._arguments import View
from attnkern.backends._triton._groups import as_factor, one_hot
from attnkern.backends._triton._head import Head
from attnkern.backends._triton._labels import load_labels, load_line, locate_line
from attnkern.backends._triton._memory import Matrix, load, load_field, locate
from attnkern.backends._triton._recompute import Tile
from attnkern.backends._triton._stats import ENTROPY, ROW_SUM, TOP_WEIGHT, WEIGHT_AT, Stats, masses_of
from attnkern.backends._triton._steps import LN_2, log2_softmax
from attnkern.backends._triton._terms import Block, is_key


class ReadUpstream(NamedTuple):
    grad_rows: View
    rows: View  # `Readings.rows`
    groups: View | None
    at: View | None
    num_groups: int
    unused: None = None  # as in `Edits`


class ReadFlow(NamedTuple):
    """One head of `ReadUpstream`."""

    grad_rows: Matrix
    rows: Matrix
    groups: tl.tensor
    at: tl.tensor
    num_groups: tl.tensor


@triton.jit
def open_read_flow(up: ReadUpstream, batch: tl.tensor, head: tl.tensor, end_row: tl.tensor) -> ReadFlow:
    return ReadFlow(
        locate(up.grad_rows, batch, head, end_row),
        locate(up.rows, batch, head, end_row),
        locate_line(up.groups, batch),
        locate_line(up.at, batch),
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
    if spec.groups > 0:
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
    if spec.many_groups:
        d_p += load(d_mass, block.rows, labels, flow.num_groups, rows_exist)
    elif block.rows.shape[1] == 1:
        given = as_factor(at, load(d_mass, block.rows, groups[None, :], flow.num_groups), spec)
        d_p = tl.dot(given, one_hot(labels, groups[:, None], given.dtype), d_p, input_precision=spec.precision)
    else:
        given = as_factor(at, load(d_mass, block.rows, groups[:, None], flow.num_groups, rows_exist), spec)
        d_p = tl.dot(one_hot(labels, groups[None, :], given.dtype), given, d_p, input_precision=spec.precision)
    return d_p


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
            if not spec.many_groups:
                d_mass = as_factor(at, d_mass, spec).to(tl.float32)
            delta += tl.sum(d_mass * load(masses_of(flow.rows), rows, groups, flow.num_groups), 1, keep_dims=True)
    return delta


@triton.jit
def lse_gradient(flow: ReadFlow, rows: tl.tensor) -> tl.tensor:
    return _times_gradient(flow, rows, ROW_SUM)


@triton.jit
def _times_gradient(flow: ReadFlow, rows: tl.tensor, column: tl.constexpr) -> tl.tensor:
    return load_field(flow.rows, rows, column) * load_field(flow.grad_rows, rows, column)
