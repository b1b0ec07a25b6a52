"""The well-known edits that are a small table between groups of tokens."""

import math
from numbers import Real

import torch
from torch import Tensor

from attnkern._core.interventions import Compose, GroupMap, Heads
from attnkern._core.labels import check_flags


def knockout(queries: Tensor | None, keys: Tensor | None, heads: Heads = None) -> Compose:
    """Keep the flagged queries from attending to the flagged keys (Geva et al. 2023). The other weights grow.

    Args:
        queries: bool `[B or 1, T]`, or `None` for all.
        keys: bool `[B or 1, S]`, or `None` for all.
        heads: query-head indices or a slice; `None` is all of them.
    """
    for name, flags, axis in (("queries", queries, "T"), ("keys", keys, "S")):
        if flags is not None:
            check_flags(name, flags, axis)
    device = next((flags.device for flags in (keys, queries) if flags is not None), None)
    table = torch.zeros(1 + (queries is not None), 1 + (keys is not None), dtype=torch.float32, device=device)
    table[-1, -1] = -math.inf
    return Compose(GroupMap(table, queries, keys), "add", heads)


def emphasize(keys: Tensor, factor: float | Tensor, heads: Heads = None) -> Compose:
    """Multiply the flagged keys' weights by `factor`, and renormalise, as PASTA and InstABoost do.

    Args:
        keys: bool `[B or 1, S]`.
        factor: 0 or more. A tensor with no axes may require a gradient.
        heads: query-head indices or a slice; `None` is all of them.
    """
    check_flags("keys", keys, "S")
    is_number = isinstance(factor, Real) and not isinstance(factor, bool)
    if not is_number and not (isinstance(factor, Tensor) and factor.dim() == 0):
        raise TypeError(f"factor must be a number, not {factor!r}")
    if (is_number or not torch.compiler.is_compiling()) and not 0 <= factor < math.inf:
        raise ValueError(f"factor must be finite, and 0 or more, not {factor}")
    shift = torch.as_tensor(factor, dtype=torch.float64, device=keys.device).log()
    return Compose(GroupMap(torch.stack([torch.zeros_like(shift), shift])[None], None, keys), "add", heads)
