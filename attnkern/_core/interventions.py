"""What a user can ask to have changed, and on which heads."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attnkern._core.call import KINDS, OPS
from attnkern._core.labels import check_flags, check_labels

Heads = Sequence[int] | slice | None

COUNTERFACTUALS = KINDS[1:]


def check_name(what: str, name: object, known: Sequence[str]) -> None:
    if not isinstance(name, str) or name not in known:
        raise ValueError(f"unknown {what} {name!r}; choose from {', '.join(known)}")


def as_index(what: str, x: object) -> int:
    """`x` as the index of a `what`: a head or a layer."""
    flag = isinstance(x, bool) or (not isinstance(x, int) and getattr(x, "dtype", None) in (torch.bool, bool))
    if flag or not hasattr(x, "__index__"):
        raise TypeError(f"{what}s must hold integer {what} indices, not {x!r}")
    return x if isinstance(x, int) else operator.index(x)


def check_not_mapping(what: str, selection: object) -> None:
    """Iterating over a dict from layers to heads would silently take its keys."""
    if isinstance(selection, Mapping):
        raise TypeError(
            f"{what} must hold indices, as in {what}=[6, 9], and not be a dict: {selection!r}. For other heads in each "
            "layer, nest a block for each: intervene(model, Counterfactual(kind, heads=[6, 9]), site, layers=[9])"
        )


def check_not_flags(what: str, chosen: Sequence[int], count: int) -> None:
    """A mask of 0s and 1s, such as transformers' `head_mask`, would be read as the indices 0 and 1."""
    if len(chosen) == count > 2 and all(index in (0, 1) for index in chosen):
        flagged = [index for index, flag in enumerate(chosen) if flag]
        raise ValueError(f"{what}={list(chosen)} looks like a mask; give indices, as in {what}={flagged or [0]}")


def freeze_heads(heads: Heads) -> Heads:
    """Check what can be checked without knowing the number of heads, and copy a mutable selection."""
    if heads is None or isinstance(heads, slice):
        return heads
    check_not_mapping("heads", heads)
    if isinstance(heads, (str, bytes)) or not hasattr(heads, "__iter__"):
        raise TypeError(f"heads must be None, a sequence of head indices or a slice, not {heads!r}")
    frozen = tuple(as_index("head", head) for head in heads)
    if not frozen:
        raise ValueError("heads is empty; pass None to select all heads")
    return frozen


def head_flags(heads: Heads, count: int) -> list[int]:
    """One flag a head: 1 where it is selected."""
    if heads is None:
        return [1] * count
    if isinstance(heads, slice):
        outside = any(end is not None and not -count <= end <= count for end in (heads.start, heads.stop))
        chosen: Sequence[int] = range(count)[heads]
    else:
        outside = any(not 0 <= head < count for head in heads)
        chosen = heads
        check_not_flags("heads", chosen, count)
    if outside:
        raise ValueError(f"heads={heads} is out of range: the heads are 0 to {count - 1}")
    if len(chosen) == 0:
        raise ValueError(f"heads={heads} selects none of the {count} heads")
    return [int(head in chosen) for head in range(count)]


def _check_float(name: str, x: object, or_else: str = "") -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a floating-point tensor{or_else}, not {found}")


@dataclass(frozen=True, eq=False)
class GroupMap:
    """The map `E[b, h, t, s] = table[b, h, queries[b, t], keys[b, s]]`, which is never built.

    Args:
        table: `[Gq, Gk]`, or `[B or 1, H or 1, Gq, Gk]`. It may require a gradient.
        queries: each query's group, integer or bool `[B or 1, T]`. `None` puts all in group 0.
        keys: each key's group, `[B or 1, S]`.
    """

    table: Tensor
    queries: Tensor | None = None
    keys: Tensor | None = None

    def __post_init__(self) -> None:
        _check_float("table", self.table)
        if self.table.dim() not in (2, 4) or 0 in self.table.shape[-2:]:
            raise ValueError(f"table must be [Gq, Gk] or [B, H, Gq, Gk], not {list(self.table.shape)}")
        for name, labels, axis in (("queries", self.queries, "T"), ("keys", self.keys, "S")):
            if labels is not None:
                check_labels(name, labels, axis)


@dataclass(frozen=True, eq=False)
class Compose:
    """Combine a map with the scores or the weights of some heads.

    Args:
        map: `[B, T, S]`, shared by the heads, or 4-D and broadcastable to `[B, H, T, S]`, in any float dtype. Or a
            `GroupMap`.
        op: `"add"`, `"multiply"`, `"average"` or `"replace"`.
        heads: query-head indices or a slice; `None` is all of them.
        on: `"scores"` (before the softmax) or `"weights"` (after it, with no renormalising).
    """

    map: Tensor | GroupMap
    op: str = "add"
    heads: Heads = None
    on: str = "scores"

    def __post_init__(self) -> None:
        if not isinstance(self.map, GroupMap):
            _check_float("map", self.map, " or a GroupMap")
            if self.map.dim() not in (3, 4):
                raise ValueError(f"map must be [B, T, S] or [B, H, T, S], not {list(self.map.shape)}")
        check_name("op", self.op, OPS)
        check_name("value of on", self.on, ("scores", "weights"))
        object.__setattr__(self, "heads", freeze_heads(self.heads))


@dataclass(frozen=True, eq=False)
class Counterfactual:
    """Swap the weights of some heads for a counterfactual.

    Args:
        kind: `"random_permute"`, `"uniform"`, `"zero_out_max"`, `"zero_out"`, `"last_state"`, `"only_max"` or
            `"keep_max_uniform"`.
        heads: query-head indices or a slice; `None` is all of them.
        seed: picks the derangement of `random_permute`. An int, or an int64 tensor `[B]` with one seed a sentence.
        queries: bool `[B or 1, T]`. The other rows get plain attention.
        keys: bool `[B or 1, S]`. The kind acts on these as if they were the whole row, and keeps their total weight.
    """

    kind: str
    heads: Heads = None
    seed: int | Tensor = 0
    queries: Tensor | None = None
    keys: Tensor | None = None

    def __post_init__(self) -> None:
        check_name("counterfactual", self.kind, COUNTERFACTUALS)
        object.__setattr__(self, "heads", freeze_heads(self.heads))
        for name, flags, axis in (("queries", self.queries, "T"), ("keys", self.keys, "S")):
            if flags is not None:
                check_flags(name, flags, axis)
        if isinstance(self.seed, Tensor):
            if self.seed.dtype != torch.int64 or self.seed.dim() != 1:
                raise TypeError(f"a seed tensor must be int64 [B], not {self.seed.dtype} {list(self.seed.shape)}")
        elif not isinstance(self.seed, int):
            raise TypeError(f"seed must be an int or an int64 tensor [B], not {type(self.seed).__name__}")
        elif not -(2**63) <= self.seed < 2**63:
            raise ValueError(f"seed {self.seed} does not fit in 64 signed bits")
