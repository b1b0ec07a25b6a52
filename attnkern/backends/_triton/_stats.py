"""The statistics of a row: what the forward pass leaves, and from which any tile of the weights can be rebuilt."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern._core.stats import COLUMNS
from attnkern.backends._triton._memory import Matrix, load_field, load_index, store_field, store_index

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
