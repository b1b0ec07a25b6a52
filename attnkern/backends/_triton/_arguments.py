"""What the host hands to a kernel, in a form that lengths and strides cannot recompile.

Triton compiles a kernel anew when an integer argument becomes 1 or a multiple of 16, and `do_not_specialize` does not
reach into tuples. So every integer travels hidden, and what is worth specialising on is stated as a constant.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attnkern.backends._call import Call
from attnkern.backends._hashing import dropout_gain, dropout_threshold

_HEADS_PER_WORD = tl.constexpr(29)  # a hidden word still fits in an int32

HeadSet = tuple[int, ...] | None  # hidden bit masks; `None` is every head


def hide(number: int) -> int:
    """Never 1 and never even."""
    return 4 * number + 3


@triton.jit
def reveal(hidden: tl.tensor) -> tl.tensor:
    return hidden >> 2


class View(NamedTuple):
    """A 4-D tensor. The strides are hidden, and are 0 on axes of size 1."""

    data: Tensor
    batch: int  # these three count in `unit`s, which shows the compiler how wide a load may be
    head: int
    row: int
    column: int | tl.constexpr  # a constant when it is 1
    unit: tl.constexpr
    far: tl.constexpr  # whether an offset within one head needs 64 bits


class Inputs(NamedTuple):
    """A call. Integers are hidden."""

    query: View
    key: View
    value: View | None
    mask: View | None
    bias: View | None
    map: View | None
    dropout_seeds: Tensor | None
    dropout_threshold: int
    dropout_gain: float
    scale: float
    compose_heads: HeadSet
    heads: int
    group: tl.constexpr  # query heads that share a key head
    first_row: int  # a launch serves the query rows from this one up to `end_row`
    end_row: int
    keys: int  # in `key_unit`s
    key_unit: tl.constexpr
    diagonal: int


def inputs(call: Call) -> Inputs:
    (_, heads, rows, _), (_, key_heads, keys, _) = call.query.shape, call.key.shape
    by_key = call.value is None or call.mask is not None or call.bias is not None or call.map is not None
    key_unit = 8 if by_key and keys % 8 == 0 else 1
    return Inputs(
        matrix(call.query),
        matrix(call.key),
        matrix_or_none(call.value),
        None if call.mask is None else term(call.mask),
        None if call.bias is None else term(call.bias),
        None if call.map is None else term(call.map),
        call.dropout_seeds,
        hide(dropout_threshold(call.dropout_p)),
        dropout_gain(call.dropout_p),
        call.scale,
        head_set(tuple(call.compose_heads)),
        hide(heads),
        _constant(heads // key_heads),
        hide(0),
        hide(rows),
        hide(keys // key_unit),
        _constant(key_unit),
        hide(call.diagonal),
    )


def matrix(x: Tensor) -> View:
    """`[B, H, length, width]`. The width belongs to the model, so any alignment that it gives is worth a variant."""
    return View(x, *_layout(x.shape, x.stride(), (8, 4, 2)))


def matrix_or_none(x: Tensor | None) -> View | None:
    return None if x is None else matrix(x)


def term(x: Tensor) -> View:
    """Broadcastable to `[B, H, T, S]`. Its alignment follows the sentence length, so there are just two variants."""
    return View(x, *_layout(x.shape, x.stride(), (8,)))


@functools.lru_cache(maxsize=4096)
def _layout(shape: Sequence[int], strides: Sequence[int], units: Sequence[int]) -> tuple[Any, ...]:
    batch, head, row, column = (stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    unit = next((u for u in units if column == 1 and not any(n % u for n in (batch, head, row, shape[3]))), 1)
    far = shape[2] * row + shape[3] * column >= 2**31
    outer = (hide(stride // unit) for stride in (batch, head, row))
    return *outer, _constant(hide(1)) if column == 1 else hide(column), _constant(unit), _constant(far)


@functools.lru_cache(maxsize=None, typed=True)
def _constant(x: int) -> tl.constexpr:
    """One object for each value, which Triton's look-up of a compiled kernel then compares by identity."""
    return tl.constexpr(x)


class Constants(str):
    """The text of a named tuple, with each field as a `tl.constexpr` attribute.

    Triton 3.6 wants shapes and strings as `tl.constexpr`, but a tuple of those breaks the JSON that Triton makes for
    compile hooks. Text also hashes faster.
    """


@functools.lru_cache(maxsize=None, typed=True)
def constants(fields: Any) -> Constants:
    text = Constants(fields)
    for name, x in fields._asdict().items():
        setattr(text, name, tuple(map(tl.constexpr, x)) if isinstance(x, tuple) else tl.constexpr(x))
    return text


def varies(x: Tensor | None, axis: int) -> bool:
    return x is not None and x.shape[axis] > 1 and x.stride(axis) != 0


@functools.lru_cache(maxsize=1024)
def head_set(flags: tuple[int, ...]) -> HeadSet:
    """Flags that are all 0 belong to no map or to plain attention, which every head gets."""
    if all(flags) or not any(flags):
        return None
    size = _HEADS_PER_WORD.value
    words = (flags[start : start + size] for start in range(0, len(flags), size))
    return tuple(hide(sum(flag << bit for bit, flag in enumerate(word))) for word in words)


@triton.jit
def includes(heads: "HeadSet", head: tl.tensor) -> tl.tensor:
    if heads is None:
        found = tl.full([], 1, tl.int1)
    else:
        word = heads[0]
        for i in tl.static_range(1, len(heads)):
            word = tl.where(head // _HEADS_PER_WORD == i, heads[i], word)
        # The interpreter broadcasts the bare result of a scalar comparison as an integer.
        found = tl.where(((reveal(word) >> (head % _HEADS_PER_WORD)) & 1) != 0, True, False)
    return found
