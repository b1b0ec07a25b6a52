"""The reading pass as PyTorch operators: plain attention that also reports statistics of each row.

Its call has one plain output, no dropout, and a map only on the scores. Without a value there is no output.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern._core.call import DIFFERENTIABLE, TENSORS, Call, Gradients
from attnkern._core.stats import Read, ReadGradients, Readings
from attnkern._core.tracing import runs_while_tracing
from attnkern.backends import _buffers, _operators, _vmap
from attnkern.backends.plan import plan_for
from attnkern.backends.select import load

_READ = _operators.schema(Read).replace("int ", "SymInt ")  # the number of groups may depend on the data
_ARGUMENTS = f"{_operators.schema(Call)}, {_READ}, str backend"
_RESULTS = "Tensor output, Tensor stats, Tensor rows, Tensor top_key"
_library = torch.library.Library("attnkern", "FRAGMENT")
_library.define(
    f"read({_ARGUMENTS}) -> ({_RESULTS}, Tensor received, Tensor top_keys, Tensor top_weights, Tensor pooled)"
)
# `needs` and the results are those of `Gradients`, and then of the sinks and the key weights.
_library.define(
    f"read_backward(Tensor? grad, Tensor grad_rows, Tensor? grad_pooled, {_RESULTS}, bool[] needs, {_ARGUMENTS}) -> "
    f"({', '.join(['Tensor'] * (DIFFERENTIABLE.stop + 2))})"
)
_read = torch.ops.attnkern.read.default
_read_backward = torch.ops.attnkern.read_backward.default


def read(call: Call, wanted: Read, backend: str) -> tuple[Tensor | None, Readings]:
    if torch._C._are_functorch_transforms_active():
        if torch.compiler.is_compiling():
            _keep_transformed_whole()
        output, _, *readings = _transformed(*call, *wanted, backend)
    else:
        output, _, *readings = _read(*call, *wanted, backend)
    return None if call.value is None else output, Readings(*readings)


def _unpack(args: Sequence[Any]) -> tuple[Call, Read, str]:
    count = len(Call._fields)
    return Call(*args[:count]), Read(*args[count:-1]), args[-1]


def _allocate_forward(*args: Any) -> tuple[Tensor, ...]:
    call, wanted, backend = _unpack(args)
    no_output = call.query.new_empty(call.query.shape[0], 0)
    output = no_output if call.value is None else _buffers.output_maker(call)(call)[0]
    return output, _buffers.stats(call, load(backend).STATS), *_buffers.readings(call, wanted)


def _forward(*args: Any) -> tuple[Tensor, ...]:
    call, wanted, backend = _unpack(args)
    output, stats, *readings = results = _allocate_forward(*args)
    plan_for(call, backend).read(call, wanted, None if call.value is None else output, stats, Readings(*readings))
    _buffers.clear_padding(call, stats)
    return results


def _allocate_backward(grad: Any, grad_rows: Tensor, grad_pooled: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
    needs, (call, wanted, _) = args[4], _unpack(args[5:])
    gradients = _buffers.gradient_maker(call, needs[:-2])(call)
    return _as_results(call, wanted, gradients, _buffers.read_gradients(call, grad_pooled, *needs[-2:]))


def _backward(grad: Tensor | None, grad_rows: Tensor, grad_pooled: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
    (output, stats, rows, top_key, needs), (call, wanted, backend) = args[:5], _unpack(args[5:])
    gradients = _buffers.gradient_maker(call, needs[:-2])(call)
    more = _buffers.read_gradients(call, grad_pooled, *needs[-2:])
    if grad is None:  # so the values do not matter
        call = call._replace(value=None)
    saved = (None if grad is None else output, stats, rows.contiguous(), top_key.contiguous())
    plan_for(call, backend).read_backward(call, wanted, grad, grad_rows.contiguous(), *saved, gradients, more)
    return _as_results(call, wanted, gradients, more)


def _as_results(call: Call, wanted: Read, gradients: Gradients, more: ReadGradients) -> tuple[Tensor, ...]:
    sums = (
        call.query.new_empty(0) if gradient is None or x is None else gradient.sum_to_size(x.shape)
        for gradient, x in ((more.sinks, wanted.sinks), (more.key_weights, wanted.key_weights))
    )
    return *_operators.as_results(call, gradients), *sums


def _save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    call, wanted, backend = _unpack(inputs)
    ctx.save_for_backward(*output[:4], *call.tensors, *wanted.tensors)
    ctx.settings, ctx.read_settings, ctx.backend = call.settings, wanted.settings, backend
    ctx.mark_non_differentiable(output[1], *output[3:-1], *(output[:1] if call.value is None else ()))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, *grads: Tensor | None, operator: Any = _read_backward) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    results, tensors = saved[:4], saved[4:]
    call, wanted = Call(*tensors[TENSORS], *ctx.settings), Read(*tensors[TENSORS.stop :], *ctx.read_settings)
    grad = None if call.value is None else grads[0]
    grad_rows = torch.zeros_like(results[2]) if grads[2] is None else grads[2]
    grad_pooled = None if wanted.row_groups is None else grads[-1]
    wanted = _behind_gradients(wanted, pooled=grad_pooled is not None)

    needs, zeros = _buffers.known_zeros(call, ctx.needs_input_grad[DIFFERENTIABLE])
    needs[2] = needs[2] and grad is not None  # the value's
    places = list(range(DIFFERENTIABLE.stop))
    for name in ReadGradients._fields[1:]:
        places.append(len(call) + Read._fields.index(name))
        needs.append(getattr(wanted, name) is not None and ctx.needs_input_grad[places[-1]])
    arguments = (*call, *wanted, ctx.backend)
    parts = operator(grad, grad_rows, grad_pooled, *results, needs, *arguments) if any(needs) else needs
    totals: dict[int, Any] = {place: _buffers.zeros_like(call.differentiable[place]) for place in zeros}
    totals |= {place: part for place, need, part in zip(places, needs, parts, strict=True) if need}
    return tuple(totals.get(place) for place in range(len(arguments)))


def _behind_gradients(wanted: Read, pooled: bool) -> Read:
    """Without what passes no gradient back."""
    wanted = wanted._replace(top_k=0, received=False)
    if pooled:
        return wanted
    if wanted.num_groups == 0:
        wanted = wanted._replace(groups=None, key_weights=None)
    return wanted._replace(row_groups=None, sinks=None, pooled_rows=0, pooled_columns=0)


class _Transformable(torch.autograd.Function):
    """For `torch.func`, as `_operators.Transformable` is."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        return _read(*args)

    setup_context = staticmethod(_save)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        return _differentiate(ctx, *grads, operator=_TransformableBackward.apply)


class _TransformableBackward(_operators.TransformableBackward):
    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        return _read_backward(*args)


def _transformed(*args: object) -> tuple[Tensor, ...]:
    return _Transformable.apply(*args)


@runs_while_tracing
def _keep_transformed_whole() -> None:
    torch.compiler.allow_in_graph(_transformed)


for _operator, _kernel, _allocate in (
    (_read, _forward, _allocate_forward),
    (_read_backward, _backward, _allocate_backward),
):
    _library.impl(_operator, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, _allocate, lib=_library)
    torch.library.register_vmap(_operator, _vmap.looping_rule(_operator), lib=_library)
torch.library.register_autograd(_read, _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd(_read_backward, _operators.refuse_second_derivative, lib=_library)
