"""Repeat a public call without checking it again.

A model makes the same call in layer after layer, and nearly the same in step after step. Its kernel may take a few
microseconds, where the checks take several times that. Arguments with the signature of some that have passed would pass
too, so they go straight to the same launch plan. Only what depends on the values is done each time, such as the range
of labels.

A call's `tensors` are as the user gave them: those that `Gradients` names, and then for a `GroupMap` its queries and
keys. `attention_stats` always has those two, and then its `groups`, `at`, `query_groups` and `key_weights`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad

from attnkern._core import labels, masks
from attnkern._core.call import DIFFERENTIABLE, MASK_THRESHOLD, TENSORS, Call, Gradients
from attnkern._core.interventions import Compose, Counterfactual, GroupMap
from attnkern._core.seeds import Seeds
from attnkern._core.stats import AttentionStats, Read, check_key_weights
from attnkern.backends._eager import Eager, EagerRead, is_recorded, is_traced
from attnkern.backends._signature import PLAIN_TYPES, extremes_on_cpu, signature
from attnkern.backends.plan import repeats

_RECORDS = (Compose, Counterfactual, GroupMap)
_NO_SEEDS = (None, None)
_GIVEN = DIFFERENTIABLE.stop

Lifts = list[tuple[int, Callable[[Tensor], Tensor]]]  # a place among the tensors, and what the checks do to that one


class LabelOutOfRange(Exception):
    """A repeat raises this. The call then goes through the checks, which say what is wrong."""


def recognise(tensors: tuple[Any, ...], settings: tuple[Any, ...]) -> bytes | None:
    """`None` for a call that has to be checked in any case."""
    if is_traced() or forward_ad._current_level >= 0:
        return None
    if _is_any_autocast_enabled():
        device = tensors[0].device.type if type(tensors[0]) in PLAIN_TYPES else "meta"
        if device == "meta":  # which has no autocast
            return None
        settings = (*settings, torch.is_autocast_enabled(device) and str(torch.get_autocast_dtype(device)))
    return signature(tensors, settings, _RECORDS)


def remember(key: bytes, tensors: tuple[Any, ...], call: Call, seeds: Seeds, eager: Eager, by_default: bool) -> None:
    """`by_default` is whether `mask_threshold` was left out."""
    backend = eager.plan.backend
    bare = backend == "cpu" and not is_recorded(call)
    lifts = _lifts(tensors, call, bare, by_default)
    if lifts is None:
        return
    draws = seeds.permute is not None or seeds.dropout

    def repeat(tensors: tuple[Any, ...]) -> Sequence[Tensor]:
        for place, lift in lifts:
            tensors = (*tensors[:place], lift(tensors[place]), *tensors[place + 1 :])
        return eager(tensors + (seeds.draw_again(tensors[0]) if draws else _NO_SEEDS))

    def repeat_with_groups(tensors: tuple[Any, ...]) -> Sequence[Tensor]:
        made = _call_tensors(tensors, lifts, True, bare, seeds.draw_again(tensors[0]) if draws else _NO_SEEDS)
        # Other backends' plans depend on the layouts of the tensors that were just made.
        return (eager if backend == "cpu" else Eager(Call(*made, *eager.settings), backend))(made)

    repeats.keep(key, repeat if call.key_groups is None else repeat_with_groups)


def remember_read(
    key: bytes,
    tensors: tuple[Any, ...],
    call: Call,
    wanted: Read,
    eager: EagerRead,
    by_default: bool,
    counts: tuple[int | None, int | None],
    unasked: Sequence[str],
) -> None:
    """`counts` are `num_groups` and `num_query_groups` as given. A kernel finds the `unasked` statistics anyway."""
    bare, grouped, settings = eager.backend == "cpu", call.key_groups is not None, call.settings
    lifts = _lifts(tensors, call, bare, by_default)
    if lifts is None:
        return
    has_mass, flags, lse = (
        wanted.num_groups > 0,
        (wanted.entropy, wanted.top, wanted.received, wanted.top_k),
        wanted.lse,
    )
    left_out = dict.fromkeys(unasked)

    def repeat(tensors: tuple[Any, ...]) -> AttentionStats:
        call = tuple.__new__(Call, _call_tensors(tensors, lifts, grouped, bare, _NO_SEEDS) + settings)
        query, (groups, at, row_groups, key_weights), rows, columns = tensors[0], tensors[-4:], 0, 0
        if groups is not None:
            groups, columns = _labels(groups, 0, counts[0], query, bare, 3)
        if at is not None:
            at, _ = _labels(at, -1, tensors[1].shape[2], query, bare, 2)
        if row_groups is not None:
            row_groups, rows = _labels(row_groups, 0, counts[1], query, bare, 2)
        if key_weights is not None:
            key_weights = check_key_weights(key_weights, call)
        fields = groups, at, row_groups, None, key_weights, columns * has_mass, *flags, rows, rows and columns, lse
        found = eager(call, tuple.__new__(Read, fields))
        return found._replace(**left_out) if left_out else found

    repeats.keep(key, repeat)


def _lifts(tensors: tuple[Any, ...], call: Call, bare: bool, by_default: bool) -> Lifts | None:
    """`None` if the checks did more than these, as when autocast casts.

    A `bare` pass, the CPU's without gradients, takes maps, tables and labels with the axes that they were given.
    """
    lifts: Lifts = []
    for place, (name, given) in enumerate(zip(Gradients._fields, tensors, strict=False)):
        if name == "mask" and given is not None:
            if given.dim() < 4:
                lifts.append((place, operator.itemgetter((None,) * (4 - given.dim()))))
            if by_default and call.mask_threshold != MASK_THRESHOLD and given.is_floating_point():
                lifts.append((place, functools.partial(masks.with_infinite_depth, threshold=call.mask_threshold)))
        elif name == "map" and given is not None:
            if call.key_groups is None and given.dim() == 3 and not bare:
                lifts.append((place, operator.methodcaller("unsqueeze", 1)))
        elif given is not getattr(call, name):
            return None
    return lifts


def _call_tensors(
    tensors: tuple[Any, ...], lifts: Lifts, grouped: bool, bare: bool, seeds: tuple[Any, Any]
) -> tuple[Any, ...]:
    """All the tensors of the `Call`."""
    made = [*tensors[:_GIVEN], *seeds]
    for place, lift in lifts:
        made[place] = lift(made[place])
    if grouped:
        query, (table, queries, keys) = tensors[0], tensors[_GIVEN - 1 : _GIVEN + 2]
        shape = table.shape
        if queries is not None:
            queries, _ = _labels(queries, 0, shape[-2], query, bare, 2)
        elif not bare:
            queries = query.new_zeros(1, 1, query.shape[2], 1, dtype=torch.int32)
        if keys is not None:
            keys, _ = _labels(keys, 0, shape[-1], query, bare, 3)
        else:
            keys = query.new_zeros(1, 1, 1, tensors[1].shape[2], dtype=torch.int32)
        if bare and table.is_cpu:
            table = table.float().contiguous()
        else:
            table = table.to(query.device, torch.float32).contiguous().expand(*query.shape[:2], -1, -1)
        made[_GIVEN - 1] = table
        made += queries, keys
    return (*made, *[None] * (TENSORS.stop - len(made)))


def _labels(x: Tensor, first: int, end: int | None, query: Tensor, bare: bool, axis: int) -> tuple[Tensor, int]:
    """`x` for a kernel, along that axis of the scores, and the end of its range: by default its largest plus 1."""
    on_cpu = x.is_cpu
    # On a card a look is a wait. Flags need none, and none is possible while a graph is captured.
    if on_cpu or end is None or not ((x.dtype is torch.bool and end > 1) or _is_captured(x)):
        smallest, largest = extremes_on_cpu(x) if on_cpu else labels.extremes(x)
        end = largest + 1 if end is None else end
        if smallest < first or largest >= end:
            raise LabelOutOfRange
    if bare and on_cpu:
        return x.int().contiguous(), end
    # A copy, since the caller may change `x` before a backward pass or a transfer reads it.
    x = x.to(torch.int32, memory_format=torch.contiguous_format, copy=True).to(query.device, non_blocking=on_cpu)
    return x.view(-1, 1, x.shape[1], 1) if axis == 2 else x.view(-1, 1, 1, x.shape[1]), end


def _is_captured(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()
