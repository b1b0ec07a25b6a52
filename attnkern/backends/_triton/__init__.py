"""The `triton` backend: online-softmax kernels for NVIDIA cards. docs/triton.md says how they work."""

from collections.abc import Sequence

from torch import Tensor

from attnkern.backends import _buffers
from attnkern.backends._call import Call
from attnkern.backends._triton._backward import differentiate as backward
from attnkern.backends._triton._device import refusal
from attnkern.backends._triton._forward import attend
from attnkern.backends._triton._steps import Stats
from attnkern.backends._triton._weights import write_weights

__all__ = ["STATS", "backward", "forward", "refusal"]

STATS = len(Stats._fields)


def forward(call: Call, outputs: Sequence[Tensor], stats: Tensor | None) -> None:
    if call.value is not None:
        attend(call, outputs, stats)
        return
    if stats is None:
        stats = _buffers.stats(call, STATS)
    attend(call, [None] * len(outputs), stats)
    for index, output in enumerate(outputs):
        write_weights(call.only(index), output, stats[index])
