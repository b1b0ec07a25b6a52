"""Send a call down the cheapest route that keeps autograd, tracing and function transforms right."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnkern.backends import _buffers, _operators, reference
from attnkern.backends._call import Call
from attnkern.backends._select import load, select

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def run(call: Call, backend: str) -> Sequence[Tensor]:
    backend = select(backend, call)
    empty = call.query.numel() == 0 or call.key.numel() == 0 or (call.value is not None and call.value.numel() == 0)
    if backend == "reference" or empty:
        return _run_reference(call)
    if torch.compiler.is_compiling():
        return _operators.attention(*call, backend)[:-1]
    if torch._C._are_functorch_transforms_active():
        return _operators.Transformable.apply(*call, backend)[:-1]
    if _needs_operator(call):
        return _operators.attention(*call, backend)[:-1]
    outputs = _buffers.outputs(call)
    load(backend).forward(call, outputs, None)
    return outputs


def _run_reference(call: Call) -> list[Tensor]:
    device = call.query.device.type
    if device == "meta":  # which has no autocast to turn off
        return reference.attend(call)
    with torch.autocast(device, enabled=False):
        return reference.attend(call)


def _needs_operator(call: Call) -> bool:
    """Whether anything in PyTorch has to see this call. If not, skipping the dispatcher saves about 10 µs."""
    recording = torch.is_grad_enabled()
    for x in call[:8]:
        if x is not None and ((recording and x.requires_grad) or type(x) not in _PLAIN_TYPES or x.is_neg()):
            return True
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()
