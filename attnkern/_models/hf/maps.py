"""From the user's `attribution=`, always `[target, source]`, to the `[B, query, key]` map that the kernels read."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def padded(attribution: Any, source: Tensor, mask: Tensor | None) -> Tensor:
    """One `[B, rows, S]` tensor whose columns line up with `source`, which is `[B, S, ...]`."""
    batch, width = source.shape[:2]
    if isinstance(attribution, Sequence) and not isinstance(attribution, str):
        return _pad(attribution, batch, width, _padding(mask)).to(source.device)
    maps = _as_tensor(attribution, "attribution")
    if maps.dim() != 3 or maps.shape[0] != batch or maps.shape[2] != width:
        raise ValueError(
            f"attribution is {list(maps.shape)}, but a batch of {batch} sources of width {width} needs "
            f"[{batch}, target rows, {width}]. {_HINT}"
        )
    return maps.to(source.device)


def over_source(maps: Tensor, mask: Tensor | None, rows: str) -> Tensor:
    """`[B, S, S]`, for the encoder. Row `t` goes to the sentence's `t`-th token, wherever its padding is."""
    mask = _padding(mask)
    square = _rows(maps, 0, maps.shape[2])
    if mask is not None:
        square = square.gather(1, _ranks(mask.to(maps.device))[:, :, None].expand_as(square))
    return square.mT.contiguous() if rows == "source" else square


def for_steps(maps: Tensor, first: int | Tensor, count: int) -> Tensor:
    """`[B, count, S]`, for cross-attention from the decoder's position `first` on."""
    if not isinstance(first, Tensor):
        return _rows(maps, first, count)
    steps = torch.arange(count, device=maps.device) + first.to(maps.device)  # a static cache counts on the device
    return F.pad(maps, (0, 0, 0, 1)).index_select(1, steps.clamp(max=maps.shape[1]))


_HINT = "Maps are [target, source], with a column for every source token, those of a prefix too."


def _rows(maps: Tensor, first: int, count: int) -> Tensor:
    found = maps[:, first : first + count]
    return found if found.shape[1] == count else F.pad(found, (0, 0, 0, count - found.shape[1]))


def _pad(attribution: Sequence[Any], batch: int, width: int, mask: Tensor | None) -> Tensor:
    if len(attribution) != batch:
        raise ValueError(f"attribution holds {len(attribution)} maps for a batch of {batch}")
    maps = [_as_tensor(map_, f"attribution[{index}]") for index, map_ in enumerate(attribution)]
    lengths = [width] * batch if mask is None else mask.sum(1).tolist()
    for index, (map_, length) in enumerate(zip(maps, lengths, strict=True)):
        if map_.dim() != 2 or map_.shape[1] != length:
            counted = " (there is no attention_mask to tell padding by)" if mask is None else ""
            raise ValueError(
                f"attribution[{index}] is {list(map_.shape)}, but its source has {length} tokens{counted}. {_HINT}"
            )
    rows = max(map_.shape[0] for map_ in maps)
    dtype = functools.reduce(torch.promote_types, (map_.dtype for map_ in maps))
    stacked = torch.stack([F.pad(x.to(dtype), (0, width - x.shape[1], 0, rows - x.shape[0])) for x in maps])
    if mask is None:
        return stacked
    return stacked.gather(2, _ranks(mask.to(stacked.device))[:, None].expand_as(stacked))


def _as_tensor(x: Any, name: str) -> Tensor:
    if not isinstance(x, Tensor):
        if not hasattr(x, "__array__"):
            raise TypeError(f"{name} must be a tensor or an array, not {type(x).__name__}")
        x = torch.from_numpy(x.__array__().copy())  # a store's arrays may be read-only
    if not x.is_floating_point():
        raise TypeError(f"{name} must hold floats, not {x.dtype}")
    return x


def _padding(mask: Tensor | None) -> Tensor | None:
    """Bool `[B, S]`, true at tokens."""
    if mask is not None and mask.dim() != 2:
        raise ValueError(f"maps are placed by a [B, S] attention_mask, not by one of {list(mask.shape)}")
    return None if mask is None else mask.bool()


def _ranks(mask: Tensor) -> Tensor:
    """Each token's position in its unpadded sentence. The padding is numbered after them."""
    return torch.where(mask, mask.cumsum(1), mask.sum(1, keepdim=True) + (~mask).cumsum(1)) - 1
