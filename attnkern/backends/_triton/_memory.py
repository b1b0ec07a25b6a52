"""Loads, stores and matrix products on the tiles of one head.

An index is 2-D: `[L, 1]` runs down a tile and `[1, L]` across it. So one function serves a tile of queries by keys and
its transpose. Whatever lies out of range reads as 0. With `interior`, the caller knows that no row does.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkern.backends._triton._arguments import View

_STEP = tl.constexpr(32)  # columns a step, in a product over rows too wide to hold
_GATHER_STEP = tl.constexpr(16)


class Matrix(NamedTuple):
    """One head of a `View`. Where a tile packs several heads, `data` has a pointer for each of its rows."""

    data: tl.tensor
    row: tl.tensor  # strides
    column: tl.tensor
    length: tl.tensor  # rows


class LateMatrix(NamedTuple):
    """A `Matrix` whose rows before `first` are out of range too. Only calls that need that test pay for it."""

    data: tl.tensor
    row: tl.tensor
    column: tl.tensor
    length: tl.tensor
    first: tl.tensor


@triton.jit
def starting_at(x: Matrix, first: tl.tensor) -> LateMatrix:
    return LateMatrix(x.data, x.row, x.column, x.length, first)


@triton.jit
def locate(view: View | None, batch: tl.tensor, head: tl.tensor, length: tl.tensor) -> Any:
    """An absent view gives a placeholder, because a function cannot return `None` inside a tuple."""
    if view is None:
        found = tl.full([], 0, tl.int32)
    else:
        offset = batch.to(tl.int64) * view.strides[0] + head.to(tl.int64) * view.strides[1]
        index: tl.constexpr = tl.int64 if view.far else tl.int32
        row = tl.full([], view.row, index) if view.row > 0 else round_down(view.strides[2].to(index), view.unit)
        column = tl.full([], 1, index) if view.dense else view.strides[3].to(index)
        found = Matrix(view.data + round_down(offset, view.unit), row, column, length)
    return found


@triton.jit
def locate_fields(view: View | None, batch: tl.tensor, head: tl.tensor, length: tl.tensor) -> Any:
    """For a few float32 values of each query row, stored as `[B, H, fields, rows]`."""
    found = locate(view, batch, head, length)
    if view is not None:
        found = Matrix(found.data, found.column, found.row, length)
    return found


@triton.jit
def round_down(number: tl.tensor, unit: tl.constexpr) -> tl.tensor:
    """To a multiple of a power of two. On a number that is one already, this shows the compiler that it is."""
    return number // unit * unit


@triton.jit
def peel(number: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Take the fastest axis off a program's number."""
    return number // size, number % size


@triton.jit
def chunk_columns(chunk: tl.tensor, width: tl.constexpr, size: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, size)
    if width > size:
        columns += chunk * size
    return columns


@triton.jit
def load(x: Matrix, rows: tl.tensor, columns: tl.tensor, width: tl.tensor, interior: tl.constexpr = False) -> tl.tensor:
    inside = columns < width
    if not interior:
        inside = inside & (rows < x.length)
        if len(x) > 4:  # a `LateMatrix`
            inside = inside & (rows >= x.first)
    return tl.load(x.data + rows * x.row + columns * x.column, inside, other=0)


@triton.jit
def store(x: Matrix, rows: tl.tensor, columns: tl.tensor, width: tl.tensor, tile: tl.tensor) -> None:
    inside = (rows < x.length) & (columns < width)
    tl.store(x.data + rows * x.row + columns * x.column, tile.to(x.data.dtype.element_ty), inside)


@triton.jit
def load_field(x: Matrix, rows: tl.tensor, field: tl.constexpr, interior: tl.constexpr = False) -> tl.tensor:
    """One of the few float32 values that are kept for each query row."""
    pointers = x.data + field * x.column + rows * x.row
    return tl.load(pointers) if interior else tl.load(pointers, rows < x.length, other=0.0)


@triton.jit
def store_field(x: Matrix, rows: tl.tensor, field: tl.constexpr, content: tl.tensor) -> None:
    tl.store(x.data + field * x.column + rows * x.row, content, rows < x.length)


@triton.jit
def load_index(x: Matrix, rows: tl.tensor, field: tl.constexpr, interior: tl.constexpr = False) -> tl.tensor:
    """A field that holds a key or a count. It reads as -1 out of range."""
    return load_field(x, rows, field, interior).to(tl.int32, bitcast=True) - 1


@triton.jit
def store_index(x: Matrix, rows: tl.tensor, field: tl.constexpr, index: tl.tensor) -> None:
    store_field(x, rows, field, (index + 1).to(tl.float32, bitcast=True))  # the bits of -1 would be a NaN


@triton.jit
def hold(x: Matrix, down: tl.tensor, width: tl.constexpr, chunk: tl.constexpr) -> tl.tensor:
    """The rows that stay fixed through a loop of `products`, loaded once if they fit in a chunk."""
    fits: tl.constexpr = width > 0 and width <= chunk
    return load(x, down, tl.arange(0, chunk)[None, :], width) if fits else tl.zeros([1, 1], tl.int32)


@triton.jit
def products(
    held: tl.tensor,
    by_row: Matrix,
    rows: tl.tensor,
    by_key: Matrix,
    keys: tl.tensor,
    width: tl.constexpr,
    chunk: tl.constexpr,
    interior: tl.constexpr,
    precision: tl.constexpr,
) -> tl.tensor:
    """`by_row[rows] · by_key[keys]` in float32. `held` is the side that runs down the tile."""
    if keys.shape[0] > 1 and keys.shape[1] > 1:
        tile = _gathered_products(by_row, rows, by_key, keys, width)
    elif rows.shape[1] == 1:
        tile = _products(held, by_row, rows, by_key, keys, width, chunk, interior, precision)
    else:
        tile = _products(held, by_key, keys, by_row, rows, width, chunk, interior, precision)
    return tile


@triton.jit
def _products(
    held: tl.tensor,
    left: Matrix,
    down: tl.tensor,
    right: Matrix,
    across: tl.tensor,
    width: tl.constexpr,
    chunk: tl.constexpr,
    interior: tl.constexpr,
    precision: tl.constexpr,
) -> tl.tensor:
    if width <= chunk:
        tile = _dot(held, load(right, across, tl.arange(0, chunk)[:, None], width, interior), None, precision)
    else:
        tile = tl.zeros([down.shape[0], across.shape[1]], tl.float32)
        for start in range(0, width, _STEP):
            columns = start + tl.arange(0, _STEP)
            a, b = load(left, down, columns[None, :], width), load(right, across, columns[:, None], width)
            tile = _dot(a, b, tile, precision)
    return tile


@triton.jit
def _gathered_products(
    by_row: Matrix, rows: tl.tensor, by_key: Matrix, keys: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    """Each row has keys of its own, so this is no matrix product."""
    tile = tl.zeros(keys.shape, tl.float32)
    for start in range(0, width, _GATHER_STEP):
        columns = start + tl.arange(0, _GATHER_STEP)[None, None, :]
        a, b = load(by_row, rows[:, :, None], columns, width), load(by_key, keys[:, :, None], columns, width)
        tile += tl.sum(a.to(tl.float32) * b.to(tl.float32), 2)
    return tile


@triton.jit
def mix(
    total: tl.tensor,
    weights: tl.tensor,
    x: Matrix,
    index: tl.tensor,
    columns: tl.tensor,
    width: tl.constexpr,
    interior: tl.constexpr,
    precision: tl.constexpr,
    again: tl.constexpr,
) -> tl.tensor:
    """`total + weights @ x[index, columns]`, where `index` runs across the weights or has their shape.

    `again` loads the tile as `products` did, so that the compiler merges the two loads.
    """
    if index.shape[0] > 1:
        gathered = load(x, index[:, :, None], columns[None, None, :], width)
        total += tl.sum(weights[:, :, None] * gathered.to(tl.float32), 1)
    else:
        if again:
            tile = tl.trans(load(x, index, columns[:, None], width, interior))
        else:
            tile = load(x, tl.trans(index), columns[None, :], width, interior)
        total = _dot(weights.to(tile.dtype), tile, total, precision)
    return total


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor | None, precision: tl.constexpr) -> tl.tensor:
    if precision == "tf32" and a.dtype == tl.float32:
        a, b = nearest_tf32(a), nearest_tf32(b)
    return tl.dot(a, b, total, input_precision=precision)


@triton.jit
def nearest_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores drop the low 13 bits, which would shrink every product. Adding as floats keeps a NaN a NaN."""
    power = (x.to(tl.int32, bitcast=True) & -(1 << 23)).to(tl.float32, bitcast=True)
    return (tl.fma(power, 2.0**-11, x).to(tl.int32, bitcast=True) & -(1 << 13)).to(tl.float32, bitcast=True)
