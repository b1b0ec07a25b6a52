"""The host's side of the forward and reading passes: which launches a call takes, and what each is handed."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern._core.call import Call
from attnkern._core.kinds import TABLE
from attnkern._core.stats import Read, Readings
from attnkern.backends import _buffers
from attnkern.backends._triton import card, tiling
from attnkern.backends._triton.arguments import (
    Inputs,
    View,
    constant,
    constants,
    entries,
    fields,
    head_flags,
    line,
    matrix,
    packer,
    scales_late,
)
from attnkern.backends._triton.block_info import TileLists
from attnkern.backends._triton.derangement import Derangement
from attnkern.backends._triton.forward import MOST_SPLITS, PART_FIELDS, ReadViews, Slot, forward_kernel
from attnkern.backends._triton.launch import Launcher
from attnkern.backends._triton.score_mod import Stats
from attnkern.backends._triton.spec import differs_by_row, has_room, needs, rebuilds, specify, sums_mass_later
from attnkern.backends._triton.statistics import Rebuilding
from attnkern.backends._triton.weights import WriteWeights

STATS = len(Stats._fields)
_MOST_SLOTS = 12  # each is unrolled in the kernel
LEAST_SPLIT = 128  # keys that are worth a program
SPLITS_ABOVE = 512  # keys; a power of two. On fewer, a second launch costs more than it gains.

_new = tuple.__new__


class Share(NamedTuple):
    """The heads of one output that get one kind."""

    output: int
    kind: int
    heads: tuple[int, ...]


class Forward:
    """All the launches of calls with one signature."""

    def __init__(self, call: Call, outputs: Sequence[Tensor], stats: Tensor | None) -> None:
        self._output = matrix(None if call.value is None else outputs[0])
        self._stats = matrix(None) if stats is None and call.value is not None else fields(call, unit=4)
        keeps_stats = stats is not None or call.value is None
        self._launches = [
            _ForwardLaunch(part, shares, None, keeps_stats and scales_late(part) != scales_late(call))
            for part, shares in _divide(call)
        ]
        count = len(outputs) if call.value is None else 0
        self._weights = [WriteWeights(call.only(index), outputs[index]) for index in range(count)]

    def __call__(self, call: Call, outputs: Sequence[Tensor], stats: Tensor | None) -> None:
        if self._weights and stats is None:
            stats = _buffers.stats(call, STATS)
        if len(outputs) == 1:  # the usual call, without the loops
            views = [(self._output(outputs[0]), self._stats(stats))]
        else:
            own_stats: Sequence[Any] = [None] * len(outputs) if stats is None else stats.split(STATS, 2)
            views = [(self._output(x), self._stats(own)) for x, own in zip(outputs, own_stats, strict=True)]
        for launch in self._launches:
            launch(call, views, None)
        for index, write in enumerate(self._weights):
            write(call.only(index), outputs[index], views[index][1])


class ReadForward:
    """For the reading passes with one signature.

    Reading must change no bit of the output. Where it needs other tiles or finer arithmetic than attending does, the
    statistics and the output take a launch each.
    """

    def __init__(self, call: Call, wanted: Read, output: Tensor | None, stats: Tensor, readings: Readings) -> None:
        self._attend = None
        if output is not None and not _can_read_along(call, wanted):
            self._attend, call, output = Forward(call, [output], None), call._replace(value=None), None
        self._output, self._stats, self._rows = matrix(output), fields(call, unit=4), entries(readings.rows)
        self._groups = line(
            wanted.groups if wanted.num_groups and not sums_mass_later(wanted) else None,
            call.query.shape[2] > tiling.SHORT,
        )
        self._at, self._top_key = line(wanted.at), entries(readings.top_key if wanted.top else None)
        self._launch = _ForwardLaunch(call, [Share(0, 0, ())], wanted, False)
        self._rebuilding = Rebuilding(call._replace(value=None), wanted, readings) if rebuilds(wanted) else None

    def __call__(self, call: Call, wanted: Read, output: Tensor | None, stats: Tensor, readings: Readings) -> None:
        read = ReadViews(
            self._groups(wanted.groups), self._at(wanted.at), wanted.sinks, wanted.num_groups,
            self._rows(readings.rows), self._top_key(readings.top_key),
        )  # fmt: skip
        self._launch(call, [(self._output(output), self._stats(stats))], read)
        if self._attend is not None and output is not None:
            self._attend(call, [output], None)
        if self._rebuilding is not None:
            self._rebuilding(call, wanted, self._stats(stats), readings)


def _can_read_along(call: Call, wanted: Read) -> bool:
    reading, attending = specify(call, "forward", read=wanted), specify(call, "forward")
    is_same = (reading.softcap, reading.folds) == (attending.softcap, attending.folds)
    return is_same and len(_divide(call)) == 1 and has_room(call, wanted)


def _divide(call: Call) -> list[tuple[Call, list[Share]]]:
    """The launches of a call. Heads that nothing names keep their bits, if need be through a launch of their own."""
    changed = [Share(i, kind, tuple(call.heads_of(i))) for i, kind in enumerate(call.kinds)]
    plain = [Share(x.output, 0, tuple(1 - flag for flag in x.heads)) for x in changed if not all(x.heads)]
    changed = [x for x in changed if any(x.heads)]
    # A launch holds one derangement, and none that would slow the others down.
    permutes = [x for x in changed if TABLE[x.kind].derangement]
    alone = permutes if differs_by_row(call) else permutes[1:]
    together, without_map = [x for x in changed if x not in alone], []
    if call.map is not None and not all(call.compose_heads) and not _sums_alike(call.plain()):
        plain, without_map = (_on_heads(plain, call.compose_heads, flag) for flag in (1, 0))
    if not any(TABLE[x.kind].scores for x in together):  # the others have a softmax, and tiles, of their own
        together, plain = together + plain, []
    lists = [(call, x) for x in (together, plain, *([x] for x in alone))] + [(call.without_map(), without_map)]
    return [
        (
            whole._replace(
                kinds=[x.kind for x in shares], kind_heads=[h * (x.kind > 0) for x in shares for h in x.heads]
            ),
            shares,
        )
        for whole, listed in lists
        for shares in (listed[i : i + _MOST_SLOTS] for i in range(0, len(listed), _MOST_SLOTS))
    ]


def _on_heads(shares: Sequence[Share], flags: Sequence[int], flag: int) -> list[Share]:
    cut = (x._replace(heads=tuple(a * (b == flag) for a, b in zip(x.heads, flags, strict=True))) for x in shares)
    return [x for x in cut if any(x.heads)]


def _sums_alike(call: Call) -> bool:
    """Whether the heads that the map leaves alone come out as they do without it."""
    order = operator.attrgetter("block_m", "block_n", "key_chunk", "value_chunk", "warps", "loops", "late_scale")
    return order(specify(call, "forward")) == order(specify(call.without_map(), "forward"))


class _ForwardLaunch:
    """Some shares of a call's outputs, from one pass over its scores."""

    def __init__(self, call: Call, shares: Sequence[Share], wanted: Read | None, scales_stats: bool) -> None:
        spec, device = specify(call, "forward", read=wanted), call.query.device
        needed = needs(spec, tuple(TABLE[x.kind] for x in shares), scales_stats)
        self._pack, self._slots = packer(call), [(x.output, head_flags(x.heads, device)) for x in shares]
        self._constants = (constant(False), constants(spec), constants(needed))
        self._launch = Launcher(forward_kernel, device, spec.warps, spec.stages)
        self._lists = TileLists(call, spec) if spec.listed else None
        permuted = [x.output for x in shares if TABLE[x.kind].derangement]
        self._derangement = Derangement(call, permuted[0]) if needed.moved else None

        self._block_m, self._block_n = spec.block_m, spec.block_n
        self._packing = call.query.shape[1] // call.key.shape[1] if spec.packed else 1
        self._chunks = tiling.chunks(spec.value_dim, spec.value_chunk)
        self._enough = 0  # programs; a launch of fewer splits the keys
        if call.query.shape[2] <= tiling.FEW and spec.moves != "strided":
            merging = specify(call, "merge", read=wanted)
            self._enough, self._merge_chunks = (
                card.multiprocessors(device),
                tiling.chunks(spec.value_dim, merging.value_chunk),
            )
            self._merging = (constant(True), constants(merging), constants(needed))
            self._merge = Launcher(forward_kernel, device, merging.warps, merging.stages)
            sums = needed.mixed + needed.moved + needed.mapped + needed.summed
            self._part_width = PART_FIELDS.value + sums * spec.value_dim + spec.groups
            self._parts = fields(call, unit=4 if spec.value_dim % 4 == 0 else 1)
            self._no_parts = self._parts(call.query.new_empty((0,) * 4, dtype=torch.float32))  # one variant for both

    def __call__(self, call: Call, views: Sequence[tuple[Any, Any]], read: ReadViews | None) -> None:
        slots = tuple([_new(Slot, (*views[i], heads and heads(), None)) for i, heads in self._slots])
        if self._derangement is None:
            self._run(call, self._pack(call), slots, read, None)
        else:
            for band in self._derangement.bands(call, self._pack(call)):
                self._run(call, band.inputs, slots, read, band.targets)

    def _run(self, call: Call, x: Inputs, slots: tuple[Any, ...], read: ReadViews | None, targets: View | None) -> None:
        batch, seqlen_q, packing = call.query.shape[0], x.end_row - x.first_row, self._packing
        programs = batch * x.heads // packing * -(-seqlen_q * packing // self._block_m) * self._chunks
        if not self._enough:
            groups = (read.groups, read.num_groups) if read else ()
            x, lists = self._lists(x, batch, *groups) if self._lists else (x, None)
            self._launch(programs, x, slots, read, targets, lists, None, 1, 0, *self._constants)
            return
        splits, split_keys = self._divide_keys(x, programs)
        parts = self._no_parts
        if splits > 1:
            shape = (batch, x.heads, seqlen_q * splits, self._part_width)
            parts = self._parts(_buffers.empty(call.query, shape, torch.float32))
        self._launch(programs * splits, x, slots, read, targets, None, parts, splits, split_keys, *self._constants)
        if splits > 1:
            rows = batch * x.heads * seqlen_q * self._merge_chunks
            self._merge(rows, x, slots, read, targets, None, parts, splits, 0, *self._merging)

    def _divide_keys(self, x: Inputs, programs: int) -> tuple[int, int]:
        """The number of splits, and the keys in each. They start where the first query's window does."""
        keys, block_n = x.seqlen_k, self._block_n
        if x.edits is not None:
            keys -= max(x.edits.lower_diagonal, 0) // block_n * block_n
        if keys <= SPLITS_ABOVE or programs >= self._enough:
            return 1, x.seqlen_k
        # Aim at two programs a multiprocessor. Rounding a split up to whole tiles then still leaves one for each.
        wanted = min(-(-2 * self._enough // programs), MOST_SPLITS.value)
        split_keys = max(-(-keys // (wanted * block_n)) * block_n, LEAST_SPLIT, block_n)
        return -(-keys // split_keys), split_keys
