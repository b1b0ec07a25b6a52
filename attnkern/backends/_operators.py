"""The fused backends as PyTorch operators, with their shapes, derivatives and vmap rules."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern._core.call import DIFFERENTIABLE, TENSORS, Call, Gradients
from attnkern.backends import _buffers, _vmap
from attnkern.backends.plan import plan_for
from attnkern.backends.select import load

_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", float: "float", int: "int", bool: "bool", Sequence[int]: "int[]"}


def schema(record: type) -> str:
    return ", ".join(f"{_TYPES[kind]} {name}" for name, kind in record.__annotations__.items())


_CALL = f"{schema(Call)}, str backend"
GRADIENTS = f"({', '.join('Tensor' for _ in Gradients._fields)})"
_library = torch.library.Library("attnkern", "DEF")
# Returns the N outputs and then the statistics.
_library.define(f"attention({_CALL}) -> Tensor[]")
# For one output. A gradient that is not needed comes back empty: `is_grads_batched` can only batch plain tensors.
_library.define(f"attention_backward(Tensor grad, Tensor output, Tensor stats, bool[] needs, {_CALL}) -> {GRADIENTS}")
# For all N outputs in one pass, on a backend with `JOINT_BACKWARD`.
_library.define(f"attention_backward_together(Tensor[] grads, bool[] needs, {_CALL}) -> {GRADIENTS}")
attention = torch.ops.attnkern.attention.default
attention_backward = torch.ops.attnkern.attention_backward.default
attention_backward_together = torch.ops.attnkern.attention_backward_together.default


def _allocate_forward(*args: Any) -> list[Tensor]:
    call = Call(*args[:-1])
    return [*_buffers.output_maker(call)(call), _buffers.stats(call, load(args[-1]).STATS)]


def _forward(*args: Any) -> list[Tensor]:
    call = Call(*args[:-1])
    if call.is_empty:  # which it is under a vmap over nothing
        return _allocate_forward(*args)
    outputs, stats = plan_for(call, args[-1]).forward(call, keep_stats=True)
    _buffers.clear_padding(call, stats)
    return [*outputs, stats]


def as_results(call: Call, gradients: Gradients) -> tuple[Tensor, ...]:
    return tuple(
        call.query.new_empty(0) if gradient is None or x is None else gradient.to(x.dtype)
        for gradient, x in zip(gradients, call.differentiable, strict=True)
    )


def _allocate_backward(*args: Any) -> Any:
    """Both backward operators end with `needs`, the call and the backend."""
    needs, *fields = args[-2 - len(Call._fields) : -1]
    call = Call(*fields)
    return as_results(call, _buffers.gradient_maker(call, needs)(call))


def _backward(grad: Tensor, output: Tensor, stats: Tensor, needs: list[bool], *args: Any) -> Any:
    reads_them = load(args[-1]).STATS > 0
    return _run_backward([grad], [output] * reads_them, stats if reads_them else None, needs, *args)


def _backward_together(grads: list[Tensor], needs: list[bool], *args: Any) -> Any:
    return _run_backward(grads, [], None, needs, *args)


def _run_backward(
    grads: list[Tensor], outputs: list[Tensor], stats: Tensor | None, needs: list[bool], *args: Any
) -> tuple[Tensor, ...]:
    call = Call(*args[:-1])
    gradients = _buffers.gradient_maker(call, needs)(call)
    if not call.is_empty:
        plan_for(call, args[-1]).backward(call, grads, outputs, stats, gradients)
    return as_results(call, gradients)


def _go_together(grads: Sequence[Tensor | None], backend: str) -> bool:
    """`vmap` and `is_grads_batched` take the outputs one at a time, which they know how to batch."""
    if len(grads) == 1 or not load(backend).JOINT_BACKWARD or torch._C._are_functorch_transforms_active():
        return False
    return all(grad is not None and not torch._C._functorch.is_legacy_batchedtensor(grad) for grad in grads)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[TENSORS], *output)
    ctx.settings = inputs[TENSORS.stop :]
    ctx.mark_non_differentiable(output[-1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: Sequence[Tensor | None], operator: Any = attention_backward) -> tuple[Any, ...]:
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad[DIFFERENTIABLE]
    call, backend = Call(*saved[TENSORS], *ctx.settings[:-1]), ctx.settings[-1]
    totals = differentiate(call, backend, needs, grads[:-1], saved[TENSORS.stop : -1], saved[-1], operator)
    return (*totals, *[None] * (len(call) + 1 - len(totals)))


def differentiate(
    call: Call,
    backend: str,
    needs: Sequence[bool],
    grads: Sequence[Tensor | None],
    outputs: Sequence[Tensor],
    stats: Tensor,
    operator: Any = attention_backward,
) -> list[Tensor | None]:
    """The gradients of the call's differentiable tensors."""
    needs, zeros = _buffers.known_zeros(call, needs)
    totals = [_buffers.zeros_like(x) if place in zeros else None for place, x in enumerate(call.differentiable)]
    if not any(needs):
        return totals
    passes: Iterable[Sequence[Tensor]]
    if _go_together(grads, backend):
        passes = [attention_backward_together(list(grads), needs, *call, backend)]
    else:
        width = stats.shape[2] // len(grads)
        passes = (
            operator(grad, output, stats.narrow(2, index * width, width), needs, *call.only(index), backend)
            for index, (grad, output) in enumerate(zip(grads, outputs, strict=True))
            if grad is not None
        )
    for parts in passes:
        for place, (total, part) in enumerate(zip(totals, parts, strict=True)):
            if needs[place]:
                totals[place] = part if total is None else total + part
    return totals


def refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise RuntimeError("attnkern's fused backends have no second derivative; pass backend='reference' to get one")


class Transformable(torch.autograd.Function):
    """`attention` for `torch.func`, whose transforms refuse the autograd formula of a registered operator."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        return tuple(attention(*args))

    setup_context = staticmethod(_save)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        return _differentiate(ctx, grads, TransformableBackward.apply)


class TransformableBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        return attention_backward(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """There is nothing to save."""

    backward = staticmethod(refuse_second_derivative)


for _operator, _kernel, _allocate in (
    (attention, _forward, _allocate_forward),
    (attention_backward, _backward, _allocate_backward),
    (attention_backward_together, _backward_together, _allocate_backward),
):
    _library.impl(_operator, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, _allocate, lib=_library)
torch.library.register_vmap(attention, _vmap.forward_rule, lib=_library)
torch.library.register_vmap(attention_backward, _vmap.backward_rule, lib=_library)
torch.library.register_autograd(attention, _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd(attention_backward, refuse_second_derivative, lib=_library)
torch.library.register_autograd(attention_backward_together, refuse_second_derivative, lib=_library)
