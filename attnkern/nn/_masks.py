"""Masks as torch's modules take them, where `True` forbids a key. In `attention`, `True` allows it."""

from collections.abc import Sequence

import torch
from torch import Tensor


def check_mask(name: str, mask: Tensor, shapes: Sequence[tuple[int, ...]]) -> None:
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"{name} must be a bool tensor (True forbids a key) or a float one, not {found}")
    if not any(mask.shape == shape for shape in shapes):
        raise ValueError(f"{name} must be {' or '.join(f'{list(shape)}' for shape in shapes)}, not {list(mask.shape)}")


def allowed_keys(mask: Tensor) -> Tensor:
    return ~mask if mask.dtype == torch.bool else mask


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)
