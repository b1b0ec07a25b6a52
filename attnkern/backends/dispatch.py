"""Send a call to its backend: straight to its launch plan, or through the operators where something has to see it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import unwrap_dead_wrappers

from attnkern._core.call import Call, Partial
from attnkern._core.stats import AttentionStats, Read
from attnkern.backends import _operators, _partial, reference
from attnkern.backends._eager import Eager, are_plain, is_traced
from attnkern.backends.select import runs_while_tracing, select


def run(call: Call, backend: str) -> tuple[Sequence[Tensor], Eager | None]:
    """The outputs, and what can repeat the call, if anything can."""
    backend = select(backend, call)
    if backend == "reference" or call.is_empty:
        return _run_reference(reference.attend, call), None
    return _run_fused(call, backend)


def run_partial(call: Call, partial: Partial, backend: str) -> Sequence[Tensor]:
    backend = select(backend, call)
    if backend == "reference" or call.is_empty:
        return _run_reference(reference.attend, call, partial)
    return _partial.attend(call, partial, backend, lambda part: _run_fused(part, backend)[0])


def read(call: Call, partial: Partial | None, wanted: Read, backend: str) -> AttentionStats:
    backend = select(backend, call)
    if backend == "reference" or call.is_empty:
        return _run_reference(reference.read, call, partial, wanted)
    return _partial.read(call, partial, wanted, backend, lambda part: _run_fused(part, backend)[0])


def _run_fused(call: Call, backend: str) -> tuple[Sequence[Tensor], Eager | None]:
    if torch._C._are_functorch_transforms_active():
        if torch.compiler.is_compiling():
            _keep_transformed_whole()
        return _transformed(*call, backend)[:-1], None
    if torch.compiler.is_compiling() or is_traced() or not are_plain(call.tensors):
        return _operators.attention(*call, backend)[:-1], None
    call = Call._make(unwrap_dead_wrappers(call))  # tensors that have outlived a function transform
    eager = Eager(call, backend)
    return eager(call[: eager.tensor_count]), eager


def _transformed(*args: object) -> tuple[Tensor, ...]:
    return _operators.Transformable.apply(*args)


@runs_while_tracing
def _keep_transformed_whole() -> None:
    """Dynamo would inline the function's forward pass, and so hide its derivative from `torch.func.grad`."""
    torch.compiler.allow_in_graph(_transformed)


def _run_reference(function: Callable[..., Any], call: Call, *rest: object) -> Any:
    device = call.query.device.type
    if device == "meta":  # which has no autocast to turn off
        return function(call, *rest)
    with torch.autocast(device, enabled=False):
        return function(call, *rest)
