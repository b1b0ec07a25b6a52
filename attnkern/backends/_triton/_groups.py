"""Groups of tokens within a tile: entries of a `GroupMap`, and sums over each group of keys.

A table is read in one of three ways, which stand in `Spec.map` beside the reaches of a dense map:

"selected"  it has at most 2 groups a side, as a knockout has. Its four cells are held, and the labels choose one.
"spread"    the host has written out one row for each group on the side that a program owns (see `_spread.py`). A tile
            then loads as an aligned map does, with labels in place of row numbers.
"gathered"  each entry is loaded from the table
"""

import triton
import triton.language as tl

from attnkern.backends._triton._head import Head
from attnkern.backends._triton._labels import load_labels, load_line
from attnkern.backends._triton._memory import nearest_tf32, round_down
from attnkern.backends._triton._terms import Block


@triton.jit
def look_up(at: Head, block: Block, interior: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """`table[group of each row, group of each key]`. Positions out of range are in group 0."""
    owns_rows: tl.constexpr = block.rows.shape[1] == 1
    rows_exist: tl.constexpr = interior and not owns_rows
    table, edits = at.map, at.edits
    if spec.map == "selected":
        row_flags = load_line(edits.query_groups, block.rows, at.end_row, rows_exist) != 0
        key_flags = load_line(edits.key_groups, block.keys, at.seqlen_k, interior) != 0
        if owns_rows:
            e = _select(table.data, row_flags, table.row, key_flags, table.column)
        else:
            e = _select(table.data, key_flags, table.column, row_flags, table.row)
    else:
        row_groups = load_labels(edits.query_groups, block.rows, at.end_row, edits.table_rows, rows_exist)
        key_groups = load_labels(edits.key_groups, block.keys, at.seqlen_k, edits.table_columns, interior)
        if spec.map == "gathered":
            e = tl.load(table.data + row_groups * table.row + key_groups * table.column)
        elif owns_rows:
            e = _load_spread(at, row_groups, block.keys, at.seqlen_k, interior)
        else:
            e = _load_spread(at, key_groups, block.rows, at.end_row, interior)
    return e


@triton.jit
def _select(
    table: tl.tensor, own: tl.tensor, own_stride: tl.tensor, other: tl.tensor, other_stride: tl.tensor
) -> tl.tensor:
    """The flags that stay fixed through a loop choose first. A side with one group has a stride of 0."""
    if_clear = tl.where(own, tl.load(table + own_stride), tl.load(table))
    if_set = tl.where(own, tl.load(table + own_stride + other_stride), tl.load(table + other_stride))
    return tl.where(other, if_set, if_clear)


@triton.jit
def _load_spread(
    at: Head, groups: tl.tensor, positions: tl.tensor, length: tl.tensor, interior: tl.constexpr
) -> tl.tensor:
    wanted = at.composed if interior else at.composed & (positions < round_down(length + 3, 4))
    return tl.load(at.map.data + groups * at.map.row + positions, wanted, other=0.0)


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
    factor, total = as_factor(at, x, spec), None
    members = one_hot(labels, groups, factor.dtype)
    if exact and factor.dtype == tl.bfloat16:
        high = _first_8_bits(x)
        middle = _first_8_bits(x - high)
        total = tl.dot(middle.to(tl.bfloat16), members, tl.dot((x - high - middle).to(tl.bfloat16), members))
        factor = high.to(tl.bfloat16)
    elif exact and spec.precision == "tf32":
        total = tl.dot(nearest_tf32(x - factor), members, input_precision="tf32")
    return tl.dot(factor, members, total, input_precision=spec.precision)


@triton.jit
def _first_8_bits(x: tl.tensor) -> tl.tensor:
    """Of its significand. A mask is one fast instruction, where a conversion to bfloat16 and back is two or three."""
    return (x.to(tl.int32, bitcast=True) & -(1 << 16)).to(tl.float32, bitcast=True)
