"""The loops of the forward pass over the keys, for one tile of query rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.backends._triton._memory import Matrix, hold, load, mix
from attnkern.backends._triton._steps import NEG_INF, Head, compose, dropout, exp, forbid, move, read_map, score


class Scan(NamedTuple):
    """An online softmax at its end. The sums are not yet normalised."""

    peak: tl.tensor  # the largest score and the sum of exp(score - peak); with `needs.top`, of all keys but the top
    total: tl.tensor
    top: tl.tensor  # with `needs.top`: the top key, or -1, and its score
    top_score: tl.tensor
    mixed: tl.tensor  # the weighted values; with `needs.rest`, of all keys but the top, and relative to `peak`
    moved: tl.tensor  # the same under the derangement


@triton.jit
def finite(peak: tl.tensor) -> tl.tensor:
    """What to subtract from a row's scores, even while it has none."""
    return tl.where(peak == NEG_INF, 0.0, peak)


@triton.jit
def scan(
    at: Head,
    table: Matrix,
    permuted: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    end: tl.tensor,
    plan: tl.constexpr,
    needs: tl.constexpr,
) -> Scan:
    """The one pass over the scores, which all kinds share.

    The top key is held out of the sums and joins them only when a better one deposes it. Subtracting it afterwards
    would leave noise in a row where it leads by far.
    """
    down = rows[:, None]
    query = hold(at.query, down, plan.width, plan.key_chunk)
    peak, total = tl.full([plan.rows], NEG_INF, tl.float32), tl.zeros([plan.rows], tl.float32)
    top, top_score = tl.full([plan.rows], -1, tl.int32), peak
    mixed = tl.zeros([plan.rows, plan.value_chunk], tl.float32)
    moved = mixed

    for start in range(0, end, plan.keys):
        keys = start + tl.arange(0, plan.keys)[None, :]
        scores = score(at, query, down, keys, plan)
        allowed = forbid(at, down, keys, plan)
        if plan.on == "scores":
            scores = compose(at, scores, read_map(at, down, keys, plan), plan)
        scores = tl.where(allowed, scores, NEG_INF)

        old_peak, old_top_score = peak, top_score
        if needs.top:
            best, place = tl.max(scores, 1, return_indices=True, return_indices_tie_break_left=True)
            wins = best > top_score
            deposed, deposed_score = tl.where(wins, top, -1), tl.where(wins, top_score, NEG_INF)
            top, top_score = tl.where(wins, start + place, top), tl.where(wins, best, top_score)
            scores = tl.where(keys == top[:, None], NEG_INF, scores)
            peak = tl.maximum(peak, deposed_score)
        peak = tl.maximum(peak, tl.max(scores, 1))
        base = finite(peak)
        p, fade = exp(scores - base[:, None]), exp(old_peak - base)
        total = total * fade + tl.sum(p, 1)

        if needs.top:
            deposed_p = exp(deposed_score - base)
            total += deposed_p
            if needs.rest:
                mixed = mixed * fade[:, None] + deposed_p[:, None] * value_of(at, rows, deposed, columns, plan)
                mixed = _mix_softmax(at, mixed, p, allowed, down, keys, columns, plan)
            # From here on, the softmax of all the keys.
            base = finite(top_score)
            p, fade = tl.where(keys == top[:, None], 1.0, p * exp(peak - base)[:, None]), exp(old_top_score - base)
        if needs.plain and not needs.rest:
            mixed = _mix_softmax(at, mixed * fade[:, None], p, allowed, down, keys, columns, plan)
        if needs.moved:
            targets = move(at, table, permuted, down, keys, plan)
            moved = _mix_values(at, moved * fade[:, None], p, down, targets, columns, plan)
    return Scan(peak, total, top, top_score, mixed, moved)


@triton.jit
def _mix_values(
    at: Head,
    total: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    columns: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:
    weights = dropout(at, weights, rows, keys, plan)
    return mix(total, weights, at.value, keys, columns, plan.value_width, plan.precision, again=False)


@triton.jit
def _mix_softmax(
    at: Head,
    total: tl.tensor,
    p: tl.tensor,
    allowed: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    columns: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:
    """Of the operators on weights, only `multiply` commutes with normalising. The rest wait for `compose_output`."""
    if plan.on == "weights" and plan.op == "multiply":
        p = compose(at, p, tl.where(allowed, read_map(at, rows, keys, plan), 0.0), plan)
    return _mix_values(at, total, p, rows, keys, columns, plan)


@triton.jit
def value_of(at: Head, rows: tl.tensor, key: tl.tensor, columns: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """What a weight of 1 on each row's `key` adds to its output. Zeros where `key` is -1."""
    down, key = rows[:, None], tl.where(key < 0, at.keys, key)[:, None]
    weight = tl.full([plan.rows, 1], 1.0, tl.float32)
    if plan.on == "weights" and plan.op == "multiply":
        weight = compose(at, weight, read_map(at, down, key, plan), plan)
    value = load(at.value, key, columns[None, :], plan.value_width)
    return dropout(at, weight, down, key, plan) * value.to(tl.float32)


@triton.jit
def compose_output(
    at: Head, plain: tl.tensor, rows: tl.tensor, columns: tl.tensor, end: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """`add`, `average` and `replace` on the weights are linear: mix the values by the map, and compose the outputs."""
    if plan.op == "replace":
        plain = tl.where(at.composed, 0.0, plain)
    for start in range(0, tl.where(at.composed, end, 0), plan.keys):
        down, keys = rows[:, None], start + tl.arange(0, plan.keys)[None, :]
        e = tl.where(forbid(at, down, keys, plan), read_map(at, down, keys, plan), 0.0)
        plain = _mix_values(at, plain, tl.broadcast_to(e, [plan.rows, plan.keys]), down, keys, columns, plan)
    if plan.op == "average":
        plain *= tl.where(at.composed, 0.5, 1.0)
    return plain


@triton.jit
def survey(
    at: Head, rows: tl.tensor, columns: tl.tensor, end: tl.tensor, plan: tl.constexpr, needs: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """What needs no scores: the number of allowed keys, the last of them or -1, and the sum of their values."""
    n, last = tl.zeros([plan.rows], tl.int32), tl.full([plan.rows], -1, tl.int32)
    summed = tl.zeros([plan.rows, plan.value_chunk], tl.float32)
    for start in range(0, end, plan.keys):
        down, keys = rows[:, None], start + tl.arange(0, plan.keys)[None, :]
        allowed = forbid(at, down, keys, plan)
        n += tl.sum(allowed.to(tl.int32), 1)
        last = tl.maximum(last, tl.max(tl.where(allowed, keys, -1), 1))
        if needs.summed:
            ones = tl.broadcast_to(tl.where(allowed, 1.0, 0.0), [plan.rows, plan.keys])
            summed = _mix_values(at, summed, ones, down, keys, columns, plan)
    return n, last, summed
