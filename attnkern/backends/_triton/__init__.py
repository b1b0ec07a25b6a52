"""The `triton` backend: online-softmax kernels for NVIDIA cards. docs/triton.md says how they work."""

import functools

from torch import Tensor

from attnkern._core.call import Call
from attnkern.backends._triton import card, spec, tiling
from attnkern.backends._triton.backward import Backward, ReadBackward
from attnkern.backends._triton.card import refusal
from attnkern.backends._triton.passes import STATS, Forward, ReadForward
from attnkern.backends._triton.proof import Proven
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

prepare_forward = functools.partial(Proven, Forward)
prepare_backward = functools.partial(Proven, Backward)
prepare_read = functools.partial(Proven, ReadForward)
prepare_read_backward = functools.partial(Proven, ReadBackward)


def tiles_to_try(call: Call, kernel: str, grad: Tensor | None) -> tuple[str, list[tiling.Tiles]]:
    """For `attnkern tune`: the key of the call's class, and the table's tiles followed by their neighbours."""
    work = spec.classify(call, kernel, grad)
    default = tiling.from_table(kernel, card.capability(call.query.device), work)
    return tiles_key(kernel, work), [default, *tiling.neighbours(default)]
