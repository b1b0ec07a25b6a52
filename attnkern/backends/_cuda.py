"""The `cuda` backend: the forward kernel in csrc/cuda, for calls with few queries."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnkern.backends import _buffers, _select
from attnkern.backends._call import Call, Gradients
from attnkern.backends._hashing import dropout_gain, dropout_threshold
from attnkern.backends._native import address, view

try:
    import attnkern.backends._cuda_kernels as _kernels
except ModuleNotFoundError as error:
    raise ImportError("attnkern was built without its CUDA extension; install it again with nvcc on PATH") from error

STATS = 0  # backward recomputes what it needs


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


def forward(call: Call, outputs: Sequence[Tensor], stats: Tensor | None) -> None:
    index = call.query.get_device()
    # The stream's handle, without the few microseconds that a torch.cuda.Stream costs to make.
    stream = torch._C._cuda_getCurrentRawStream(index)
    if index == torch.cuda.current_device():
        launch(call, outputs, stream)
    else:
        with torch.cuda.device(index):
            launch(call, outputs, stream)


def launch(call: Call, outputs: Sequence[Tensor], stream: int) -> None:
    query, key, value = call.query, call.key, call.value
    batch, heads, rows, width = query.shape
    _, key_heads, keys, _ = key.shape
    _kernels.forward(
        view(query),
        view(key),
        view(value),
        view(call.mask),
        view(call.bias),
        view(call.map),
        address(call.permute_seeds),
        address(call.dropout_seeds),
        [view(output) for output in outputs],
        (batch, heads, key_heads, rows, keys, width, 0 if value is None else value.shape[3]),
        call.diagonal,
        call.scale,
        dropout_threshold(call.dropout_p),
        dropout_gain(call.dropout_p),
        call.op,
        call.on_weights,
        call.compose_heads,
        call.kinds,
        call.kind_heads,
        stream,
    )


def backward(call: Call, grad: Tensor, output: Tensor, stats: Tensor, into: Gradients) -> None:
    """The `triton` backend's backward, after its forward has made the statistics that it reads."""
    reason = _select.refusal("triton", call.query.device, call.query.dtype)
    if reason is not None:
        raise RuntimeError(f"the cuda backend takes its gradients from the triton backend, but {reason}")
    triton = _select.load("triton")
    outputs, stats = _buffers.outputs(call), _buffers.stats(call, triton.STATS)
    triton.forward(call, outputs, stats)
    triton.backward(call, grad, outputs[0], stats[0], into)
