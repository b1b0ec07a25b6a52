"""TF32 on a CPU, so that the accuracy rule has a reference in the same arithmetic as the interpreted kernels."""

import contextlib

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
