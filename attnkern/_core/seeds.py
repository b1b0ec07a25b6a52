"""The seeds of a call, as the tensors that the kernels read."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Seeds(NamedTuple):
    permute: Sequence[int | Tensor] | None  # one for each output, if any needs a derangement
    dropout: bool

    def draw(self, query: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """A call's `permute_seeds` and `dropout_seeds`."""
        batch, device = query.shape[0], query.device
        permute = None if self.permute is None else _stack(self.permute, batch, device)
        # Drawn on the device, so that checkpointing replays it and a CUDA graph draws anew.
        return permute, torch.randint(2**62, (batch,), device=device) if self.dropout else None

    def draw_again(self, query: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The same for a repeated call, whose seeds are ints. Only the CPU's are kept: a card's belong to a stream."""
        if self.permute is None or self.dropout or not query.is_cpu:
            return self.draw(query)
        return _kept(tuple(self.permute), query.shape[0]), None


def _stack(seeds: Sequence[int | Tensor], batch: int, device: torch.device) -> Tensor:
    if all(isinstance(seed, int) for seed in seeds) and all(seed == seeds[0] for seed in seeds):
        return torch.full((len(seeds), batch), seeds[0], dtype=torch.int64, device=device)  # type: ignore[arg-type]
    rows = [
        seed.to(device) if isinstance(seed, Tensor) else torch.full((batch,), seed, dtype=torch.int64, device=device)
        for seed in seeds
    ]
    return torch.stack(rows)


@functools.lru_cache(maxsize=64)
def _kept(seeds: tuple[int, ...], batch: int) -> Tensor:
    with torch.inference_mode(False):  # a later call may save it for its backward pass
        return _stack(seeds, batch, torch.device("cpu"))
