"""The shapes that are timed, and their tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Work:
    name: str
    batch: int
    rows: int
    keys: int
    heads: int = 8
    width: int = 64
    padded: bool = False  # lengths are drawn from the top quarter
    trains: bool = True
    gpu_only: bool = False

    @property
    def scale(self) -> float:
        """About the default, but a power of two, which rounds nothing."""
        return 2.0 ** -(self.width.bit_length() // 2)


WORK = (
    Work("32", 64, 32, 32),
    Work("128", 16, 128, 128),
    Work("1024", 1, 1024, 1024),
    Work("32-padded", 64, 32, 32, padded=True),
    Work("128-padded", 16, 128, 128, padded=True),
    Work("4096", 4, 4096, 4096, gpu_only=True),
    Work("decode", 64, 1, 32, trains=False),
    Work("decode-single", 1, 1, 32, trains=False),
    Work("luong", 64, 1, 32, heads=1, width=500),
)


@dataclass(frozen=True)
class Inputs:
    query: Tensor
    key: Tensor
    value: Tensor
    map: Tensor  # [B, 1, T, S]
    allowed: Tensor | None  # bool [B, 1, 1, S]
    grad: Tensor  # of the output
    scale: float

    @property
    def leaves(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    def sample(self, dtype: torch.dtype) -> "Inputs":
        """The last two sentences, which is what results are checked on."""
        query, key, value, map_, grad = (
            x[-2:].detach().to(dtype).requires_grad_(x.requires_grad) for x in (*self.leaves, self.map, self.grad)
        )
        return Inputs(query, key, value, map_, None if self.allowed is None else self.allowed[-2:], grad, self.scale)


def draw(work: Work, device: torch.device, dtype: torch.dtype, backward: bool) -> Inputs:
    """Queries and keys hold -1, 0 and 1, so that scores are exact and every contender finds the same top key."""
    torch.manual_seed(0)
    short, long = ((work.batch, work.heads, length, work.width) for length in (work.rows, work.keys))
    leaves = torch.randint(-1, 2, short), torch.randint(-1, 2, long), torch.randn(long)
    query, key, value = (x.to(device, dtype).requires_grad_(backward) for x in leaves)
    map_ = torch.rand(work.batch, 1, work.rows, work.keys).to(device, dtype)
    allowed = None
    if work.padded:
        lengths = torch.randint(work.keys * 3 // 4 + 1, work.keys + 1, (work.batch, 1, 1, 1))
        allowed = (torch.arange(work.keys) < lengths).to(device)
    return Inputs(query, key, value, map_, allowed, torch.randn(short).to(device, dtype), work.scale)
