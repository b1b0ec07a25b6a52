"""The steps of the reference on one tile, under its names: score, forbid, compose, softmax, counterfactual, dropout.

`rows` and `keys` are 2-D indices that broadcast to the tile, either way round. The last step, mix, is in `_memory`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.backends._call import FORBIDDEN
from attnkern.backends._triton._arguments import Inputs, includes, reveal
from attnkern.backends._triton._hash import absorb, seeded
from attnkern.backends._triton._memory import Matrix, load_field, load_term, locate, products, store_field

NEG_INF = tl.constexpr(float("-inf"))
_FORBIDDEN = tl.constexpr(FORBIDDEN)
_LOG2_E = tl.constexpr(1.4426950408889634)


class Head(NamedTuple):
    """One query head of one sentence."""

    query: Matrix
    key: Matrix
    value: Matrix
    mask: Matrix
    bias: Matrix
    map: Matrix
    rows: tl.tensor  # where the launch's rows end
    keys: tl.tensor
    diagonal: tl.tensor
    scale: tl.tensor
    composed: tl.tensor  # whether the map applies to this head
    dropout_state: tl.tensor
    dropout_threshold: tl.tensor
    dropout_gain: tl.tensor


class Stats(NamedTuple):
    """What a row's weights can be rebuilt from. The softmax is `exp(score - peak) * unit`."""

    peak: tl.tensor
    unit: tl.tensor  # also the weight of `key`, in the kinds that give it one
    key: tl.tensor  # the top or the last key, or -1. Backward reads it here, so it cannot disagree with forward.
    flat: tl.tensor  # the weight of each other allowed key, in the kinds that give them all the same


@triton.jit
def open_head(x: Inputs, batch: tl.tensor, head: tl.tensor) -> Head:
    rows, keys, key_head = reveal(x.end_row), reveal(x.keys) * x.key_unit, head // x.group
    state = 0
    if x.dropout_seeds is not None:
        state = absorb(seeded(tl.load(x.dropout_seeds + batch)), head)
    return Head(
        locate(x.query, batch, head, rows),
        locate(x.key, batch, key_head, keys),
        locate(x.value, batch, key_head, keys),
        locate(x.mask, batch, head, rows),
        locate(x.bias, batch, head, rows),
        locate(x.map, batch, head, rows),
        rows,
        keys,
        reveal(x.diagonal),
        x.scale,
        includes(x.compose_heads, head),
        state,
        reveal(x.dropout_threshold),
        x.dropout_gain,
    )


@triton.jit
def end_of_keys(at: Head, end_row: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """No row before `end_row` may see this key or a later one."""
    return tl.minimum(at.keys, end_row + at.diagonal) if plan.causal else at.keys


@triton.jit
def score(at: Head, held: tl.tensor, rows: tl.tensor, keys: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    scores = products(held, at.query, rows, at.key, keys, plan.width, plan.key_chunk, plan.precision) * at.scale
    if plan.bias != "":
        scores += load_term(at.bias, rows, keys, keys < at.keys, plan.bias).to(tl.float32)
    if plan.mask != "" and at.mask.data.dtype.element_ty.is_floating():
        scores += load_term(at.mask, rows, keys, keys < at.keys, plan.mask).to(tl.float32)
    return scores


@triton.jit
def forbid(at: Head, rows: tl.tensor, keys: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """The keys that stay allowed. The compiler merges these loads with those of `score`."""
    allowed = keys < at.keys
    if plan.causal:
        allowed = allowed & (keys <= rows + at.diagonal)
    if plan.bias != "":
        allowed = allowed & _permits(load_term(at.bias, rows, keys, keys < at.keys, plan.bias))
    if plan.mask != "":
        allowed = allowed & _permits(load_term(at.mask, rows, keys, keys < at.keys, plan.mask))
    return allowed


@triton.jit
def _permits(term: tl.tensor) -> tl.tensor:
    if not term.dtype.is_floating():
        permitted = term != 0
    elif term.dtype.is_fp64():
        permitted = ~(term <= _FORBIDDEN)
    else:
        permitted = ~(term.to(tl.float32) <= _FORBIDDEN)
    return permitted


@triton.jit
def read_map(at: Head, rows: tl.tensor, keys: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """At a forbidden key it may hold anything, NaN included."""
    return load_term(at.map, rows, keys, (keys < at.keys) & at.composed, plan.map).to(tl.float32)


@triton.jit
def compose(at: Head, x: tl.tensor, e: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """Combine the map `e` with `x`, the scores or the weights."""
    if plan.op == "add":
        composed = x + e
    elif plan.op == "multiply":
        composed = x * e
    elif plan.op == "average":
        composed = (x + e) * 0.5
    else:
        composed = e
    return tl.where(at.composed, composed, x)


@triton.jit
def compose_backward(
    at: Head, x: tl.tensor, e: tl.tensor, grad: tl.tensor, plan: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The gradients of `x` and `e`."""
    if plan.op == "add":
        d_x, d_e = grad, grad
    elif plan.op == "multiply":
        d_x, d_e = grad * e, grad * x
    elif plan.op == "average":
        d_x, d_e = grad * 0.5, grad * 0.5
    else:
        d_x, d_e = tl.zeros_like(grad), grad
    return tl.where(at.composed, d_x, grad), tl.where(at.composed, d_e, 0.0)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * _LOG2_E)


@triton.jit
def softmax(scores: tl.tensor, allowed: tl.tensor, stats: Stats) -> tl.tensor:
    return exp(tl.where(allowed, scores, NEG_INF) - stats.peak) * stats.unit


@triton.jit
def counterfactual(
    scores: tl.tensor, allowed: tl.tensor, keys: tl.tensor, stats: Stats, chosen: tl.tensor, plan: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The weights, then the softmax through which they depend on the scores. `random_permute` is left to `move`."""
    kind: tl.constexpr = plan.kinds[0]
    if not plan.softmax:
        p = tl.zeros_like(scores)
    elif kind == "zero_out_max":
        p = softmax(scores, allowed & (keys != stats.key), stats)
    elif kind == "plain" or kind == "random_permute" or kind == "keep_max_uniform":
        p = softmax(scores, allowed, stats)
    else:
        p = softmax(scores, allowed & ~chosen, stats)
    weights = p
    if kind != "plain" and kind != "random_permute" and kind != "zero_out_max":
        weights = tl.where(allowed & chosen, tl.where(keys == stats.key, stats.unit, stats.flat), p)
    return weights, p


@triton.jit
def move(at: Head, table: Matrix, chosen: tl.tensor, rows: tl.tensor, keys: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """Where a derangement sends `keys`. Its table holds distances, so what is not read stays in place."""
    if plan.moves != "":
        keys = keys + load_term(table, rows, keys, (keys < at.keys) & chosen, plan.moves)
    return keys


@triton.jit
def dropout(at: Head, weights: tl.tensor, rows: tl.tensor, keys: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """Without the gain, which callers apply to their sums."""
    if plan.dropout:
        bits = absorb(absorb(at.dropout_state, rows), keys)
        weights = tl.where((bits >> 8).to(tl.int32) >= at.dropout_threshold, weights, 0.0)
    return weights


@triton.jit
def store_stats(x: Matrix, rows: tl.tensor, stats: Stats) -> None:
    store_field(x, rows, 0, stats.peak)
    store_field(x, rows, 1, stats.unit)
    store_field(x, rows, 2, (stats.key + 1).to(tl.float32, bitcast=True))  # the bits of -1 would be a NaN
    store_field(x, rows, 3, stats.flat)


@triton.jit
def load_stats(x: Matrix, rows: tl.tensor) -> Stats:
    key = load_field(x, rows, 2).to(tl.int32, bitcast=True) - 1
    return Stats(load_field(x, rows, 0), load_field(x, rows, 1), key, load_field(x, rows, 3))
