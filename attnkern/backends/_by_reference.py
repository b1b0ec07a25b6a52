"""The four passes of a fused backend, made by the reference. `_protocol.py` says what each takes and fills.

They leave the rows' statistics alone, and their backward passes read neither those nor the outputs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern._core.call import Call, Gradients, Partial
from attnkern._core.stats import COLUMNS, Read, ReadGradients, Readings
from attnkern.backends import reference

_ROW_SUM = COLUMNS.index("row_sum")


def forward(call: Call, outputs: Sequence[Tensor], stats: Any) -> None:
    _fill(outputs, reference.attend(call))


def backward(call: Call, grads: Sequence[Tensor], outputs: Any, stats: Any, into: Gradients) -> None:
    call = _with_leaves(call, into)
    _differentiate(reference.attend(call), grads, call.differentiable, into)


def read(call: Call, wanted: Read, output: Tensor | None, stats: Any, readings: Readings) -> None:
    _fill((output, *readings), _read(call, wanted))


def read_backward(call: Call, wanted: Read, grad: Tensor | None, grad_rows: Tensor, *rest: Any) -> None:
    into: Gradients = rest[-2]
    more: ReadGradients = rest[-1]
    call = _with_leaves(call, into)
    wanted = wanted._replace(
        sinks=_leaf(wanted.sinks, more.sinks), key_weights=_leaf(wanted.key_weights, more.key_weights)
    )
    output, rows, *_, pooled = _read(call, wanted)
    grad_rows = grad_rows.clone()
    grad_rows[..., _ROW_SUM] *= rest[2][..., _ROW_SUM]  # here `row_sum` is 1, which in the forward pass it need not be
    leaves = (*call.differentiable, wanted.sinks, wanted.key_weights)
    _differentiate((output, rows, pooled), (grad, grad_rows, more.pooled), leaves, (*into, *more[1:]))


def _read(call: Call, wanted: Read) -> tuple[Tensor | None, ...]:
    """The output, and then the fields of `Readings`."""
    found = with_sinks = reference.read(call, None, wanted)
    if wanted.sinks is not None:
        with_sinks = reference.read(call, Partial(wanted.sinks, [None], [None]), wanted)
    assert found.lse is not None
    row_max, zero = found.lse.detach(), torch.zeros_like(found.lse)
    row_sum = torch.where(row_max == -torch.inf, 0, found.lse - row_max.nan_to_num(neginf=0)).exp()
    asked = ((wanted.entropy, found.entropy), (wanted.top, found.top_weight), (wanted.at is not None, found.weight_at))
    rows = torch.stack([row_max, row_sum, *(x if is_asked and x is not None else zero for is_asked, x in asked)], -1)
    if wanted.num_groups and found.mass is not None:
        rows = torch.cat([rows, found.mass], -1)
    return found.output, rows, found.top_key, with_sinks.received, found.top_keys, found.top_weights, with_sinks.pooled


def _leaf(x: Tensor | None, gradient: Tensor | None) -> Tensor | None:
    return x if x is None or gradient is None else x.detach().expand_as(gradient).requires_grad_()


def _with_leaves(call: Call, into: Gradients) -> Call:
    return Call(*map(_leaf, call.differentiable, into), *call[len(into) :])  # type: ignore[arg-type, call-arg]


def _differentiate(results: Sequence[Any], grads: Sequence[Any], leaves: Sequence[Any], into: Sequence[Any]) -> None:
    pairs = [(x, grad.to(x.dtype)) for x, grad in zip(results, grads, strict=True) if grad is not None]
    pairs = [pair for pair in pairs if pair[0].requires_grad]
    wanted = [(x, buffer) for x, buffer in zip(leaves, into, strict=True) if buffer is not None]
    found: Sequence[Tensor | None] = [None] * len(wanted)
    if pairs:
        outputs, given = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, [x for x, _ in wanted], given, allow_unused=True)
    for (_, buffer), gradient in zip(wanted, found, strict=True):
        buffer.zero_() if gradient is None else buffer.copy_(gradient)


def _fill(buffers: Sequence[Tensor | None], results: Sequence[Tensor | None]) -> None:
    for buffer, x in zip(buffers, results, strict=True):
        if buffer is not None and x is not None and buffer.numel() > 0:
            buffer.copy_(x.detach().reshape(buffer.shape))
