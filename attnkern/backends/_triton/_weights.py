"""The weights themselves, written tile by tile once the forward pass has found each row's statistics."""

import triton
import triton.language as tl
from torch import Tensor

from attnkern.backends._call import Call
from attnkern.backends._triton._arguments import (
    HeadSet,
    Inputs,
    View,
    constants,
    head_set,
    includes,
    inputs,
    matrix,
    reveal,
    term,
)
from attnkern.backends._triton._derangement import bands, locate_table
from attnkern.backends._triton._device import ceil_div, launch
from attnkern.backends._triton._memory import hold, locate, split, store
from attnkern.backends._triton._plan import plan, traits
from attnkern.backends._triton._recompute import recompute
from attnkern.backends._triton._steps import dropout, load_stats, move, open_head


def write_weights(call: Call, output: Tensor, stats: Tensor) -> None:
    """For a call with one kind."""
    x = inputs(call)
    p = plan(traits(call, x), "weights")
    batch, heads, _, keys = output.shape
    seeds = call.permute_seeds[0] if p.moves and call.permute_seeds is not None else None
    for band in bands(call, x, seeds):
        programs = batch * heads * ceil_div(len(band.rows), p.rows) * ceil_div(keys, p.keys)
        arguments = (band.inputs, term(output), matrix(stats), head_set(tuple(call.kind_heads)), band.targets)
        launch(weights_kernel, output.device, programs, *arguments, constants(p), warps=p.warps, stages=p.stages)


@triton.jit
def weights_kernel(
    x: Inputs, output: View, stats: View, heads: "HeadSet", targets: View | None, plan: tl.constexpr
) -> None:
    program, key_tile = split(tl.program_id(0), tl.cdiv(reveal(x.keys) * x.key_unit, plan.keys))
    program, head = split(program, reveal(x.heads))
    batch, row_tile = split(program, tl.cdiv(reveal(x.end_row) - reveal(x.first_row), plan.rows))
    rows = reveal(x.first_row) + row_tile * plan.rows + tl.arange(0, plan.rows)[:, None]
    keys = key_tile * plan.keys + tl.arange(0, plan.keys)[None, :]
    at, chosen = open_head(x, batch, head), includes(heads, head)

    query = hold(at.query, rows, plan.width, plan.key_chunk)
    tile = recompute(at, query, load_stats(locate(stats, batch, head, at.rows), rows), chosen, rows, keys, plan)
    keys = move(at, locate_table(targets, x, batch, head), chosen, rows, keys, plan)
    weights = dropout(at, tile.weights, rows, keys, plan) * at.dropout_gain
    store(locate(output, batch, head, at.rows), rows, keys, at.keys, weights)
