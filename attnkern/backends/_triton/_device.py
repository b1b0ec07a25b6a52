"""Where the kernels run: on a card, or in Triton's interpreter."""

import functools
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret
# Without a stated limit, ptxas spills a few registers to reach a round number of them.
_OPTIONS = {"maxnreg": 255, "enable_fp_fusion": True}


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if isinstance(tl.zeros, triton.JITFunction) == INTERPRETED:
        return "TRITON_INTERPRET was changed after triton had been imported"
    if INTERPRETED:
        if device.type not in ("cpu", "cuda"):
            return f"Triton's interpreter takes CPU and CUDA tensors, not {device.type} ones"
        return "Triton's interpreter computes bfloat16 wrongly" if dtype == torch.bfloat16 else None
    if device.type != "cuda":
        return f"it takes CUDA tensors, not {device.type} ones (with TRITON_INTERPRET=1 it takes CPU tensors)"
    if torch.version.hip is not None:
        return "it runs on NVIDIA cards only"
    if capability(device) < 80:
        return f"it needs sm_80 or newer, and this card is sm_{capability(device)}"
    return None


@functools.cache
def capability(device: torch.device) -> int:
    """90 for sm_90, whose tiles the interpreter uses too."""
    if device.type != "cuda":
        return 90
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def launch(kernel: Any, device: torch.device, programs: int, *args: Any, warps: int, stages: int) -> None:
    """On one grid axis, since the other two end at 65,535."""
    # A forbidden key's score may overflow before it is discarded, which numpy would report.
    with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(-1 if device.index is None else device.index):
        try:
            kernel.run(*args, grid=(programs,), warmup=False, num_warps=warps, num_stages=stages, **_OPTIONS)
        except triton.OutOfResources:
            if stages == 1:
                raise
            # The estimate of shared memory was too low for this card or compiler. Nothing has run yet.
            launch(kernel, device, programs, *args, warps=warps, stages=1)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
