"""The steps of the reference on one tile, under its names: score, forbid, compose, softmax, counterfactual, dropout.

The last step, mix, is in `_memory`. Whatever changes a score belongs in `score`, with its derivative in
`score_backward`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.backends._triton._groups import look_up
from attnkern.backends._triton._hash import absorb
from attnkern.backends._triton._head import Head
from attnkern.backends._triton._labels import load_line
from attnkern.backends._triton._memory import Matrix, products
from attnkern.backends._triton._softcap import softcap, softcap_backward
from attnkern.backends._triton._stats import Stats
from attnkern.backends._triton._terms import Block, is_key, load_term

NEG_INF = tl.constexpr(float("-inf"))
LN_2 = tl.constexpr(0.6931471805599453)
_LOG2_E = tl.constexpr(1.4426950408889634)


class Scores(NamedTuple):
    """With `spec.late_scale` these lack the factor `scale`, which `exp` then applies at no cost."""

    composed: tl.tensor  # what the softmax takes; anything at forbidden keys
    before_map: tl.tensor
    capped: tl.tensor  # under a cap, the hyperbolic tangent


@triton.jit
def score(at: Head, held: tl.tensor, block: Block, e: tl.tensor, interior: tl.constexpr, spec: tl.constexpr) -> Scores:
    """`q·k`, and all that changes it: the scale, the cap, the bias, a float mask and the map `e`."""
    x = products(
        held, at.query, block.rows, at.key, block.keys, spec.head_dim, spec.key_chunk, interior, spec.precision
    )
    if spec.softcap != "":
        x = softcap(x, at.edits.cap_gain, spec.softcap == "exact")
    capped = x
    if spec.bias != "":
        x = tl.fma(x, at.scale, _read(at, at.bias, block, spec.bias, interior).to(tl.float32))
    if spec.float_mask:
        mask = _read(at, at.mask, block, spec.mask, interior).to(tl.float32)
        x = tl.fma(x, at.scale, mask) if spec.bias == "" else x + mask
    if spec.bias == "" and not spec.float_mask and not spec.late_scale:
        x *= at.scale
    return Scores(compose(at, x, e, spec) if spec.on == "scores" else x, x, capped)


@triton.jit
def score_backward(
    at: Head, scores: Scores, e: tl.tensor, grad: tl.tensor, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The gradients of `scale · q·k`, of the bias or mask, and of a map on the scores."""
    d_map = grad
    if spec.on == "scores":
        before_map = scores.before_map * at.scale if spec.late_scale else scores.before_map
        grad, d_map = compose_backward(at, before_map, e, grad, spec)
    return grad if spec.softcap == "" else softcap_backward(scores.capped, grad), grad, d_map


@triton.jit
def forbid(at: Head, block: Block, interior: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """The keys that stay allowed. The compiler merges these loads with those of `score`.

    On an interior tile, `_ranges` has seen to the lengths, both ends of each row, and a mask that the rows share.
    """
    if interior:
        allowed = tl.full(block.keys.shape, 1, tl.int1)
    else:
        allowed = block.keys < at.seqlen_k
        if spec.causal:
            allowed = allowed & (block.keys <= block.rows + at.diagonal)
        if spec.window:
            allowed = allowed & (block.keys >= block.rows + at.edits.lower_diagonal)
        if spec.first_keys:
            allowed = allowed & (block.keys >= load_line(at.edits.first_keys, block.rows, at.end_row))
    if spec.key_mask:  # flags are usually scattered, so they are tested in the interior too
        allowed = allowed & (load_line(at.edits.key_mask, block.keys, at.seqlen_k, interior) != 0)
    if spec.bias != "":
        allowed = allowed & permits(at, _read(at, at.bias, block, spec.bias, interior))
    if spec.mask != "" and not (interior and spec.mask == "shared"):
        allowed = allowed & permits(at, _read(at, at.mask, block, spec.mask, interior))
    return allowed


@triton.jit
def permits(at: Head, term: tl.tensor) -> tl.tensor:
    if not term.dtype.is_floating():
        permitted = term != 0
    elif term.dtype.is_fp64():
        permitted = ~(term <= at.mask_threshold)
    else:
        permitted = ~(term.to(tl.float32) <= at.mask_threshold)
    return permitted


@triton.jit
def _read(at: Head, x: Matrix, block: Block, reach: tl.constexpr, interior: tl.constexpr) -> tl.tensor:
    return load_term(x, block, at.seqlen_k, tl.full([], 1, tl.int1), reach, interior)


@triton.jit
def read_map(at: Head, block: Block, interior: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """At a forbidden key it may hold anything, NaN included. Without a map this gives a placeholder."""
    if spec.map == "":
        e = tl.zeros([1, 1], tl.float32)
    elif spec.table:
        e = look_up(at, block, interior, spec)
    else:
        e = load_term(at.map, block, at.seqlen_k, at.composed, spec.map, interior).to(tl.float32)
    return e


@triton.jit
def compose(at: Head, x: tl.tensor, e: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Combine the map `e` with `x`, the scores or the weights."""
    if spec.op == "add":
        composed = x + e
    elif spec.op == "multiply":
        composed = x * e
    elif spec.op == "average":
        composed = (x + e) * 0.5
    else:
        composed = e
    return tl.where(at.composed, composed, x)


@triton.jit
def compose_backward(
    at: Head, x: tl.tensor, e: tl.tensor, grad: tl.tensor, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The gradients of `x` and `e`."""
    if spec.op == "add":
        d_x, d_e = grad, grad
    elif spec.op == "multiply":
        d_x, d_e = grad * e, grad * x
    elif spec.op == "average":
        d_x, d_e = grad * 0.5, grad * 0.5
    else:
        d_x, d_e = tl.zeros_like(grad), grad
    return tl.where(at.composed, d_x, grad), tl.where(at.composed, d_e, 0.0)


@triton.jit
def _to_base_2(at: Head, spec: tl.constexpr) -> tl.tensor:
    return at.scale * _LOG2_E if spec.late_scale else tl.full([], _LOG2_E, tl.float32)


@triton.jit
def log2_ratio(at: Head, difference: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The logarithm to base 2 of `exp` of the same. Adding 0 costs nothing, and turns -0 into +0."""
    return tl.fma(difference, _to_base_2(at, spec), 0.0)


@triton.jit
def log2_softmax(at: Head, scores: tl.tensor, stats: Stats, spec: tl.constexpr) -> tl.tensor:
    return tl.fma(scores - stats.row_max, _to_base_2(at, spec), stats.log_inverse)


@triton.jit
def exp(at: Head, difference: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Of a difference of two scores. Subtracting first costs an instruction, and is exact however large they are."""
    return tl.exp2(difference * _to_base_2(at, spec))


@triton.jit
def softmax(at: Head, scores: tl.tensor, allowed: tl.tensor, stats: Stats, spec: tl.constexpr) -> tl.tensor:
    if at.query.data.dtype.element_ty == tl.float32:
        p = exp(at, scores - stats.row_max, spec) * stats.inverse_sum
    else:  # one instruction fewer, for a rounding error that only float32 would show
        p = tl.exp2(log2_softmax(at, scores, stats, spec))
    return tl.where(allowed, p, 0.0)


@triton.jit
def counterfactual(
    at: Head,
    scores: tl.tensor,
    allowed: tl.tensor,
    block: Block,
    stats: Stats,
    chosen: tl.tensor,
    spec: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights, then the softmax through which they depend on the scores. A derangement is left to `move`."""
    if not spec.softmax:
        p = tl.zeros_like(scores)
    elif not spec.kind_gradient:
        p = softmax(at, scores, allowed & ~chosen, stats, spec)
    elif spec.drops_top:
        p = softmax(at, scores, allowed & ~is_key(block, stats.key), stats, spec)
    else:
        p = softmax(at, scores, allowed, stats, spec)
    weights = p
    if spec.levels:
        weights = tl.where(allowed & chosen, tl.where(is_key(block, stats.key), stats.inverse_sum, stats.level), p)
    return weights, p


@triton.jit
def move(at: Head, table: Matrix, chosen: tl.tensor, rows: tl.tensor, keys: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Where a derangement sends `keys`. Its table holds distances, so what is not read stays in place."""
    if spec.moves != "":
        keys = keys + load_term(table, Block(rows, keys, None), at.seqlen_k, chosen, spec.moves, False)
    return keys


@triton.jit
def dropout(at: Head, weights: tl.tensor, rows: tl.tensor, keys: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Without the gain, which callers apply to their sums."""
    if spec.dropout:
        bits = absorb(absorb(at.dropout_state, rows), keys)
        weights = tl.where((bits >> 8).to(tl.int32) >= at.dropout_threshold, weights, 0.0)
    return weights
