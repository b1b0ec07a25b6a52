"""The one account of which token each query and key of an attention call is. Edits and logs both read it.

A position is a column of the whole sequence, as the user's `input_ids` have it. A token that is not the user's, such
as a virtual token of prompt tuning, has a negative one.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnkern._core import labels

Where = int | Tensor  # the first of consecutive positions, or each entry's position as `[B or 1, count]`


@dataclass(eq=False)
class ForwardPass:
    """One run of a stack of layers."""

    first: int | Tensor = 0  # how many tokens came before it; a tensor where a static cache counts on the device
    cache: Any = None
    repeats: int = 1  # how many rows in a row `generate` has made of each sequence
    prompt: int | None = None  # the length from which a negative slice counts back, unless that is this pass's end
    batch: int | None = None  # these two describe its inputs, where it is known how to read them
    width: int | None = None
    real: Tensor | None = None  # bool [B, T], false for padding and after a sequence's end; None if all are tokens
    sequence: object = None  # shared by the passes that carry on one another
    generation: Any = None  # the `generate` call that it is a step of
    is_returned: bool = True  # false for guidance and for drafting, whose tokens the user never gets
    beside: Collection[object] = ()  # if a `generate` makes it between its steps: the logs' sequences of those
    guided: tuple[int, int] | None = None  # under guidance: where the main sequence's new tokens start and end
    seam: tuple[int, int] | None = None  # in a packed batch, the row and column at which some second sequence starts
    asks_for_weights: bool = False
    cached: Any = None  # what is known of its cache
    calls: dict[object, int] = field(default_factory=dict)  # how often each module has run
    located: dict[object, "Tokens"] = field(default_factory=dict)  # layers with the same keys share their account
    shortcuts: dict[object, Any] = field(default_factory=dict)  # and those with the same edits, their launch


@dataclass(eq=False)
class Tokens:
    """The tokens of one attention call. `queries` or `keys` is `None` where `unknown` says why it cannot be told."""

    batch: int
    seqlen_q: int
    seqlen_k: int
    queries: Where | None
    keys: Where | None
    written: int | Tensor  # how many of the keys belong to tokens; a static cache ends in others
    is_self_attention: bool
    prompts: tuple[int | None, int | None]  # the lengths that negative slices of queries and of keys count back from
    repeats: int = 1
    forward_pass: ForwardPass | None = None
    unknown: Exception | None = None
    memo: dict[object, Any] = field(default_factory=dict)  # what the blocks have lined up with these tokens

    def where(self, axis: str) -> Where:
        """`axis` is `"queries"` or `"keys"`."""
        found = self.queries if axis == "queries" else self.keys
        if found is None:
            assert self.unknown is not None
            raise self.unknown
        return found

    def cut(self, name: str, x: Tensor | slice, axis: str, device: torch.device, fill: int = 0) -> Tensor:
        """The flags or labels `x`, for this call's queries or keys. They are `fill` where `x` does not reach."""
        count, prompt = (self.seqlen_q, self.prompts[0]) if axis == "queries" else (self.seqlen_k, self.prompts[1])
        if isinstance(x, Tensor):
            return take(self.for_rows(name, x.to(device)), 1, self.where(axis), count, fill).contiguous()
        if prompt is None and min(x.start or 0, x.stop or 0) < 0:
            raise NotImplementedError(f"{name} counts back from a prompt whose length is not known here; count from 0")
        return labels.in_slice(x, each(self.where(axis), count, device), prompt or 0)

    def for_rows(self, name: str, x: Tensor) -> Tensor:
        return for_rows(name, x, self.batch, self.repeats)


def each(where: Where, count: int, device: torch.device) -> Tensor:
    """Every entry's position, `[B or 1, count]`."""
    return where.to(device) if isinstance(where, Tensor) else torch.arange(where, where + count, device=device)[None]


def take(x: Tensor, axis: int, where: Where, count: int, fill: float = 0) -> Tensor:
    """The entries of `x` along `axis` at `count` positions, with `fill` at those that it does not have."""
    size = x.shape[axis]
    if isinstance(where, Tensor) and size > 0:
        index = where.to(x.device).reshape(len(where), *[1] * (axis - 1), count, *[1] * (x.dim() - axis - 1))
        return x.take_along_dim(index.clamp(0, size - 1), axis).masked_fill((index < 0) | (index >= size), fill)
    first = 0 if isinstance(where, Tensor) else where
    if first == 0 and count == size:
        return x
    start, before = min(max(first, 0), size), min(max(-first, 0), count)
    part = x.narrow(axis, start, min(size - start, count - before))
    after = count - before - part.shape[axis]
    return F.pad(part, (0, 0) * (x.dim() - axis - 1) + (before, after), value=fill) if before or after else part


def spread(x: Tensor, axis: int, where: Where, length: int) -> Tensor:
    """The reverse of `take`: each entry of `x` goes to its position among `length`, and the others are 0."""
    if not isinstance(where, Tensor):
        return take(x, axis, -where, length)
    index = where.to(x.device)[:, : x.shape[axis]].masked_fill(where[:, : x.shape[axis]] < 0, length)
    entries = torch.arange(index.shape[1], device=x.device).expand_as(index)
    return take(x, axis, index.new_full((len(index), length + 1), -1).scatter(1, index, entries)[:, :length], length)


def for_rows(name: str, x: Tensor, batch: int, repeats: int) -> Tensor:
    """The beams and samples that `generate` makes of a sequence share its row of `x`."""
    rows = x.shape[0]
    if rows == 1 or rows == batch:
        return x
    if rows * repeats != batch:
        raise ValueError(
            f"{name} has {rows} rows, but the model ran a batch of {batch}; give one row, or one for each row of the "
            "batch. Only generate says how it repeats its sequences, so tile them as any other caller tiles its inputs"
        )
    return x.repeat_interleave(repeats, 0)
