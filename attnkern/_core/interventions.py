"""What a user can ask to have changed, and on which heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from attnkern._core.call import ALL_KINDS, KINDS, OPS
from attnkern._core.labels import check_flags, check_labels
from attnkern._core.selection import as_indices, resolve_indices

Heads = Sequence[int] | slice | None
Positions = Tensor | slice | None  # flags or labels, `[B or 1, length]`, or the slice that is flagged

COUNTERFACTUALS = KINDS[1:]  # those that change the weights


def check_name(what: str, name: object, known: Sequence[str]) -> None:
    if not isinstance(name, str) or name not in known:
        raise ValueError(f"unknown {what} {name!r}; choose from {', '.join(known)}")


def freeze_heads(heads: Heads) -> Heads:
    """Check what can be checked without knowing the number of heads, and copy a mutable selection."""
    if heads is None or isinstance(heads, slice):
        return heads
    if isinstance(heads, (str, bytes)) or not hasattr(heads, "__iter__"):
        raise TypeError(f"heads must be None, a sequence of head indices or a slice, not {heads!r}")
    frozen = as_indices("heads", heads)
    if not frozen:
        raise ValueError("heads is empty; pass None to select all heads")
    return frozen


def head_flags(heads: Heads, count: int) -> list[int]:
    """One flag a head: 1 where it is selected."""
    if heads is None:
        return [1] * count
    chosen = resolve_indices("heads", heads, count)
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
        queries: each query's group, integer or bool `[B or 1, T]`. A slice is group 1, and `None` puts all in group 0.
        keys: each key's group, `[B or 1, S]`.
    """

    table: Tensor
    queries: Positions = None
    keys: Positions = None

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
        kind: `"random_permute"`, `"uniform"`, `"zero_out_max"`, `"zero_out"`, `"last_state"`, `"only_max"`,
            `"keep_max_uniform"`, or `"frozen"`, which keeps the weights and lets no gradient through them.
        heads: query-head indices or a slice; `None` is all of them.
        seed: picks the derangement of `random_permute`. An int, or an int64 tensor `[B]` with one seed a sentence.
        queries: bool `[B or 1, T]`, or a slice. The other rows get plain attention.
        keys: bool `[B or 1, S]`. The kind acts on these as if they were the whole row, and keeps their total weight.
    """

    kind: str
    heads: Heads = None
    seed: int | Tensor = 0
    queries: Positions = None
    keys: Positions = None

    def __post_init__(self) -> None:
        check_name("counterfactual", self.kind, ALL_KINDS[1:])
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


@dataclass(frozen=True, eq=False)
class Output:
    """Change what some heads hand to the output projection. For `intervene`, where it acts after any other edit.

    Args:
        value: a number, or a tensor that broadcasts to `[B, chosen heads, T, Dv]`. It may require a gradient.
        op: `"replace"`, `"add"` or `"multiply"`.
        heads: query-head indices or a slice; `None` is all of them. In ascending order, if each has its own value.
        queries: bool `[B or 1, T]`, or a slice. The other rows keep their output.
    """

    value: Tensor | float
    op: str = "replace"
    heads: Heads = None
    queries: Positions = None

    def __post_init__(self) -> None:
        if isinstance(self.value, bool) or not isinstance(self.value, Real):
            _check_float("value", self.value, " or a number")
        if isinstance(self.value, Tensor) and self.value.dim() > 4:
            raise ValueError(f"value must broadcast to [B, chosen heads, T, Dv], not be {list(self.value.shape)}")
        check_name("op", self.op, ("replace", "add", "multiply"))
        object.__setattr__(self, "heads", freeze_heads(self.heads))
        if self.queries is not None:
            check_flags("queries", self.queries, "T")
