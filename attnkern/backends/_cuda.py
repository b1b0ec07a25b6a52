"""The `cuda` backend: the forward kernel in csrc/cuda, for calls with few queries."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern._core.call import Call, Gradients
from attnkern._core.kinds import TABLE
from attnkern.backends import select
from attnkern.backends._protocol import Backward, Forward
from attnkern.backends.plan import plan_for

try:
    import attnkern.backends._cuda_kernels as _kernels
except ModuleNotFoundError as error:
    raise ImportError("attnkern was built without its CUDA extension; install it again with nvcc on PATH") from error

STATS = 0  # backward recomputes what it needs
JOINT_BACKWARD = False


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" or torch.version.hip is not None:
        return f"it takes tensors on an NVIDIA card, not on {'an AMD one' if device.type == 'cuda' else device}"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"it needs sm_80 or newer, and this card is sm_{major}{minor}"
    try:
        with torch.cuda.device(device):
            _kernels.load_kernels()
    except RuntimeError as error:  # such as a driver older than the nvcc that built the extension
        return str(error)
    return None


def prepare_forward(call: Call, outputs: Sequence[Tensor], stats: Tensor | None) -> Forward:
    return functools.partial(_launch, _kernels.Forward(call, TABLE), call.query.get_device())


def _launch(kernel: Any, index: int, call: Call, outputs: Sequence[Tensor], stats: Tensor | None) -> None:
    # The stream's handle, without the few microseconds that a torch.cuda.Stream costs to make.
    stream = torch._C._cuda_getCurrentRawStream(index)
    if index == torch.cuda.current_device():
        kernel.launch(call, outputs, stream)
    else:
        with torch.cuda.device(index):
            kernel.launch(call, outputs, stream)


def prepare_backward(
    call: Call, grads: Sequence[Tensor], outputs: Sequence[Tensor], stats: Any, into: Gradients
) -> Backward:
    reason = select.refusal("triton", call.query.device, call.query.dtype)
    if reason is not None:
        raise RuntimeError(f"the cuda backend takes its gradients from the triton backend, but {reason}")
    return _backward


def _backward(call: Call, grads: Sequence[Tensor], outputs: Sequence[Tensor], stats: Any, into: Gradients) -> None:
    """The `triton` backend's backward, after its forward has made the statistics that it reads."""
    plan = plan_for(call, "triton")
    plan.backward(call, grads, *plan.forward(call, keep_stats=True), into)
