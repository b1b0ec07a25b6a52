"""The compile-time half of a launch: which steps a kernel holds, and on what tiles."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.backends._call import KINDS, OPS, Call
from attnkern.backends._triton import _device, _tiles
from attnkern.backends._triton._arguments import varies

FLAT = ("uniform", "zero_out", "last_state", "only_max")  # kinds whose weights have no derivative in the scores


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


def plan(call: Call, kernel: str) -> Plan:
    """`kernel` is one of `_tiles.KERNELS`."""
    query = call.query
    ieee = query.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return _plan(
        kernel,
        _device.capability(query.device),
        query.element_size(),
        _tiles.length_class(query.shape[2]),
        query.shape[3],
        0 if call.value is None else call.value.shape[3],
        (reach(call.mask), reach(call.bias), reach(call.map)),
        _tile_bytes(call.mask) + _tile_bytes(call.bias) + _tile_bytes(call.map),
        is_causal(call),
        call.dropout_seeds is not None,
        call.op,
        call.on_weights,
        all(call.compose_heads),
        tuple(call.kinds),
        all(call.kind_heads),
        call.permute_seeds is not None and differs_by_row(call),
        ieee,
    )


def is_causal(call: Call) -> bool:
    """Whether the causal rule forbids anything. In cached decoding it does not."""
    return call.causal != 0 and call.diagonal < call.key.shape[2] - 1


def differs_by_row(call: Call) -> bool:
    """Whether two rows may have different allowed keys."""
    return (is_causal(call) and call.query.shape[2] > 1) or varies(call.mask, 2) or varies(call.bias, 2)


def reach(term: Tensor | None) -> str:
    return "" if term is None else "by_row" if varies(term, 2) else "shared"


def _tile_bytes(term: Tensor | None) -> int:
    return term.element_size() if term is not None and varies(term, 2) else 0


@functools.cache
def _plan(
    kernel: str,
    capability: int,
    element_size: int,
    length: str,
    width: int,
    value_width: int,
    reaches: tuple[str, str, str],
    term_bytes: int,
    causal: bool,
    dropout: bool,
    op: int,
    on_weights: bool,
    composes_all: bool,
    codes: tuple[int, ...],
    changes_all: bool,
    by_row: bool,
    ieee: bool,
) -> Plan:
    kinds = tuple(KINDS[code] for code in codes)
    on = "" if not reaches[2] else "weights" if on_weights else "scores"
    replaced = on == "weights" and OPS[op] == "replace" and composes_all
    softmax = not replaced and not (changes_all and all(kind in FLAT for kind in kinds))
    moves = "" if "random_permute" not in kinds else "by_row" if by_row else "shared"
    work = _tiles.Work(element_size, max(width, value_width), length, term_bytes, dropout, kinds, moves)
    tiles = _tiles.choose(kernel, capability, work)
    return Plan(
        width, value_width, *reaches, causal, dropout, OPS[op], on, kinds, softmax, moves, "ieee" if ieee else "tf32",
        tiles.rows, tiles.keys, _chunk(width, tiles.chunk), _chunk(value_width, tiles.chunk), tiles.warps, tiles.stages,
    )  # fmt: skip


def _chunk(width: int, most: int) -> int:
    """A power of two, and at least the 16 that a matrix product needs."""
    return min(most, 1 << max(4, (width - 1).bit_length()))
