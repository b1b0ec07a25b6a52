"""`vmap` rules for the operators: the mapped axis, of size V, is folded into the batch so that one launch serves it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern._core.call import COMMON_TENSORS, TENSORS, TERMS, Call, Gradients

_NO_GRADIENTS = (False,) * len(Gradients._fields)


def _leading(x: Tensor, dim: int | None, size: int) -> Tensor:
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)


def _fold(x: Tensor, dim: int | None, size: int, batch: int) -> Tensor:
    """`[B or 1, ...]` under the mapped axis becomes `[V * B, ...]`."""
    x = _leading(x, dim, size)
    return x.expand(size, batch, *x.shape[2:]).flatten(0, 1)


def _differentiable(call: Call, dims: Call, needs: Sequence[bool]) -> list[tuple[str, Tensor, int | None, bool]]:
    """The name, tensor, mapped axis and need of each such input that is given."""
    named = zip(Gradients._fields, needs, strict=True)
    return [(name, x, getattr(dims, name), need) for name, need in named if (x := getattr(call, name)) is not None]


def _fold_call(call: Call, dims: Call, size: int, batch: int, needs: Sequence[bool]) -> Call:
    folded: dict[str, Any] = {}
    for name, x, dim, need in _differentiable(call, dims, needs):
        shared = name in TERMS and dim is None and x.shape[0] == 1 and not need
        shared = shared and (name != "map" or call.key_groups is None)  # a table is always expanded
        folded[name] = x if shared else _fold(x, dim, size, batch)
    for name in Call._fields[COMMON_TENSORS.stop : TENSORS.stop]:
        x, dim = getattr(call, name), getattr(dims, name)
        if x is not None and (dim is not None or x.shape[0] != 1):
            folded[name] = _fold(x, dim, size, batch).contiguous()
    if call.permute_seeds is not None:
        seeds = _leading(call.permute_seeds, dims.permute_seeds, size)  # type: ignore[arg-type]
        folded["permute_seeds"] = seeds.transpose(0, 1).flatten(1).contiguous()
    if call.dropout_seeds is not None:
        seeds = _fold(call.dropout_seeds, dims.dropout_seeds, size, batch)  # type: ignore[arg-type]
        folded["dropout_seeds"] = seeds.contiguous()
    return call._replace(**folded)


def _spreads(call: Call, dims: Call, size: int, batch: int, needs: Sequence[bool]) -> bool:
    """Whether folding would store a term that the batch shares, or its gradient, once for every sentence."""
    return any(
        name in TERMS and (need or dim is not None) and _leading(x, dim, size).shape[1] != batch
        for name, x, dim, need in _differentiable(call, dims, needs)
    )


def _one_by_one(operator: Any, args: Sequence[Any], dims: Sequence[Any], size: int) -> list[Tensor]:
    def pick(x: Any, dim: Any, index: int) -> Any:
        if not isinstance(dim, int):
            return x
        if size == 0:  # one run on zeros shows the shapes of the results
            return x.new_zeros(x.shape[:dim] + x.shape[dim + 1 :])
        return x.select(dim, index) if x.is_floating_point() else x.select(dim, index).contiguous()

    runs = [operator(*(pick(x, dim, i) for x, dim in zip(args, dims, strict=True))) for i in range(max(size, 1))]
    return [torch.stack(parts)[:size] for parts in zip(*runs, strict=True)]


def looping_rule(operator: Any) -> Any:
    """A rule that launches once for each index of the mapped axis."""

    def rule(info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        results = _one_by_one(operator, args, in_dims, info.batch_size)
        return tuple(results), (0,) * len(results)

    return rule


def forward_rule(info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[list[Tensor], list[int]]:
    size, call, dims = info.batch_size, Call(*args[:-1]), Call(*in_dims[:-1])
    batch = _leading(call.query, in_dims[0], size).shape[1]
    operator = torch.ops.attnkern.attention
    if size > 0 and _spreads(call, dims, size, batch, _NO_GRADIENTS):
        return _one_by_one(operator, args, in_dims, size), [0] * (len(call.kinds) + 1)
    results = operator(*_fold_call(call, dims, size, batch, _NO_GRADIENTS), args[-1])
    return [x.unflatten(0, (size, batch)) for x in results], [0] * len(results)


def backward_rule(info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[tuple[Tensor, ...], tuple[int | None, ...]]:
    size, needs, call, dims = info.batch_size, args[3], Call(*args[4:-1]), Call(*in_dims[4:-1])
    batch = _leading(args[0], in_dims[0], size).shape[1]
    operator = torch.ops.attnkern.attention_backward
    if size > 0 and _spreads(call, dims, size, batch, needs):
        return tuple(_one_by_one(operator, args, in_dims, size)), (0,) * len(needs)
    saved = (_fold(x, dim, size, batch) for x, dim in zip(args[:3], in_dims[:3], strict=True))
    parts = operator(*saved, needs, *_fold_call(call, dims, size, batch, needs), args[-1])
    results = tuple(x.unflatten(0, (size, batch)) if need else x for x, need in zip(parts, needs, strict=True))
    return results, tuple(0 if need else None for need in needs)
