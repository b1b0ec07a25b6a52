"""The launches of the backward pass."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attnkern._core.call import TERMS, Call, Gradients
from attnkern._core.stats import Read
from attnkern.backends import _buffers
from attnkern.backends._triton._arguments import Inputs, constants, fields, head_set, matrix, packer, term
from attnkern.backends._triton._derangement import bands_of
from attnkern.backends._triton._gradients import Counts, keys_kernel, queries_kernel, term_kernel
from attnkern.backends._triton._launcher import Launcher
from attnkern.backends._triton._read_gradients import ReadUpstream
from attnkern.backends._triton._spec import Spec, specify
from attnkern.backends._triton._spread import Spread, spreading
from attnkern.backends._triton._table_gradient import TableGradient
from attnkern.backends._triton._tiles import chunks
from attnkern.backends._triton._upstream import Upstream

_ENOUGH_PROGRAMS = 512  # to fill a card
_LEAST_STEPS = 4  # that are worth a program of their own


class Backward:
    """All the launches of backward passes with one signature, for one output."""

    def __init__(
        self,
        call: Call,
        grads: Sequence[Tensor],
        outputs: Sequence[Tensor],
        stats: Tensor,
        into: Gradients,
        read: Read | None = None,
    ) -> None:
        # As after `.sum()`: one copy is cheaper than narrow loads for every tile.
        self._copies_grad = call.value is not None and grads[0].shape[3] > 1 and grads[0].stride(3) != 1
        grad = grads[0].contiguous() if self._copies_grad else grads[0]
        spec_of = functools.partial(specify, call, grad=grad, read=read)
        spec = spec_of("queries")
        self._pack, self._bands, self._heads = spreading(call, packer(call)), bands_of(call), head_set(call.kind_heads)
        self._grad, self._sums = term(grad) if call.value is None else matrix(grad, in_loop=True), fields(call, unit=4)
        self._stats = matrix(stats)

        self._zeros = [] if spec.softmax else [name for name in ("query", "key") if getattr(into, name) is not None]
        if not spec.softmax:
            into = Gradients(None, None, into.value, None, None, into.map if spec.on == "weights" else None)
        self._queries = None
        if spec.softmax and any(x is not None for x in into._replace(value=None)):
            self._queries = _Queries(call, spec, outputs[0], into.query)
        # Every band of rows adds to the gradients of all the keys and values.
        self._in_bands = spec.moves == "strided"
        self._wanted = (into.key is not None, into.value is not None)
        d_key, d_value = self._float32((into.key, into.value)) if self._in_bands else (into.key, into.value)
        self._keys = _keys_launches(call, spec_of("keys"), d_key, d_value)
        self._spread = Spread(call, 2) if self._keys and spec.map == "spread" else None
        self._terms = [
            TableGradient(call, spec_of("table"), gradient)
            if name == "map" and spec.table
            else _Term(spec_of("term"), name, gradient)
            for name in TERMS
            if (gradient := getattr(into, name)) is not None
        ]

    def __call__(
        self,
        call: Call,
        grads: Sequence[Tensor],
        outputs: Sequence[Tensor],
        stats: Tensor,
        into: Gradients,
        reading: ReadUpstream | None = None,
    ) -> None:
        batch, heads, seqlen_q, _ = call.query.shape
        x = self._pack(call, seqlen_q, call.key.shape[2])
        grad = self._grad(grads[0].contiguous() if self._copies_grad else grads[0])
        stats_view, sums = self._stats(stats), None
        if self._queries is not None:
            sums = self._sums(_buffers.empty(stats, (batch, heads, 2, (seqlen_q + 3) // 4 * 4)))
        for name in self._zeros:
            getattr(into, name).zero_()
        totals: tuple[Tensor | None, ...] = (into.key, into.value)
        parts = totals
        if self._in_bands:
            parts = self._float32(totals)
            totals = tuple(None if part is None else torch.zeros_like(part) for part in parts)
        spread = None if self._spread is None else self._spread(call)

        for inputs, targets, sources in self._bands(call, x):
            up = tuple.__new__(Upstream, (grad, stats_view, sums, self._heads, targets, reading, None))
            if self._queries is not None:
                self._queries(inputs, up, batch, outputs[0], into.query)
            by_key = inputs if spread is None else inputs._replace(map=spread)
            for keys in self._keys:
                keys(by_key, up._replace(table=sources) if keys.reads_sources else up, batch, *parts)
            for launch in self._terms:
                launch(inputs, up, batch, getattr(into, launch.name))
            if self._in_bands:
                _add(totals, parts)

        if self._in_bands:
            for gradient, total in zip((into.key, into.value), totals, strict=True):
                if gradient is not None and total is not None:
                    gradient.copy_(total)

    def _float32(self, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        return tuple(
            _buffers.empty(x, x.shape, torch.float32) if x is not None and wanted else None
            for x, wanted in zip(gradients, self._wanted, strict=True)
        )


def _add(totals: Sequence[Tensor | None], parts: Sequence[Tensor | None]) -> None:
    for total, part in zip(totals, parts, strict=True):
        if total is not None and part is not None:
            total += part


class _Queries:
    def __init__(self, call: Call, spec: Spec, output: Tensor, d_query: Tensor | None) -> None:
        self._output = matrix(output if spec.sums_from_results else None)
        self._d_query, self._spec, self._block_m = matrix(d_query), constants(spec), spec.block_m
        self._per_tile = call.query.shape[1] * (1 if d_query is None else chunks(spec.head_dim, spec.key_chunk))
        self._launch = Launcher(queries_kernel, call.query.device, spec.warps, spec.stages)

    def __call__(self, x: Inputs, up: Upstream, batch: int, output: Tensor, d_query: Tensor | None) -> None:
        programs = batch * -(-(x.end_row - x.first_row) // self._block_m) * self._per_tile
        self._launch(programs, x, up, self._output(output), self._d_query(d_query), self._spec)


class _Keys:
    def __init__(self, call: Call, spec: Spec, d_key: Tensor | None, d_value: Tensor | None) -> None:
        self.reads_sources = spec.moves != "" and d_value is not None
        self._d_key, self._d_value = matrix(d_key), matrix(d_value)
        self._spec, self._block_n = constants(spec), spec.block_n
        self._per_tile = call.key.shape[1] * max(
            0 if d_key is None else chunks(spec.head_dim, spec.key_chunk),
            0 if d_value is None else chunks(spec.value_dim, spec.value_chunk),
        )
        self._launch = Launcher(keys_kernel, call.key.device, spec.warps, spec.stages)

    def __call__(self, x: Inputs, up: Upstream, batch: int, d_key: Tensor | None, d_value: Tensor | None) -> None:
        programs = batch * -(-x.seqlen_k // self._block_n) * self._per_tile
        self._launch(programs, x, up, self._d_key(d_key), self._d_value(d_value), self._spec)


def _keys_launches(call: Call, spec: Spec, d_key: Tensor | None, d_value: Tensor | None) -> list[_Keys]:
    if d_key is None and d_value is None:
        return []
    if spec.apart and d_key is not None and d_value is not None:
        # To save registers, or because a key's weight lands on another key's value, so that no program owns both.
        return [_Keys(call, spec, d_key, None), _Keys(call, spec, None, d_value)]
    return [_Keys(call, spec, d_key, d_value)]


class _Term:
    def __init__(self, spec: Spec, name: str, gradient: Tensor) -> None:
        self.name, self._spec, self._view = name, spec, matrix(gradient, step=8)
        self._constants = (name == "map", gradient.shape[2] == 1, gradient.shape[3] == 1, constants(self._spec))
        self._launch = Launcher(term_kernel, gradient.device, self._spec.warps, self._spec.stages)

    def __call__(self, x: Inputs, up: Upstream, batch: int, gradient: Tensor) -> None:
        rows = x.end_row - x.first_row
        counts = (batch, x.heads, -(-rows // self._spec.block_m), -(-x.seqlen_k // self._spec.block_n))
        kept = [count if size > 1 else 1 for count, size in zip(counts, gradient.shape, strict=True)]
        summed = [count // own for count, own in zip(counts, kept, strict=True)]
        parts = max(1, min(_ENOUGH_PROGRAMS // math.prod(kept), math.prod(summed) // _LEAST_STEPS))
        if rows < gradient.shape[2]:
            parts = 1  # a copy would hold the rows of the other bands too
        copies = gradient if parts == 1 else gradient.new_zeros(parts * gradient.shape[0], *gradient.shape[1:])
        sizes = (Counts(*kept), Counts(*summed), parts)
        self._launch(parts * math.prod(kept), x, up, self._view(copies), *sizes, *self._constants)
        if parts > 1:
            gradient += copies.unflatten(0, (parts, -1)).sum(0)
