"""Autograd for the `cpu` backend without the registered operators, which cost more than a small kernel does."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor

from attnkern.backends import _buffers, _operators
from attnkern.backends._call import Call
from attnkern.backends._select import load

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_traced() -> bool:
    """Whether a dispatch mode or the JIT's tracer has to see each operator."""
    return _len_torch_dispatch_stack() > 0 or _is_tracing()


def are_plain(tensors: Iterable[Tensor | None]) -> bool:
    """Whether each tensor is just the numbers in its memory."""
    return all(x is None or (type(x) in PLAIN_TYPES and not x.is_neg()) for x in tensors)


def are_stored(grads: Iterable[Tensor | None]) -> bool:
    """Whether each gradient has memory. Autograd also hands out zeros and batches that look like plain tensors."""
    return not any(x is None or x._is_zerotensor() or is_legacy_batchedtensor(x) for x in grads)


class Recorded(torch.autograd.Function):
    """Takes the eight tensors of a `Call`, and then its other fields as one tuple."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        tensors, ctx.settings = args[:8], args[8]
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        call = Call._make(tensors + args[8])
        outputs = _buffers.outputs(call)
        load("cpu").forward(call, outputs, None)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call = Call(*ctx.saved_tensors, *ctx.settings)
        return (*differentiate(call, ctx.needs_input_grad[:6], grads), None, None, None)


def differentiate(call: Call, needs: Sequence[bool], grads: tuple[Tensor | None, ...]) -> list[Tensor | None]:
    """The gradients of the call's first six tensors."""
    if _needs_operator(call, grads):
        stats = _buffers.stats(call, 0)  # the kernel reads neither these nor the outputs, so they stand for both
        return _operators.differentiate(call, "cpu", needs, grads, stats.unbind(), stats)
    needs, zeros = _buffers.known_zeros(call, needs)
    if not any(needs):
        return zeros
    into = _buffers.gradients(call, needs)
    load("cpu").backward_together(call, grads, into)  # type: ignore[attr-defined]
    return [zero if x is None else x for x, zero in zip(into, zeros, strict=True)]


def _needs_operator(call: Call, grads: tuple[Tensor | None, ...]) -> bool:
    """A backward pass can be compiled, batched or differentiated although its forward pass was not."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return True
    return is_traced() or not are_plain(call[:8] + grads) or not are_stored(grads)
