"""Loads, stores and matrix products on the tiles of one head.

An index is 2-D: `[L, 1]` runs down a tile and `[1, L]` across it. So one function serves a tile of queries by keys and
its transpose. Whatever lies out of range reads as 0. With `interior`, the caller knows that no row does.

A line has one entry for each position of a sequence: labels, flags or key indices. A term is a mask, bias or map, and
its reach says how a tile of it is loaded:

"shared"     all rows have the same entries, so one row is loaded
"aligned"    each row starts on a 16-byte word, and is loaded a word at a time
"unaligned"  rows start anywhere, as with 4,095 keys. The words that hold a row are loaded, and shifted into place.
"strided"    one entry at a time

The two wide loads may take in a few bytes beside the tensor, but only from a word that holds one of its entries.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkern.backends._triton import card
from attnkern.backends._triton.arguments import View

_STEP = tl.constexpr(32)  # columns a step, in a product over rows too wide to hold
_GATHER_STEP = tl.constexpr(16)
_INTERPRETED = tl.constexpr(card.INTERPRETED)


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
        tile = dot(held, load(right, across, tl.arange(0, chunk)[:, None], width, interior), None, precision)
    else:
        tile = tl.zeros([down.shape[0], across.shape[1]], tl.float32)
        for start in range(0, width, _STEP):
            columns = start + tl.arange(0, _STEP)
            a, b = load(left, down, columns[None, :], width), load(right, across, columns[:, None], width)
            tile = dot(a, b, tile, precision)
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
        total = dot(weights.to(tile.dtype), tile, total, precision)
    return total


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor | None, precision: tl.constexpr) -> tl.tensor:
    if precision == "tf32" and a.dtype == tl.float32:
        a, b = nearest_tf32(a), nearest_tf32(b)
    return tl.dot(a, b, total, input_precision=precision if a.dtype == tl.float32 else None)


@triton.jit
def nearest_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores drop the low 13 bits, which would shrink every product. Adding as floats keeps a NaN a NaN."""
    power = (x.to(tl.int32, bitcast=True) & -(1 << 23)).to(tl.float32, bitcast=True)
    return (tl.fma(power, 2.0**-11, x).to(tl.int32, bitcast=True) & -(1 << 13)).to(tl.float32, bitcast=True)


@triton.jit
def locate_line(view: View | None, batch: tl.tensor) -> Any:
    """A pointer to one sentence's entries, which are contiguous. An absent view gives a placeholder."""
    return 0 if view is None else view.data + round_down(batch.to(tl.int64) * view.strides[0], view.unit)


@triton.jit
def load_line(line: tl.tensor, positions: tl.tensor, length: tl.tensor, interior: tl.constexpr = False) -> tl.tensor:
    return tl.load(line + positions) if interior else tl.load(line + positions, positions < length, other=0)


@triton.jit
def load_labels(
    line: tl.tensor, positions: tl.tensor, length: tl.tensor, groups: tl.tensor, interior: tl.constexpr = False
) -> tl.tensor:
    """Clamped, so that no label leads out of bounds."""
    return tl.minimum(load_line(line, positions, length, interior).to(tl.uint32), (groups - 1).to(tl.uint32)).to(
        tl.int32
    )


@triton.jit
def includes(heads: View | None, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Whether the flags of `head_flags` name this head."""
    # The interpreter broadcasts the bare result of a scalar comparison as an integer.
    return (
        tl.full([], 1, tl.int1) if heads is None else tl.where(tl.load(locate_line(heads, batch) + head), True, False)
    )


@triton.jit
def gather(pointers: tl.tensor) -> tl.tensor:
    """Load a float32 tile, each entry by the thread that holds its score.

    `tl.load` would choose a layout of its own for the addresses, and pass the tile through shared memory.
    """
    if _INTERPRETED:
        tile = tl.load(pointers)
    else:
        tile = tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=f,l", [pointers.to(tl.int64)], tl.float32, True, 1
        )
    return tile


class Block(NamedTuple):
    """Where a tile lies in the scores. `rows` and `keys` are 2-D indices that broadcast to it, either way round."""

    rows: tl.tensor
    keys: tl.tensor
    start: tl.tensor | None  # the first key, a multiple of their number; `None` if the keys are not consecutive
    label: Any  # on a listed tile: the table's group of all the positions that it steps along, or -1
    group: Any  # and the same for `mass`


@triton.jit
def is_key(block: Block, key: tl.tensor) -> tl.tensor:
    """`block.keys == key`, in a form that leaves one comparison for each score."""
    if block.start is not None and block.keys.shape[0] == 1:
        found = tl.arange(0, block.keys.shape[1])[None, :] == key ^ block.start
    else:
        found = block.keys == key
    return found


@triton.jit
def load_term(
    x: Matrix, block: Block, seqlen_k: tl.tensor, wanted: tl.tensor, reach: tl.constexpr, interior: tl.constexpr
) -> tl.tensor:
    """Zeros where it is not `wanted`. Rows out of range repeat the last, and keys out of range may give anything."""
    bits: tl.constexpr = max(8, x.data.dtype.element_ty.primitive_bitwidth)
    rows = block.rows
    if reach != "shared" and (rows.shape[-1] == 1 or not interior):
        rows = tl.minimum(rows, x.length - 1)
    if reach == "unaligned" and block.start is not None:
        if rows.shape[1] == 1:
            tile = _load_unaligned(x, rows, block.start, block.keys.shape[1], seqlen_k, wanted, bits, interior)
        else:
            count: tl.constexpr = block.keys.shape[0]
            tile = tl.trans(_load_unaligned(x, tl.trans(rows), block.start, count, seqlen_k, wanted, bits, interior))
    else:
        if reach == "aligned" and block.start is not None:
            seqlen_k = round_down(seqlen_k + 128 // bits - 1, 128 // bits)
        if not interior:
            wanted = wanted & (block.keys < seqlen_k)
        pointers = x.data + block.keys * x.column
        if reach != "shared":
            pointers += rows * x.row
        tile = tl.load(pointers, wanted, other=0)
    return tile


@triton.jit
def _load_unaligned(
    x: Matrix,
    down: tl.tensor,
    start: tl.tensor,
    count: tl.constexpr,
    seqlen_k: tl.tensor,
    wanted: tl.tensor,
    bits: tl.constexpr,
    interior: tl.constexpr,
) -> tl.tensor:
    """`x[down, start : start + count]`. Each word of the result is cut from two neighbouring words in memory."""
    per_word: tl.constexpr = 128 // bits
    address = x.data.to(tl.int64)
    origin = tl.multiple_of((address >> 4 << 4).to(tl.pointer_type(tl.uint32)), 16)
    offset = ((address & 15) // (bits // 8)).to(tl.int32) + down * x.row
    skipped = (offset & (per_word - 1)).to(tl.int32)  # entries of a row's first word that come before the row

    quarters = tl.arange(0, count * bits // 32)[None, :]  # of words
    pointers = origin + start // per_word * 4 + (offset // per_word * 4 + quarters)
    low_wanted, high_wanted = wanted, wanted & (skipped != 0)
    if not interior:
        first_key = start + quarters // 4 * per_word - skipped
        low_wanted, high_wanted = low_wanted & (first_key < seqlen_k), high_wanted & (first_key + per_word < seqlen_k)
    a, b, c, d = _quarters(tl.load(pointers, low_wanted, other=0))
    e, f, g, h = _quarters(tl.load(pointers + 4, high_wanted, other=0))

    shift = skipped * bits
    by_64, by_32 = (shift & 64) != 0, (shift & 32) != 0
    a, b, c = tl.where(by_64, c, a), tl.where(by_64, d, b), tl.where(by_64, e, c)
    d, e, f = tl.where(by_64, f, d), tl.where(by_64, g, e), tl.where(by_64, h, f)
    a, b, c = tl.where(by_32, b, a), tl.where(by_32, c, b), tl.where(by_32, d, c)
    d, e = tl.where(by_32, e, d), tl.where(by_32, f, e)
    if bits < 32:
        a, b, c, d = _funnel(a, b, shift), _funnel(b, c, shift), _funnel(c, d, shift), _funnel(d, e, shift)

    tile = tl.join(tl.join(a, c), tl.join(b, d))
    if bits < 32:
        tile = tl.join(tile.to(tl.uint16), (tile >> 16).to(tl.uint16))
    if bits < 16:
        tile = tl.join(tile.to(tl.uint8), (tile >> 8).to(tl.uint8))
    tile = tl.reshape(tile, [down.shape[0], count])
    return tile if bits == 8 else tile.to(x.data.dtype.element_ty, bitcast=True)


@triton.jit
def _quarters(words: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    even, odd = tl.split(tl.reshape(words, [words.shape[0], words.shape[1] // 4, 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _funnel(low: tl.tensor, high: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """The 32 bits of the pair that start at bit `shift % 32`. It compiles to one instruction."""
    return (((high.to(tl.uint64) << 32) | low.to(tl.uint64)) >> (shift & 31).to(tl.uint64)).to(tl.uint32)
