"""TF32 on a CPU: for the interpreted kernels, and for a reference in the same arithmetic."""

import contextlib

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode


class _RoundedFactors(TorchDispatchMode):
    """As cuBLAS has them: the nearest numbers with 10 bits of mantissa."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.bmm.default, torch.ops.aten.mm.default) and args[0].dtype == torch.float32:
            args = [((x.view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32) for x in args]
        return function(*args, **kwargs or {})


def as_on_a_card(device):
    emulated = device == "cpu" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return _RoundedFactors() if emulated else contextlib.nullcontext()


def _cut(x, carry=0):
    return ((x.view(np.int32) + np.int32(carry)) & -(1 << 13)).view(np.float32)


def tensor_core_product(a, b, total):
    """`total + a @ b`, eight terms at a time. Each step is exact here, and then rounded towards zero."""
    a, b = _cut(a).astype(np.float64), _cut(b).astype(np.float64)
    for start in range(0, a.shape[-1], 8):
        exact = total + a[..., start : start + 8] @ b[..., start : start + 8, :]
        total = (exact.view(np.int64) & -(1 << 29)).view(np.float64).astype(np.float32)
    return total


def three_products(a, b, total):
    """Triton's `tf32x3`: each factor is a TF32 number plus a remainder, and the smallest product is left out."""
    a_big, b_big = _cut(a, 1 << 12), _cut(b, 1 << 12)
    small = tensor_core_product(a_big, b - b_big, tensor_core_product(a - a_big, b_big, np.zeros_like(total)))
    return tensor_core_product(a_big, b_big, np.where(np.isnan(small), 0, small)) + total
