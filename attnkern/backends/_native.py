"""Tensors as the C++ and CUDA modules take them. Those know no torch, so one build serves every version of it."""

import torch
from torch import Tensor

View = tuple[int, int, tuple[int, ...], tuple[int, ...]] | None

# The order of Dtype in csrc/contract.h.
_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.float64: 3, torch.bool: 4}


def view(x: Tensor | None) -> View:
    """The caller keeps `x` alive for as long as the kernel reads it."""
    return None if x is None else (x.data_ptr(), _DTYPES[x.dtype], x.shape, x.stride())


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()
