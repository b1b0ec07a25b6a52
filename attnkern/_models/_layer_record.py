"""What `record` found in one layer for one sequence, joined from the calls that covered it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attnkern._core import labels
from attnkern._patching import positions
from attnkern._patching.recorder import RecordedCall


class LayerRecord(NamedTuple):
    """`H` counts the chosen heads, `T` the queries that were kept, and `S` all keys from position 0 on.

    A statistic that was not asked for is `None`.
    """

    heads: tuple[int, ...]
    positions: Tensor  # [T]: each query's column in the whole sequence
    query_mask: Tensor  # bool [B, T], false at padding
    key_mask: Tensor  # bool [B, S]
    is_self_attention: bool
    lse: Tensor | None = None  # [B, H, T]
    entropy: Tensor | None = None  # [B, H, T]
    top_key: Tensor | None = None  # [B, H, T], int64
    top_weight: Tensor | None = None  # [B, H, T]
    mass: Tensor | None = None  # [B, H, T, G]
    weight_at: Tensor | None = None  # [B, H, T]
    received: Tensor | None = None  # [B, H, S]
    weights: Tensor | None = None  # [B, H, T, S]


def joined(calls: Sequence[RecordedCall]) -> LayerRecord:
    seqlen_k = max(call.first_key + call.key_mask.shape[1] for call in calls)

    def over_all_keys(x: Tensor, call: RecordedCall) -> Tensor:
        return x if x.shape[-1] == seqlen_k else F.pad(x, (call.first_key, seqlen_k - call.first_key - x.shape[-1]))

    values = {}
    for name in calls[0].values:
        parts = (over_all_keys(x.values[name], x) if name in ("received", "weights") else x.values[name] for x in calls)
        if len(calls) == 1:
            values[name] = next(parts)
        else:
            values[name] = sum(parts, next(parts)) if name == "received" else torch.cat(list(parts), 2)
    return LayerRecord(
        calls[0].heads,
        torch.cat([call.positions for call in calls]),
        torch.cat([call.query_mask for call in calls], 1),
        torch.stack([over_all_keys(call.key_mask, call) for call in calls]).any(0),
        calls[0].is_self_attention,
        **values,
    )


def counted(found: LayerRecord, by_key: bool, where: Tensor | None) -> tuple[Tensor, Tensor]:
    """The position of each query, or of each key, and bool `[B, that many]`: whether it is a token within `where`."""
    mask = (found.key_mask if by_key else found.query_mask).cpu()
    columns = torch.arange(mask.shape[1]) if by_key else found.positions
    if where is not None:
        labels.check_flags("where", where, "T")
        flags = positions.columns(where.cpu(), 0, int(columns.max()) + 1 if len(columns) else 0)[:, columns]
        mask = mask & positions.for_batch("where", flags, len(mask), has_beams=True)
    return columns, mask
