"""Send a call to its backend: straight to its launch plan, or through the operators where something has to see it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import unwrap_dead_wrappers

from attnkern._core.call import Call, Partial
from attnkern._core.stats import AttentionStats, Read
from attnkern._core.tracing import runs_while_tracing
from attnkern._core.tuples import replaced
from attnkern.backends import _operators, _partial, reference
from attnkern.backends._eager import Eager, EagerRead, are_plain, is_traced
from attnkern.backends.select import select


def run(call: Call, backend: str) -> tuple[Sequence[Tensor], Eager | None]:
    """The outputs, and what can repeat the call, if anything can."""
    backend = select(backend, call)
    if backend == "reference" or call.is_empty:
        return _run_reference(reference.attend, call), None
    return _run_fused(call, backend)


def run_partial(call: Call, partial: Partial, backend: str) -> Sequence[Tensor]:
    backend = select(backend, call.plain())
    if backend == "reference" or call.is_empty:
        return _run_reference(reference.attend, call, partial)
    return _partial.attend(call, partial, backend, lambda part: _run_fused(part, backend)[0])


def read(call: Call, partial: Partial | None, wanted: Read, backend: str) -> AttentionStats:
    return run_read(call, partial, wanted, backend)[0]


def run_read(
    call: Call, partial: Partial | None, wanted: Read, backend: str
) -> tuple[AttentionStats, EagerRead | None]:
    """The statistics, and what can repeat the call, if anything can."""
    chosen = select(backend, call if partial is None else call.plain())
    if chosen == "reference" or call.is_empty:
        return _run_reference(reference.read, call, partial, wanted), None
    if chosen != "cuda" or not wanted.ranks_or_pools:
        return _read_fused(call, partial, wanted, chosen)
    # `cuda` leaves these statistics to `triton`, but not the output, whose bits are its own.
    other = backend if backend == "auto" else select("triton", call)
    found, _ = _read_fused(replaced(call, value=None), partial, wanted, other)
    if call.value is not None:
        outputs = run(call, chosen)[0] if partial is None else run_partial(call, partial, chosen)
        found = replaced(found, output=outputs[0])
    return found, None


def _read_fused(
    call: Call, partial: Partial | None, wanted: Read, backend: str
) -> tuple[AttentionStats, EagerRead | None]:
    if partial is None and _partial.is_readable(call) and not _needs_operators(call.tensors + wanted.tensors):
        call, wanted = Call._make(unwrap_dead_wrappers(call)), Read._make(unwrap_dead_wrappers(wanted))
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*call.differentiable, wanted.key_weights)):
            eager = EagerRead(call, wanted, backend)
            return eager(call, wanted), eager
    return _partial.read(call, partial, wanted, backend, lambda part: _run_fused(part, backend)[0]), None


def _needs_operators(tensors: tuple[Any, ...]) -> bool:
    return torch.compiler.is_compiling() or is_traced() or not are_plain(tensors)


def _run_fused(call: Call, backend: str) -> tuple[Sequence[Tensor], Eager | None]:
    if torch._C._are_functorch_transforms_active():
        if torch.compiler.is_compiling():
            _keep_transformed_whole()
        return _transformed(*call, backend)[:-1], None
    if _needs_operators(call.tensors):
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
