"""The weights themselves, written tile by tile once the forward pass has found each row's statistics."""

import triton
import triton.language as tl
from torch import Tensor

from attnkern._core.call import Call
from attnkern.backends._triton._arguments import HeadSet, Inputs, View, constants, head_set, includes, matrix
from attnkern.backends._triton._derangement import bands_of, locate_table
from attnkern.backends._triton._head import open_head
from attnkern.backends._triton._launcher import Launcher
from attnkern.backends._triton._memory import hold, locate, locate_fields, peel, round_down, store
from attnkern.backends._triton._recompute import recompute
from attnkern.backends._triton._spec import specify
from attnkern.backends._triton._stats import load_stats
from attnkern.backends._triton._steps import dropout, move
from attnkern.backends._triton._terms import Block


class WriteWeights:
    """For calls with one kind and one signature."""

    def __init__(self, call: Call, output: Tensor) -> None:
        self._spec = specify(call, "weights")
        self._output, self._heads, self._bands = matrix(output, step=8), head_set(call.kind_heads), bands_of(call)
        self._launch = Launcher(weights_kernel, output.device, self._spec.warps, self._spec.stages)

    def __call__(self, call: Call, x: Inputs, output: Tensor, stats: View) -> None:
        spec, (batch, heads, _, seqlen_k) = self._spec, output.shape
        for inputs, targets, _ in self._bands(call, x):
            tiles = -(-(inputs.end_row - inputs.first_row) // spec.block_m) * -(-seqlen_k // spec.block_n)
            self._launch(
                batch * heads * tiles, inputs, self._output(output), stats, self._heads, targets, constants(spec)
            )


@triton.jit
def weights_kernel(
    x: Inputs, output: View, stats: View, heads: "HeadSet", targets: View | None, spec: tl.constexpr
) -> None:
    program, key_tile = peel(tl.program_id(0), tl.cdiv(x.seqlen_k, spec.block_n))
    program, head = peel(program, x.heads)
    batch, row_tile = peel(program, tl.cdiv(x.end_row - x.first_row, spec.block_m))
    first_row = x.first_row + row_tile * spec.block_m
    rows = first_row + tl.arange(0, spec.block_m)[:, None]
    start = key_tile * spec.block_n
    block = Block(rows, start + tl.arange(0, spec.block_n)[None, :], start)
    at = open_head(x, batch, head, head // x.group, first_row, first_row + spec.block_m, spec)
    chosen = includes(heads, head)

    query = hold(at.query, rows, spec.head_dim, spec.key_chunk)
    tile = recompute(
        at, query, load_stats(locate_fields(stats, batch, head, x.end_row), rows), chosen, block, False, spec
    )
    keys = move(at, locate_table(targets, x, batch, head), chosen, rows, block.keys, spec)
    weights = dropout(at, tile.weights, rows, keys, spec) * at.dropout_gain
    store(locate(output, batch, head, x.end_row), rows, keys, round_down(x.seqlen_k, output.unit), weights)
