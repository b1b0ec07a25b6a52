"""The compile-time half of a launch: which steps a kernel holds, and on what tiles."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern._tf32 import allows_tf32
from attnkern.backends._call import KINDS, OPS, Call
from attnkern.backends._triton import _device, _tiles
from attnkern.backends._triton._arguments import Inputs, View, varies


class Plan(NamedTuple):
    """Fields only: Triton's disk cache would not notice a change in the code of a property."""

    width: int
    value_width: int  # 0 when the outputs are the weights
    mask: str  # these three are "" when absent, "shared" by the rows, or "by_row"
    bias: str
    map: str
    causal: bool
    dropout: bool
    op: str
    on: str  # "scores", "weights", or "" without a map
    kinds: tuple[str, ...]
    softmax: bool  # whether any head's weights have a derivative in the scores
    moves: str  # the derangement: "" when absent, "shared" by the rows, or "by_row"
    precision: str
    rows: int  # a tile is `rows` queries by `keys` keys
    keys: int
    key_chunk: int  # the columns of a query or key that one program holds
    value_chunk: int
    warps: int
    stages: int
    apart: bool
    merges: bool  # whether one load serves a tile and its transpose. Before Hopper, that load would be waited for.


class Traits(NamedTuple):
    """All that a plan depends on. It holds no length, stride or seed."""

    capability: int
    work: _tiles.Work
    width: int
    value_width: int
    reaches: tuple[str, str, str]
    causal: bool
    op: str
    on: str
    softmax: bool


def traits(call: Call, x: Inputs, grad: View | None = None) -> Traits:
    query = call.query
    width, value_width = query.shape[3], 0 if call.value is None else call.value.shape[3]
    reaches = (reach(call.mask), reach(call.bias), reach(call.map))
    kinds = tuple([KINDS[code] for code in call.kinds])
    on = "" if call.map is None else "weights" if call.on_weights else "scores"
    softmax = not (call.is_flat or (call.is_replaced and call.on_weights))
    moves = "" if "random_permute" not in kinds else "by_row" if differs_by_row(call) else "shared"

    matrices = [x.query, x.key, x.value, grad if value_width else None]
    terms = [view for view, by in zip((x.mask, x.bias, x.map), reaches, strict=True) if view and by == "by_row"]
    if grad is not None and not value_width:
        terms.append(grad)
    work = _tiles.Work(
        _arithmetic(query.dtype),
        max(width, value_width),
        all(view is None or _loads_whole(view) for view in matrices),
        _tiles.length_class(query.shape[2]),
        tuple([view.data.element_size() for view in terms]),
        sum([not _loads_whole(view) for view in terms]),
        call.dropout_seeds is not None,
        kinds,
        moves,
        x.group.value > 1,
    )
    capability = _device.capability(query.device)
    return Traits(capability, work, width, value_width, reaches, is_causal(call), OPS[call.op], on, softmax)


@functools.cache
def plan(t: Traits, kernel: str) -> Plan:
    work = t.work
    rows, keys, chunk, warps, stages, apart = _tiles.choose(kernel, t.capability, work)
    precision = "ieee" if work.arithmetic == "ieee" else "tf32"  # it applies to float32 factors only
    return Plan(
        t.width, t.value_width, *t.reaches, t.causal, work.dropout, t.op, t.on, work.kinds, t.softmax, work.moves,
        precision, rows, keys, _chunk(t.width, chunk), _chunk(t.value_width, chunk), warps, stages, apart,
        merges=t.capability == 90,
    )  # fmt: skip


def is_causal(call: Call) -> bool:
    """Whether the causal rule forbids anything. In cached decoding it does not."""
    return call.causal != 0 and call.diagonal < call.key.shape[2] - 1


def differs_by_row(call: Call) -> bool:
    """Whether two rows may have different allowed keys."""
    return (is_causal(call) and call.query.shape[2] > 1) or varies(call.mask, 2) or varies(call.bias, 2)


def reach(term: Tensor | None) -> str:
    return "" if term is None else "by_row" if varies(term, 2) else "shared"


def _loads_whole(view: View) -> bool:
    """Whether one instruction loads several elements, and needs few registers for their addresses."""
    wide = view.unit.value == 8 or (view.unit.value == 4 and view.data.element_size() == 4)
    return wide and view.data.data_ptr() % 16 == 0 and not view.far.value


def _arithmetic(dtype: torch.dtype) -> str:
    if dtype != torch.float32:
        return "half"
    return "tf32" if allows_tf32() else "ieee"


def _chunk(width: int, most: int) -> int:
    """A power of two, and at least the 16 that a matrix product needs."""
    return min(most, 1 << max(4, (width - 1).bit_length()))
