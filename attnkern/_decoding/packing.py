"""Tokens are kept packed, so that no matrix product is spent on padding. Only attention sees a padded batch."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from attnkern._decoding.transfer import upload

_CPU = torch.device("cpu")


class Packing:
    """Between `[P, width]`, one row for each true entry of `mask` `[B, T]`, and `[B, H, T, width / H]`."""

    def __init__(self, mask: Tensor, device: torch.device) -> None:
        """`mask` is on the CPU, where finding its true entries does not wait for the device."""
        self.mask = upload(mask, device)
        self.rows, self.columns = upload(mask.nonzero().T, device)

    @classmethod
    def of_lengths(cls, lengths: Sequence[int], device: torch.device) -> "Packing":
        return cls(length_mask(lengths), device)

    def pad(self, x: Tensor, into: Tensor | None = None) -> Tensor:
        """`[B, T, width]`. The padding is zeros, or what `into` held there."""
        if into is None:
            into = x.new_zeros(*self.mask.shape, x.shape[-1])
        into[self.rows, self.columns] = x
        return into

    def pack(self, x: Tensor) -> Tensor:
        """From `[B, T, width]`, or from attention's `[B, H, T, width / H]`."""
        if x.dim() == 3:
            return x[self.rows, self.columns]
        return x.transpose(1, 2)[self.rows, self.columns].flatten(1)


def by_head(x: Tensor, heads: int) -> Tensor:
    """`[B, T, width]` seen as `[B, H, T, width / H]`."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def length_mask(lengths: Sequence[int], device: torch.device = _CPU) -> Tensor:
    """Bool `[B, longest]`."""
    return torch.arange(max(lengths), device=device) < upload(lengths, device)[:, None]


def batches(lengths: Sequence[int], most_rows: int, most_tokens: int) -> Iterator[list[int]]:
    """Indices in groups of like length, the longest first so that a lack of memory shows early.

    `most_tokens` counts padding. A sequence that alone exceeds it gets a group to itself.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        size = batch_rows(lengths[order[start]], most_rows, most_tokens)
        yield order[start : start + size]
        start += size


def batch_rows(longest: int, most_rows: int, most_tokens: int) -> int:
    return max(1, min(most_rows, most_tokens // longest))
