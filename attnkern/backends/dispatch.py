"""Send a call to its backend: straight to its launch plan, or through the operators where something has to see it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._functorch.utils import unwrap_dead_wrappers

from attnkern._core.call import Call
from attnkern.backends import _operators, reference
from attnkern.backends._eager import Eager, are_plain, is_traced
from attnkern.backends.select import runs_while_tracing, select


def run(call: Call, backend: str) -> tuple[Sequence[Tensor], Eager | None]:
    """The outputs, and what can repeat the call, if anything can."""
    backend = select(backend, call)
    if backend == "reference" or call.is_empty:
        return _run_reference(call), None
    if torch._C._are_functorch_transforms_active():
        if torch.compiler.is_compiling():
            _keep_transformed_whole()
        return _transformed(*call, backend)[:-1], None
    if torch.compiler.is_compiling() or is_traced() or not are_plain(call.tensors):
        return _operators.attention(*call, backend)[:-1], None
    call = Call._make(unwrap_dead_wrappers(call))  # tensors that have outlived a function transform
    eager = Eager(call, backend)
    return eager(call.tensors), eager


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
