"""The gradients of many target steps at one sentence's tokens, without those that are zero by causality."""

import torch
from torch import Tensor


class Rows:
    """Lays out `[R, width]`: a row for each true entry of `live` `[N tokens, C steps]`, token by token."""

    def __init__(self, live: Tensor) -> None:
        self._live = live
        self._places = live.flatten().nonzero()[:, 0]
        self.tokens, self.steps = live.shape
        self.count = len(self._places)
        self.token = self._places // self.steps  # [R]
        self.counts: list[int] = live.sum(1).tolist()
        self._full = self.count == live.numel()
        self._gathers: dict[int, tuple[Tensor, Tensor]] = {}

    def by_head(self, x: Tensor, heads: int) -> Tensor:
        """From `[R, H * D]` to `[H, N, C, D]`, with zeros where there is no row."""
        parts = x.view(self.count * heads, -1)
        if not self._full:
            parts = torch.cat([parts, parts.new_zeros(1, parts.shape[1])])
        return parts.index_select(0, self._gather(heads)[0]).view(heads, self.tokens, self.steps, -1)

    def join_heads(self, x: Tensor) -> Tensor:
        """From `[H, N, C, D]` to `[R, H * D]`."""
        return x.reshape(-1, x.shape[3]).index_select(0, self._gather(len(x))[1]).view(self.count, -1)

    def among(self, wider: "Rows") -> Tensor:
        """`[R]`: where these rows are in a layout that has them all."""
        return torch.searchsorted(wider._places, self._places)

    def _gather(self, heads: int) -> tuple[Tensor, Tensor]:
        if heads not in self._gathers:
            cells = self._live.numel()
            joined = (self._places[:, None] + cells * torch.arange(heads)).flatten()
            apart = torch.full((heads * cells,), len(joined)).index_copy_(0, joined, torch.arange(len(joined)))
            self._gathers[heads] = apart, joined
        return self._gathers[heads]
