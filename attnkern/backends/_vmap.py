"""`vmap` rules for the operators: the mapped axis, of size V, is folded into the batch so that one launch serves it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern.backends._call import Call

_BROADCAST = ("mask", "bias", "map")
_NO_GRADIENTS = (False,) * 6


def _leading(x: Tensor, dim: int | None, size: int) -> Tensor:
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)


def _fold(x: Tensor, dim: int | None, size: int, batch: int) -> Tensor:
    """`[B or 1, ...]` under the mapped axis becomes `[V * B, ...]`."""
    x = _leading(x, dim, size)
    return x.expand(size, batch, *x.shape[2:]).flatten(0, 1)


def _fold_call(call: Call, dims: Call, size: int, batch: int, needs: Sequence[bool]) -> Call:
    folded: dict[str, Any] = {}
    for name, x, dim, need in zip(Call._fields[:6], call[:6], dims[:6], needs, strict=True):
        shared = x is None or (name in _BROADCAST and dim is None and x.shape[0] == 1 and not need)
        folded[name] = x if shared else _fold(x, dim, size, batch)  # type: ignore[arg-type]
    if call.permute_seeds is not None:
        seeds = _leading(call.permute_seeds, dims.permute_seeds, size)  # type: ignore[arg-type]
        folded["permute_seeds"] = seeds.transpose(0, 1).flatten(1).contiguous()
    if call.dropout_seeds is not None:
        seeds = _fold(call.dropout_seeds, dims.dropout_seeds, size, batch)  # type: ignore[arg-type]
        folded["dropout_seeds"] = seeds.contiguous()
    return call._replace(**folded)


def _spreads(call: Call, dims: Sequence[int | None], size: int, batch: int, needs: Sequence[bool]) -> bool:
    """Whether folding would store a term that the batch shares, or its gradient, once for every sentence."""
    return any(
        x is not None and (need or dim is not None) and _leading(x, dim, size).shape[1] != batch
        for x, dim, need in zip(call[3:6], dims[3:6], needs[3:], strict=True)
    )


def _one_by_one(operator: Any, args: Sequence[Any], dims: Sequence[Any], size: int) -> list[Tensor]:
    runs = [
        operator(*(x.select(dim, i) if isinstance(dim, int) else x for x, dim in zip(args, dims, strict=True)))
        for i in range(size)
    ]
    return [torch.stack(parts) for parts in zip(*runs, strict=True)]


def forward_rule(info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[list[Tensor], list[int]]:
    size, call, dims = info.batch_size, Call(*args[:-1]), Call(*in_dims[:-1])
    batch = _leading(call.query, in_dims[0], size).shape[1]
    operator = torch.ops.attnkern.attention
    if size > 0 and _spreads(call, in_dims, size, batch, _NO_GRADIENTS):
        return _one_by_one(operator, args, in_dims, size), [0] * (len(call.kinds) + 1)
    *outputs, stats = operator(*_fold_call(call, dims, size, batch, _NO_GRADIENTS), args[-1])
    results = [output.unflatten(0, (size, batch)) for output in outputs]
    return [*results, stats.unflatten(1, (size, batch))], [0] * len(results) + [1]


def backward_rule(info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[tuple[Tensor, ...], tuple[int | None, ...]]:
    size, needs, call, dims = info.batch_size, args[3], Call(*args[4:-1]), Call(*in_dims[4:-1])
    batch = _leading(args[0], in_dims[0], size).shape[1]
    operator = torch.ops.attnkern.attention_backward
    if size > 0 and _spreads(call, in_dims[4:], size, batch, needs):
        return tuple(_one_by_one(operator, args, in_dims, size)), (0,) * 6
    saved = (_fold(x, dim, size, batch) for x, dim in zip(args[:3], in_dims[:3], strict=True))
    parts = operator(*saved, needs, *_fold_call(call, dims, size, batch, needs), args[-1])
    results = tuple(x.unflatten(0, (size, batch)) if need else x for x, need in zip(parts, needs, strict=True))
    return results, tuple(0 if need else None for need in needs)
