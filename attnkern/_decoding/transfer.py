"""Copies between the host and a GPU, with as few waits as possible.

The host queues work ahead of the GPU. Each read, and each ordinary copy to the GPU, waits until that queue is empty,
and the GPU then idles while the host fills it again.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern._runs.tensor_files import as_bytes


def upload(values: Tensor | Sequence[Any], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A list or a CPU tensor on `device`, without waiting."""
    x = torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type == "cuda":
        x = x.contiguous().pin_memory()  # the driver may wait when it copies from pageable memory
    return x.to(device, non_blocking=device.type != "mps")  # which could read `x` after it has been freed


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors on the CPU, for one wait. They may differ in shape and dtype."""
    remote = [as_bytes(x) for x in tensors if not x.is_cpu]
    if not remote:
        return list(tensors)
    parts = iter(torch.cat(remote).cpu().split([len(x) for x in remote]))
    # The clone aligns the bytes for their dtype.
    return [x if x.is_cpu else next(parts).clone().view(x.dtype).view(x.shape) for x in tensors]


class Readback:
    """Collects the reads of several steps of work, so that `wait` can serve them all at once."""

    def __init__(self) -> None:
        self._requests: list[tuple[Callable[..., object], Sequence[Tensor]]] = []

    def request(self, use: Callable[..., object], *tensors: Tensor) -> None:
        """Have `use` called with the tensors on the CPU: now if they are there and no request is ahead."""
        if self._requests or not all(x.is_cpu for x in tensors):
            self._requests.append((use, tensors))
        else:
            use(*tensors)

    def wait(self) -> None:
        requests, self._requests = self._requests, []
        copies = iter(download([x for _, tensors in requests for x in tensors]))
        for use, tensors in requests:
            use(*itertools.islice(copies, len(tensors)))
