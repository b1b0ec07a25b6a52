"""The tensors that fused backends write into."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from attnkern.backends._call import Call, Gradients

_BEHIND_SCORES = [Call._fields.index(name) for name in ("query", "key", "mask", "bias")]


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Every buffer that a kernel must fill comes from here, so that tests can poison them. A replay makes its own."""
    return like.new_empty(shape, dtype=dtype)


def laid_out_like(x: Tensor, width: int) -> Tensor:
    """`[B, H, L, width]`, stored as `[B, L, H, width]` if `x` is, which makes a model's next transpose free."""
    batch, heads, length, _ = x.shape
    if heads > 1 and length > 1 and 0 < x.stride(1) < x.stride(2):
        return empty(x, (batch, length, heads, width)).transpose(1, 2).detach()
    return empty(x, (batch, heads, length, width))


def outputs(call: Call) -> list[Tensor]:
    query = call.query
    if call.value is None:
        return [empty(query, (*query.shape[:3], call.key.shape[2])) for _ in call.kinds]
    width = call.value.shape[3]
    return [laid_out_like(query, width) for _ in call.kinds]


def stats(call: Call, width: int) -> Tensor:
    return empty(call.query, (len(call.kinds), *call.query.shape[:3], width), torch.float32)


def zeros_like(x: Tensor) -> Tensor:
    """In the memory of one element."""
    return x.new_zeros(()).expand_as(x)


def known_zeros(call: Call, needs: Sequence[bool]) -> tuple[list[bool], list[Tensor | None]]:
    """Of the six gradients, those that a kernel still has to give, and those that are zero throughout."""
    left = list(needs)
    zeros: list[Tensor | None] = [None] * len(left)
    if call.is_replaced or call.is_flat:
        for place in _BEHIND_SCORES:
            if left[place]:
                left[place], zeros[place] = False, zeros_like(cast(Tensor, call[place]))
    return left, zeros


def gradients(call: Call, needs: Sequence[bool]) -> Gradients:
    wanted = [x if need else None for x, need in zip(call[:6], needs, strict=True)]
    return Gradients(
        *(None if x is None else laid_out_like(x, x.shape[3]) for x in wanted[:3]),
        *(None if x is None else x.new_zeros(x.shape, dtype=torch.float32) for x in wanted[3:]),
    )
