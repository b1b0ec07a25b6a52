"""One tile of the weights, and of their gradients, rebuilt from the inputs and the rows' statistics."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.backends._triton._memory import Matrix, load, products
from attnkern.backends._triton._steps import (
    Head,
    Stats,
    compose,
    compose_backward,
    counterfactual,
    dropout,
    forbid,
    read_map,
    score,
)


class Tile(NamedTuple):
    allowed: tl.tensor
    scores: tl.tensor  # before the map
    e: tl.tensor  # the map; 0 at forbidden keys
    p: tl.tensor  # the softmax through which the weights depend on the scores
    weights: tl.tensor  # before any derangement, and before dropout


@triton.jit
def recompute(
    at: Head, held: tl.tensor, stats: Stats, chosen: tl.tensor, rows: tl.tensor, keys: tl.tensor, plan: tl.constexpr
) -> Tile:
    allowed = forbid(at, rows, keys, plan) & (rows < at.rows)
    scores = score(at, held, rows, keys, plan) if plan.softmax else tl.zeros(allowed.shape, tl.float32)
    e, composed = scores, scores
    if plan.on != "":
        e = tl.where(allowed, read_map(at, rows, keys, plan), 0.0)
    if plan.on == "scores":
        composed = compose(at, scores, e, plan)
    weights, p = counterfactual(composed, allowed, keys, stats, chosen, plan)
    if plan.on == "weights":
        weights = compose(at, weights, e, plan)
    return Tile(allowed, scores, e, p, weights)


@triton.jit
def weights_gradient(
    at: Head, tile: Tile, held: tl.tensor, grad: Matrix, rows: tl.tensor, targets: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """The gradient of a tile's weights, which land on the values `targets`."""
    if plan.value_width == 0:
        # A weight that is fixed at 0 passes nothing on, not even the infinity that a logarithm gives it.
        live = tile.allowed & ((tile.weights != 0) | at.composed) if plan.on == "weights" else tile.weights != 0
        d_weights = tl.where(live, load(grad, rows, targets, at.keys).to(tl.float32), 0.0)
    else:
        d_weights = products(held, grad, rows, at.value, targets, plan.value_width, plan.value_chunk, plan.precision)
    if plan.dropout:
        d_weights = dropout(at, d_weights * at.dropout_gain, rows, targets, plan)
    return d_weights


@triton.jit
def softmax_gradient(at: Head, tile: Tile, d_weights: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    d_p = d_weights
    if plan.on == "weights":
        d_p, _ = compose_backward(at, tile.p, tile.e, d_weights, plan)
    return d_p


@triton.jit
def differentiate(
    at: Head,
    tile: Tile,
    d_weights: tl.tensor,
    mean: tl.tensor,
    spread: tl.tensor,
    others: tl.tensor,
    plan: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The gradients of the scores and of the map.

    `mean` is the row's sum of `p * d_p`. In `keep_max_uniform`, `others` marks the keys that pool their weight, and
    `spread` is the gradient that each of them gets.
    """
    d_p = softmax_gradient(at, tile, d_weights, plan)
    if plan.kinds[0] == "keep_max_uniform":
        d_p = tl.where(others, spread, d_p)
    d_scores = tile.p * (d_p - mean)
    d_map = d_scores
    if plan.on == "scores":
        d_scores, d_map = compose_backward(at, tile.scores, tile.e, d_scores, plan)
    elif plan.on == "weights":
        _, d_map = compose_backward(at, tile.p, tile.e, d_weights, plan)
    return d_scores, tl.where(tile.allowed, d_map, 0.0)
