"""What the host hands to a kernel. Lengths and strides are run-time values, and what shapes the code is a constant."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attnkern._core.call import COMMON_TENSORS, UNLIMITED, Call, diagonal, lower_diagonal
from attnkern.backends._signature import FAR

WORD = 16  # bytes in the widest load
_FAR_ROWS = 2**24  # of a few values each
_HEADS_PER_WORD = tl.constexpr(31)

HeadSet = tuple[int, ...] | None  # bit masks; `None` is every head


class View(NamedTuple):
    """A 4-D tensor. The host makes it as a plain tuple, which Triton's launcher reads several times faster."""

    data: Any  # a tensor on the host, and a pointer in a kernel
    strides: tuple[Any, ...]
    unit: tl.constexpr  # if above 1: `data` is aligned to a word, and the first three strides are multiples of this
    dense: tl.constexpr  # whether the last stride is 1
    row: tl.constexpr  # the third stride if it is compiled in, or else 0
    far: tl.constexpr  # whether an offset within one head needs 64 bits


# Makes the view of any tensor that is laid out like the one that it was prepared for, and `None` of `None`.
Viewer = Callable[[Any], Any]


class Edits(NamedTuple):
    """What few calls have. The others pass one `None` for all of it, since each argument costs the launcher time."""

    first_keys: View | None
    key_mask: View | None
    query_groups: View | None
    key_groups: View | None
    lower_diagonal: int
    softcap: float
    cap_gain: float  # scale / softcap
    table_rows: int
    table_columns: int
    unused: None = None  # Triton 3.6 gets the type of a tuple of views wrong unless a constant field follows them


class Inputs(NamedTuple):
    """A call, less what a `Spec` holds."""

    query: View
    key: View
    value: View | None
    mask: View | None
    bias: View | None
    map: View | None
    dropout_seeds: Tensor | None
    first_row: int  # a launch serves the query rows from this one up to `end_row`
    end_row: int
    seqlen_k: int
    diagonal: int
    edits: Any  # `Edits`, or `None`
    scale: float
    mask_threshold: float
    dropout_threshold: int
    dropout_gain: float
    compose_heads: HeadSet
    heads: int
    group: tl.constexpr  # query heads that share a key head


def packer(first: Call) -> Callable[[Call, int, int], Inputs]:
    """Makes the `Inputs` of any call like `first`, given its numbers of queries and keys."""
    query, key, value = (matrix(x, in_loop=True) for x in (first.query, first.key, first.value))
    mask, bias, map_ = term(first.mask), term(first.bias), term(first.map)
    heads, align, right = first.query.shape[1], first.align, first.right
    edits = _edits_packer(first) if has_edits(first) else None
    fixed = (
        first.scale, first.mask_threshold, first.dropout_threshold, first.dropout_gain, head_set(first.compose_heads),
        heads, constant(heads // first.key.shape[1]),
    )  # fmt: skip

    def pack(call: Call, seqlen_q: int, seqlen_k: int) -> Inputs:
        changing = (
            query(call.query), key(call.key), value(call.value), mask(call.mask), bias(call.bias), map_(call.map),
            call.dropout_seeds, 0, seqlen_q, seqlen_k, diagonal(align, right, seqlen_q, seqlen_k),
            edits and edits(call, seqlen_q, seqlen_k),
        )  # fmt: skip
        return tuple.__new__(Inputs, changing + fixed)  # a third of the time of its own constructor

    return pack


def has_edits(call: Call) -> bool:
    return call.left != UNLIMITED or call.softcap > 0 or any(x is not None for x in call.tensors[COMMON_TENSORS.stop :])


def _edits_packer(first: Call) -> Callable[[Call, int, int], Edits]:
    lines = (first.first_keys, first.key_mask, first.query_groups, first.key_groups)
    first_keys, key_mask, query_groups, key_groups = map(term, lines)
    cap = (first.softcap, first.softcap and first.scale / first.softcap)

    def pack(call: Call, seqlen_q: int, seqlen_k: int) -> Edits:
        table = (1, 1) if call.key_groups is None or call.map is None else call.map.shape[2:]
        return Edits(
            first_keys(call.first_keys), key_mask(call.key_mask), query_groups(call.query_groups),
            key_groups(call.key_groups), lower_diagonal(call.align, call.left, seqlen_q, seqlen_k), *cap, *table,
        )  # fmt: skip

    return pack


def _absent(x: object) -> None:
    return None


def matrix(first: Tensor | None, step: int = 1, in_loop: bool = False) -> Viewer:
    """For `[B, H, length, width]`, read or written in whole rows. It gets as wide a unit as divides its rows.

    A width that follows the sentence length gives `step=8`: it then has just two units, which limits the variants.
    `in_loop` is for a tensor that an inner loop loads.
    """
    if first is None:
        return _absent
    width = first.shape[3]
    unit = math.gcd(alignment(first), width) if width % step == 0 else 1
    return _viewer(unit, _is_dense(first), fixed_row(first) * in_loop, is_far(first))


def term(first: Tensor | None) -> Viewer:
    """For what broadcasts to `[B, H, T, S]`. Axes of size 1 get a stride of 0."""
    if first is None:
        return _absent
    layout = (alignment(first) if reach(first) == "aligned" else 1, _is_dense(first), 0, is_far(first))
    unit, dense, row, far = map(constant, layout)
    pick = operator.itemgetter(*(axis if size > 1 else 4 for axis, size in enumerate(first.shape)))
    return lambda x: (x, pick((*x.stride(), 0)), unit, dense, row, far)


def fields(call: Call, unit: int) -> Viewer:
    """For a contiguous buffer of our own, with a few float32 values for each query row."""
    return _viewer(unit, True, 0, call.query.shape[2] * len(call.kinds) > _FAR_ROWS)


def entries(first: Tensor | None) -> Viewer:
    """For a contiguous tensor of any width, which is read or written one entry at a time."""
    return _absent if first is None else _viewer(1, True, 0, is_far(first))


def rows_of_words(length: int) -> Viewer:
    """For a buffer of our own with a few float32 rows of about `length`, in whole words. It broadcasts like a term."""
    layout = tuple(map(constant, (4, True, 0, length > _FAR_ROWS)))
    return lambda x: (x, tuple(stride * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True)), *layout)


def table(x: Tensor, strides: tuple[int, ...]) -> View:
    """For a derangement's table, whose height changes from call to call."""
    return View(x, strides, constant(1), constant(True), constant(0), constant(True))


def reach(x: Tensor | None) -> str:
    """How a term is loaded. `_terms.py` explains the names."""
    if x is None:
        return ""
    if not varies(x, 2):
        return "shared"
    if not _is_dense(x) or x.element_size() > 4:
        return "strided"
    return "aligned" if alignment(x) * x.element_size() == WORD else "unaligned"


def alignment(x: Tensor) -> int:
    """The most elements, up to a word of them, that the address of every row is a multiple of."""
    if not _is_dense(x) or x.data_ptr() % WORD:
        return 1
    return math.gcd(WORD // x.element_size(), *(x.stride(axis) for axis in range(3) if x.shape[axis] > 1))


def fixed_row(x: Tensor) -> int:
    """The stride between rows if it belongs to the model, as it does unless sentences lie inside rows. Or else 0.

    As a constant, it frees the registers that would hold an address for each load of a tile.
    """
    holds_sentences = x.shape[0] > 1 and 0 < x.stride(0) <= x.stride(2)
    return x.stride(2) if _is_dense(x) and x.shape[2] > 1 and not holds_sentences and not is_far(x) else 0


def varies(x: Tensor | None, axis: int) -> bool:
    return x is not None and x.shape[axis] > 1 and x.stride(axis) != 0


def is_far(x: Tensor) -> bool:
    return sum((x.shape[axis] - 1) * x.stride(axis) for axis in (2, 3)) >= FAR


def _is_dense(x: Tensor) -> bool:
    return x.shape[3] > 1 and x.stride(3) == 1


def _viewer(*layout: int) -> Viewer:
    unit, dense, row, far = map(constant, layout)
    return lambda x: (x, x.stride(), unit, dense, row, far)


@functools.lru_cache(maxsize=None, typed=True)
def constant(x: int) -> tl.constexpr:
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


def head_set(flags: Sequence[int]) -> HeadSet:
    """Flags that are all 0 belong to no map or to plain attention, which every head gets."""
    if all(flags) or not any(flags):
        return None
    size = _HEADS_PER_WORD.value
    words = (flags[start : start + size] for start in range(0, len(flags), size))
    return tuple(sum(flag << bit for bit, flag in enumerate(word)) for word in words)


@triton.jit
def includes(heads: "HeadSet", head: tl.tensor) -> tl.tensor:
    if heads is None:
        found = tl.full([], 1, tl.int1)
    else:
        word = heads[0]
        for i in tl.static_range(1, len(heads)):
            word = tl.where(head // _HEADS_PER_WORD == i, heads[i], word)
        # The interpreter broadcasts the bare result of a scalar comparison as an integer.
        found = tl.where(((word >> (head % _HEADS_PER_WORD)) & 1) != 0, True, False)
    return found
