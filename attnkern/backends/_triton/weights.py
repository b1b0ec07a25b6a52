"""The weights themselves, written tile by tile once the forward pass has found each row's statistics."""

import triton
import triton.language as tl
from torch import Tensor

from attnkern._core.call import Call
from attnkern.backends._triton.arguments import Inputs, View, constants, head_flags, matrix, packer
from attnkern.backends._triton.derangement import bands_of, locate_table
from attnkern.backends._triton.launch import Launcher
from attnkern.backends._triton.memory import Block, hold, includes, locate, locate_fields, peel, round_down, store
from attnkern.backends._triton.score_mod import dropout, load_stats, move, open_head, recompute
from attnkern.backends._triton.spec import specify


class WriteWeights:
    """For calls with one kind and one signature."""

    def __init__(self, call: Call, output: Tensor) -> None:
        self._spec = specify(call, "weights")
        self._pack, self._output, self._bands = packer(call), matrix(output, step=8), bands_of(call)
        self._heads = head_flags(call.kind_heads, output.device)
        self._launch = Launcher(weights_kernel, output.device, self._spec.warps, self._spec.stages)

    def __call__(self, call: Call, output: Tensor, stats: View) -> None:
        spec, (batch, heads, _, seqlen_k) = self._spec, output.shape
        for inputs, targets, _ in self._bands(call, self._pack(call)):
            tiles = -(-(inputs.end_row - inputs.first_row) // spec.block_m) * -(-seqlen_k // spec.block_n)
            self._launch(
                batch * heads * tiles,
                inputs,
                self._output(output),
                stats,
                self._heads and self._heads(),
                targets,
                constants(spec),
            )


@triton.jit
def weights_kernel(
    x: Inputs, output: View, stats: View, heads: View | None, targets: View | None, spec: tl.constexpr
) -> None:
    program, key_tile = peel(tl.program_id(0), tl.cdiv(x.seqlen_k, spec.block_n))
    program, head = peel(program, x.heads)
    batch, row_tile = peel(program, tl.cdiv(x.end_row - x.first_row, spec.block_m))
    first_row = x.first_row + row_tile * spec.block_m
    rows = first_row + tl.arange(0, spec.block_m)[:, None]
    start = key_tile * spec.block_n
    block = Block(rows, start + tl.arange(0, spec.block_n)[None, :], start, 0, 0)
    at = open_head(x, batch, head, head // x.group, first_row, first_row + spec.block_m, spec)
    chosen = includes(heads, batch, head)

    query = hold(at.query, rows, spec.head_dim, spec.key_chunk)
    tile = recompute(
        at, query, load_stats(locate_fields(stats, batch, head, x.end_row), rows), chosen, block, False, spec
    )
    keys = move(at, locate_table(targets, x, batch, head), chosen, rows, block.keys, spec)
    weights = dropout(at, tile.weights, rows, keys, spec) * at.dropout_gain
    store(locate(output, batch, head, x.end_row), rows, keys, round_down(x.seqlen_k, output.unit), weights)
