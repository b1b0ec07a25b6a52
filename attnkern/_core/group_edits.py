"""The well-known edits that are a small table between groups of tokens."""

import math
from numbers import Real

import torch
import torch.nn.functional as F
from torch import Tensor

from attnkern._core.interventions import Compose, GroupMap, Heads, Positions
from attnkern._core.labels import check_flags


def knockout(queries: Positions, keys: Positions, heads: Heads = None) -> Compose:
    """Keep the flagged queries from attending to the flagged keys (Geva et al. 2023). The other weights grow.

    Args:
        queries: bool `[B or 1, T]`, a slice of positions, or `None` for all.
        keys: bool `[B or 1, S]`, or `[B or 1, H, S]` to give each head its own; a slice; or `None` for all.
        heads: query-head indices or a slice; `None` is all of them.
    """
    if queries is not None:
        check_flags("queries", queries, "T")
    return _add_at(queries, keys, -math.inf, heads)


def emphasize(keys: Tensor | slice, factor: float | Tensor, heads: Heads = None) -> Compose:
    """Multiply the flagged keys' weights by `factor`, and renormalise, as PASTA and InstABoost do.

    Args:
        keys: bool `[B or 1, S]`, or `[B or 1, H, S]` to give each head its own; or a slice of positions.
        factor: 0 or more. A tensor with no axes may require a gradient.
        heads: query-head indices or a slice; `None` is all of them.
    """
    if keys is None:
        raise TypeError("keys must be a bool tensor [B or 1, S] or a slice, not None")
    is_number = isinstance(factor, Real) and not isinstance(factor, bool)
    if not is_number and not (isinstance(factor, Tensor) and factor.dim() == 0):
        raise TypeError(f"factor must be a number, not {factor!r}")
    if (is_number or not torch.compiler.is_compiling()) and not 0 <= factor < math.inf:
        raise ValueError(f"factor must be finite, and 0 or more, not {factor}")
    return _add_at(None, keys, torch.as_tensor(factor, dtype=torch.float64).log(), heads)


def _add_at(queries: Positions, keys: Positions, shift: Tensor | float, heads: Heads) -> Compose:
    """Add `shift` to the scores of the flagged queries for the flagged keys."""
    device = next((x.device for x in (keys, queries, shift) if isinstance(x, Tensor)), None)
    if isinstance(keys, Tensor) and keys.dim() == 3:
        if keys.dtype != torch.bool:
            raise TypeError(f"keys must be a bool tensor [B or 1, H, S], not {keys.dtype}")
        # Each key is a group of its own. Group 0 is left for the keys that come later.
        flagged, keys = F.pad(keys, (1, 0))[:, :, None], torch.arange(1, keys.shape[2] + 1, device=device)[None]
    else:
        if keys is not None:
            check_flags("keys", keys, "S")
        flagged = torch.tensor([[True] if keys is None else [False, True]], device=device)
    shift = shift.to(device) if isinstance(shift, Tensor) else torch.tensor(shift, dtype=torch.float32, device=device)
    table = torch.where(flagged, shift, 0)
    return Compose(GroupMap(table if queries is None else F.pad(table, (0, 0, 1, 0)), queries, keys), "add", heads)
