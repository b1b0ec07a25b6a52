"""The public calls. docs/api.md gives their exact meaning."""

from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor
from torch.compiler import is_compiling

from attnkern import _shapes
from attnkern._interventions import Compose, Counterfactual, check_name, head_flags
from attnkern.backends import _replay
from attnkern.backends._call import ALIGNMENTS, KINDS, OPS, Call
from attnkern.backends._dispatch import run
from attnkern.backends._select import NAMES

__all__ = ["attention", "attention_weights", "counterfactuals"]

_Kind = str | Counterfactual | None


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
    bias: Tensor | None = None,
    compose: Compose | None = None,
    counterfactual: _Kind = None,
    backend: str = "auto",
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with a map composed in or the weights swapped.

    Args:
        query: `[B, H, T, D]`, or any other rank that SDPA takes.
        key: `[B, Hk, S, D]`.
        value: `[B, Hk, S, Dv]`.
        attn_mask: broadcastable to `[B, H, T, S]`. `False`, or a float at or below -9,000, forbids a key; other
            floats are added to the scores. A row with no allowed key gives zeros.
        dropout_p: the chance that a weight is dropped. It follows torch's seed.
        is_causal: forbid later keys. May be combined with a mask.
        scale: multiplies `q·k`; `1 / sqrt(D)` by default.
        enable_gqa: let `Hk` be a divisor of `H`.
        causal_align: `"top_left"`, or `"bottom_right"` where the last query sees every key, as with a cache.
        bias: 4-D and broadcastable to `[B, H, T, S]`. It acts like a second float mask.
        compose: a map to combine with the scores or the weights.
        counterfactual: the name of a counterfactual, or a `Counterfactual` with its heads and seed.
        backend: `"auto"`, `"triton"`, `"cuda"`, `"cpu"` or `"reference"`.

    Returns:
        `[B, H, T, Dv]`.
    """
    _require_value(value)
    return _attend(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, causal_align, bias, compose,
        (counterfactual,), backend,
    )[0]  # fmt: skip


def counterfactuals(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    kinds: Sequence[_Kind],
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
    bias: Tensor | None = None,
    compose: Compose | None = None,
    backend: str = "auto",
) -> tuple[Tensor, ...]:
    """One output of `attention` for each entry of `kinds`, in order, from shared scores.

    An entry is a name, a `Counterfactual`, or `None` for plain attention. Dropout drops the same positions in all.
    """
    _require_value(value)
    if isinstance(kinds, str) or not isinstance(kinds, Sequence):
        raise TypeError(f"kinds must be a list of names, Counterfactuals or None, not {kinds!r}")
    if len(kinds) == 0:
        raise ValueError("kinds is empty")
    outputs = _attend(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, causal_align, bias, compose,
        kinds, backend,
    )  # fmt: skip
    return tuple(outputs)


def attention_weights(
    query: Tensor,
    key: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
    bias: Tensor | None = None,
    compose: Compose | None = None,
    counterfactual: _Kind = None,
    backend: str = "auto",
) -> Tensor:
    """The weights `[B, H, T, S]` that `attention` applies to the values, before dropout."""
    return _attend(
        query, key, None, attn_mask, 0.0, is_causal, scale, enable_gqa, causal_align, bias, compose,
        (counterfactual,), backend,
    )[0]  # fmt: skip


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    causal_align: str,
    bias: Tensor | None,
    compose: Compose | None,
    kinds: Sequence[_Kind],
    backend: str,
) -> Sequence[Tensor]:
    signature = None
    if not is_compiling() and (compose is None or type(compose) is Compose):
        tensors = (query, key, value, mask, bias, compose and compose.map)
        how = compose and (compose.op, compose.heads, compose.on)
        settings = (dropout_p, is_causal, scale, enable_gqa, causal_align, how, kinds, backend)
        signature = _replay.signature(tensors, settings, Counterfactual)
        if plan := _replay.plans.get(signature):
            return plan(tensors)

    check_name("backend", backend, NAMES)
    check_name("causal_align", causal_align, ALIGNMENTS[1:])
    query, key, value, mask, lead = _shapes.inputs(query, key, value, mask, enable_gqa)
    batch, heads, rows, width = query.shape
    scores = (batch, heads, rows, key.shape[2])

    scale = _shapes.default_scale(width) if scale is None else _number("scale", scale)
    dropout_p = _number("dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, not {dropout_p}")
    if bias is not None:
        _shapes.check_tensor("bias", bias, query.device)
        if bias.dim() != 4:
            raise ValueError(f"bias must be 4-D and broadcast to {list(scores)}, not {list(bias.shape)}")
        _shapes.check_broadcasts("bias", bias, scores)
    map_, op, on_weights, compose_heads = _composition(compose, scores, query)
    codes, kind_heads, permute_seeds = _counterfactuals(kinds, query, compose_heads if on_weights else None)
    # Drawn on the device, so that checkpointing replays it and a CUDA graph draws anew.
    dropout_seeds = torch.randint(2**62, (batch,), device=query.device) if dropout_p > 0 else None

    if isinstance(is_causal, str):
        raise TypeError(f"is_causal must be True or False, not {is_causal!r}; causal_align chooses the alignment")
    causal = ALIGNMENTS.index(causal_align) if is_causal else 0
    call = Call(
        query, key, value, mask, bias, map_, permute_seeds, dropout_seeds,
        scale, dropout_p, causal, op, on_weights, compose_heads, codes, kind_heads,
    )  # fmt: skip
    outputs = run(call, backend)
    if lead is not None:
        return [output.reshape(*lead, *output.shape[2:]) for output in outputs]
    if signature is not None:
        _replay.remember(signature, call, outputs, backend)
    return outputs


def _require_value(value: object) -> None:
    if value is None:
        raise TypeError("value must be a tensor, not None; attention_weights() gives the weights alone")


def _number(name: str, x: object) -> float:
    if isinstance(x, float):
        return x
    if isinstance(x, Tensor) and x.requires_grad:
        raise TypeError(f"{name} takes no gradient; pass a number, and multiply query by a learned scale")
    if not isinstance(x, Real | torch.SymFloat) and not (isinstance(x, Tensor) and x.dim() == 0):
        raise TypeError(f"{name} must be a number, not {type(x).__name__}")
    return float(x)


def _composition(
    compose: Compose | None, scores: Sequence[int], query: Tensor
) -> tuple[Tensor | None, int, bool, list[int]]:
    """The 4-D map, the operator's code, whether it acts on the weights, and the head flags."""
    if compose is None:
        return None, 0, False, [0] * scores[1]
    if not isinstance(compose, Compose):
        raise TypeError(f"compose must be an attnkern.Compose, not {type(compose).__name__}")
    map_ = compose.map
    _shapes.check_tensor("map", map_, query.device)
    if map_.dim() == 3:
        _shapes.check_broadcasts("map, read as [B, T, S],", map_, (scores[0], scores[2], scores[3]))
        map_ = map_.unsqueeze(1)
    else:
        _shapes.check_broadcasts("map", map_, scores)
    return map_, OPS.index(compose.op), compose.on == "weights", head_flags(compose.heads, scores[1])


def _counterfactuals(
    kinds: Sequence[_Kind], query: Tensor, taken: Sequence[int] | None
) -> tuple[list[int], list[int], Tensor | None]:
    """The kinds' codes, their head flags and their seeds. `taken` flags the heads whose weights a map changes."""
    heads = query.shape[1]
    codes: list[int] = []
    flags: list[int] = []
    seeds: list[int | Tensor] = []
    seed: int | Tensor
    for entry in kinds:
        if entry is None:
            code, chosen, seed = 0, [0] * heads, 0
        elif isinstance(entry, str):
            check_name("counterfactual", entry, KINDS[1:])
            code, chosen, seed = KINDS.index(entry), [1] * heads, 0
        elif isinstance(entry, Counterfactual):
            code, chosen, seed = KINDS.index(entry.kind), head_flags(entry.heads, heads), entry.seed
            if isinstance(seed, Tensor) and seed.shape[0] != query.shape[0]:
                raise ValueError(f"seed holds {seed.shape[0]} values for a batch of {query.shape[0]}")
        else:
            raise TypeError(f"a counterfactual must be a name or an attnkern.Counterfactual, not {entry!r}")
        if taken is not None and (both := [head for head in range(heads) if taken[head] and chosen[head]]):
            raise ValueError(f"heads {both} have both a counterfactual and Compose(on='weights'); choose one")
        codes.append(code)
        flags += chosen
        seeds.append(seed)
    if KINDS.index("random_permute") not in codes:
        return codes, flags, None
    return codes, flags, torch.stack([_per_sentence(seed, query) for seed in seeds])


def _per_sentence(seed: int | Tensor, query: Tensor) -> Tensor:
    if isinstance(seed, Tensor):
        return seed.to(query.device)
    return torch.full(query.shape[:1], seed, dtype=torch.int64, device=query.device)
