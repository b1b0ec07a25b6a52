"""Loading a tile of a mask, bias or map. A term's reach says how:

"shared"     all rows have the same entries, so one row is loaded
"aligned"    each row starts on a 16-byte word, and is loaded a word at a time
"unaligned"  rows start anywhere, as with 4,095 keys. The words that hold a row are loaded, and shifted into place.
"strided"    one entry at a time

The two wide loads may take in a few bytes beside the tensor, but only from a word that holds one of its entries.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.backends._triton._memory import Matrix, round_down


class Block(NamedTuple):
    """Where a tile lies in the scores. `rows` and `keys` are 2-D indices that broadcast to it, either way round."""

    rows: tl.tensor
    keys: tl.tensor
    start: tl.tensor | None  # the first key, a multiple of their number; `None` if the keys are not consecutive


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
