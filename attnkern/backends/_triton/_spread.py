"""Spreading a `GroupMap`'s table along one side of the scores, so that tiles of it load a word at a time.

Along the keys it becomes `table[group, key_groups[s]]`: one row for each group of queries, which all its queries share.
The kernels that own keys and step along the queries get the same for the transposed table.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from attnkern._core.call import Call
from attnkern.backends import _buffers
from attnkern.backends._triton._arguments import Inputs, View, rows_of_words, term, varies
from attnkern.backends._triton._labels import load_labels, locate_line
from attnkern.backends._triton._launcher import Launcher
from attnkern.backends._triton._memory import locate, peel
from attnkern.backends._triton._spec import map_reach

_POSITIONS = tl.constexpr(1024)  # that one program writes

Packer = Callable[[Call, int, int], Inputs]


class Spread:
    """For calls with one signature. `axis` is that of the scores: 2 for the queries, and 3 for the keys."""

    def __init__(self, call: Call, axis: int) -> None:
        self._axis = axis
        table, labels = self._sides(call)
        self._table, self._labels, self._view = term(table), term(labels), rows_of_words(labels.shape[axis])
        self._by_batch, self._by_head = varies(table, 0) or varies(labels, 0), varies(table, 1)
        self._launch = Launcher(spread_kernel, table.device, warps=4, stages=1)

    def _sides(self, call: Call) -> tuple[Tensor, Tensor]:
        assert call.map is not None
        table, labels = (call.map, call.key_groups) if self._axis == 3 else (call.map.mT, call.query_groups)
        assert labels is not None
        return table, labels

    def __call__(self, call: Call) -> View:
        table, labels = self._sides(call)
        batch, heads = table.shape[0] if self._by_batch else 1, table.shape[1] if self._by_head else 1
        (rows, columns), length = table.shape[2:], labels.shape[self._axis]
        spread = self._view(_buffers.empty(table, (batch, heads, rows, (length + 3) // 4 * 4)))
        programs = batch * heads * rows * -(-length // _POSITIONS.value)
        self._launch(programs, self._table(table), self._labels(labels), spread, heads, rows, columns, length)
        return spread


def spreading(first: Call, pack: Packer) -> Packer:
    """`pack`, with the table spread along the keys if calls like `first` read it that way."""
    if map_reach(first) != "spread":
        return pack
    spread = Spread(first, 3)
    return lambda call, seqlen_q, seqlen_k: pack(call, seqlen_q, seqlen_k)._replace(map=spread(call))


@triton.jit
def spread_kernel(table: View, labels: View, spread: View, heads: int, rows: int, columns: int, length: int) -> None:
    program, part = peel(tl.program_id(0), tl.cdiv(length, _POSITIONS))
    program, row = peel(program, rows)
    batch, head = peel(program, heads)
    positions = part * _POSITIONS + tl.arange(0, _POSITIONS)
    groups = load_labels(locate_line(labels, batch), positions, length, columns)
    source, target = locate(table, batch, head, rows), locate(spread, batch, head, rows)
    entries = tl.load(source.data + row * source.row + groups * source.column)
    tl.store(target.data + row * target.row + positions, entries, positions < (length + 3) // 4 * 4)
