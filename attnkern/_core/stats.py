"""Statistics of the softmax: what a user gets, what a kernel is asked for, and what it writes."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern._core import labels, shapes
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
    top_keys: Tensor | None = None  # [B, H, T, k], int64
    top_weights: Tensor | None = None  # [B, H, T, k]
    pooled: Tensor | None = None  # [B, H, Gq, Gk]


NAMES = tuple(name for name in AttentionStats._fields if name != "output")
MOST_TOP_KEYS = 32


class Read(NamedTuple):
    """What a reading pass finds beside each row's log-sum-exp. The tensors come first, and are contiguous."""

    groups: Tensor | None = None  # int32 [B or 1, 1, 1, S]; for `mass` and `pooled`
    at: Tensor | None = None  # int32 [B or 1, 1, T, 1]; asks for `weight_at`
    row_groups: Tensor | None = None  # int32 [B or 1, 1, T, 1], the query groups; asks for `pooled`
    sinks: Tensor | None = None  # float32 [1, H, 1, 1]; only `received` and `pooled` take them into account
    key_weights: Tensor | None = None  # float32 [B or 1, H or 1, 1, S]; for `top_k`, `mass` and `pooled`
    num_groups: int = 0  # of `mass`, so 0 where only `pooled` is asked for
    entropy: bool = False
    top: bool = False  # asks for `top_key` and `top_weight`
    received: bool = False
    top_k: int = 0  # asks for `top_keys` and `top_weights`
    pooled_rows: int = 0  # the groups of queries
    pooled_columns: int = 0  # and of keys
    lse: bool = False  # nothing to a kernel, which always finds its two parts

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[:5]

    @property
    def settings(self) -> tuple[int, ...]:
        return self[5:]

    @property
    def ranks_or_pools(self) -> bool:
        return self.top_k > 0 or self.row_groups is not None or self.key_weights is not None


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
    received: Tensor  # float32 [B, H, 1, S]; empty unless it was asked for, as are the rest
    # Keys are ranked by score + ln(key weight), the lowest index first on a tie. One at -inf is not listed, and -1 and
    # 0 fill the list. In a row with a NaN both may hold anything.
    top_keys: Tensor  # int64 [B, H, T, top_k]
    top_weights: Tensor  # float32 [B, H, T, top_k], never rising
    pooled: Tensor  # float32 [B, H, pooled_rows, pooled_columns]


class ReadGradients(NamedTuple):
    """What `pooled` and `key_weights` add to a backward pass. All are contiguous float32, and `None` is not wanted."""

    pooled: Tensor | None  # given: the gradient of `Readings.pooled`, if `Read` has `row_groups`
    sinks: Tensor | None  # [B, H, T, 1], zero at first: what each row passes to its sink through `pooled`
    key_weights: Tensor | None  # [B, H, 1, S], zero at first


def check_names(stats: object, known: Sequence[str] = NAMES) -> tuple[str, ...]:
    if not isinstance(stats, Sequence | set | frozenset):
        raise TypeError(f"stats must be a list of names, such as ['entropy'], not {stats!r}")
    names = (stats,) if isinstance(stats, str) else tuple(stats)
    if not names:
        raise ValueError(f"stats is empty; choose from {', '.join(known)}")
    for name in names:
        check_name("statistic", name, known)
    return names


# The statistics that read each keyword. All but the last are needed by them.
READERS = {
    "groups": ("mass", "pooled"),
    "at": ("weight_at",),
    "top_k": ("top_keys", "top_weights"),
    "query_groups": ("pooled",),
    "key_weights": ("top_keys", "top_weights", "mass", "pooled"),
}


def check_keywords(names: Sequence[str], values: Sequence[object], readers: dict[str, Any] = READERS) -> None:
    """`values` are those of the keywords, in the order of `readers`."""
    for (keyword, stats), given in zip(readers.items(), values, strict=True):
        asked = [name for name in stats if name in names]
        if asked and given is None and keyword != "key_weights":
            raise ValueError(f"{asked[0]!r} needs {keyword}=")
        if given is not None and not asked:
            raise ValueError(f"{keyword}= needs {' or '.join(repr(name) for name in stats)} in stats")


def check_read(
    call: Call,
    names: Sequence[str],
    groups: Tensor | None,
    num_groups: int | None,
    at: Tensor | None,
    top_k: int | None = None,
    query_groups: Tensor | None = None,
    num_query_groups: int | None = None,
    key_weights: Tensor | None = None,
) -> Read:
    check_keywords(names, (groups, at, top_k, query_groups, key_weights))
    batch, _, seqlen_q, _ = call.query.shape
    seqlen_k, device = call.key.shape[2], call.query.device
    groups, columns = _check_groups("groups", groups, num_groups, "S", seqlen_k, call.query)
    query_groups, rows = _check_groups("query_groups", query_groups, num_query_groups, "T", seqlen_q, call.query)
    if at is not None:
        labels.check_labels("at", at, "T", or_bool=False)
        at = labels.along("at", labels.within("at", at, -1, seqlen_k), batch, seqlen_q, device)[:, None, :, None]
    if top_k is not None and not 1 <= _integer("top_k", top_k) <= MOST_TOP_KEYS:
        raise ValueError(f"top_k must be from 1 to {MOST_TOP_KEYS}, not {top_k}; attention_weights() gives them all")
    return Read(
        groups, at, query_groups, None, None if key_weights is None else check_key_weights(key_weights, call),
        num_groups=columns if "mass" in names else 0, entropy="entropy" in names,
        top="top_key" in names or "top_weight" in names, received="received" in names, top_k=int(top_k or 0),
        pooled_rows=rows, pooled_columns=columns if "pooled" in names else 0, lse="lse" in names,
    )  # fmt: skip


def _integer(name: str, x: Any) -> Any:
    if isinstance(x, bool) or not isinstance(x, Integral | torch.SymInt):
        raise TypeError(f"{name} must be an integer, not {x!r}")
    return x


def _check_groups(
    name: str, groups: Tensor | None, count: int | None, axis: str, length: int, query: Tensor
) -> tuple[Tensor | None, int]:
    """The labels along their axis of the scores, and the number of groups."""
    if groups is None:
        if count is not None:
            raise ValueError(f"num_{name}= needs {name}=")
        return None, 0
    labels.check_labels(name, groups, axis)
    if isinstance(groups, slice):
        groups, count = labels.as_tensor(groups, length, query.device), count or 2
    found = _integer(f"num_{name}", _count_groups(groups) if count is None else count)
    if torch.compiler.is_compiling():
        torch._check(found > 0)
    elif found < 1:
        raise ValueError(f"{name} must have at least one group, with the label 0 or more")
    groups = labels.along(name, labels.within(name, groups, 0, found), query.shape[0], length, query.device)
    return groups[:, None, None, :] if axis == "S" else groups[:, None, :, None], found


def _count_groups(groups: Tensor) -> int:
    if groups.numel() == 0:
        return 1
    return (groups.long().max().item() if torch.compiler.is_compiling() else labels.extremes(groups)[1]) + 1  # type: ignore[return-value]


def check_key_weights(x: Tensor, call: Call) -> Tensor:
    shapes.check_tensor("key_weights", x, or_bool=True)
    (batch, heads, _, _), seqlen_k = call.query.shape, call.key.shape[2]
    fits = x.dim() == 3 and x.shape[2] == seqlen_k
    if not (fits and (x.shape[0] == 1 or x.shape[0] == batch) and (x.shape[1] == 1 or x.shape[1] == heads)):
        wanted = f"[{batch}{' or 1' * (batch != 1)}, {heads}{' or 1' * (heads != 1)}, {seqlen_k}]"
        raise ValueError(f"key_weights must be [B or 1, H or 1, S], here {wanted}, not {list(x.shape)}")
    x = x.to(torch.promote_types(call.query.dtype, torch.float32))
    return (x + _zero_if_weights(x.detach())).to(call.query.device).contiguous()[:, :, None]


def _checked_zero(x: Tensor) -> Tensor:
    if x.numel() > 0 and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        smallest, largest = torch.stack(x.aminmax()).tolist()
        if not 0 <= smallest <= largest < torch.inf:
            raise ValueError(f"key_weights must be finite and 0 or more, but holds {min(smallest, 0) or largest}")
    return x.new_zeros(())


# An operator whose result is used, so that compiled code checks too.
_library = torch.library.Library("attnkern", "FRAGMENT")
_library.define("zero_if_weights(Tensor x) -> Tensor")
_zero_if_weights = torch.ops.attnkern.zero_if_weights.default
_library.impl(_zero_if_weights, _checked_zero, "CompositeExplicitAutograd")
torch.library.register_fake(_zero_if_weights, lambda x: x.new_zeros(()), lib=_library)
torch.library.register_vmap(_zero_if_weights, lambda info, dims, x: (_zero_if_weights(x), None), lib=_library)
