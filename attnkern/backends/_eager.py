"""Run a plan with autograd, but without the registered operators, which cost more than a small kernel does."""

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor
from torch.compiler import is_compiling

from attnkern._core.call import COMMON_TENSORS, DIFFERENTIABLE, TENSORS, Call
from attnkern._core.stats import AttentionStats, Read
from attnkern.backends import _buffers, _operators
from attnkern.backends._report import report
from attnkern.backends._signature import PLAIN_TYPES
from attnkern.backends.plan import plan_for
from attnkern.backends.select import load

launches: ContextVar[list[Any] | None] = ContextVar("launches", default=None)  # for `pinned.Pin`


def is_traced() -> bool:
    """Whether a dispatch mode, a function transform or the JIT's tracer has to see each operator."""
    return _len_torch_dispatch_stack() > 0 or _are_functorch_transforms_active() or _is_tracing()


def are_plain(tensors: Iterable[Any]) -> bool:
    """Whether each tensor is just the numbers in its memory."""
    for x in tensors:  # noqa: SIM110  (a generator takes twice as long)
        if x is not None and (type(x) not in PLAIN_TYPES or x.is_neg()):
            return False
    return True


def is_recorded(call: Call) -> bool:
    return is_grad_enabled() and torch._C._any_requires_grad(*call.differentiable)


class Eager:
    """Runs the calls that have the signature of one."""

    def __init__(self, call: Call, backend: str) -> None:
        self.plan, self._recorded = plan_for(call, backend), is_recorded(call)
        # Autograd spends time even on a tensor that is None, so those that few calls have go with the settings.
        is_common = all(x is None for x in call.tensors[COMMON_TENSORS.stop :])
        self.tensor_count = (COMMON_TENSORS if is_common else TENSORS).stop
        self.settings: tuple[Any, ...] = call[self.tensor_count :]
        self.no_gradients = (None,) * (self.tensor_count - DIFFERENTIABLE.stop)
        self.keeps_stats = self.plan.fused.STATS > 0
        if self._recorded:
            self._needs = [x is not None and x.requires_grad for x in call.differentiable]
            computed, self._zeros = _buffers.known_zeros(call, self._needs)
            self._computes, self._gradients = any(computed), _buffers.gradient_maker(call, computed)
            self._in_one_pass = len(call.kinds) == 1 or self.plan.fused.JOINT_BACKWARD

    def __call__(self, tensors: tuple[Any, ...]) -> Sequence[Tensor]:
        if self._recorded:
            return _apply(self, *tensors)
        outputs = self.plan.forward(call := tuple.__new__(Call, tensors + self.settings), False)[0]
        if (seen := launches.get()) is not None:
            seen.append((self, call, None, outputs[0]))
        return outputs

    def backward(self, saved: tuple[Any, ...], grads: tuple[Any, ...]) -> Sequence[Tensor | None]:
        call = tuple.__new__(Call, saved[: self.tensor_count] + self.settings)
        outputs, stats = (saved[self.tensor_count : -1], saved[-1]) if self.keeps_stats else ((), None)
        # A backward pass can be compiled, batched or differentiated although its forward pass was not.
        if is_compiling() or is_grad_enabled() or is_traced() or not self._in_one_pass or not _are_stored(saved, grads):
            if stats is None:  # the kernel reads neither these nor the outputs, so they stand for both
                stats = _buffers.stats(call, 0)
                outputs = (stats,) * len(grads)
            return _operators.differentiate(call, self.plan.backend, self._needs, grads, outputs, stats)
        into = self._gradients(call)
        if self._computes:
            self.plan.backward(call, grads, outputs, stats, into)
        if not self._zeros:
            return into
        return [_buffers.zeros_like(saved[place]) if place in self._zeros else x for place, x in enumerate(into)]


class EagerRead:
    """Runs reading passes that record no gradient, of the calls that have the signature of one.

    Such a call has one plain output, no sinks, no dropout, and a map only on the scores. `wanted` must ask for the
    same statistics each time, but may have other numbers of groups.
    """

    def __init__(self, call: Call, wanted: Read, backend: str) -> None:
        self.backend, self._outputs = backend, _buffers.output_maker(call)
        self._nothing = call.query.new_empty(0)
        self._stats_width = load(backend).STATS
        # The CPU's pass depends on the settings alone. Another's depends on the layouts of labels and results too.
        self._run = load(backend).prepare_read(call, wanted, None, None, None) if backend == "cpu" else None  # type: ignore[arg-type]

    def __call__(self, call: Call, wanted: Read) -> AttentionStats:
        output = None if call.value is None else self._outputs(call)[0]
        readings = _buffers.readings(call, wanted, self._nothing)
        if self._run is not None:
            self._run(call, wanted, output, self._nothing, readings)
        else:
            plan_for(call, self.backend).read(call, wanted, output, _buffers.stats(call, self._stats_width), readings)
        if (seen := launches.get()) is not None:
            seen.append((self, call, wanted, output))
        return report(wanted, output, readings, eager=True)


def _are_stored(saved: tuple[Any, ...], grads: tuple[Any, ...]) -> bool:
    """Autograd also hands out zeros and batches that look like plain tensors, but have no memory."""
    for x in grads:
        if x is None or x._is_zerotensor() or is_legacy_batchedtensor(x):
            return False
    return are_plain(saved + grads)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eager: Eager, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        outputs, stats = eager.plan.forward(tuple.__new__(Call, tensors + eager.settings), eager.keeps_stats)
        ctx.eager = eager
        ctx.save_for_backward(*tensors) if stats is None else ctx.save_for_backward(*tensors, *outputs, stats)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        eager = ctx.eager
        return None, *eager.backward(ctx.saved_tensors, grads), *eager.no_gradients


# Without the Python wrapper of `Function.apply`, which serves function transforms and costs as much as a launch.
_apply = super(torch.autograd.Function, _Recorded).apply  # type: ignore[misc]
