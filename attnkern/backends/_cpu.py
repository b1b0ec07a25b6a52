"""The `cpu` backend: hands a call to the C++ kernels in csrc/cpu."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import attnkern.backends._cpu_kernels as _kernels
from attnkern._core.call import Call, Gradients
from attnkern._core.kinds import TABLE
from attnkern._core.stats import Read, Readings
from attnkern.backends import _buffers
from attnkern.backends._protocol import Backward, Forward, ReadBackward, ReadForward

STATS = 0  # the backward pass recomputes whole rows
JOINT_BACKWARD = True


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


def prepare_forward(call: Call, outputs: Sequence[Tensor], stats: Tensor | None) -> Forward:
    forward = _passes(call).forward
    if call.query.dtype == torch.float32:
        return forward

    def in_float32(call: Call, outputs: Sequence[Tensor], stats: Tensor | None) -> None:
        wide = [_as_float32(output) for output in outputs]
        forward(call, wide, stats)
        _narrow(wide, outputs)

    return in_float32


def prepare_backward(
    call: Call, grads: Sequence[Tensor], outputs: Sequence[Tensor], stats: Any, into: Gradients
) -> Backward:
    return _with_float32_gradients(call, _passes(call).backward, -1)


def prepare_read(call: Call, wanted: Read, output: Tensor | None, stats: Tensor, readings: Readings) -> ReadForward:
    read = _passes(call).read
    if call.query.dtype == torch.float32:
        return read

    def in_float32(call: Call, wanted: Read, output: Tensor | None, stats: Tensor, readings: Readings) -> None:
        wide = None if output is None else _as_float32(output)
        read(call, wanted, wide, stats, readings)
        _narrow([wide], [output])

    return in_float32


def prepare_read_backward(call: Call, wanted: Read, *tensors: Any) -> ReadBackward:
    return _with_float32_gradients(call, _passes(call).read_backward, -2)


def _with_float32_gradients(call: Call, backward: Callable[..., None], place: int) -> Callable[..., None]:
    """`place` is that of the `Gradients` among the arguments of `backward`."""

    def in_float32(*args: Any) -> None:
        widened = list(args)
        widened[place] = Gradients(*(None if x is None else _as_float32(x) for x in args[place]))
        backward(*widened)
        _narrow(widened[place], args[place])

    return backward if call.query.dtype == torch.float32 else in_float32


def _passes(call: Call) -> _kernels.Passes:
    # A new Python thread does not inherit OpenMP's thread count, so the kernels ask torch for it.
    return _kernels.Passes(call, TABLE, _chosen, torch.get_num_threads)


def _as_float32(result: Tensor) -> Tensor:
    """The kernels read any dtype, but write only float32."""
    return result if result.dtype == torch.float32 else _buffers.empty(result, result.shape, torch.float32)


def _narrow(wide: Sequence[Tensor | None], results: Sequence[Tensor | None]) -> None:
    for x, result in zip(wide, results, strict=True):
        if x is not result and x is not None and result is not None:
            result.copy_(x)
