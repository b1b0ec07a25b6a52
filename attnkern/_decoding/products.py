"""Linear layers through the faster of torch's two matrix products on a CPU, chosen call by call.

torch's default is MKL's. Beside oneDNN's, that is half as fast on AMD's AVX-512 cores, and on Intel's for a few dozen
rows. The choice goes by the processor and the shapes, and never by a timing, so a run gives the same bits each time.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnkern._decoding.twins import is_altered

_LEAST_ROWS = 8  # below this, oneDNN spends its time rearranging the weights
_LEAST_WEIGHTS = 2**17  # and below this, building a kernel for each new number of rows
_BLOCK = 2**20  # floats of a product that is copied to its place while it is in cache


@functools.cache
def _has_avx512() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    differentiated = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias))
    return (
        x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and weight.numel() >= _LEAST_WEIGHTS
        and x.numel() >= _LEAST_ROWS * x.shape[-1]
        and weight.is_contiguous()
        and not (differentiated or torch.is_autocast_enabled("cpu"))
        and bool(torch.backends.mkldnn.enabled)
        and _has_avx512()
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    if not _suits_onednn(x, weight, bias):
        return F.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


class Projection:
    """Does the work of a linear layer, by `linear`."""

    def __init__(self, module: nn.Linear) -> None:
        self.weight, self.bias = module.weight, module.bias

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def faster(step: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A `Projection` if `step` is a linear layer and nothing more, and otherwise `step` itself."""
    if type(step) is nn.Linear and type(step.weight) is nn.Parameter and not is_altered(step):
        return Projection(step)
    return step


def use_projections(model: nn.Module) -> Any:
    """Changes the model's plain linear layers in place, so it must be a twin and not the user's own."""
    for module in model.modules():
        if isinstance(projection := faster(module), Projection):
            module.forward = projection
    return model


def linear_into(out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` for `x` `[P, width]`, with no temporary tensor of its size."""
    if not _suits_onednn(x, weight):
        return torch.mm(x, weight.T, out=out)
    columns = max(1, _BLOCK // len(x) // 1024) * 1024
    for place, rows in zip(out.split(columns, 1), weight.split(columns), strict=True):
        place.copy_(linear(x, rows))
    return out
