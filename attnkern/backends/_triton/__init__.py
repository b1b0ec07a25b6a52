"""The `triton` backend: online-softmax kernels for NVIDIA cards. docs/triton.md says how they work."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnkern._core.call import Call
from attnkern._core.tf32 import allows_tf32
from attnkern.backends._triton import _device, _spec, _tiles
from attnkern.backends._triton._backward import Backward
from attnkern.backends._triton._device import refusal
from attnkern.backends._triton._forward import STATS, Forward
from attnkern.backends._triton._read import ReadBackward, ReadForward
from attnkern.backends._triton._tiles import Tiles
from attnkern.backends.tuned import tiles_key

__all__ = [
    "JOINT_BACKWARD",
    "STATS",
    "prepare_backward",
    "prepare_forward",
    "prepare_read",
    "prepare_read_backward",
    "refusal",
    "tiles_to_try",
]

JOINT_BACKWARD = False


def _prepare(launches: Callable[..., Callable[..., None]], call: Call, *others: Any) -> Callable[..., None]:
    """torch's switch for TF32 is no part of a signature, so a float32 pass is prepared for each of its settings."""
    if call.query.dtype != torch.float32:
        return launches(call, *others)
    prepared: dict[bool, Callable[..., None]] = {}

    def run(*arguments: Any) -> None:
        tf32 = allows_tf32()
        if tf32 not in prepared:
            prepared[tf32] = launches(*arguments)
        prepared[tf32](*arguments)

    return run


prepare_forward = functools.partial(_prepare, Forward)
prepare_backward = functools.partial(_prepare, Backward)
prepare_read = functools.partial(_prepare, ReadForward)
prepare_read_backward = functools.partial(_prepare, ReadBackward)


def tiles_to_try(call: Call, kernel: str, grad: Tensor | None) -> tuple[str, list[Tiles]]:
    """For `attnkern tune`: the key of the call's class, and the table's tiles followed by their neighbours."""
    work = _spec.classify(call, kernel, grad)
    default = _tiles.from_table(kernel, _device.capability(call.query.device), work)
    return tiles_key(kernel, work), [default, *_tiles.neighbours(default)]
