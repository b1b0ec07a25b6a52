"""The checked form of a call, which is all that a backend sees.

`Call` is the one list of its fields. The operators' schemas and the signature of a launch plan are derived from it, and
the kernels read it by name.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern._core import hashing
from attnkern._core.kinds import KINDS as KINDS
from attnkern._core.kinds import TABLE
from attnkern._core.tuples import replaced

# "frozen" is a kind that no kernel sees. A call with it always has a `Partial`, and `backends/_partial.py` serves it.
ALL_KINDS = (*KINDS, "frozen")
FROZEN = ALL_KINDS.index("frozen")

# Kernels know these by position. csrc/contract.h lists them in the same order.
OPS = ("add", "multiply", "average", "replace")
ALIGNMENTS = ("none", "top_left", "bottom_right")
_BOTTOM_RIGHT = ALIGNMENTS.index("bottom_right")
UNLIMITED = -1  # a side of a window

BACKENDS = ("auto", "triton", "cuda", "cpu", "reference")

# By default, a float mask or bias entry at or below this forbids its key. It covers -1e4 once bfloat16 has rounded it.
# masks.py has the rule for long sequences.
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
    map: Tensor | None  # any float dtype; or with groups, their table: float32 [B, H, Gq, Gk]
    permute_seeds: Tensor | None  # int64 [N, B], contiguous; given when a kind needs a derangement
    dropout_seeds: Tensor | None  # int64 [B], contiguous; given when dropout_p > 0
    # The next four are contiguous. A kernel clamps what it reads from them, so that no value takes it out of bounds.
    query_groups: Tensor | None  # int32 [B or 1, 1, T, 1]: each query's row of the table
    key_groups: Tensor | None  # int32 [B or 1, 1, 1, S]: each key's column of it; given with `query_groups`
    key_mask: Tensor | None  # bool [B or 1, 1, 1, S]: a second mask
    first_keys: Tensor | None  # int32 [B or 1, 1, T, 1]: earlier keys are forbidden, and are not read
    scale: float
    softcap: float  # 0 is none
    mask_threshold: float
    dropout_p: float
    align: int  # index into ALIGNMENTS: where a query's diagonal is, or "none" if both sides are UNLIMITED
    left: int  # how many keys before its diagonal a query may see, or UNLIMITED
    right: int  # and how many after it, so 0 in a causal call
    op: int  # index into OPS
    on_weights: bool
    compose_heads: Sequence[int]  # [H] flags; all 0 without a map
    kinds: Sequence[int]  # [N] indices into ALL_KINDS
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
        """Query `t` may see the keys `t + lower_diagonal <= s <= t + diagonal`."""
        return diagonal(self.align, self.right, self.query.shape[2], self.key.shape[2])

    @property
    def lower_diagonal(self) -> int:
        return lower_diagonal(self.align, self.left, self.query.shape[2], self.key.shape[2])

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

    def only(self, *indices: int) -> "Call":
        """The call that gives just some of the outputs."""
        seeds = self.permute_seeds
        if seeds is not None:
            seeds = seeds[indices[0]][None] if len(indices) == 1 else torch.stack([seeds[index] for index in indices])
        flags = [flag for index in indices for flag in self.heads_of(index)]
        return replaced(self, permute_seeds=seeds, kinds=[self.kinds[index] for index in indices], kind_heads=flags)

    def plain(self) -> "Call":
        """The call with one output, and no counterfactual."""
        return replaced(self, permute_seeds=None, kinds=[0], kind_heads=[0] * len(self.compose_heads))

    def without_map(self) -> "Call":
        no_heads = [0] * len(self.compose_heads)
        return replaced(
            self, map=None, query_groups=None, key_groups=None, op=0, on_weights=False, compose_heads=no_heads
        )


class Partial(NamedTuple):
    """The rest of a call in which a counterfactual or the softmax covers only a part of the attention, or is "frozen".

    The reference takes it whole. A fused backend never sees it: `backends/_partial.py` makes it of plain `Call`s.
    """

    sinks: Tensor | None  # [1, H, 1, 1], float32 or float64
    queries: Sequence[Tensor | None]  # for each output, bool [B or 1, 1, T, 1]
    keys: Sequence[Tensor | None]  # for each output, bool [B or 1, 1, 1, S]


class Packed(NamedTuple):
    """As `attn_mask`, this says which sentence of a packed row each query is in, with no `[T, S]` tensor."""

    first_keys: Tensor  # integers [B or 1, T]: the first key of each query's sentence
    mask: Tensor | None = None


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
COMMON_TENSORS = slice(Call._fields.index("query_groups"))  # most calls have no others
TERMS = ("mask", "bias", "map")  # the fields that broadcast to the scores


def diagonal(align: int, right: int, seqlen_q: int, seqlen_k: int) -> int:
    return seqlen_k if right == UNLIMITED else (seqlen_k - seqlen_q if align == _BOTTOM_RIGHT else 0) + right


def lower_diagonal(align: int, left: int, seqlen_q: int, seqlen_k: int) -> int:
    return -seqlen_q if left == UNLIMITED else (seqlen_k - seqlen_q if align == _BOTTOM_RIGHT else 0) - left
