"""Check the tensors of a call, and bring every rank that SDPA accepts to `[B, H, ·, ·]`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def is_causal_bias(x: object) -> bool:
    """Whether it is from `torch.nn.attention.bias`, a module that takes long to import. Its memory is never set."""
    return type(x) is not Tensor and isinstance(x, Tensor) and hasattr(x, "seq_len_kv")


def check_tensor(name: str, x: object, device: torch.device | None = None, *, or_bool: bool = False) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if is_causal_bias(x):
        raise TypeError(f"{name} is a CausalBias, which holds no numbers; pass it as attn_mask")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if x.dtype not in _DTYPES and not (or_bool and x.dtype == torch.bool):
        known = "bool, " * or_bool + "float16, bfloat16, float32 or float64"
        raise TypeError(f"{name} must be {known}, not {x.dtype}")
    if device is not None and x.device != device:
        raise ValueError(f"{name} is on {x.device}, but query is on {device}")


def check_broadcasts(name: str, x: Tensor, shape: Sequence[int]) -> None:
    """`x` must broadcast to `shape`, the shape of the scores, without enlarging it."""
    sizes = x.shape
    fits = len(sizes) <= len(shape)
    for axis in range(1, len(sizes) + 1):
        fits = fits and (sizes[-axis] == shape[-axis] or sizes[-axis] == 1)
    if not fits:
        raise ValueError(f"{name} is {list(sizes)}, which does not broadcast to the scores' {list(shape)}")


def inputs(
    query: Tensor, key: Tensor, value: Tensor | None, mask: Tensor | None, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Sequence[int] | None]:
    """Query, key, value and mask in 4-D, then the axes that lead the output, or `None` if those are `[B, H]`."""
    check_tensor("query", query)
    device = query.device
    check_tensor("key", key, device)
    if value is not None:
        check_tensor("value", value, device)
    if mask is not None:
        check_tensor("attn_mask", mask, device, or_bool=True)
    query, key, value = _common_dtype(query, key, value)

    q, k = query.shape, key.shape
    v = k if value is None else value.shape
    if len(q) < 2 or len(k) < 2 or len(v) < 2:
        raise ValueError(f"query, key and value need a length axis and a width axis; got {_describe(q, k, v)}")
    if q[-1] != k[-1]:
        raise ValueError(f"query and key must have one width; got {q[-1]} and {k[-1]}")
    if k[-2] != v[-2]:
        raise ValueError(f"key and value must have one length; got {k[-2]} and {v[-2]}")

    lead = None
    if len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and _serves(k[1], q[1], enable_gqa):
        if mask is not None:
            check_broadcasts("attn_mask", mask, (q[0], q[1], q[2], k[2]))
            mask = mask if mask.dim() == 4 else _with_rank(mask, 4)
    else:
        query, key, value, mask, lead = _to_four_axes(query, key, value, mask, enable_gqa)
    return query, key, value, mask, lead


def _serves(key_heads: int, heads: int, enable_gqa: bool) -> bool:
    return key_heads == heads or (enable_gqa and key_heads > 0 and heads % key_heads == 0)


def _common_dtype(query: Tensor, key: Tensor, value: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    device = "cpu" if query.is_cpu else query.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        query, key = (x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key))
        value = value if value is None or value.dtype == torch.float64 else value.to(dtype)
    if key.dtype != query.dtype or (value is not None and value.dtype != query.dtype):
        found = ", ".join(str(x.dtype) for x in (query, key, value) if x is not None)
        raise TypeError(f"query, key and value must have one dtype; got {found}")
    return query, key, value


def _to_four_axes(
    query: Tensor, key: Tensor, value: Tensor | None, mask: Tensor | None, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Sequence[int]]:
    given = [query, key, key if value is None else value]
    shapes = [x.shape for x in given]
    rank = max(x.dim() for x in given)
    q, k, v = (_with_rank(x, max(rank, 4)) for x in given)

    heads = _query_heads(q.shape[-3], k.shape[-3], v.shape[-3], enable_gqa, shapes)
    batch = [_broadcast(sizes, shapes) for sizes in zip(q.shape[:-3], k.shape[:-3], v.shape[:-3], strict=True)]
    lead = [*batch, heads][len(batch) + 3 - rank :]
    if mask is not None:
        check_broadcasts("attn_mask", mask, (*lead, q.shape[-2], k.shape[-2]))
        mask = _with_rank(mask, q.dim())
        shared = all(size == 1 for size in mask.shape[:-3])
        mask = (mask if shared else mask.expand(*batch, -1, -1, -1)).flatten(0, -4)

    # The one leading axis of 3-D inputs is the batch, unless enable_gqa has made it the heads.
    as_batch = rank == 3 and not (enable_gqa and (k.shape[1] != heads or v.shape[1] != heads))
    key_heads = k.shape[-3] if k.shape[-3] == v.shape[-3] and not as_batch else heads
    q, k, v = (
        _with_heads(x, count).expand(*batch, -1, -1, -1).flatten(0, -4)
        for x, count in ((q, heads), (k, key_heads), (v, key_heads))
    )
    if as_batch:
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        mask = None if mask is None else mask.transpose(0, 1)
    return q, k, None if value is None else v, mask, lead


def _query_heads(query: int, key: int, value: int, enable_gqa: bool, shapes: Sequence[torch.Size]) -> int:
    if not enable_gqa:
        return _broadcast((query, key, value), shapes, " (grouped-query heads need enable_gqa=True)")
    if not (_serves(key, query, True) and _serves(value, query, True)):
        found = _describe(*shapes)
        raise ValueError(f"the numbers of key and value heads must divide that of the query heads; got {found}")
    return query


def _broadcast(sizes: Sequence[int], shapes: Sequence[torch.Size], hint: str = "") -> int:
    larger = [size for size in sizes if size != 1]
    if any(size != larger[0] for size in larger):
        found = _describe(*shapes) + hint
        raise ValueError(f"the batch and head axes of query, key and value do not broadcast; got {found}")
    return larger[0] if larger else 1


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[-3] in (1, heads):
        return x.expand(*x.shape[:-3], heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[-3], dim=-3)


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x[(None,) * (rank - x.dim())]


def _describe(*shapes: Sequence[int]) -> str:
    return ", ".join(f"{list(shape)}" for shape in shapes)


def default_scale(width: int) -> float:
    return 1 / math.sqrt(max(width, 1))
