"""What a fused backend offers."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from attnkern._core.call import Call, Gradients
from attnkern._core.stats import Read, ReadGradients, Readings

# Fills N outputs `[B, H, T, Dv]` (same strides, the last 1), and the statistics `[B, H, N * STATS, T]` if given.
Forward = Callable[[Call, Sequence[Tensor], Tensor | None], None]
# Takes the outputs' gradients (any strides), the outputs and the statistics, and fills the gradients.
Backward = Callable[[Call, Sequence[Tensor], Sequence[Tensor], Any, Gradients], None]
# Fills the output, unless the call has no value, the statistics and the readings. See `_reading.py`.
ReadForward = Callable[[Call, Read, Tensor | None, Tensor, Readings], None]
# Takes the gradients of the output (None if the call has no value) and of `Readings.rows` (contiguous), then the
# output, the statistics, `rows` and `top_key`, and fills the gradients. The forward pass may still have had a value.
ReadBackward = Callable[
    [Call, Read, Tensor | None, Tensor, Tensor | None, Tensor, Tensor, Tensor, Gradients, ReadGradients], None
]


class Fused(Protocol):
    """The module of a fused backend.

    A `prepare` function is shown the arguments of a pass, and returns a function that makes that pass. The function is
    kept, and serves all arguments with the same signature. So it may fix only what `_signature.py` lists.
    """

    STATS: int  # float32 values that the forward pass leaves for the backward pass, for each row of each output
    JOINT_BACKWARD: bool  # whether one backward pass takes several outputs

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why this backend cannot serve such queries, or `None` if it can."""

    def prepare_forward(self, call: Call, outputs: Sequence[Tensor], stats: Tensor | None) -> Forward: ...

    def prepare_backward(
        self, call: Call, grads: Sequence[Tensor], outputs: Sequence[Tensor], stats: Any, into: Gradients
    ) -> Backward: ...

    def prepare_read(
        self, call: Call, wanted: Read, output: Tensor | None, stats: Tensor, readings: Readings
    ) -> ReadForward: ...

    def prepare_read_backward(self, call: Call, wanted: Read, *tensors: Any) -> ReadBackward: ...
