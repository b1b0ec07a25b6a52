"""Attention in plain PyTorch: the definition that every kernel is tested against.

The kernels take the same steps under the same names: score, forbid, compose, softmax, counterfactual, dropout, mix.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnkern._core.call import FROZEN, KINDS, OPS, UNLIMITED, Call, Partial
from attnkern._core.hashing import derangement, kept
from attnkern._core.stats import AttentionStats, Read


def attend(call: Call, partial: Partial | None = None) -> list[Tensor]:
    """One output for each of `call.kinds`."""
    sinks = None if partial is None else partial.sinks
    scores, allowed = final_scores(call)
    weights = softmax(scores, allowed, sinks)
    if call.on_weights:
        weights = compose(call, weights, allowed)

    outputs = []
    for index in range(len(call.kinds)):
        one = call.only(index)
        queries, keys = (None, None) if partial is None else (partial.queries[index], partial.keys[index])
        if one.kinds[0] == FROZEN:
            changed = weights.detach() if keys is None else torch.where(keys, weights.detach(), weights)
        elif keys is None and sinks is None:
            changed = counterfactual(one, scores, weights, allowed)
        else:  # on the flagged keys as if they were the whole row, and with the weight that they had
            flagged = allowed if keys is None else allowed & keys
            share = torch.where(flagged, weights, 0).sum(-1, keepdim=True)
            changed = share * counterfactual(one, scores, softmax(scores, flagged), flagged)
            changed = torch.where(flagged, changed, weights)
        if queries is not None:
            changed = torch.where(queries, changed, weights)
        outputs.append(mix(call, dropout(call, on_heads(one.kind_heads, changed, weights))))
    return outputs


def read(call: Call, partial: Partial | None, wanted: Read) -> AttentionStats:
    """Statistics of the softmax, and the output if there is a value."""
    sinks = None if partial is None else partial.sinks
    scores, allowed = final_scores(call)
    p = softmax(scores, allowed, sinks)
    keys = torch.arange(p.shape[-1], device=p.device)

    # A column in front stands for "no key": it is the top key of an empty row, and holds the sink afterwards.
    ranked = torch.nn.functional.pad(scores.masked_fill(~allowed, -torch.inf), (1, 0), value=-torch.inf)
    top_key = (ranked.argmax(-1, keepdim=True) - 1).masked_fill(ranked.isnan().any(-1, keepdim=True), -1)
    if sinks is not None:
        ranked = torch.cat([sinks.expand(*p.shape[:3], 1), ranked[..., 1:]], -1)
    empty = (ranked == -torch.inf).all(-1, keepdim=True)
    ranked = ranked.masked_fill(empty, 0)
    log_p = torch.where(p == 0, 0, ranked.log_softmax(-1)[..., 1:])

    weighted = p if wanted.key_weights is None else p * wanted.key_weights
    mass = pooled = top_keys = top_weights = None
    if wanted.groups is not None:
        mass = weighted @ one_hot(wanted.groups.mT, wanted.num_groups or wanted.pooled_columns, p.dtype)
        if wanted.row_groups is not None:
            members, unknown = one_hot(wanted.row_groups, wanted.pooled_rows, p.dtype).mT, mass.isnan()
            pooled = (members @ mass.masked_fill(unknown, 0)).masked_fill(members @ unknown.to(p.dtype) > 0, torch.nan)
    if wanted.top_k:
        ranks = scores if wanted.key_weights is None else scores + wanted.key_weights.log()
        top_keys, top_weights = top(ranks.detach().masked_fill(~allowed, -torch.inf), weighted.detach(), wanted.top_k)
    return AttentionStats(
        lse=ranked.logsumexp(-1, keepdim=True).masked_fill(empty, -torch.inf).squeeze(-1),
        entropy=(p * -log_p).sum(-1),
        top_key=top_key.squeeze(-1),
        top_weight=(p * (keys == top_key)).sum(-1),
        mass=mass,
        weight_at=None if wanted.at is None else (p * (keys == wanted.at)).sum(-1),
        received=p.detach().sum(-2),
        output=None if call.value is None else attend(call, partial)[0],
        top_keys=top_keys,
        top_weights=top_weights,
        pooled=pooled,
    )


def one_hot(labels: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    return (labels == torch.arange(count, device=labels.device)).to(dtype)


def top(ranks: Tensor, weights: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` keys of highest rank above -inf, the lowest index first on a tie, and their weights."""
    unknown = weights.isnan().any(-1, keepdim=True)
    ranks, keys = torch.nn.functional.pad(ranks, (0, k), value=-torch.inf).sort(dim=-1, descending=True, stable=True)
    ranks, keys = ranks[..., :k], keys[..., :k]
    weights = torch.nn.functional.pad(weights, (0, k)).gather(-1, keys)
    falling = weights.cummin(-1).values  # rounding may order two weights otherwise than their ranks
    return keys.masked_fill(unknown | (ranks == -torch.inf), -1), falling.masked_fill(unknown, torch.nan)


def final_scores(call: Call) -> tuple[Tensor, Tensor]:
    """The scores that the softmax takes, and which keys are allowed."""
    allowed = forbid(call)
    scores = torch.where(allowed, score(call), 0)
    return scores if call.on_weights else compose(call, scores, allowed), allowed


def score(call: Call) -> Tensor:
    """`[B, H, T, S]`. From here until `mix`, the dtype is at least float32."""
    scores = (_widened(call.query) * call.scale) @ _per_query_head(call, _widened(call.key)).mT
    if call.softcap:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    for term in (call.bias, call.mask):
        if term is not None and term.is_floating_point():
            scores = scores + term.to(scores.dtype)
    return scores


def forbid(call: Call) -> Tensor:
    """Bool `[B or 1, H or 1, T, S]`: the keys that stay allowed."""
    shape = (1, 1, call.query.shape[2], call.key.shape[2])
    allowed = torch.ones(shape, dtype=torch.bool, device=call.query.device).tril(call.diagonal)
    if call.left != UNLIMITED:
        allowed = allowed.triu(call.lower_diagonal)
    if call.first_keys is not None:
        allowed = allowed & (torch.arange(shape[3], device=allowed.device) >= call.first_keys)
    for term in (call.bias, call.mask, call.key_mask):
        if term is not None:
            allowed = allowed & (~(_widened(term) <= call.mask_threshold) if term.is_floating_point() else term)
    return allowed


def compose(call: Call, x: Tensor, allowed: Tensor) -> Tensor:
    """Combine the map with `x`, the scores or the weights."""
    if call.map is None:
        return x
    e = call.map.to(x.dtype)
    if call.query_groups is not None and call.key_groups is not None:
        e = e.gather(2, call.query_groups.long().expand(*x.shape[:3], e.shape[3]))
        e = e.gather(3, call.key_groups.long().expand_as(x))
    e = on_heads(call.compose_heads, torch.where(allowed, e, 0), x.new_zeros(()))
    return on_heads(call.compose_heads, combine(call.op, x, e), x)


def combine(op: int, x: Tensor, e: Tensor) -> Tensor:
    match OPS[op]:
        case "add":
            return x + e
        case "multiply":
            return x * e
        case "average":
            return (x + e) / 2
    return e


def softmax(scores: Tensor, allowed: Tensor, sinks: Tensor | None = None) -> Tensor:
    """Over the allowed keys and the sink. A row with no score above -inf gives zeros and zero gradients."""
    if sinks is not None:
        logits = torch.cat([scores.masked_fill(~allowed, -torch.inf), sinks.expand(*scores.shape[:3], 1)], -1)
        return softmax(logits, logits.new_ones((), dtype=torch.bool))[..., :-1]
    allowed = allowed & (scores != -torch.inf)
    filler = torch.where(allowed.any(-1, keepdim=True), -torch.inf, 0)
    return torch.where(allowed, torch.where(allowed, scores, filler).softmax(-1), 0)


def counterfactual(call: Call, scores: Tensor, p: Tensor, allowed: Tensor) -> Tensor:
    """The weights that stand in for `p`, in a call with one kind."""
    kind = KINDS[call.kinds[0]]
    if kind == "plain" or p.numel() == 0:
        return p
    n = allowed.sum(-1, keepdim=True).to(p.dtype)
    keys = torch.arange(p.shape[-1], device=p.device)
    ranked = scores.masked_fill(~allowed, -torch.inf)
    top = (keys == ranked.argmax(-1, keepdim=True)) & (ranked != -torch.inf)
    unknown = allowed & ranked.isnan().any(-1, keepdim=True)  # a NaN among the scores hides the top key
    match kind:
        case "random_permute":
            assert call.permute_seeds is not None
            return p.gather(-1, derangement(call.permute_seeds[0], allowed).expand_as(p))
        case "uniform":
            return allowed / n.clamp(min=1)
        case "zero_out_max":
            return softmax(scores, allowed & ~top).masked_fill(unknown, torch.nan)
        case "zero_out":
            return torch.zeros_like(p)
        case "last_state":
            return (allowed & (allowed.cumsum(-1) == allowed.sum(-1, keepdim=True))).to(p.dtype)
        case "only_max":
            return top.to(p.dtype).masked_fill(unknown, torch.nan)
        case "keep_max_uniform":
            rest = p.masked_fill(top, 0).sum(-1, keepdim=True)  # 1 - p[m], without the cancellation
            return torch.where(top, p, allowed * rest / (n - 1).clamp(min=1))
    raise AssertionError(kind)


def dropout(call: Call, weights: Tensor) -> Tensor:
    if call.dropout_seeds is None:
        return weights
    _, heads, rows, keys = weights.shape
    return weights * kept(call.dropout_seeds, heads, rows, keys, call.dropout_p) * call.dropout_gain


def mix(call: Call, weights: Tensor) -> Tensor:
    weights = weights.to(call.query.dtype)
    return weights if call.value is None else weights @ _per_query_head(call, call.value)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _per_query_head(call: Call, x: Tensor) -> Tensor:
    heads = call.query.shape[1]
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)


def on_heads(flags: Sequence[int], changed: Tensor, plain: Tensor) -> Tensor:
    if not any(flags):
        return plain
    chosen = torch.tensor(flags, dtype=torch.bool, device=plain.device)
    return torch.where(chosen[:, None, None], changed, plain)
