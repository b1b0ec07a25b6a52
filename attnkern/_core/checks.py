"""Check the arguments of a public call, and reduce them to a `Call`."""

from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern._core import shapes
from attnkern._core.call import ALIGNMENTS, BACKENDS, MASK_THRESHOLD, OPS, Call
from attnkern._core.interventions import Compose, Counterfactual, check_name, head_flags
from attnkern._core.kinds import KINDS, TABLE
from attnkern._core.seeds import Seeds

Kind = str | Counterfactual | None


class Checked(NamedTuple):
    call: Call
    backend: str
    seeds: Seeds
    lead: Sequence[int] | None  # the axes that lead the output, unless those are `[B, H]`


def check(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    causal_align: str,
    mask_threshold: float | None,
    compose: Compose | None,
    kinds: Sequence[Kind],
    backend: str,
) -> Checked:
    check_name("backend", backend, BACKENDS)
    check_name("causal_align", causal_align, ALIGNMENTS[1:])
    if isinstance(is_causal, str):
        raise TypeError(f"is_causal must be True or False, not {is_causal!r}; causal_align chooses the alignment")
    causal = ALIGNMENTS.index(causal_align) if is_causal else 0
    causal_bias = mask if shapes.is_causal_bias(mask) else None
    query, key, value, mask, lead = shapes.inputs(query, key, value, mask if causal_bias is None else None, enable_gqa)
    batch, heads, rows, width = query.shape
    scores = (batch, heads, rows, key.shape[2])
    if causal_bias is not None:
        causal = _alignment_of(causal_bias, is_causal, scores)

    scale = shapes.default_scale(width) if scale is None else _number("scale", scale)
    dropout_p = _number("dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, not {dropout_p}")
    threshold = MASK_THRESHOLD if mask_threshold is None else _number("mask_threshold", mask_threshold)
    if not threshold < -1e-30:
        raise ValueError(f"mask_threshold must be negative, not {threshold}")
    if bias is not None:
        shapes.check_tensor("bias", bias, query.device)
        if bias.dim() != 4:
            raise ValueError(f"bias must be 4-D and broadcast to {list(scores)}, not {list(bias.shape)}")
        shapes.check_broadcasts("bias", bias, scores)
    map_, op, on_weights, compose_heads = _composition(compose, scores, query)
    codes, kind_heads, permute_seeds = _counterfactuals(kinds, query, compose_heads if on_weights else None)

    seeds = Seeds(permute_seeds, dropout_p > 0)
    call = Call(
        query, key, value, mask, bias, map_, *seeds.draw(query),
        scale=scale, mask_threshold=threshold, dropout_p=dropout_p, causal=causal, op=op, on_weights=on_weights,
        compose_heads=compose_heads, kinds=codes, kind_heads=kind_heads,
    )  # fmt: skip
    return Checked(call, backend, seeds, lead)


def _alignment_of(causal_bias: object, is_causal: bool, scores: Sequence[int]) -> int:
    """The causal rule that one of SDPA's `causal_upper_left` and `causal_lower_right` stands for."""
    if is_causal:
        raise ValueError("attn_mask is a CausalBias, which says itself what is causal; leave is_causal out")
    fields = vars(causal_bias)
    lengths = [fields["seq_len_q"], fields["seq_len_kv"]]
    if lengths != list(scores[2:]):
        raise ValueError(f"attn_mask is a CausalBias for lengths {lengths}, but query and key have {list(scores[2:])}")
    return ALIGNMENTS.index({"UPPER_LEFT": "top_left", "LOWER_RIGHT": "bottom_right"}[fields["variant"].name])


def _number(name: str, x: object) -> float:
    if type(x) is float:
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
    shapes.check_tensor("map", map_, query.device)
    if map_.dim() == 3:
        shapes.check_broadcasts("map, read as [B, T, S],", map_, (scores[0], scores[2], scores[3]))
        map_ = map_.unsqueeze(1)
    else:
        shapes.check_broadcasts("map", map_, scores)
    return map_, OPS.index(compose.op), compose.on == "weights", head_flags(compose.heads, scores[1])


def _counterfactuals(
    kinds: Sequence[Kind], query: Tensor, taken: Sequence[int] | None
) -> tuple[list[int], list[int], list[int | Tensor] | None]:
    """The kinds' codes, head flags and any seeds. `taken` flags the heads whose weights a map changes."""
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
    return codes, flags, seeds if any(TABLE[code].derangement for code in codes) else None
