"""Repeat a public call without checking it again.

A model makes the same call in layer after layer, and nearly the same in step after step. Its kernel may take a few
microseconds, where the checks take several times that. Arguments with the signature of some that have passed would pass
too, so they go straight to the same launch plan.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad

from attnkern._core.call import Call, Gradients
from attnkern._core.interventions import Compose, Counterfactual
from attnkern._core.seeds import Seeds
from attnkern.backends._eager import Eager, is_recorded, is_traced
from attnkern.backends._signature import PLAIN_TYPES, signature
from attnkern.backends.plan import repeats

_RECORDS = (Compose, Counterfactual)
_NO_SEEDS = (None, None)


def recognise(tensors: tuple[Any, ...], settings: tuple[Any, ...]) -> bytes | None:
    """`None` for a call that has to be checked in any case. `tensors` are those that `Gradients` names, as given."""
    if is_traced() or forward_ad._current_level >= 0:
        return None
    if _is_any_autocast_enabled():
        device = tensors[0].device.type if type(tensors[0]) in PLAIN_TYPES else "meta"
        if device == "meta":  # which has no autocast
            return None
        settings = (*settings, torch.is_autocast_enabled(device) and str(torch.get_autocast_dtype(device)))
    return signature(tensors, settings, _RECORDS)


def remember(key: bytes, tensors: tuple[Any, ...], call: Call, seeds: Seeds, eager: Eager) -> None:
    """Unless the checks did more to the tensors than add axes to the mask and the map, as when autocast casts."""
    lifts: list[tuple[int, Any]] = []
    for place, (name, given) in enumerate(zip(Gradients._fields, tensors, strict=True)):
        if given is getattr(call, name):
            continue
        if name == "map":
            if eager.plan.backend != "cpu" or is_recorded(call):  # the CPU's forward pass adds the axis itself
                lifts.append((place, operator.methodcaller("unsqueeze", 1)))
        elif name == "mask":
            lifts.append((place, operator.itemgetter((None,) * (4 - given.dim()))))
        else:
            return
    draws = seeds.permute is not None or seeds.dropout

    def repeat(tensors: tuple[Any, ...]) -> Sequence[Tensor]:
        for place, lift in lifts:
            tensors = (*tensors[:place], lift(tensors[place]), *tensors[place + 1 :])
        return eager(tensors + (seeds.draw_again(tensors[0]) if draws else _NO_SEEDS))

    repeats.keep(key, repeat)
