"""Tensor cores on a CPU: for the interpreted kernels, and for a TF32 reference in the same arithmetic."""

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


def tensor_core_product(a, b, total, terms=8):
    """`total + a @ b`, some terms at a time. Each step is exact here, and then rounded towards zero."""
    a, b = _cut(a).astype(np.float64), _cut(b).astype(np.float64)
    for start in range(0, a.shape[-1], terms):
        exact = total + a[..., start : start + terms] @ b[..., start : start + terms, :]
        total = (exact.view(np.int64) & -(1 << 29)).view(np.float64).astype(np.float32)
    return total


def three_products(a, b, total):
    """Triton's `tf32x3`: each factor is a TF32 number plus a remainder, and the smallest product is left out."""
    a_big, b_big = _cut(a, 1 << 12), _cut(b, 1 << 12)
    small = tensor_core_product(a_big, b - b_big, tensor_core_product(a - a_big, b_big, np.zeros_like(total)))
    return tensor_core_product(a_big, b_big, np.where(np.isnan(small), 0, small)) + total


def _three_parts(x):
    """The nearest bfloat16, the nearest to what that leaves, and the same again."""
    parts = []
    for _ in range(3):
        parts.append(torch.tensor(x, device="cpu").bfloat16().float().numpy())
        x = x - parts[-1]
    return parts


def six_products(a, b, total):
    """Triton's `bf16x6`, in its order: the three smallest of nine products are left out, and `total` is added last."""
    a, b, found = _three_parts(a), _three_parts(b), np.zeros_like(total)
    for i, j in ((1, 1), (2, 0), (0, 2), (1, 0), (0, 1)):
        found = tensor_core_product(a[i], b[j], found, terms=16)
    return tensor_core_product(a[0], b[0], np.where(np.isnan(found), 0, found), terms=16) + total
