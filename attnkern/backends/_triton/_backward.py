"""The launches of the backward pass."""

import math

import torch
from torch import Tensor

from attnkern.backends import _buffers
from attnkern.backends._call import Call, Gradients
from attnkern.backends._triton._arguments import constants, head_set, hide, inputs, matrix, matrix_or_none, term
from attnkern.backends._triton._derangement import Band, bands
from attnkern.backends._triton._device import ceil_div, launch
from attnkern.backends._triton._gradients import Counts, Upstream, keys_kernel, queries_kernel, term_kernel
from attnkern.backends._triton._plan import Plan, plan, traits

_ENOUGH_PROGRAMS = 512  # to fill a card
_LEAST_STEPS = 4  # that are worth a program of their own


def differentiate(call: Call, grad: Tensor, output: Tensor, stats: Tensor, into: Gradients) -> None:
    if call.value is not None and grad.stride(3) != 1:
        grad = grad.contiguous()  # as after `.sum()`: one copy is cheaper than narrow loads for every tile
    packed, grad_view = inputs(call), term(grad) if call.value is None else matrix(grad)
    t = traits(call, packed, grad_view)
    p = plan(t, "queries")
    into = _without_zeros(into, p)
    through_softmax = p.softmax and any(x is not None for x in (into.query, into.key, into.mask, into.bias, into.map))
    sums = matrix(_buffers.empty(call.query, (*call.query.shape[:3], 2), torch.float32)) if through_softmax else None
    up = Upstream(grad_view, matrix(stats), sums, head_set(tuple(call.kind_heads)), None)
    # Every band of rows adds to the gradients of all the keys and values.
    totals = [x if x is None or p.moves != "by_row" else x.new_zeros(x.shape, dtype=torch.float32) for x in into[1:3]]

    for band in bands(call, packed, call.permute_seeds[0] if p.moves and call.permute_seeds is not None else None):
        up = up._replace(table=band.targets)
        if through_softmax:
            _queries(call, band, up, output, into.query, p)
        if p.moves == "by_row":
            parts = [None if x is None else _buffers.empty(x, x.shape) for x in totals]
            _keys(call, band, up, parts[0], parts[1], plan(t, "keys"))
            for total, part in zip(totals, parts, strict=True):
                if total is not None and part is not None:
                    total += part
        else:
            _keys(call, band, up, into.key, into.value, plan(t, "keys"))
        for gradient, of_map in ((into.mask, False), (into.bias, False), (into.map, True)):
            if gradient is not None:
                _term(call, band, up, gradient, of_map, plan(t, "term"))

    for gradient, total in zip(into[1:3], totals, strict=True):
        if gradient is not None and total is not None and total is not gradient:
            gradient.copy_(total)


def _without_zeros(into: Gradients, p: Plan) -> Gradients:
    """Settle the gradients that are 0 throughout, and return the others."""
    if p.softmax:
        return into
    for gradient in (into.query, into.key):
        if gradient is not None:
            gradient.zero_()
    return Gradients(None, None, into.value, None, None, into.map if p.on == "weights" else None)


def _queries(call: Call, band: Band, up: Upstream, output: Tensor, d_query: Tensor | None, p: Plan) -> None:
    # The rows' sums can be read off an output that is linear in the softmax. In float32 that would round differently
    # from the products which they must cancel, by enough to show, so there they are recomputed too.
    linear = p.value_width > 0 and p.kinds[0] != "keep_max_uniform" and (p.on != "weights" or p.op == "multiply")
    from_output = matrix(output) if linear and output.dtype != torch.float32 else None
    chunks = 1 if d_query is None else ceil_div(p.width, p.key_chunk)
    programs = call.query.shape[0] * call.query.shape[1] * ceil_div(len(band.rows), p.rows) * chunks
    arguments = (band.inputs, up, from_output, matrix_or_none(d_query), constants(p))
    launch(queries_kernel, output.device, programs, *arguments, warps=p.warps, stages=p.stages)


def _keys(call: Call, band: Band, up: Upstream, d_key: Tensor | None, d_value: Tensor | None, p: Plan) -> None:
    if d_key is None and d_value is None:
        return
    if p.apart and d_key is not None and d_value is not None:
        # To save registers, or because a key's weight lands on another key's value, so that no program owns both.
        _keys(call, band, up, d_key, None, p)
        _keys(call, band, up, None, d_value, p)
        return
    chunks = max(
        0 if d_key is None else ceil_div(p.width, p.key_chunk),
        0 if d_value is None else ceil_div(p.value_width, p.value_chunk),
    )
    if p.moves and d_value is not None:
        up = up._replace(table=band.sources)
    batch, key_heads, keys, _ = call.key.shape
    programs = batch * key_heads * ceil_div(keys, p.keys) * chunks
    arguments = (band.inputs, up, matrix_or_none(d_key), matrix_or_none(d_value), chunks, constants(p))
    launch(keys_kernel, call.key.device, programs, *arguments, warps=p.warps, stages=p.stages)


def _term(call: Call, band: Band, up: Upstream, gradient: Tensor, of_map: bool, p: Plan) -> None:
    counts = (*call.query.shape[:2], ceil_div(len(band.rows), p.rows), ceil_div(call.key.shape[2], p.keys))
    kept = [count if size > 1 else 1 for count, size in zip(counts, gradient.shape, strict=True)]
    summed = [count // own for count, own in zip(counts, kept, strict=True)]
    parts = max(1, min(_ENOUGH_PROGRAMS // math.prod(kept), math.prod(summed) // _LEAST_STEPS))
    if len(band.rows) < gradient.shape[2]:
        parts = 1  # a copy would hold the rows of the other bands too
    copies = gradient if parts == 1 else gradient.new_zeros(parts * gradient.shape[0], *gradient.shape[1:])
    arguments = (
        band.inputs, up, term(copies), Counts(*map(hide, kept)), Counts(*map(hide, summed)), hide(parts),
        of_map, gradient.shape[2] == 1, gradient.shape[3] == 1, constants(p),
    )  # fmt: skip
    launch(term_kernel, gradient.device, parts * math.prod(kept), *arguments, warps=p.warps, stages=p.stages)
    if parts > 1:
        gradient += copies.unflatten(0, (parts, -1)).sum(0)
