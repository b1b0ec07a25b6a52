"""One tile of the weights, and of their gradients, rebuilt from the inputs and the rows' statistics."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.backends._triton._head import Head
from attnkern.backends._triton._stats import Stats
from attnkern.backends._triton._steps import (
    Scores,
    compose,
    compose_backward,
    counterfactual,
    forbid,
    read_map,
    score,
    score_backward,
)
from attnkern.backends._triton._terms import Block


class Tile(NamedTuple):
    allowed: tl.tensor
    scores: Scores
    e: tl.tensor  # the map; 0 at forbidden keys
    p: tl.tensor  # the softmax through which the weights depend on the scores
    weights: tl.tensor  # before any derangement, and before dropout


@triton.jit
def recompute(
    at: Head, held: tl.tensor, stats: Stats, chosen: tl.tensor, block: Block, interior: tl.constexpr, spec: tl.constexpr
) -> Tile:
    exists = tl.full(block.rows.shape, 1, tl.int1) if interior else block.rows < at.end_row
    allowed = forbid(at, block, interior, spec) & exists
    e = tl.where(allowed, read_map(at, block, interior, spec), 0.0)
    scores = Scores(tl.zeros_like(e), tl.zeros_like(e), tl.zeros_like(e))
    if spec.softmax:
        scores = score(at, held, block, e, interior, spec)
    weights, p = counterfactual(at, scores.composed, allowed, block, stats, chosen, spec)
    if spec.on == "weights":
        weights = compose(at, weights, e, spec)
    return Tile(allowed, scores, e, p, weights)


@triton.jit
def softmax_gradient(at: Head, tile: Tile, d_weights: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    d_p = d_weights
    if spec.on == "weights":
        d_p, _ = compose_backward(at, tile.p, tile.e, d_weights, spec)
    return d_p


@triton.jit
def differentiate(
    at: Head,
    tile: Tile,
    d_weights: tl.tensor,
    delta: tl.tensor,
    pooled: tl.tensor,
    others: tl.tensor,
    spec: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The gradients of `scale · q·k`, of the bias or mask, and of the map.

    `delta` is the row's sum of `p * d_p`. In a kind that levels its softmax, `others` marks the keys that pool their
    weight, and `pooled` is the gradient that each of them gets.
    """
    d_p = softmax_gradient(at, tile, d_weights, spec)
    if spec.levels and spec.kind_gradient:
        d_p = tl.where(others, pooled, d_p)
    d_products, d_bias, d_map = score_backward(at, tile.scores, tile.e, tile.p * (d_p - delta), spec)
    if spec.on == "weights":
        _, d_map = compose_backward(at, tile.p, tile.e, d_weights, spec)
    return d_products, d_bias, tl.where(tile.allowed, d_map, 0.0)
