"""Repeat a one-query CPU call without checking and packing it again.

Decoding makes the same call in layer after layer, and its kernel takes a few microseconds, where Python takes ten times
that. A signature holds everything about a call but the addresses of its tensors. Once the usual route has served one,
the next call with that signature needs only those.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern.backends._call import Call
from attnkern.backends._dispatch import PLAIN_TYPES, is_watched
from attnkern.backends._select import load, select

_MOST_PLANS = 1024

plans: dict[Hashable, Any] = {}


def signature(tensors: Sequence[Any], settings: Hashable) -> Hashable:
    """`None` for a call that has to take the usual route. The arguments have not been checked yet."""
    if is_watched() or torch.is_autocast_enabled("cpu") or torch.autograd.forward_ad._current_level >= 0:
        return None
    recording = torch.is_grad_enabled()
    parts = [settings]
    for x in tensors:
        if x is None:
            parts.append(None)
            continue
        if type(x) not in PLAIN_TYPES or not x.is_cpu or x.layout is not torch.strided or x.is_nested:
            return None
        if (recording and x.requires_grad) or x.is_neg():
            return None
        parts += x.shape, x.stride(), x.dtype
    return tuple(parts)


def remember(signature: Hashable, call: Call, outputs: Sequence[Tensor], backend: str) -> None:
    """The first six tensors of `call` must start where those of the signature do."""
    if call.query.dtype != torch.float32 or call.is_empty or select(backend, call) != "cpu":
        return
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[signature] = load("cpu").prepare(call, outputs)  # type: ignore[attr-defined]
