"""Repeat a one-query CPU call without checking and packing it again.

Decoding makes the same call in layer after layer, and a recurrent decoder in step after step. Its kernel takes a few
microseconds, where Python takes ten times that. A signature holds everything about a call but the addresses of its
tensors. Once the usual route has served one, the next call with that signature needs only those.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, strided  # by name, since a lookup in `torch` is slow enough to count here
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from attnkern.backends import _buffers
from attnkern.backends._call import Call
from attnkern.backends._direct import PLAIN_TYPES, are_stored, differentiate, is_traced
from attnkern.backends._select import load, select

try:
    from attnkern.backends._cpu_kernels import signature as _signature
except ImportError:  # _select reports it
    _signature = None  # type: ignore[assignment]

_MOST_PLANS = 1024

# Takes query, key, value, mask, bias and map, as the user gave them.
Plan = Callable[[tuple[Any, ...]], Sequence[Tensor]]

plans: dict[bytes | None, Plan] = {}


def signature(tensors: tuple[object, ...], settings: object = None, record: type | None = None) -> bytes | None:
    """`None` for a call that has to take the usual route. The arguments have not been checked yet.

    `settings` may hold built-in values, and instances of `record` whose attributes are such values.
    """
    if _signature is None or _are_functorch_transforms_active() or is_traced():
        return None
    if _is_any_autocast_enabled() or forward_ad._current_level >= 0:
        return None
    return _signature(tensors, settings, is_grad_enabled(), PLAIN_TYPES, strided, record)


def remember(signature: bytes, call: Call, outputs: Sequence[Tensor], backend: str) -> None:
    """The first six tensors of `call` must be those of the signature, but for added axes in the mask and the map."""
    if call.is_empty or select(backend, call) != "cpu":
        return
    trains = outputs[0].requires_grad
    if trains and any(x is not None and x.requires_grad for x in (call.mask, call.bias, call.map)):
        return
    if forward := load("cpu").prepare(call, outputs):  # type: ignore[attr-defined]
        if len(plans) >= _MOST_PLANS:
            plans.clear()
        plans[signature] = _Training(call, forward).run if trains else forward


class _Training:
    """The plan of a call whose query, key or value takes a gradient. Its backward passes have signatures too."""

    def __init__(self, call: Call, forward: Plan) -> None:
        self.forward = forward
        self._needs = [x is not None and x.requires_grad for x in call[:6]]
        self._shapes = [None if x is None else x.shape for x in call[:6]]
        self._other_fields: tuple[Any, ...] = call[6:]
        self._backwards: dict[bytes | None, tuple[Any, list[int]]] = {}  # the kernel, and which gradients are zero

    def run(self, tensors: tuple[Any, ...]) -> Sequence[Tensor]:
        return _Replayed.apply(self, *tensors)

    def backward(self, tensors: tuple[Any, ...], grads: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        key = None if is_compiling() or is_grad_enabled() or not are_stored(grads) else signature(tensors + grads)
        if key in self._backwards:
            kernel, zeros = self._backwards[key]
            results = kernel(tensors + grads)
            for place in zeros:
                results[place] = _buffers.zeros_like(tensors[place])
            return results

        fields = [x if x is None else x.view(shape) for x, shape in zip(tensors, self._shapes, strict=True)]
        call = Call._make((*fields, *self._other_fields))
        results = differentiate(call, self._needs, grads)
        if key is not None:
            computed, _ = _buffers.known_zeros(call, self._needs)
            into = [x if by_kernel else None for x, by_kernel in zip(results, computed, strict=True)]
            if any(computed) and (kernel := load("cpu").prepare(call, into, grads)):  # type: ignore[attr-defined]
                self._backwards[key] = kernel, [i for i, need in enumerate(self._needs) if need and not computed[i]]
        return results


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Training, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        ctx.plan = plan
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(plan.forward(tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.plan.backward(ctx.saved_tensors, grads)
