"""The launches of a reading pass, and of its backward pass."""

from typing import Any

import torch
from torch import Tensor

from attnkern._core.call import Call, Gradients
from attnkern._core.stats import Read, Readings
from attnkern.backends import _buffers
from attnkern.backends._triton import _device, _tiles
from attnkern.backends._triton._arguments import Inputs, constants, entries, fields, matrix, packer, term
from attnkern.backends._triton._backward import Backward
from attnkern.backends._triton._forward import divide_keys, may_split
from attnkern.backends._triton._launcher import Launcher
from attnkern.backends._triton._read_gradients import ReadUpstream
from attnkern.backends._triton._read_kernels import ReadViews, read_kernel, received_kernel, split_read_kernel
from attnkern.backends._triton._spec import specify
from attnkern.backends._triton._split import FIELDS
from attnkern.backends._triton._spread import Spread, spreading


class ReadForward:
    """For the reading passes with one signature."""

    def __init__(self, call: Call, wanted: Read, output: Tensor | None, stats: Tensor, readings: Readings) -> None:
        spec, device = specify(call, "forward", read=wanted), call.query.device
        self._pack, self._groups, self._at = spreading(call, packer(call)), term(wanted.groups), term(wanted.at)
        self._output, self._stats, self._rows = matrix(output), fields(call, unit=4), entries(readings.rows)
        self._top_key = entries(readings.top_key if wanted.top else None)
        self._spec, self._block_m, self._block_n = constants(spec), spec.block_m, spec.block_n
        self._launch = Launcher(read_kernel, device, spec.warps, spec.stages)
        self._packing = call.query.shape[1] // call.key.shape[1] if spec.packed else 1
        self._chunks = _tiles.chunks(spec.value_dim, spec.value_chunk)
        self._chunks *= _tiles.chunks(wanted.num_groups, spec.groups or 1)
        self._received = _Received(call, readings.received) if wanted.received else None

        self._enough = 0  # programs; a launch of fewer splits the keys
        if may_split(call) and not spec.many_groups:
            merging = specify(call, "merge", read=wanted)
            self._enough, self._merging = _device.multiprocessors(device), constants(merging)
            self._merge_chunks = _tiles.chunks(spec.value_dim, merging.value_chunk)
            self._split = Launcher(split_read_kernel, device, spec.warps, spec.stages)
            self._merge = Launcher(read_kernel, device, merging.warps, merging.stages)
            self._part_width = FIELDS.value + spec.value_dim + spec.groups
            self._parts = fields(call, unit=4 if spec.value_dim % 4 == 0 else 1)

    def __call__(self, call: Call, wanted: Read, output: Tensor | None, stats: Tensor, readings: Readings) -> None:
        batch, heads, seqlen_q, _ = call.query.shape
        x, packing = self._pack(call, seqlen_q, call.key.shape[2]), self._packing
        read = ReadViews(
            self._groups(wanted.groups), self._at(wanted.at), wanted.sinks, wanted.num_groups,
            self._output(output), self._stats(stats), self._rows(readings.rows), self._top_key(readings.top_key),
        )  # fmt: skip
        programs = batch * heads // packing * -(-seqlen_q * packing // self._block_m) * self._chunks
        if splitting := programs < self._enough and divide_keys(x, programs, self._enough, self._block_n):
            splits, split_keys = splitting
            shape = (batch, heads, seqlen_q * splits, self._part_width)
            parts = self._parts(_buffers.empty(call.query, shape, torch.float32))
            self._split(programs * splits, x, read, parts, splits, split_keys, self._spec)
            self._merge(batch * heads * seqlen_q * self._merge_chunks, x, read, parts, splits, self._merging)
        else:
            self._launch(programs, x, read, None, 0, self._spec)
        if self._received is not None:
            self._received(call, x, read.stats, readings.received)


class _Received:
    def __init__(self, call: Call, received: Tensor) -> None:
        spec = specify(call._replace(value=None), "keys", read=Read())
        self._spec, self._block_n, self._received = constants(spec), spec.block_n, entries(received)
        self._spread = Spread(call, 2) if spec.map == "spread" else None
        self._launch = Launcher(received_kernel, received.device, spec.warps, spec.stages)

    def __call__(self, call: Call, x: Inputs, stats: Any, received: Tensor) -> None:
        if self._spread is not None:
            x = x._replace(map=self._spread(call))
        programs = received.shape[0] * x.heads * -(-x.seqlen_k // self._block_n)
        self._launch(programs, x, stats, self._received(received), self._spec)


class ReadBackward:
    """The usual backward kernels, with the gradients of the statistics. The top key comes from `stats`."""

    def __init__(
        self,
        call: Call,
        wanted: Read,
        grad: Any,
        grad_rows: Tensor,
        output: Any,
        stats: Tensor,
        rows: Tensor,
        top_key: Tensor,
        into: Gradients,
    ) -> None:
        self._backward = Backward(call, [grad], [output], stats, into, wanted)
        self._rows, self._groups, self._at = entries(rows), term(wanted.groups), term(wanted.at)

    def __call__(
        self,
        call: Call,
        wanted: Read,
        grad: Any,
        grad_rows: Tensor,
        output: Any,
        stats: Tensor,
        rows: Tensor,
        top_key: Tensor,
        into: Gradients,
    ) -> None:
        lines = (self._groups(wanted.groups), self._at(wanted.at))
        reading = ReadUpstream(self._rows(grad_rows), self._rows(rows), *lines, wanted.num_groups)
        self._backward(call, [grad], [output], stats, into, reading)
