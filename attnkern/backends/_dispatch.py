"""Send a call down the cheapest route that keeps autograd, tracing and function transforms right."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnkern.backends import _buffers, _direct, _operators, reference
from attnkern.backends._call import Call
from attnkern.backends._select import load, runs_while_tracing, select


def run(call: Call, backend: str) -> Sequence[Tensor]:
    backend = select(backend, call)
    if backend == "reference" or call.is_empty:
        return _run_reference(call)
    if torch._C._are_functorch_transforms_active():
        if torch.compiler.is_compiling():
            _keep_transformed_whole()
        return _transformed(*call, backend)[:-1]
    if torch.compiler.is_compiling() or _direct.is_traced() or not _direct.are_plain(call[:8]):
        return _operators.attention(*call, backend)[:-1]
    if _is_recorded(call):
        if backend == "cpu":
            return _direct.Recorded.apply(*call[:8], call[8:])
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


def _is_recorded(call: Call) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*call[:6])
