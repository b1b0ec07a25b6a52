"""Changing each step alone, for all steps at once.

A changed step attends to the original keys and values of the positions before it, and to its own changed key and value.
So self-attention gets the original columns, followed by a changed column for each step. For three steps that start at
position 2, as they do after a prompt of three tokens:

                original     changed
    step 0      1 1 0 0 0    1 0 0
    step 1      1 1 1 0 0    0 1 0
    step 2      1 1 1 1 0    0 0 1

An encoder-decoder's steps start at position 0.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


class StepsAlone:
    """Lays out self-attention's operands for T steps, on `width` original columns and then T changed ones."""

    def __init__(self, positions: Tensor, width: int) -> None:
        """`positions`, `[B or 1, T]`, has each step's original column. Those of padding may lie past the last."""
        self.width, self.steps = width, positions.shape[1]
        self._positions = positions.clamp(max=width - 1)[:, None, :, None]
        earlier = torch.arange(width, device=positions.device) < self._positions
        own = torch.eye(self.steps, dtype=torch.bool, device=positions.device).expand(len(positions), 1, -1, -1)
        self._visible = torch.cat([earlier, own], -1)

    @classmethod
    def every_position(cls, count: int, device: torch.device) -> "StepsAlone":
        return cls(torch.arange(count, device=device)[None], count)

    def join(self, original: Tensor, changed: Tensor) -> Tensor:
        """Keys or values, `[B, heads, width + T, D]`. An `original` of that size is overwritten, to save a copy."""
        if original.shape[2] == self.width or torch.is_grad_enabled():
            return torch.cat([original[:, :, : self.width], changed], 2)
        original[:, :, self.width :] = changed
        return original

    def term(self, original: Tensor | None, changed: Tensor | None = None) -> Tensor | None:
        """A bias or the like, from `[B or 1, H or 1, T, width]`. A step's own entry is from `changed`, if given."""
        if original is None:
            return None
        own = (original if changed is None else changed).take_along_dim(self._positions, -1)
        return torch.cat([original.expand(len(own), -1, -1, -1), own.expand(-1, -1, -1, self.steps)], -1)

    def mask(self, original: Tensor | None = None, changed: Tensor | None = None) -> Tensor:
        """The picture above, within the model's own mask if it has one."""
        if (own := self.term(original, changed)) is None:
            return self._visible
        return own & self._visible if own.dtype == torch.bool else own.masked_fill(~self._visible, -torch.inf)

    def flags(self, original: Tensor) -> Tensor:
        """From flags `[B, S]` on the first S positions. A changed column has the flag of its position."""
        original = F.pad(original, (0, self.width - original.shape[1]))
        return torch.cat([original, original.take_along_dim(self._positions[:, 0, :, 0], 1)], 1)

    def columns(self, count: int) -> Tensor:
        """`[B or 1, 1, T, count]`: the column in which each step finds each of the first `count` positions."""
        positions, steps = (torch.arange(size, device=self._positions.device) for size in (count, self.steps))
        return torch.where(positions == self._positions, self.width + steps[:, None], positions)


def mix(weights: Tensor, value: Tensor) -> Tensor:
    """Attention's output `[B, H, T, D]`, from weights `[B, H, T, S]` and values `[B, key heads, S, D]`."""
    grouped = weights.to(value.dtype).unflatten(1, (value.shape[1], -1)).flatten(2, 3)
    return (grouped @ value).view(*weights.shape[:3], -1)
