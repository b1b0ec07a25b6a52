"""Scaling the rows of a map `[target, source]`, and how spread out they are."""

import math

import torch
from torch import Tensor


def normalise(map_: Tensor, how: str) -> Tensor:
    """Each row of `[target, source]`. Under `minmax` a constant row becomes zeros."""
    if how == "none":
        return map_
    if how == "minmax":
        map_ = map_ - map_.amin(1, keepdim=True)
    size = map_.amax(1, keepdim=True) if how == "minmax" else map_.abs().sum(1, keepdim=True)
    return map_ / size.masked_fill(size == 0, 1)


def entropy(map_: Tensor) -> float | None:
    """In bits, of the min-maxed rows scaled to sum to 1, averaged over those that are not all zero."""
    rows = normalise(normalise(map_.double(), "minmax"), "sum")
    rows = rows[rows.any(1)]
    return torch.special.entr(rows).sum(1).mean().item() / math.log(2) if len(rows) else None
