"""Statistics of the softmax: what a user gets, what a kernel is asked for, and what it writes."""

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern._core import labels
from attnkern._core.call import Call
from attnkern._core.interventions import check_name


class AttentionStats(NamedTuple):
    """What `attention_stats` returns. Whatever was not asked for is `None`."""

    lse: Tensor | None = None  # [B, H, T]
    entropy: Tensor | None = None  # [B, H, T]
    top_key: Tensor | None = None  # [B, H, T], int64
    top_weight: Tensor | None = None  # [B, H, T]
    mass: Tensor | None = None  # [B, H, T, G]
    weight_at: Tensor | None = None  # [B, H, T]
    received: Tensor | None = None  # [B, H, S]
    output: Tensor | None = None  # [B, H, T, Dv]


STATS = AttentionStats._fields[:-1]


class Read(NamedTuple):
    """What a reading pass finds beside each row's log-sum-exp. The tensors come first."""

    groups: Tensor | None = None  # int32 [B or 1, 1, 1, S], contiguous; asks for `mass`
    at: Tensor | None = None  # int32 [B or 1, 1, T, 1], contiguous; asks for `weight_at`
    sinks: Tensor | None = None  # float32 [1, H, 1, 1], contiguous; only `received` takes them into account
    num_groups: int = 0
    entropy: bool = False
    top: bool = False  # asks for `top_key` and `top_weight`
    received: bool = False

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[:3]

    @property
    def settings(self) -> tuple[int, ...]:
        return self[3:]


# The columns of `Readings.rows`. The groups' masses follow them. `Column` in csrc/contract.h has the same order.
# The log-sum-exp is `row_max + ln(row_sum)`, left in two parts because float32 would round away too much of it.
COLUMNS = ("row_max", "row_sum", "entropy", "top_weight", "weight_at")


class Readings(NamedTuple):
    """Where a reading pass writes. All are contiguous, and it sets every element.

    A column that was not asked for is 0. So is all of a row with no score above -inf, but for a `row_max` of -inf and
    a `row_sum` of 1. For gradients `row_max` is a constant, so `ln(row_sum)` has the derivative of the log-sum-exp.
    """

    rows: Tensor  # float32 [B, H, T, len(COLUMNS) + num_groups]
    top_key: Tensor  # int64 [B, H, T, 1], -1 in such a row; empty unless it was asked for
    received: Tensor  # float32 [B, H, 1, S]; empty unless it was asked for


def check_names(stats: object) -> tuple[str, ...]:
    if not isinstance(stats, Sequence | set | frozenset):
        raise TypeError(f"stats must be a list of names, such as ['entropy'], not {stats!r}")
    names = (stats,) if isinstance(stats, str) else tuple(stats)
    if not names:
        raise ValueError(f"stats is empty; choose from {', '.join(STATS)}")
    for name in names:
        check_name("statistic", name, STATS)
    return names


def check_read(
    call: Call, names: Sequence[str], groups: Tensor | None, num_groups: int | None, at: Tensor | None
) -> Read:
    for name, keyword, given in (("mass", "groups", groups), ("weight_at", "at", at)):
        if (name in names) != (given is not None):
            raise ValueError(f"{name!r} needs {keyword}=" if given is None else f"{keyword}= needs {name!r} in stats")
    if groups is None and num_groups is not None:
        raise ValueError("num_groups= needs groups=")
    batch, _, seqlen_q, _ = call.query.shape
    seqlen_k, device, count = call.key.shape[2], call.query.device, 0
    if groups is not None:
        labels.check_labels("groups", groups, "S")
        count = _count_groups(groups) if num_groups is None else num_groups
        if isinstance(count, bool) or not isinstance(count, Integral | torch.SymInt):
            raise TypeError(f"num_groups must be an integer, not {count!r}")
        if torch.compiler.is_compiling():
            torch._check(count > 0)
        elif count < 1:
            raise ValueError("there must be at least one group, with the label 0 or more")
        groups = labels.along("groups", labels.within("groups", groups, 0, count), batch, seqlen_k, device)
        groups = groups[:, None, None, :]
    if at is not None:
        labels.check_labels("at", at, "T", or_bool=False)
        at = labels.along("at", labels.within("at", at, -1, seqlen_k), batch, seqlen_q, device)[:, None, :, None]
    top = "top_key" in names or "top_weight" in names
    return Read(groups, at, None, count, "entropy" in names, top, "received" in names)


def _count_groups(groups: Tensor) -> int:
    if groups.numel() == 0:
        return 1
    return (groups.long().max().item() if torch.compiler.is_compiling() else labels.extremes(groups)[1]) + 1  # type: ignore[return-value]
