"""The checked form of a call, which is all that a backend sees.

`Call` is the one list of its fields. The operators' schemas and the signature of a launch plan are derived from it, and
the kernels read it by name.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from attnkern._core import hashing
from attnkern._core.kinds import KINDS as KINDS
from attnkern._core.kinds import TABLE

# Kernels know these by position. csrc/contract.h lists them in the same order.
OPS = ("add", "multiply", "average", "replace")
ALIGNMENTS = ("none", "top_left", "bottom_right")

BACKENDS = ("auto", "triton", "cuda", "cpu", "reference")

# By default, a float mask or bias entry at or below this forbids its key. It covers -1e4 once bfloat16 has rounded it.
MASK_THRESHOLD = -9000.0


class Call(NamedTuple):
    """N outputs that share their scores. The tensors come first, and among them first those that take a gradient.

    Tensors are on one device and may have any strides, 0 included. `mask`, `bias` and `map` are 4-D, with size 1 on
    each axis that they broadcast over. A fused backend never gets an empty tensor.
    """

    query: Tensor  # [B, H, T, D]
    key: Tensor  # [B, Hk, S, D]; query head h reads key head h // (H // Hk)
    value: Tensor | None  # [B, Hk, S, Dv]; None stands for the identity, so the outputs are the weights themselves
    mask: Tensor | None  # bool, or any float dtype
    bias: Tensor | None  # any float dtype
    map: Tensor | None  # any float dtype
    permute_seeds: Tensor | None  # int64 [N, B], contiguous; given when a kind needs a derangement
    dropout_seeds: Tensor | None  # int64 [B], contiguous; given when dropout_p > 0
    scale: float
    mask_threshold: float
    dropout_p: float
    causal: int  # index into ALIGNMENTS
    op: int  # index into OPS
    on_weights: bool
    compose_heads: Sequence[int]  # [H] flags; all 0 without a map
    kinds: Sequence[int]  # [N] indices into KINDS
    kind_heads: Sequence[int]  # [N * H] flags; all 0 for "plain"

    @property
    def differentiable(self) -> tuple[Any, ...]:
        return self[DIFFERENTIABLE]  # type: ignore[return-value]

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[TENSORS]  # type: ignore[return-value]

    @property
    def settings(self) -> tuple[Any, ...]:
        return self[TENSORS.stop :]  # type: ignore[return-value]

    @property
    def diagonal(self) -> int:
        """Query `t` may see the keys `s <= t + diagonal`."""
        return diagonal(self.causal, self.query.shape[2], self.key.shape[2])

    @property
    def dropout_threshold(self) -> int:
        return hashing.dropout_threshold(self.dropout_p)

    @property
    def dropout_gain(self) -> float:
        return hashing.dropout_gain(self.dropout_p)

    @property
    def is_empty(self) -> bool:
        return self.query.numel() == 0 or self.key.numel() == 0 or (self.value is not None and self.value.numel() == 0)

    @property
    def is_replaced(self) -> bool:
        """Whether the map replaces the scores, or the weights, of every head."""
        return OPS[self.op] == "replace" and all(self.compose_heads)

    @property
    def is_flat(self) -> bool:
        """Whether no weight of any output has a derivative in the scores, on account of its kind."""
        return all(self.kind_heads) and not any(TABLE[code].score_gradient for code in self.kinds)

    def heads_of(self, index: int) -> Sequence[int]:
        """The flags of the heads on which an output's kind acts."""
        heads = len(self.compose_heads)
        return self.kind_heads[index * heads : (index + 1) * heads]

    def only(self, index: int) -> "Call":
        """The call that gives just one of the outputs."""
        return self._replace(
            permute_seeds=None if self.permute_seeds is None else self.permute_seeds[index : index + 1],
            kinds=self.kinds[index : index + 1],
            kind_heads=self.heads_of(index),
        )


class Gradients(NamedTuple):
    """Where a backward pass writes, each in the shape of its input. `None` is not wanted."""

    query: Tensor | None  # these three have the inputs' dtype and a last stride of 1, and start out unset
    key: Tensor | None
    value: Tensor | None
    mask: Tensor | None  # the terms' are contiguous float32 and start at zero
    bias: Tensor | None
    map: Tensor | None


# The parts of a `Call`, as slices of it.
DIFFERENTIABLE = slice(len(Gradients._fields))
TENSORS = slice(sum(kind in (Tensor, Tensor | None) for kind in Call.__annotations__.values()))
TERMS = ("mask", "bias", "map")  # the fields that broadcast to the scores


def diagonal(causal: int, seqlen_q: int, seqlen_k: int) -> int:
    return (seqlen_k, 0, seqlen_k - seqlen_q)[causal]


# Fills N outputs `[B, H, T, Dv]` (same strides, the last 1), and the statistics `[B, H, N * STATS, T]` if given.
Forward = Callable[[Call, Sequence[Tensor], Tensor | None], None]
# Takes the outputs' gradients (any strides), the outputs and the statistics, and fills the gradients.
Backward = Callable[[Call, Sequence[Tensor], Sequence[Tensor], Any, Gradients], None]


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
