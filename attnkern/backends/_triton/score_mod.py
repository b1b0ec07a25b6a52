"""One head of a call, and the reference's steps on one tile of it, under the reference's names.

The steps are score, forbid, compose, softmax, counterfactual and dropout; the last, mix, is in `memory.py`. Whatever
changes a score belongs in `score`, with its derivative in `score_backward`.

`interior` says which loop of `block_info.py` a tile is in, and so which tests it can do without.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkern._core.stats import COLUMNS
from attnkern.backends._triton.arguments import Inputs
from attnkern.backends._triton.memory import (
    Block,
    Matrix,
    dot,
    gather,
    includes,
    is_key,
    load_field,
    load_index,
    load_labels,
    load_line,
    load_term,
    locate,
    locate_line,
    nearest_tf32,
    products,
    starting_at,
    store_field,
    store_index,
)


@triton.jit
def absorb(state: tl.tensor, word: tl.tensor) -> tl.tensor:
    """The hash of `attnkern._core.hashing`. `state` is uint32. Of `word`, the low 32 bits count."""
    x = state + (word.to(tl.uint32) + 1) * 0x9E3779B9
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def seeded(seed: tl.tensor) -> tl.tensor:
    """The state after both halves of an int64 seed."""
    return absorb(absorb(tl.full([], 0, tl.uint32), seed), seed >> 32)


# The columns of `Readings.rows`.
ROW_MAX, ROW_SUM, ENTROPY, TOP_WEIGHT, WEIGHT_AT = (
    tl.constexpr(COLUMNS.index(name)) for name in ("row_max", "row_sum", "entropy", "top_weight", "weight_at")
)
MASS = tl.constexpr(len(COLUMNS))  # the first of them


class Stats(NamedTuple):
    """The softmax is `exp(score - row_max) * inverse_sum`.

    The two parts of its log-sum-exp stay apart, because their sum would round the second away beside a large score.
    """

    row_max: tl.tensor
    inverse_sum: tl.tensor  # also the weight of `key`, in the kinds that give it one
    log_inverse: tl.tensor  # its logarithm to base 2
    key: tl.tensor  # the top or the last key, or -1. Backward reads it here, so it cannot disagree with forward.
    level: tl.tensor  # the weight of each other allowed key, in the kinds that give them all the same


@triton.jit
def softmax_stats(row_max: tl.tensor, row_sum: tl.tensor, key: tl.tensor, level: tl.tensor) -> Stats:
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    return Stats(finite(row_max), 1 / row_sum, -tl.log2(row_sum), key, level)


@triton.jit
def level_stats(key: tl.tensor, weight: tl.tensor, level: tl.tensor) -> Stats:
    """For weights that are no softmax: `weight` at `key`, and `level` elsewhere."""
    zero = tl.zeros_like(level)
    return Stats(zero, weight, zero, key, level)


@triton.jit
def finite(row_max: tl.tensor) -> tl.tensor:
    """What to subtract from a row's scores, even while it has none."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)


@triton.jit
def store_stats(x: Matrix, rows: tl.tensor, stats: Stats) -> None:
    store_field(x, rows, 0, stats.row_max)
    store_field(x, rows, 1, stats.inverse_sum)
    store_field(x, rows, 2, stats.log_inverse)
    store_index(x, rows, 3, stats.key)
    store_field(x, rows, 4, stats.level)


@triton.jit
def load_stats(x: Matrix, rows: tl.tensor, interior: tl.constexpr = False) -> Stats:
    """The compiler drops the loads of the fields that go unused."""
    return Stats(
        load_field(x, rows, 0, interior),
        load_field(x, rows, 1, interior),
        load_field(x, rows, 2, interior),
        load_index(x, rows, 3, interior),
        load_field(x, rows, 4, interior),
    )


@triton.jit
def masses_of(readings: Matrix) -> Matrix:
    return Matrix(readings.data + MASS, readings.row, readings.column, readings.length)


SCAN_STEP = tl.constexpr(512)  # positions a step, in a loop over a whole sentence's flags or first keys


class HeadEdits(NamedTuple):
    """One head of `Edits`. The first four are lines, as `load_line` reads them."""

    first_keys: tl.tensor
    key_mask: tl.tensor
    query_groups: tl.tensor
    key_groups: tl.tensor
    lower_diagonal: tl.tensor
    latest_first_key: tl.tensor  # among the rows that the head was opened for. The earliest is `Head.key.first`.
    cap_gain: tl.tensor
    table_rows: tl.tensor
    table_columns: tl.tensor
    score_gain: tl.tensor
    map_gain: tl.tensor


class Head(NamedTuple):
    """One query head of one sentence. Where a tile packs several heads, what differs among them has a value a row."""

    query: Matrix
    key: Any  # these two are a `LateMatrix` under a window or first keys, and else a `Matrix`
    value: Any
    mask: Matrix
    bias: Matrix
    map: Matrix
    end_row: tl.tensor
    seqlen_k: tl.tensor
    diagonal: tl.tensor
    scale: tl.tensor  # the factor of `q·k`, or under a cap that of its hyperbolic tangent; see also `shift_units`
    mask_threshold: tl.tensor
    composed: tl.tensor  # whether the map applies to this head
    dropout_state: tl.tensor
    dropout_threshold: tl.tensor
    dropout_gain: tl.tensor
    edits: Any  # `HeadEdits`, or a placeholder


@triton.jit
def open_head(
    x: Inputs,
    batch: tl.tensor,
    head: tl.tensor,
    key_head: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    spec: tl.constexpr,
) -> Head:
    """For the query rows from `first_row` up to `end_row`. Keys and values beyond all their windows read as 0."""
    state = 0
    if x.dropout_seeds is not None:
        state = absorb(seeded(tl.load(x.dropout_seeds + batch)), head)
    end_key = x.seqlen_k
    if spec.causal:
        end_key = tl.minimum(end_key, tl.minimum(end_row, x.end_row) + x.diagonal)
    key, value = locate(x.key, batch, key_head, end_key), locate(x.value, batch, key_head, end_key)

    edits = 0
    if spec.edits:  # Triton 3.6 cannot compare a tuple that holds `None` with `None`
        first_keys = locate_line(x.edits.first_keys, batch)
        earliest, latest = _first_keys(x, first_keys, first_row, tl.minimum(end_row, x.end_row), spec)
        if spec.window or spec.first_keys:
            key = starting_at(key, earliest)
            if x.value is not None:
                value = starting_at(value, earliest)
        edits = HeadEdits(  # type: ignore[assignment]
            first_keys,
            locate_line(x.edits.key_mask, batch),
            locate_line(x.edits.query_groups, batch),
            locate_line(x.edits.key_groups, batch),
            x.edits.lower_diagonal,
            latest,
            x.edits.cap_gain,
            x.edits.table_rows,
            x.edits.table_columns,
            x.edits.score_gain,
            x.edits.map_gain,
        )

    first_head = key_head * x.group if spec.packed else head  # stands for the group in a term that it shares
    return Head(
        locate(x.query, batch, head, x.end_row),
        key,
        value,
        locate(x.mask, batch, first_head if spec.mask == "shared" else head, x.end_row),
        locate(x.bias, batch, first_head if spec.bias == "shared" else head, x.end_row),
        locate(x.map, batch, first_head if spec.map == "shared" else head, x.end_row),
        x.end_row,
        x.seqlen_k,
        x.diagonal,
        x.edits.score_unit if spec.shifts and spec.late_scale else x.scale if spec.softcap == "" else x.edits.softcap,
        x.mask_threshold,
        includes(x.compose_heads, batch, head),
        state,
        x.dropout_threshold,
        x.dropout_gain,
        edits,
    )


@triton.jit
def _first_keys(
    x: Inputs, given: tl.tensor, first_row: tl.tensor, end_row: tl.tensor, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The earliest and the latest key at which one of the rows starts, from 0 to `seqlen_k`."""
    earliest, latest = first_row + x.edits.lower_diagonal, end_row - 1 + x.edits.lower_diagonal
    if spec.first_keys:
        high = tl.zeros([SCAN_STEP], tl.int32)
        low = high + x.seqlen_k
        for start in tl.range(first_row, end_row, SCAN_STEP, num_stages=1):
            rows = start + tl.arange(0, SCAN_STEP)
            first = tl.maximum(load_line(given, rows, end_row), rows + x.edits.lower_diagonal)
            low = tl.where(rows < end_row, tl.minimum(low, first), low)
            high = tl.where(rows < end_row, tl.maximum(high, first), high)
        earliest, latest = tl.min(low), tl.max(high)
    return tl.minimum(tl.maximum(earliest, 0), x.seqlen_k), tl.minimum(tl.maximum(latest, 0), x.seqlen_k)


CLEAN = tl.constexpr(2)  # as `interior`: the loop over the tiles that no mask touches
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
    adds_mask: tl.constexpr = spec.float_mask and not (interior == CLEAN and spec.lists_mask)
    if spec.bias != "":
        x = tl.fma(x, at.scale, _read(at, at.bias, block, spec.bias, interior).to(tl.float32))
    if adds_mask:
        mask = _read(at, at.mask, block, spec.mask, interior).to(tl.float32)
        x = tl.fma(x, at.scale, mask) if spec.bias == "" else x + mask
    if spec.bias == "" and not adds_mask and not spec.late_scale:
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

    On an interior tile, `block_info` has seen to the lengths, both ends of each row, and a mask that the rows share.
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
    if spec.key_mask and interior != CLEAN:
        allowed = allowed & (load_line(at.edits.key_mask, block.keys, at.seqlen_k, interior) != 0)
    if spec.bias != "":
        allowed = allowed & permits(at, _read(at, at.bias, block, spec.bias, interior))
    if spec.mask != "" and not (interior and spec.mask == "shared") and not (interior == CLEAN and spec.lists_mask):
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
    elif interior == CLEAN and spec.lists_labels and not spec.branches:
        owns_rows: tl.constexpr = block.rows.shape[1] == 1
        e = look_up_label(at, block.rows if owns_rows else block.keys, block.label, owns_rows, spec)
    elif spec.table:
        e = look_up(at, block, interior, spec)
    else:
        e = load_term(at.map, block, at.seqlen_k, at.composed, spec.map, interior).to(tl.float32)
    return e


@triton.jit
def compose(at: Head, x: tl.tensor, e: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Combine the map `e` with `x`, the scores or the weights."""
    if spec.shifts:  # `e` is already 0 on the other heads
        composed = tl.fma(x, at.edits.score_gain, e)
    elif spec.op == "add":
        composed = x + e
    elif spec.op == "multiply":
        composed = x * e
    elif spec.op == "average":
        composed = (x + e) * 0.5
    else:
        composed = e
    return composed if spec.shifts else tl.where(at.composed, composed, x)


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
        keys = keys + load_term(table, Block(rows, keys, None, 0, 0), at.seqlen_k, chosen, spec.moves, False)
    return keys


@triton.jit
def dropout(at: Head, weights: tl.tensor, rows: tl.tensor, keys: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Without the gain, which callers apply to their sums."""
    if spec.dropout:
        bits = absorb(absorb(at.dropout_state, rows), keys)
        weights = tl.where((bits >> 8).to(tl.int32) >= at.dropout_threshold, weights, 0.0)
    return weights


_TWO_LOG2_E = tl.constexpr(2.8853900817779268)


@triton.jit
def softcap(products: tl.tensor, gain: tl.tensor, exact: tl.constexpr) -> tl.tensor:
    """`tanh(gain * products)`, to float32's last bits if `exact` and else to 17. The cap then acts as the scale.

    The card's own `tanh` is right to 11 bits, too few for a score of 50. `1 - 2 / (exp(2z) + 1)` cancels near 0, where
    a large cap puts every score. So a polynomial serves small arguments, and that formula the others.
    """
    z = products * gain
    square, power = z * z, tl.exp2(products * (gain * _TWO_LOG2_E))
    if exact:  # a least-squares fit of (tanh(z) / z - 1) / square, up to a square of 0.4
        fit = tl.fma(tl.fma(square, -0.00564695402, 0.0205882086), square, -0.0537244334)
        fit = tl.fma(tl.fma(fit, square, 0.13331262), square, -0.333332753)
        capped = tl.where(square < 0.4, tl.fma(z, fit * square, z), 1 - 2 / (power + 1))
    else:
        root = tl.rsqrt(tl.fma(power, 0.5, 0.5))  # one instruction, where a division is several
        capped = tl.where(square < 1 / 256, z * tl.fma(square, -1 / 3, 1.0), tl.fma(-root, root, 1.0))
    return capped


@triton.jit
def softcap_backward(capped: tl.tensor, grad: tl.tensor) -> tl.tensor:
    """From the gradient of the capped score to that of `scale · q·k`."""
    return grad * tl.fma(-capped, capped, 1.0)


@triton.jit
def look_up(at: Head, block: Block, interior: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """`table[group of each row, group of each key]`, on a tile with any labels. `Spec.map` says how it is read:

    "selected"  the side that is stepped along has at most two groups, as in a knockout, and its labels choose
    "spread"    `list_kernel` has written out a row for each group of the program's own side, with an entry for each
                position of the other. Positions then stand in for labels.
    "gathered"  each entry is loaded from the table
    """
    owns_rows: tl.constexpr = block.rows.shape[1] == 1
    own, others = block.rows if owns_rows else block.keys, block.keys if owns_rows else block.rows
    if spec.map == "selected":  # one group has a stride of 0
        line, length = at.edits.key_groups, at.seqlen_k
        if not owns_rows:
            line, length = at.edits.query_groups, at.end_row
        if_clear, if_set = look_up_label(at, own, 0, owns_rows, spec), look_up_label(at, own, 1, owns_rows, spec)
        e = tl.where(load_line(line, others, length, interior) != 0, if_set, if_clear)
    else:
        labels = others if spec.map == "spread" else table_labels(at, others, not owns_rows, interior)
        e = look_up_label(at, own, labels, owns_rows, spec)
    return e


@triton.jit
def look_up_label(at: Head, own: tl.tensor, label: tl.tensor, owns_rows: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """The table's entries for a program's own positions, against a group, or a row of groups, of the other side."""
    return look_up_cells(at, table_labels(at, own, owns_rows, False), label, owns_rows, spec)


@triton.jit
def look_up_cells(at: Head, own: tl.tensor, other: tl.tensor, owns_rows: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    if spec.map == "spread":
        e = gather(at.map.data + own * at.map.row + other)
    else:
        lines = at.map.data + own * (at.map.row if owns_rows else at.map.column)
        e = gather(lines + other * (at.map.column if owns_rows else at.map.row))
        e = tl.where(at.composed, e * at.edits.map_gain, 0.0) if spec.shifts else e
    return e


@triton.jit
def table_labels(at: Head, positions: tl.tensor, of_rows: tl.constexpr, interior: tl.constexpr) -> tl.tensor:
    """Positions out of range are in group 0."""
    if of_rows:
        labels = load_labels(at.edits.query_groups, positions, at.end_row, at.edits.table_rows, interior)
    else:
        labels = load_labels(at.edits.key_groups, positions, at.seqlen_k, at.edits.table_columns, interior)
    return labels


@triton.jit
def as_factor(at: Head, x: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """`x` rounded for a product with one-hot labels. Beside float16 queries that is to TF32, which keeps its range."""
    if at.query.data.dtype.element_ty == tl.bfloat16:
        x = x.to(tl.bfloat16)
    elif spec.precision == "tf32":
        x = nearest_tf32(x)
    return x


@triton.jit
def one_hot(labels: tl.tensor, groups: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.where(labels == groups, 1.0, 0.0).to(dtype)


@triton.jit
def sum_by_group(
    at: Head, x: tl.tensor, labels: tl.tensor, groups: tl.tensor, exact: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    """`[M, G]` from a tile `[M, N]`, the labels `[N, 1]` of its keys, and the groups `[1, G]`.

    With `exact`, `x` is cut into parts that tensor cores take without rounding, and the smallest goes first. Callers
    add the result to their sums themselves, because tensor cores round a running sum towards zero.
    """
    if exact and (at.query.data.dtype.element_ty == tl.bfloat16 or spec.precision == "bf16x6"):
        members, high = one_hot(labels, groups, tl.bfloat16), x.to(tl.bfloat16)
        x -= high.to(tl.float32)
        middle = _first_8_bits(x)
        total = tl.dot((x - middle).to(tl.bfloat16), members)
        if x.shape[1] < 128:
            total = tl.dot(high, members, tl.dot(middle.to(tl.bfloat16), members, total))
        else:  # each product then ends before the next begins, so that its factor's registers are free
            total = tl.fma(tl.dot(high, members), 1.0, tl.fma(tl.dot(middle.to(tl.bfloat16), members), 1.0, total))
    else:
        factor, total = as_factor(at, x, spec), None
        members = one_hot(labels, groups, factor.dtype)
        if exact and spec.precision == "tf32":
            total = dot(x - factor, members, None, "tf32")
        total = dot(factor, members, total, spec.precision)
    return total


@triton.jit
def _first_8_bits(x: tl.tensor) -> tl.tensor:
    """Of its significand. A mask is one fast instruction, where a conversion to bfloat16 and back is two or three."""
    return (x.to(tl.int32, bitcast=True) & -(1 << 16)).to(tl.float32, bitcast=True)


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
    if spec.folds and interior == CLEAN:
        scores = Scores(compose(at, scores.before_map, e - stats.row_max, spec), scores.before_map, scores.capped)
        stats = Stats(tl.zeros_like(stats.row_max), stats.inverse_sum, stats.log_inverse, stats.key, stats.level)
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
