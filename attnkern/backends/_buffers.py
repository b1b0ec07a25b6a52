"""The tensors that fused backends write into."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attnkern._core.call import TERMS, Call, Gradients
from attnkern._core.stats import COLUMNS, Read, ReadGradients, Readings

_BEHIND_SCORES = ("query", "key", "mask", "bias")


def empty(
    like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None, strides: Sequence[int] | None = None
) -> Tensor:
    """Every buffer that a kernel must fill comes from here, so that tests can poison them."""
    if strides is not None:
        return like.new_empty_strided(shape, strides)
    return like.new_empty(*shape) if dtype is None else like.new_empty(*shape, dtype=dtype)  # faster than a tuple


def _maker(first: Tensor, width: int) -> Callable[[Tensor], Tensor]:
    """Makes `[B, H, L, width]` for a tensor like `first`.

    It is stored as `[B, L, H, width]` if that tensor is, which makes a model's next transpose free.
    """
    heads_inside = first.shape[1] > 1 and first.shape[2] > 1 and 0 < first.stride(1) < first.stride(2)

    def make(x: Tensor) -> Tensor:
        batch, heads, length, _ = x.shape
        strides = (length * heads * width, width, heads * width, 1) if heads_inside else None
        return empty(x, (batch, heads, length, width), None, strides)

    return make


def output_maker(first: Call) -> Callable[[Call], list[Tensor]]:
    """Makes the outputs of any call with the signature of `first`."""
    count = range(len(first.kinds))
    if first.value is None:
        return lambda call: [empty(call.query, (*call.query.shape[:3], call.key.shape[2])) for _ in count]
    make = _maker(first.query, first.value.shape[3])
    return (lambda call: [make(call.query)]) if len(count) == 1 else lambda call: [make(call.query) for _ in count]


def stats(call: Call, width: int) -> Tensor:
    """`width` values for each row of each output. The rows are padded to whole 16-byte words."""
    batch, heads, length, _ = call.query.shape
    return empty(call.query, (batch, heads, len(call.kinds) * width, (length + 3) // 4 * 4), torch.float32)


def clear_padding(call: Call, stats: Tensor) -> None:
    """No kernel reads it, but an operator's result must repeat."""
    if stats.shape[2] > 0 and stats.shape[3] > call.query.shape[2]:
        stats[..., call.query.shape[2] :].zero_()


def readings(call: Call, wanted: Read, nothing: Tensor | None = None) -> Readings:
    """`nothing` stands for each result that was not asked for, which spares the time to allocate an empty one."""
    query = call.query
    batch, heads, length, _ = query.shape
    if nothing is not None and not (wanted.top or wanted.received or wanted.top_k or wanted.pooled_rows):
        rows = empty(query, (batch, heads, length, len(COLUMNS) + wanted.num_groups), torch.float32)
        return Readings(rows, nothing, nothing, nothing, nothing, nothing)

    def make(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        if nothing is not None and not (rows and columns):
            return nothing
        return empty(query, (batch, heads, rows, columns), dtype)

    return Readings(
        make(length, len(COLUMNS) + wanted.num_groups, torch.float32),
        make(length, int(wanted.top), torch.int64),
        make(int(wanted.received), call.key.shape[2], torch.float32),
        make(length, wanted.top_k, torch.int64),
        make(length, wanted.top_k, torch.float32),
        make(wanted.pooled_rows, wanted.pooled_columns, torch.float32),
    )


def read_gradients(call: Call, grad_pooled: Tensor | None, sinks: bool, key_weights: bool) -> ReadGradients:
    batch, heads, length, _ = call.query.shape
    return ReadGradients(
        None if grad_pooled is None else grad_pooled.contiguous(),
        call.query.new_zeros(batch, heads, length, 1, dtype=torch.float32) if sinks else None,
        call.query.new_zeros(batch, heads, 1, call.key.shape[2], dtype=torch.float32) if key_weights else None,
    )


def gradient_maker(first: Call, needs: Sequence[bool]) -> Callable[[Call], Gradients]:
    """Makes the gradients that `needs` flags, for any call with the signature of `first`."""
    makers = [
        (place, _float32_zeros if name in TERMS else _maker(x, x.shape[3]))
        for place, (name, x, need) in enumerate(zip(Gradients._fields, first.differentiable, needs, strict=True))
        if need and x is not None
    ]

    def make(call: Call) -> Gradients:
        made: list[Tensor | None] = [None] * len(needs)
        for place, maker in makers:
            made[place] = maker(call[place])  # type: ignore[arg-type]
        return tuple.__new__(Gradients, made)

    return make


def _float32_zeros(x: Tensor) -> Tensor:
    return x.new_zeros(x.shape, dtype=torch.float32)


def zeros_like(x: Tensor) -> Tensor:
    """In the memory of one element."""
    return x.new_zeros(()).expand_as(x)


def known_zeros(call: Call, needs: Sequence[bool]) -> tuple[list[bool], list[int]]:
    """Of the gradients that `needs` flags: flags for those that a kernel has to give, and the places of the others,
    which are zero throughout."""
    flat = call.is_replaced or call.is_flat
    zeros = [place for place, name in enumerate(Gradients._fields) if flat and needs[place] and name in _BEHIND_SCORES]
    return [need and place not in zeros for place, need in enumerate(needs)], zeros
