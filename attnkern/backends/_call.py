"""The checked form of a call, which is all that a backend sees."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# Kernels know these by position. csrc/contract.h lists them in the same order.
KINDS = (
    "plain",
    "random_permute",
    "uniform",
    "zero_out_max",
    "zero_out",
    "last_state",
    "only_max",
    "keep_max_uniform",
)
OPS = ("add", "multiply", "average", "replace")
FLAT = ("uniform", "zero_out", "last_state", "only_max")  # kinds whose weights have no derivative in the scores
ALIGNMENTS = ("none", "top_left", "bottom_right")

# A float mask or bias entry at or below this forbids its key. It covers -1e4 once bfloat16 has rounded it.
FORBIDDEN = -9000.0


class Call(NamedTuple):
    """N outputs that share their scores. The fields are also the arguments of the registered operators.

    Tensors are on one device and may have any strides, 0 included. `mask`, `bias` and `map` are 4-D, with size 1 on
    each axis that they broadcast over. A fused backend never gets an empty tensor.
    """

    query: Tensor  # [B, H, T, D]
    key: Tensor  # [B, Hk, S, D]; query head h reads key head h // (H // Hk)
    value: Tensor | None  # [B, Hk, S, Dv]; None stands for the identity, so the outputs are the weights themselves
    mask: Tensor | None  # bool, or any float dtype
    bias: Tensor | None  # any float dtype
    map: Tensor | None  # any float dtype
    permute_seeds: Tensor | None  # int64 [N, B], contiguous; given when a kind is random_permute
    dropout_seeds: Tensor | None  # int64 [B], contiguous; given when dropout_p > 0
    scale: float
    dropout_p: float
    causal: int  # index into ALIGNMENTS
    op: int  # index into OPS
    on_weights: bool
    compose_heads: Sequence[int]  # [H] flags; all 0 without a map
    kinds: Sequence[int]  # [N] indices into KINDS
    kind_heads: Sequence[int]  # [N * H] flags; all 0 for "plain"

    @property
    def diagonal(self) -> int:
        """Query `t` may see the keys `s <= t + diagonal`."""
        rows, keys = self.query.shape[2], self.key.shape[2]
        return (keys, 0, keys - rows)[self.causal]

    @property
    def is_empty(self) -> bool:
        return self.query.numel() == 0 or self.key.numel() == 0 or (self.value is not None and self.value.numel() == 0)

    @property
    def is_replaced(self) -> bool:
        """Whether the map replaces the scores, or the weights, of every head."""
        return OPS[self.op] == "replace" and all(self.compose_heads)

    @property
    def is_flat(self) -> bool:
        """Whether every output has a flat kind on every head."""
        return all(self.kind_heads) and all(KINDS[code] in FLAT for code in self.kinds)

    def only(self, index: int) -> "Call":
        """The call that gives just one of the outputs."""
        heads = len(self.compose_heads)
        return self._replace(
            permute_seeds=None if self.permute_seeds is None else self.permute_seeds[index : index + 1],
            kinds=self.kinds[index : index + 1],
            kind_heads=self.kind_heads[index * heads : (index + 1) * heads],
        )


class Gradients(NamedTuple):
    """Where a backward pass writes, each in the shape of its input. `None` is not wanted."""

    query: Tensor | None  # these three have the inputs' dtype and a last stride of 1, and start out unset
    key: Tensor | None
    value: Tensor | None
    mask: Tensor | None  # these three are contiguous float32 and start at zero
    bias: Tensor | None
    map: Tensor | None


class Fused(Protocol):
    """The module of a fused backend."""

    STATS: int  # float32 values a query row that forward leaves for backward

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why this backend cannot serve such queries, or `None` if it can."""

    def forward(self, call: Call, outputs: Sequence[Tensor], stats: Tensor | None) -> None:
        """Fill N outputs `[B, H, T, Dv]` (same strides, the last 1), and `stats` `[N, B, H, T, STATS]` if given."""

    def backward(self, call: Call, grad: Tensor, output: Tensor, stats: Tensor, into: Gradients) -> None:
        """Fill `into` for a call with one output. `grad` has any strides; `stats` is contiguous `[B, H, T, STATS]`."""
