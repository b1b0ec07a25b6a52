"""Check the arguments of a public call, and reduce them to a `Call`."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern._core import labels, masks, shapes
from attnkern._core.call import ALIGNMENTS, ALL_KINDS, BACKENDS, FROZEN, OPS, UNLIMITED, Call, Packed, Partial
from attnkern._core.interventions import Compose, Counterfactual, GroupMap, check_name, head_flags
from attnkern._core.kinds import TABLE
from attnkern._core.seeds import Seeds

Window = Sequence[int | None] | None
_WIDEST = 2**30  # no sequence is as long, and kernels count keys in 32 bits
Kind = str | Counterfactual | None


class Checked(NamedTuple):
    call: Call
    backend: str
    seeds: Seeds
    lead: Sequence[int] | None  # the axes that lead the output, unless those are `[B, H]`
    partial: Partial | None


def check(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    mask: Tensor | Packed | None,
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
    window: Window = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Checked:
    check_name("backend", backend, BACKENDS)
    check_name("causal_align", causal_align, ALIGNMENTS[1:])
    if isinstance(is_causal, str):
        raise TypeError(f"is_causal must be True or False, not {is_causal!r}; causal_align chooses the alignment")
    first_keys, mask = mask if isinstance(mask, Packed) else (None, mask)
    causal_bias = mask if shapes.is_causal_bias(mask) else None
    query, key, value, mask, lead = shapes.inputs(query, key, value, mask if causal_bias is None else None, enable_gqa)
    batch, heads, rows, width = query.shape
    scores = (batch, heads, rows, key.shape[2])
    align = ALIGNMENTS.index(causal_align) if causal_bias is None else _alignment_of(causal_bias, is_causal, scores)
    left, right = _sides(window)
    if is_causal or causal_bias is not None:
        right = 0
    if first_keys is not None:
        first_keys = labels.along("first_keys", first_keys, batch, rows, query.device).int().contiguous()
        first_keys = first_keys[:, None, :, None]

    scale = shapes.default_scale(width) if scale is None else _number("scale", scale)
    dropout_p = _number("dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, not {dropout_p}")
    cap = 0.0 if softcap is None else _number("softcap", softcap)
    if softcap is not None and not 1e-30 < cap < 1e30:
        raise ValueError(f"softcap must be positive and finite, or None for no cap, not {cap}")
    if bias is not None:
        shapes.check_tensor("bias", bias, query.device)
        if bias.dim() != 4:
            raise ValueError(f"bias must be 4-D and broadcast to {list(scores)}, not {list(bias.shape)}")
        shapes.check_broadcasts("bias", bias, scores)
    if mask_threshold is None:
        mask, bias, threshold = masks.with_default_threshold(mask, bias, rows, key.shape[2])
    elif not (threshold := _number("mask_threshold", mask_threshold)) < -1e-30:
        raise ValueError(f"mask_threshold must be negative, not {threshold}")
    (map_, *groups), op, on_weights, compose_heads = _composition(compose, scores, query)
    codes, kind_heads, permute_seeds = _counterfactuals(kinds, query, compose_heads if on_weights else None)

    seeds = Seeds(permute_seeds, dropout_p > 0)
    call = Call(
        query, key, value, mask, bias, map_, *seeds.draw(query), groups[0], groups[1], None, first_keys,
        scale=scale, softcap=cap, mask_threshold=threshold, dropout_p=dropout_p,
        align=0 if left == right == UNLIMITED else align, left=left, right=right, op=op, on_weights=on_weights,
        compose_heads=compose_heads, kinds=codes, kind_heads=kind_heads,
    )  # fmt: skip
    return Checked(call, backend, seeds, lead, _partial(sinks, kinds, FROZEN in codes, scores, query))


def _sides(window: Window) -> tuple[int, int]:
    if window is None:
        return UNLIMITED, UNLIMITED
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window must be (left, right), such as (255, 0) for the last 256 keys, not {window!r}")
    for side in window:
        if side is not None and (isinstance(side, bool) or not isinstance(side, Integral | torch.SymInt)):
            raise TypeError(f"the sides of window must be integers or None, not {side!r}")
        if side is not None and side < 0:
            raise ValueError(f"the sides of window must be 0 or more, or None for no limit, not {side}")
    left, right = (UNLIMITED if side is None or side >= _WIDEST else int(side) for side in window)
    return left, right


def _partial(
    sinks: Tensor | None, kinds: Sequence[Kind], freezes: bool, scores: Sequence[int], query: Tensor
) -> Partial | None:
    batch, heads, seqlen_q, seqlen_k = scores
    if sinks is not None:
        shapes.check_tensor("sinks", sinks, query.device)
        if sinks.dim() != 1 or sinks.shape[0] != heads:
            raise ValueError(f"sinks must be [{heads}], one logit for each query head, not {list(sinks.shape)}")
        sinks = sinks.to(torch.promote_types(query.dtype, torch.float32))[None, :, None, None]
    given = [(x.queries, x.keys) if isinstance(x, Counterfactual) else (None, None) for x in kinds]
    if sinks is None and not freezes and all(rows is None and columns is None for rows, columns in given):
        return None
    queries: list[Tensor | None] = []
    keys: list[Tensor | None] = []
    for rows, columns in given:
        if rows is not None:
            rows = labels.along("the counterfactual's queries", rows, batch, seqlen_q, query.device)[:, None, :, None]
        # Outputs whose keys are one tensor share their passes.
        if same := [checked for checked, (_, other) in zip(keys, given, strict=False) if other is columns]:
            columns = same[0]
        elif columns is not None:
            columns = labels.along("the counterfactual's keys", columns, batch, seqlen_k, query.device)
            columns = columns.contiguous()[:, None, None, :]
        queries.append(rows)
        keys.append(columns)
    return Partial(sinks, queries, keys)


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
) -> tuple[tuple[Tensor | None, ...], int, bool, list[int]]:
    """The 4-D map with any groups, the operator's code, whether it acts on the weights, and the head flags."""
    if compose is None:
        return (None, None, None), 0, False, [0] * scores[1]
    if not isinstance(compose, Compose):
        raise TypeError(f"compose must be an attnkern.Compose, not {type(compose).__name__}")
    map_ = compose.map
    tensors = _grouped(map_, scores, query) if isinstance(map_, GroupMap) else (_dense(map_, scores, query), None, None)
    return tensors, OPS.index(compose.op), compose.on == "weights", head_flags(compose.heads, scores[1])


def _dense(map_: Tensor, scores: Sequence[int], query: Tensor) -> Tensor:
    shapes.check_tensor("map", map_, query.device)
    if map_.dim() == 3:
        shapes.check_broadcasts("map, read as [B, T, S],", map_, (scores[0], scores[2], scores[3]))
        return map_.unsqueeze(1)
    shapes.check_broadcasts("map", map_, scores)
    return map_


def _grouped(map_: GroupMap, scores: Sequence[int], query: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The table is expanded, so that each head's gradient has a place of its own, and no two tasks add to one."""
    batch, heads, seqlen_q, seqlen_k = scores
    table = map_.table
    shapes.check_tensor("table", table)
    if table.dim() == 4 and not all(table.shape[axis] == 1 or table.shape[axis] == scores[axis] for axis in (0, 1)):
        raise ValueError(f"table is {list(table.shape)}, which does not broadcast to [{batch}, {heads}, Gq, Gk]")

    def groups(name: str, given: Tensor | slice | None, length: int, count: int) -> Tensor:
        if given is None:
            return query.new_zeros(1, length, dtype=torch.int32)
        given = labels.as_tensor(given, length, query.device)
        return labels.along(name, labels.within(name, given, 0, count), batch, length, query.device)

    queries = groups("the GroupMap's queries", map_.queries, seqlen_q, table.shape[-2])
    keys = groups("the GroupMap's keys", map_.keys, seqlen_k, table.shape[-1])
    table = table.to(query.device, torch.promote_types(query.dtype, torch.float32)).contiguous()
    return table.expand(batch, heads, -1, -1), queries[:, None, :, None], keys[:, None, None, :]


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
            check_name("counterfactual", entry, ALL_KINDS[1:])
            code, chosen, seed = ALL_KINDS.index(entry), [1] * heads, 0
        elif isinstance(entry, Counterfactual):
            code, chosen, seed = ALL_KINDS.index(entry.kind), head_flags(entry.heads, heads), entry.seed
            if isinstance(seed, Tensor) and seed.shape[0] != query.shape[0]:
                raise ValueError(f"seed holds {seed.shape[0]} values for a batch of {query.shape[0]}")
        else:
            raise TypeError(f"a counterfactual must be a name or an attnkern.Counterfactual, not {entry!r}")
        if taken is not None and (both := [head for head in range(heads) if taken[head] and chosen[head]]):
            raise ValueError(f"heads {both} have both a counterfactual and Compose(on='weights'); choose one")
        codes.append(code)
        flags += chosen
        seeds.append(seed)
    return codes, flags, seeds if any(code != FROZEN and TABLE[code].derangement for code in codes) else None
