"""`triton` as `auto` takes it: where a kernel turns out wrong on this card, the reference serves the call."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from attnkern._core.call import Call
from attnkern.backends import _by_reference, select

_triton: Any = select.load("triton")
STATS, JOINT_BACKWARD, refusal = _triton.STATS, _triton.JOINT_BACKWARD, _triton.refusal

# A forward pass by the reference leaves no statistics, so the backward passes of such calls have to follow it.
_failed: set[tuple[Any, ...]] = set()
# An operator's kernel runs with autograd switched off in the dispatcher, and the reference's gradients need it.
_AUTOGRAD = [getattr(torch._C.DispatchKey, f"Autograd{name}") for name in ("Functionality", "Other", "NestedTensor")]


def _kind_of(call: Call) -> tuple[Any, ...]:
    """What a forward pass and its backward passes have in common."""
    return (
        call.query.device,
        call.query.dtype,
        call.query.shape[3],
        *(x is None for x in (call.mask, call.bias, call.map)),
    )


def _prepare(name: str, *first: Any) -> Callable[..., None]:
    fused = getattr(_triton, f"prepare_{name}")(*first)
    by_reference = name.endswith("backward")

    def run(*args: Any) -> None:
        if not (by_reference and _failed and _kind_of(args[0]) in _failed):
            try:
                return fused(*args)
            except select.Miscompiled as error:
                _failed.add(_kind_of(args[0]))
                warnings.warn(f"attnkern is using its slow reference backend for this call: {error}", stacklevel=2)
        _run_reference(getattr(_by_reference, name), args)

    return run


def _run_reference(function: Callable[..., None], args: tuple[Any, ...]) -> None:
    excluded = functools.reduce(
        lambda keys, key: keys.remove(key), _AUTOGRAD, torch._C._dispatch_tls_local_exclude_set()
    )
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch.autocast(args[0].query.device.type, enabled=False),
        torch.set_grad_enabled(function in (_by_reference.backward, _by_reference.read_backward)),
    ):
        function(*args)


prepare_forward, prepare_backward, prepare_read, prepare_read_backward = (
    functools.partial(_prepare, name) for name in ("forward", "backward", "read", "read_backward")
)
