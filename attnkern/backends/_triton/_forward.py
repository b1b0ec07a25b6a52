"""The launches of the forward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern._core.call import Call
from attnkern._core.kinds import TABLE
from attnkern.backends import _buffers
from attnkern.backends._triton import _device, _tiles
from attnkern.backends._triton._arguments import Inputs, View, constants, fields, head_set, matrix, packer
from attnkern.backends._triton._derangement import Derangement
from attnkern.backends._triton._launcher import Launcher
from attnkern.backends._triton._outputs import Slot, forward_kernel, split_kernel
from attnkern.backends._triton._spec import differs_by_row, needs, specify
from attnkern.backends._triton._split import FIELDS, MOST_SPLITS
from attnkern.backends._triton._spread import spreading
from attnkern.backends._triton._stats import Stats
from attnkern.backends._triton._weights import WriteWeights

STATS = len(Stats._fields)
_MOST_SLOTS = 12  # each is unrolled in the kernel
LEAST_SPLIT = 128  # keys that are worth a program
SPLITS_ABOVE = 512  # keys; a power of two. On fewer, a second launch costs more than it gains.

_new = tuple.__new__


class Forward:
    """All the launches of calls with one signature."""

    def __init__(self, call: Call, outputs: Sequence[Tensor], stats: Tensor | None) -> None:
        self._pack = spreading(call, packer(call))
        self._output = matrix(None if call.value is None else outputs[0])
        self._stats = matrix(None) if stats is None and call.value is not None else fields(call, unit=4)
        self._groups = [_Group(call, members) for members in _groups(call)]
        count = len(outputs) if call.value is None else 0
        self._weights = [WriteWeights(call.only(index), outputs[index]) for index in range(count)]
        self._alone = self._groups[0] if len(outputs) == 1 and not count else None
        self._heads = head_set(call.heads_of(0))

    def __call__(self, call: Call, outputs: Sequence[Tensor], stats: Tensor | None) -> None:
        batch, _, seqlen_q, _ = call.query.shape
        x = self._pack(call, seqlen_q, call.key.shape[2])
        if self._weights and stats is None:
            stats = _buffers.stats(call, STATS)
        if self._alone is not None:  # the usual call, without the loops
            self._alone(call, x, (_new(Slot, (self._output(outputs[0]), self._stats(stats), self._heads)),), batch)
            return
        own_stats: Sequence[Any] = [None] * len(outputs) if stats is None else stats.split(STATS, 2)
        for group in self._groups:
            slots = [
                _new(Slot, (self._output(outputs[i]), self._stats(own_stats[i]), heads)) for i, heads in group.slots
            ]
            group(call, x, tuple(slots), batch)
        for index, write in enumerate(self._weights):
            write(call.only(index), x, outputs[index], self._stats(own_stats[index]))


def _groups(call: Call) -> list[list[int]]:
    """The outputs that share a launch. It holds one derangement, and none that would slow the others down."""
    permutes = [i for i, code in enumerate(call.kinds) if TABLE[code].derangement]
    alone = permutes if differs_by_row(call) else permutes[1:]
    rest = [i for i in range(len(call.kinds)) if i not in alone]
    return [rest[i : i + _MOST_SLOTS] for i in range(0, len(rest), _MOST_SLOTS)] + [[i] for i in alone]


def may_split(call: Call) -> bool:
    return call.query.shape[2] <= _tiles.FEW and call.key.shape[2] > SPLITS_ABOVE


def divide_keys(x: Inputs, programs: int, multiprocessors: int, block_n: int) -> tuple[int, int] | None:
    """The number of splits and the keys in each, as `split_range` takes them. `None` if a window leaves too few."""
    keys = x.seqlen_k
    if x.edits is not None:
        keys -= max(x.edits.lower_diagonal, 0) // block_n * block_n
        if keys <= SPLITS_ABOVE:
            return None
    # Aim at two programs a multiprocessor. Rounding a split up to whole tiles then still leaves one for each.
    wanted = min(-(-2 * multiprocessors // programs), MOST_SPLITS.value)
    split_keys = max(-(-keys // (wanted * block_n)) * block_n, LEAST_SPLIT, block_n)
    return -(-keys // split_keys), split_keys


class _Group:
    """Some outputs of a call, from one pass over its scores."""

    def __init__(self, call: Call, members: Sequence[int]) -> None:
        self.slots = [(i, head_set(call.heads_of(i))) for i in members]
        part = call._replace(
            kinds=[call.kinds[i] for i in members], kind_heads=[flag for i in members for flag in call.heads_of(i)]
        )
        spec, kinds, device = specify(part, "forward"), tuple(TABLE[code] for code in part.kinds), call.query.device
        needed = needs(spec, kinds, tuple(heads is not None for _, heads in self.slots))
        self._spec, self._needs = constants(spec), constants(needed)
        self._launch = Launcher(forward_kernel, device, spec.warps, spec.stages)
        self._derangement = None
        if needed.moved:
            self._derangement = Derangement(call, members[needed.derangement_of.index(True)])

        self._heads, self._block_m, self._block_n = call.query.shape[1], spec.block_m, spec.block_n
        self._packing = self._heads // call.key.shape[1] if spec.packed else 1
        self._chunks = _tiles.chunks(spec.value_dim, spec.value_chunk)
        self._enough = 0  # programs; a launch of fewer splits the keys
        if may_split(call) and spec.moves != "strided":
            merging = specify(part, "merge")
            self._enough, self._merging = _device.multiprocessors(device), constants(merging)
            self._merge_chunks = _tiles.chunks(spec.value_dim, merging.value_chunk)
            self._split = Launcher(split_kernel, device, spec.warps, spec.stages)
            self._merge = Launcher(forward_kernel, device, merging.warps, merging.stages)
            sums = needed.mixed + needed.moved + needed.mapped + needed.summed
            self._part_width = FIELDS.value + sums * spec.value_dim
            self._parts = fields(call, unit=4 if spec.value_dim % 4 == 0 else 1)

    def __call__(self, call: Call, x: Inputs, slots: tuple[Any, ...], batch: int) -> None:
        if self._derangement is None:
            self._run(call, x, slots, None, batch)
        else:
            for band in self._derangement.bands(call, x):
                self._run(call, band.inputs, slots, band.targets, batch)

    def _run(self, call: Call, x: Inputs, slots: tuple[Any, ...], targets: View | None, batch: int) -> None:
        seqlen_q, packing = x.end_row - x.first_row, self._packing
        programs = batch * self._heads // packing * -(-seqlen_q * packing // self._block_m) * self._chunks
        splitting = programs < self._enough and divide_keys(x, programs, self._enough, self._block_n)
        if not splitting:
            self._launch(programs, x, slots, targets, None, 0, self._spec, self._needs)
            return
        splits, split_keys = splitting
        shape = (batch, self._heads, seqlen_q * splits, self._part_width)
        parts = self._parts(_buffers.empty(call.query, shape, torch.float32))
        self._split(programs * splits, x, slots, targets, parts, splits, split_keys, self._spec, self._needs)
        rows = batch * self._heads * seqlen_q * self._merge_chunks
        self._merge(rows, x, slots, targets, parts, splits, self._merging, self._needs)
