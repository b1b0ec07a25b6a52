"""The `cuda` backend: the forward kernel in csrc/cuda, for calls with few queries."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern._core.call import Call, Gradients
from attnkern._core.kinds import TABLE
from attnkern._core.stats import Read, Readings
from attnkern.backends import _buffers, select
from attnkern.backends._protocol import Backward, Forward, ReadBackward, ReadForward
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
    launch, index = _kernels.Forward(call, TABLE).launch, call.query.get_device()
    return lambda call, outputs, stats: _on_stream(launch, index, call, outputs)


def prepare_read(call: Call, wanted: Read, output: Tensor | None, stats: Tensor, readings: Readings) -> ReadForward:
    read, index = _kernels.Forward(call, TABLE).read, call.query.get_device()
    return lambda call, wanted, output, stats, readings: _on_stream(read, index, call, wanted, output, readings)


def _on_stream(launch: Callable[..., None], index: int, *args: object) -> None:
    # The stream's handle, without the few microseconds that a torch.cuda.Stream costs to make.
    stream = torch._C._cuda_getCurrentRawStream(index)
    if index == torch.cuda.current_device():
        launch(*args, stream)
    else:
        with torch.cuda.device(index):
            launch(*args, stream)


def prepare_backward(
    call: Call, grads: Sequence[Tensor], outputs: Sequence[Tensor], stats: Any, into: Gradients
) -> Backward:
    _require_triton(call)
    return _backward


def prepare_read_backward(call: Call, wanted: Read, *tensors: Any) -> ReadBackward:
    _require_triton(call)
    return _read_backward


def _require_triton(call: Call) -> None:
    reason = select.refusal("triton", call.query.device, call.query.dtype)
    if reason is not None:
        raise RuntimeError(f"the cuda backend takes its gradients from the triton backend, but {reason}")


def _backward(call: Call, grads: Sequence[Tensor], outputs: Sequence[Tensor], stats: Any, into: Gradients) -> None:
    """The `triton` backend's backward, after its forward has made the statistics that it reads."""
    plan = plan_for(call, "triton")
    plan.backward(call, grads, *plan.forward(call, keep_stats=True), into)


def _read_backward(call: Call, wanted: Read, grad: Tensor | None, grad_rows: Tensor, *rest: Any) -> None:
    """The same for a reading pass. `dispatch.py` has sent any with `pooled` or key weights to `triton` whole."""
    plan = plan_for(call, "triton")
    output = None if call.value is None else _buffers.output_maker(call)(call)[0]
    stats, readings = _buffers.stats(call, plan.fused.STATS), _buffers.readings(call, wanted)
    plan.read(call, wanted, output, stats, readings)
    plan.read_backward(call, wanted, grad, grad_rows, output, stats, readings.rows, readings.top_key, *rest[-2:])
