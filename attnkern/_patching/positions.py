"""Line up what a user gives for a whole sequence with the part of it that one attention call covers.

A cached step has only the newest queries. A sliding cache has dropped its oldest keys, and a static one ends in keys
that are not written yet.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attnkern._core.interventions import Compose, Counterfactual, GroupMap
from attnkern._patching.edits import Edit

Column = int | Tensor  # a tensor only in compiled code, where a static cache counts its tokens on the device


@dataclass(eq=False)
class ForwardPass:
    """One run of a stack of layers."""

    first_query: Column = 0
    cache: Any = None
    attention_mask: Tensor | None = None  # [B, all tokens so far], where the stack was given that
    opening_pass: "ForwardPass | None" = None  # the first pass over its sequence, if it carries on an earlier one
    calls: dict[object, int] = field(default_factory=dict)  # how often each recorded module has run


class Span(NamedTuple):
    """Where in the whole sequence the queries and the keys of one call lie."""

    first_query: Column | None  # None for one step of a recurrent decoder, which does not say which step it is
    first_key: Column
    written_keys: Column  # how many of the call's keys belong to tokens
    is_self_attention: bool
    may_grow: bool = False  # whether later calls may have more keys
    forward_pass: ForwardPass | None = None


def lined_up(edit: Edit, span: Span, query: Tensor, key: Tensor, has_beams: bool) -> Edit:
    """`edit`, with its tensors cut to the call of this `query` and `key`, and repeated for any beams."""
    batch, seqlen_q, seqlen_k = query.shape[0], query.shape[2], key.shape[2]

    def repeated(name: str, x: Tensor) -> Tensor:
        return for_batch(name, x, batch, has_beams)

    owner = edit if isinstance(edit, Counterfactual) else edit.map
    queries = keys = None
    if not isinstance(owner, Tensor):
        if owner.queries is not None:
            queries = repeated("queries", columns(owner.queries, first_query(span), seqlen_q))
        if owner.keys is not None:
            keys = repeated("keys", columns(owner.keys, span.first_key, seqlen_k))
    if isinstance(edit, Counterfactual):
        seed = edit.seed
        if isinstance(seed, Tensor) and has_beams and 0 < len(seed) < batch and batch % len(seed) == 0:
            seed = seed.repeat_interleave(batch // len(seed))
        elif queries is None and keys is None:
            return edit
        return Counterfactual(edit.kind, edit.heads, seed, queries, keys)

    map_ = edit.map
    if isinstance(map_, GroupMap):
        map_ = GroupMap(map_.table if map_.table.dim() == 2 else repeated("the table", map_.table), queries, keys)
    else:
        if map_.shape[-2] != 1:  # an axis of size 1 broadcasts
            map_ = _part_of_map(map_, -2, first_query(span), seqlen_q, seqlen_q)
        if map_.shape[-1] != 1:
            map_ = _part_of_map(map_, -1, span.first_key, span.written_keys, seqlen_k)
        map_ = repeated("the map", map_.to(query.device))
    return Compose(map_, edit.op, edit.heads, edit.on)


def first_query(span: Span) -> Column:
    if span.first_query is None:
        raise ValueError(
            "a query of shape [B, width] does not say which step it is, so it cannot be chosen by position; "
            "open a block for that step alone, or pass all steps as [B, T, width]"
        )
    return span.first_query


def columns(x: Tensor, first: Column, count: int, fill: int = 0) -> Tensor:
    """`count` columns of `x` from `first` on, with `fill` past its end."""
    if isinstance(first, Tensor):
        index = (torch.arange(count, device=first.device) + first).clamp(max=x.shape[1])
        return F.pad(x.to(first.device), (0, 1), value=fill).index_select(1, index)
    if first == 0 and count == x.shape[1]:
        return x
    part = x[:, first : first + count]
    return F.pad(part, (0, count - part.shape[1]), value=fill)


def for_batch(name: str, x: Tensor, batch: int, has_beams: bool) -> Tensor:
    """`generate` repeats each sentence for its beams and samples, which then share the sentence's row of `x`."""
    rows = x.shape[0]
    if rows == 1 or rows == batch:
        return x
    if not has_beams or rows == 0 or batch % rows:
        raise ValueError(f"{name} has {rows} rows, but the model ran a batch of {batch}; give one, or one a sentence")
    return x.repeat_interleave(batch // rows, 0)


def _part_of_map(map_: Tensor, axis: int, first: Column, needed: Column, count: int) -> Tensor:
    """`count` rows or columns from `first` on. Those after the first `needed` are masked, and may be missing."""
    size, what = map_.shape[axis], "queries" if axis == -2 else "keys"
    if isinstance(first, Tensor):
        torch._assert_async(first + needed <= size, f"the map does not reach all the {what} of the sequence")
        index = (torch.arange(count, device=first.device) + first).clamp(max=size - 1)
        return map_.to(first.device).index_select(axis, index)
    if first + needed > size:
        raise ValueError(
            f"the map covers {size} {what} and does not reach position {first + needed - 1}; positions count the "
            "padding and the generated tokens, so pad the map to the whole sequence, or use a GroupMap"
        )
    part = map_.narrow(axis, first, min(count, size - first))
    return part if part.shape[axis] == count else F.pad(part, (0, count - part.shape[axis]))
