"""Dropout that gives a pair the same mask however the batch is shared among ranks."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = 2**16  # each 64-bit draw serves four elements


class Draws(NamedTuple):
    generator: torch.Generator
    rows: int  # of the whole batch
    local: slice


class Dropout(nn.Module):
    """For inputs with a row for each pair. It draws for the whole batch, and uses this rank's rows."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.dropped = round(p * _LEVELS)
        self.draws: Draws | None = None

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.dropped:
            return x
        if self.draws is None:
            return nn.functional.dropout(x, self.dropped / _LEVELS)
        generator, rows, local = self.draws
        count = rows * x[0].numel()
        bits = torch.empty(-(-count // 4), dtype=torch.int64, device=x.device)
        levels = bits.random_(-(2**63), None, generator=generator).view(torch.int16)[:count]
        kept = levels.view(rows, *x.shape[1:])[local].float().ge_(self.dropped - _LEVELS // 2)
        return x * kept.mul_(_LEVELS / (_LEVELS - self.dropped))

    def seeds(self, count: int, device: torch.device) -> Tensor:
        """A new int64 for each of this rank's `count` pairs. Outside a training step they are all 0."""
        if self.draws is None:
            return torch.zeros(count, dtype=torch.int64, device=device)
        generator, rows, local = self.draws
        return torch.randint(2**62, (rows,), generator=generator, device=device)[local]


def draws(seed: int, step: int, device: torch.device, rows: int, local: slice) -> Draws:
    state = np.random.SeedSequence(seed, spawn_key=[step]).generate_state(1, np.uint64)
    return Draws(torch.Generator(device).manual_seed(int(state[0])), rows, local)
