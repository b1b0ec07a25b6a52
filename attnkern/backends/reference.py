"""Attention in plain PyTorch: the definition that every kernel is tested against.

The kernels take the same steps under the same names: score, forbid, compose, softmax, counterfactual, dropout, mix.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnkern._core.call import KINDS, OPS, Call
from attnkern._core.hashing import derangement, kept


def attend(call: Call) -> list[Tensor]:
    """One output for each of `call.kinds`."""
    allowed = forbid(call)
    scores = torch.where(allowed, score(call), 0)
    if not call.on_weights:
        scores = compose(call, scores, allowed)
    weights = softmax(scores, allowed)
    if call.on_weights:
        weights = compose(call, weights, allowed)

    outputs = []
    for index in range(len(call.kinds)):
        one = call.only(index)
        changed = _on_heads(one.kind_heads, counterfactual(one, scores, weights, allowed), weights)
        outputs.append(mix(call, dropout(call, changed)))
    return outputs


def score(call: Call) -> Tensor:
    """`[B, H, T, S]`. From here until `mix`, the dtype is at least float32."""
    scores = (_widened(call.query) * call.scale) @ _per_query_head(call, _widened(call.key)).mT
    for term in (call.bias, call.mask):
        if term is not None and term.is_floating_point():
            scores = scores + term.to(scores.dtype)
    return scores


def forbid(call: Call) -> Tensor:
    """Bool `[B or 1, H or 1, T, S]`: the keys that stay allowed."""
    shape = (1, 1, call.query.shape[2], call.key.shape[2])
    allowed = torch.ones(shape, dtype=torch.bool, device=call.query.device).tril(call.diagonal)
    for term in (call.bias, call.mask):
        if term is not None:
            allowed = allowed & (~(_widened(term) <= call.mask_threshold) if term.is_floating_point() else term)
    return allowed


def compose(call: Call, x: Tensor, allowed: Tensor) -> Tensor:
    """Combine the map with `x`, the scores or the weights."""
    if call.map is None:
        return x
    e = _on_heads(call.compose_heads, torch.where(allowed, call.map.to(x.dtype), 0), x.new_zeros(()))
    match OPS[call.op]:
        case "add":
            composed = x + e
        case "multiply":
            composed = x * e
        case "average":
            composed = (x + e) / 2
        case "replace":
            composed = e
    return _on_heads(call.compose_heads, composed, x)


def softmax(scores: Tensor, allowed: Tensor) -> Tensor:
    """Over the allowed keys. A row with none, or with no score above -inf, gives zeros and zero gradients."""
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


def _on_heads(flags: Sequence[int], changed: Tensor, plain: Tensor) -> Tensor:
    if not any(flags):
        return plain
    chosen = torch.tensor(flags, dtype=torch.bool, device=plain.device)
    return torch.where(chosen[:, None, None], changed, plain)
