"""Send a call down the cheapest route that keeps autograd, tracing and function transforms right."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnkern.backends import _buffers, _operators, reference
from attnkern.backends._call import Call
from attnkern.backends._select import load, runs_while_tracing, select

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def run(call: Call, backend: str) -> Sequence[Tensor]:
    backend = select(backend, call)
    if backend == "reference" or call.is_empty:
        return _run_reference(call)
    if torch._C._are_functorch_transforms_active():
        if torch.compiler.is_compiling():
            _keep_transformed_whole()
        return _transformed(*call, backend)[:-1]
    if torch.compiler.is_compiling() or _needs_operator(call):
        return _operators.attention(*call, backend)[:-1]
    outputs = _buffers.outputs(call)
    load(backend).forward(call, outputs, None)
    return outputs


def _transformed(*args: object) -> tuple[Tensor, ...]:
    return _operators.Transformable.apply(*args)


@runs_while_tracing
def _keep_transformed_whole() -> None:
    """Dynamo would inline the function's forward pass, and so hide its derivative from `torch.func.grad`."""
    torch.compiler.allow_in_graph(_transformed)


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
        if x is not None and ((recording and x.requires_grad) or type(x) not in PLAIN_TYPES or x.is_neg()):
            return True
    return is_watched()


def is_watched() -> bool:
    """Whether a tracer, a dispatch mode or a function transform is active."""
    c = torch._C
    return c._len_torch_dispatch_stack() > 0 or c._is_tracing() or c._are_functorch_transforms_active()
