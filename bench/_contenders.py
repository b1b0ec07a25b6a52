"""Each mode as attnkern and as its peers compute it. What a peer could prepare once, it does, outside the timing."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import attnkern
from attnkern._core.call import KINDS, OPS
from attnkern._core.hashing import derangement
from bench._work import Inputs

Run = Callable[[], Sequence[Tensor]]

SEVEN = KINDS[1:8]  # the kinds that have an eager form here
# An operator alone acts on the scores. "seven" is counterfactuals() with every kind.
MODES = ("plain", *OPS, *(f"{op}-weights" for op in OPS), *SEVEN, "seven")
HALF = slice(0, None, 2)

_OPERATORS = {"add": torch.add, "multiply": torch.mul, "average": lambda x, e: (x + e) / 2, "replace": lambda x, e: e}


def ours(mode: str, half: bool, x: Inputs, backend: str = "auto") -> Run:
    heads = HALF if half else None
    arguments = (*x.leaves, x.allowed)
    if mode == "seven":
        kinds = [attnkern.Counterfactual(kind, heads) for kind in SEVEN]
        return lambda: attnkern.counterfactuals(*arguments, kinds=kinds, scale=x.scale, backend=backend)
    op, _, on = mode.partition("-")
    compose = attnkern.Compose(x.map, op, heads, on or "scores") if op in OPS else None
    change = attnkern.Counterfactual(mode, heads) if mode in SEVEN else None
    return lambda: [
        attnkern.attention(*arguments, scale=x.scale, compose=compose, counterfactual=change, backend=backend)
    ]


def sdpa(x: Inputs) -> Run:
    return lambda: [scaled_dot_product_attention(*x.leaves, x.allowed, scale=x.scale)]


def sdpa_with_bias(half: bool, x: Inputs) -> Run:
    bias = x.map * (torch.arange(x.query.shape[1], device=x.map.device) % 2 == 0)[:, None, None] if half else x.map
    bias = bias if x.allowed is None else bias.masked_fill(~x.allowed, -torch.inf)
    return lambda: [scaled_dot_product_attention(*x.leaves, bias, scale=x.scale)]


def flex(mode: str, half: bool, x: Inputs) -> Run:
    """For the operators on the scores, which is all that a score_mod can express."""
    batch, _, rows, keys = x.map.shape
    maps, operator = x.map[:, 0], _OPERATORS[mode]

    def score_mod(score: Tensor, b: Tensor, h: Tensor, t: Tensor, s: Tensor) -> Tensor:
        changed = operator(score, maps[b, t, s].float())
        return torch.where(h % 2 == 0, changed, score) if half else changed

    blocks = None
    if x.allowed is not None:
        lengths = x.allowed.sum((1, 2, 3))
        blocks = create_block_mask(lambda b, h, t, s: s < lengths[b], batch, None, rows, keys, device=maps.device)
    compiled = torch.compile(flex_attention, fullgraph=True, dynamic=False)
    return lambda: [compiled(*x.leaves, score_mod, blocks, x.scale)]


def eager(mode: str, half: bool, x: Inputs, compiled: bool = False) -> Run:
    """Builds the weights and multiplies the values by them, as a model's forked source does."""
    keys, device = x.key.shape[2], x.key.device
    allowed = torch.ones(1, 1, 1, keys, dtype=torch.bool, device=device) if x.allowed is None else x.allowed
    source = derangement(torch.zeros(len(allowed), dtype=torch.int64, device=device), allowed)
    shift = (
        None if x.allowed is None else torch.zeros_like(allowed, dtype=x.key.dtype).masked_fill(~allowed, -torch.inf)
    )
    attend = partial(_attend, e=x.map, shift=shift, ones=allowed.to(x.key.dtype), source=source, scale=x.scale)
    modes = SEVEN if mode == "seven" else (mode,)

    def run(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        if not half:
            return attend(modes, query, key, value)
        (plain,) = attend(("plain",), query[:, 1::2], key[:, 1::2], value[:, 1::2])
        changed = attend(modes, query[:, HALF], key[:, HALF], value[:, HALF])
        return [torch.stack([output, plain], 2).flatten(1, 2) for output in changed]

    return partial(torch.compile(run, fullgraph=True, dynamic=False) if compiled else run, *x.leaves)


def _attend(
    modes: Sequence[str], query: Tensor, key: Tensor, value: Tensor, *,
    e: Tensor, shift: Tensor | None, ones: Tensor, source: Tensor, scale: float,
) -> list[Tensor]:  # fmt: skip
    """`shift` is -inf at padding, and `ones` is 0 there. Whatever the modes share is computed once, or not at all."""
    wanted, shape = set(modes), (*query.shape[:3], key.shape[2])
    if wanted - {"uniform", "zero_out", "last_state", "replace-weights"}:
        scores = e if modes[0] == "replace" else (query * scale) @ key.mT
        if modes[0] in OPS:
            scores = _OPERATORS[modes[0]](scores, e)
        if shift is not None:
            scores = scores + shift
        if wanted - {"zero_out_max", "only_max"}:
            p = scores.softmax(-1)
    if wanted & {"zero_out_max", "only_max", "keep_max_uniform"}:
        top = scores.detach().max(-1, keepdim=True).indices

    outputs = []
    for mode in modes:
        if mode == "plain" or mode in OPS:
            weights = p
        elif mode.endswith("-weights"):
            weights = e if mode == "replace-weights" else _OPERATORS[mode.split("-")[0]](p, e)
            weights = weights if shift is None else weights * ones
        elif mode == "random_permute":
            weights = p.gather(-1, source.expand(shape))
        elif mode == "uniform":
            weights = ones / ones.sum(-1, keepdim=True, dtype=torch.float32).to(ones.dtype)
        elif mode == "zero_out_max":
            weights = scores.scatter(-1, top, -torch.inf).softmax(-1)
        elif mode == "zero_out":
            weights = torch.zeros_like(ones)
        elif mode == "last_state":
            weights = torch.zeros_like(ones).scatter(-1, ones.long().sum(-1, keepdim=True) - 1, 1)
        elif mode == "only_max":
            weights = torch.zeros_like(scores).scatter_(-1, top, 1)
        else:
            peak = p.gather(-1, top)
            weights = ((1 - peak) / (ones.sum(-1, keepdim=True) - 1) * ones).scatter_(-1, top, peak)
        outputs.append(weights.expand(shape) @ value)
    return outputs
