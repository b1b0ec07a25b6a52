"""The `cpu` backend: hands a call to the C++ kernels in csrc/cpu."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import attnkern.backends._cpu_kernels as _kernels
from attnkern.backends import _buffers
from attnkern.backends._call import Call, Gradients
from attnkern.backends._hashing import dropout_gain, dropout_threshold
from attnkern.backends._native import address, view

STATS = 0  # the backward pass recomputes whole rows


def instruction_sets() -> list[str]:
    """Those that this CPU can run, the fastest first."""
    return _kernels.instruction_sets()


def instruction_set() -> str:
    return instruction_sets()[_chosen]


def _choose(name: str | None) -> int:
    usable = instruction_sets()
    if name and name not in usable:
        raise ValueError(f"ATTNKERN_CPU_ISA is {name!r}, but this CPU runs only {', '.join(usable)}")
    return usable.index(name) if name else 0


_chosen = _choose(os.environ.get("ATTNKERN_CPU_ISA"))


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    return None if device.type == "cpu" else f"the tensors are on {device}, not on the CPU"


def forward(call: Call, outputs: Sequence[Tensor], stats: Tensor | None) -> None:
    wide = [_as_float32(output) for output in outputs]
    # A new Python thread does not inherit OpenMP's thread count, so torch's is passed in.
    _kernels.forward(_problem(call), [view(x) for x in wide], _chosen, torch.get_num_threads())
    _narrow(wide, outputs)


def prepare(
    call: Call, results: Sequence[Tensor | None], grads: Sequence[Tensor] = ()
) -> Callable[[tuple[Tensor | None, ...]], list[Any]] | None:
    """Repeats the pass that gave `results`: the backward one if there are `grads`. `None` if that cannot be done.

    The function takes query, key, value, mask, bias, map and the grads, which must be laid out like these.
    """
    made = [x for x in results if x is not None]
    if call.dropout_seeds is not None or not all(x.is_contiguous() for x in made):
        return None
    if any(x.dtype != torch.float32 for x in (call.query, *made)):
        return None
    shapes = [None if x is None else tuple(x.shape) for x in results]
    return _kernels.Prepared(
        _problem(call), [view(x) for x in grads], [view(x) for x in results], shapes, call.permute_seeds,
        _chosen, torch.get_num_threads,
    ).run  # fmt: skip


def backward(call: Call, grad: Tensor, output: Tensor, stats: Tensor, into: Gradients) -> None:
    backward_together(call, [grad], into)


def backward_together(call: Call, grads: Sequence[Tensor], into: Gradients) -> None:
    """The backward pass of all the outputs at once."""
    wide = [None if x is None else _as_float32(x) for x in into]
    _kernels.backward(
        _problem(call), [view(x) for x in grads], [view(x) for x in wide], _chosen, torch.get_num_threads()
    )
    _narrow(wide, into)


def _as_float32(result: Tensor) -> Tensor:
    """The kernels read any dtype, but write only float32."""
    return result if result.dtype == torch.float32 else _buffers.empty(result, result.shape, torch.float32)


def _narrow(wide: Sequence[Tensor | None], results: Sequence[Tensor | None]) -> None:
    for x, result in zip(wide, results, strict=True):
        if x is not result and x is not None and result is not None:
            result.copy_(x)


def _problem(call: Call) -> tuple[object, ...]:
    """In the order that csrc/cpu/module.cpp reads."""
    query, key, value = call.query, call.key, call.value
    _, key_heads, keys, _ = key.shape
    return (
        *query.shape, key_heads, keys, 0 if value is None else value.shape[3],
        view(query), view(key), view(value), view(call.mask), view(call.bias), view(call.map),
        address(call.permute_seeds), address(call.dropout_seeds),
        call.scale, dropout_threshold(call.dropout_p), dropout_gain(call.dropout_p), call.diagonal,
        call.op, call.on_weights, call.compose_heads, call.kinds, call.kind_heads,
    )  # fmt: skip
