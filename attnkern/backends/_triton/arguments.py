"""What the host hands to a kernel. Lengths and strides are run-time values, and what shapes the code is a constant."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from attnkern._core.call import COMMON_TENSORS, OPS, UNLIMITED, Call, diagonal, lower_diagonal
from attnkern.backends._signature import FAR
from attnkern.backends._triton import card, tiling

WORD = 16  # bytes in the widest load
_FAR_ROWS = 2**24  # of a few values each
_WIDEST_FIXED_ROW = 2**16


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
    score_gain: float  # these three are `shift_units`
    score_unit: float
    map_gain: float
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
    compose_heads: View | None  # as `head_flags` gives them
    dropout_threshold: int
    dropout_gain: float
    heads: int
    group: tl.constexpr  # query heads that share a key head


def packer(first: Call) -> Callable[[Call], Inputs]:
    """Makes the `Inputs` of any call like `first`. What `first` lacks is left out."""
    query = matrix(first.query, in_loop=first.query.shape[2] > tiling.SHORT)  # one variant for 1 row and for a few
    key, value = matrix(first.key, in_loop=True), matrix(first.value, in_loop=True)
    mask, bias, map_ = term(first.mask), term(first.bias), term(first.map, is_table=first.key_groups is not None)
    heads, edits = first.query.shape[1], _edits_packer(first) if has_edits(first) else None
    composed = head_flags(first.compose_heads if first.map is not None else (), first.query.device)
    fixed = (first.dropout_threshold, first.dropout_gain, heads, constant(heads // first.key.shape[1]))

    def pack(call: Call) -> Inputs:
        seqlen_q, seqlen_k = call.query.shape[2], call.key.shape[2]
        changing = (
            query(call.query), key(call.key), value(call.value), mask(call.mask), bias(call.bias), map_(call.map),
            call.dropout_seeds, 0, seqlen_q, seqlen_k, diagonal(call.align, call.right, seqlen_q, seqlen_k),
            edits and edits(call, seqlen_q, seqlen_k), call.scale, call.mask_threshold, composed and composed(),
        )  # fmt: skip
        return tuple.__new__(Inputs, changing + fixed)  # a third of the time of its own constructor

    return pack


def has_edits(call: Call) -> bool:
    return call.left != UNLIMITED or call.softcap > 0 or any(x is not None for x in call.tensors[COMMON_TENSORS.stop :])


def _edits_packer(first: Call) -> Callable[[Call, int, int], Edits]:
    lines = (first.first_keys, first.key_mask, first.query_groups, first.key_groups)
    first_keys, key_mask, query_groups, key_groups = (line(x, first.query.shape[2] > tiling.SHORT) for x in lines)
    has_table, is_late = first.key_groups is not None, scales_late(first)

    def pack(call: Call, seqlen_q: int, seqlen_k: int) -> Edits:
        rows, columns = call.map.shape[2:] if has_table and call.map is not None else (1, 1)
        return Edits(
            first_keys(call.first_keys), key_mask(call.key_mask), query_groups(call.query_groups),
            key_groups(call.key_groups), lower_diagonal(call.align, call.left, seqlen_q, seqlen_k), call.softcap,
            call.softcap and call.scale / call.softcap, rows, columns,
            *shift_units((call.softcap or call.scale) if is_late else 1.0),
        )  # fmt: skip

    return pack


def shifts(call: Call) -> bool:
    """Whether the map is a table that is added to the scores, as a knockout's is."""
    return call.key_groups is not None and OPS[call.op] == "add" and not call.on_weights


def scales_late(call: Call) -> bool:
    """Whether the scale can wait for the exponent, where it costs nothing."""
    commutes = call.map is None or call.on_weights or OPS[call.op] == "multiply" or shifts(call)
    adds = call.bias is not None or (call.mask is not None and call.mask.is_floating_point())
    return commutes and not adds and 1e-30 < (call.softcap or call.scale) < 1e30


def shift_units(scale: float) -> tuple[float, float, float]:
    """`gain`, `unit` and `1 / unit`, for `scale · x + e = (gain · x + e / unit) · unit`.

    `gain` is a power of two, so where `e` is 0 the weights have the bits of plain attention. `unit` is from 1 to 2, so
    no finite `e` overflows.
    """
    half_unit, exponent = math.frexp(scale)
    return 2.0 ** (exponent - 1), 2 * half_unit, 0.5 / half_unit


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


def term(first: Tensor | None, is_table: bool = False) -> Viewer:
    """For what broadcasts to `[B, H, T, S]`. Axes of size 1 get a stride of 0. Any two tables have one variant."""
    if first is None:
        return _absent
    layout = (alignment(first) if reach(first) == "aligned" else 1, _is_dense(first), 0, is_far(first))
    unit, dense, row, far = map(constant, (1, False, 0, is_far(first)) if is_table else layout)
    pick = operator.itemgetter(*(axis if size > 1 else 4 for axis, size in enumerate(first.shape)))
    return lambda x: (x, pick((*x.stride(), 0)), unit, dense, row, far)


def line(first: Tensor | None, is_long: bool = False) -> Viewer:
    """For a contiguous tensor with one entry for each position, or each head, of a sequence or of them all.

    Only long calls load it a word at a time, so that short sequences have one variant for all their lengths.
    """
    if first is None:
        return _absent
    by_batch = first.shape[0] > 1
    is_aligned = is_long and first.data_ptr() % WORD == 0 and (not by_batch or alignment(first) % 4 == 0)
    layout = tuple(map(constant, (4 if is_aligned else 1, True, 0, False)))
    return lambda x: (x, (x.stride(0) if by_batch else 0,), *layout)


_head_flags: dict[tuple[tuple[int, ...], torch.device], View] = {}  # for good, since a CUDA graph may point to them


def head_flags(flags: Sequence[int], device: torch.device) -> Callable[[], View] | None:
    """Gives the line of a bool `[B or 1, H]` on the device. `None` stands for all heads, as flags that are all 0 do."""
    if all(flags) or not any(flags):
        return None
    key = (tuple(flags), device)

    def upload() -> View:
        if card.is_capturing(device):  # then the graph has to write them itself, each time that it is replayed
            x = torch.stack([torch.full((1,), bool(flag), device=device) for flag in flags], 1)
            return line(x)(x)
        x = card.aside(device, lambda: torch.tensor([flags], dtype=torch.bool, device=device))
        return _head_flags.setdefault(key, line(x)(x))

    return lambda: _head_flags.get(key) or upload()


def fields(call: Call, unit: int) -> Viewer:
    """For a contiguous buffer of our own, with a few float32 values for each query row."""
    return _viewer(unit, True, 0, call.query.shape[2] * len(call.kinds) > _FAR_ROWS)


def entries(first: Tensor | None) -> Viewer:
    """For a contiguous tensor of any width, which is read or written one entry at a time."""
    return _absent if first is None else _viewer(1, True, 0, is_far(first))


def table(x: Tensor, strides: tuple[int, ...]) -> View:
    """For a table of our own, whose shape changes from call to call."""
    return View(x, strides, constant(1), constant(True), constant(0), constant(True))


def reach(x: Tensor | None) -> str:
    """How a term is loaded. `memory.py` explains the names."""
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
    holds_sequences = x.shape[0] > 1 and 0 < x.stride(0) <= x.stride(2)
    is_near = x.stride(2) <= _WIDEST_FIXED_ROW and not is_far(x)
    return x.stride(2) if _is_dense(x) and x.shape[2] > 1 and not holds_sequences and is_near else 0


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
