"""Tile sizes: those that `attnkern tune` has found on this card, or else those of the table here.

A program owns one side of its tile, and steps along the other. The step is the longest whose registers and shared
memory fit, by the estimates here; `python -m tools.gpu_compile` holds those to what the compiler really uses.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from attnkern.backends import tuned
from attnkern.backends._triton import card

# Bytes that one program may use. Other cards get the least of these.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
FEW, SHORT = 16, 128  # query rows; powers of two, so that one signature lies in one class

_REGISTERS = 205  # of a thread's 255; the rest hold addresses and each row's statistics
# Registers for each score that a thread holds.
_PER_SCORE = {"forward": 2.0, "weights": 2.0, "queries": 3.5, "keys": 4.5, "term": 5.0, "table": 4.0}
# And what each of `Work.extras` adds to that.
_PER_SCORE_OF_EXTRA = {
    "key_mask": 0.5, "softcap": 0.5, "table": 0.5, "entropy": 0.5, "top_weight": 0.25, "weight_at": 0.25, "mass": 1.0,
    "many_groups": 4.0,
}  # fmt: skip
_PER_SCORE_HOPPER_FORWARD = {"entropy": 0.3, "top_weight": 0.3, "weight_at": 0.3, "mass": 0.4}


class Work(NamedTuple):
    """The class of a call: what decides how many registers and how much shared memory a tile takes."""

    arithmetic: str  # "half", "tf32" or "bf16x6"; or "ieee" in an interpreter that has no bfloat16
    width: int  # the larger of the keys' and the values'
    aligned: bool  # whether queries, keys and values can be loaded 16 bytes at a time
    fixed_rows: bool  # whether their strides between rows are constants, on sentences long enough for that to count
    length: str
    terms: tuple[tuple[str, int], ...]  # the reach and the bytes an entry, of each term that differs by row
    causal: bool
    padded: bool  # whether there is a mask that the rows share
    dropout: bool
    compose: str
    kinds: tuple[str, ...]
    top: bool
    moves: str
    grouped: bool
    packed: bool
    extras: tuple[str, ...]  # the rarer steps that the call has


class Tiles(NamedTuple):
    block_m: int
    block_n: int
    chunk: int  # the most columns that a program holds
    warps: int
    stages: int
    apart: bool = False  # whether the gradients of keys and values take a launch each
    loops: int = 1  # 2 if interior tiles have a loop of their own


def length_class(seqlen_q: int, packing: int) -> str:
    rows = packing << (seqlen_q - 1).bit_length()
    return "few" if rows <= FEW else "short" if seqlen_q <= SHORT else "long"


def chunks(width: int, chunk: int) -> int:
    return max(1, -(-width // chunk))


def choose(kernel: str, device: torch.device, work: Work) -> Tiles:
    if kernel == "merge":
        return Tiles(1, 16, 64, 4, 1)
    found = tuned.tiles(device, kernel, work)
    return Tiles(*found) if found else from_table(kernel, card.capability(device), work)


def from_table(kernel: str, capability: int, work: Work) -> Tiles:
    if work.moves == "strided":
        return Tiles(16, 16, 64, 8, 1, apart=True)  # its gathers are rows by keys by chunk
    decodes = kernel == "forward" and work.length == "few"
    if work.width > 128:
        return Tiles(16 if decodes else 32, 32, 256 if work.arithmetic == "half" else 128, 8, 1, apart=work.moves != "")
    if work.arithmetic in ("bf16x6", "ieee"):
        return _in_three_parts(kernel, capability, work)
    if decodes and work.arithmetic == "half" and work.aligned:  # limited by memory, and not by its products
        return Tiles(16, 64, 128, 4, 2 if work.moves or capability == 86 else 3)

    shape = next(_fitting(kernel, capability, work), None)
    if shape is None:  # too many warps for the products, but they share out the addresses of the loads
        *_, smallest = _candidates(kernel, capability, work)
        return _tiles_of(kernel, work, smallest)._replace(warps=8)
    return shape


def _in_three_parts(kernel: str, capability: int, work: Work) -> Tiles:
    """For float32. Each factor is held as three bfloat16 ones, which leaves room for short steps only."""
    width, is_forward = 64 if work.width <= 64 else 128, kernel == "forward"
    if is_forward and work.length == "few":
        return Tiles(16, 32, width, 4, 2)
    own = 128 if is_forward and work.length == "long" else 64
    chunk = width if capability == 90 else 64  # earlier cards hold the parts of the fixed factors in registers
    return _tiles_of(kernel, work, _Shape(own, 32 if chunk == 64 or own == 128 else 16, chunk, 2, True))


def neighbours(tiles: Tiles) -> list[Tiles]:
    """What `attnkern tune` tries beside the table's tiles: one side halved or doubled, other warps, other stages."""
    return [
        *(tiles._replace(block_m=size) for size in _halved_and_doubled(tiles.block_m)),
        *(tiles._replace(block_n=size) for size in _halved_and_doubled(tiles.block_n)),
        tiles._replace(warps=8 if tiles.warps == 4 else 4),
        tiles._replace(stages=3 if tiles.stages == 2 else 2),
    ]


def _halved_and_doubled(side: int) -> list[int]:
    return [size for size in (side // 2, side * 2) if 16 <= size <= 128]


class _Shape(NamedTuple):
    own: int  # a warp for each 16, so that four make up the 64 rows of Hopper's wide instructions
    step: int
    chunk: int
    stages: int
    apart: bool


def _fitting(kernel: str, capability: int, work: Work) -> Iterator[Tiles]:
    """The tiles that should fit, with those that should be fastest first."""
    limit = SHARED_MEMORY.get(capability, min(SHARED_MEMORY.values()))
    for shape in _candidates(kernel, capability, work):
        fits = _registers(kernel, capability, work, shape) <= _REGISTERS
        if fits and _shared_memory(kernel, capability, work, shape) <= limit:
            yield _tiles_of(kernel, work, shape)


def _tiles_of(kernel: str, work: Work, shape: _Shape) -> Tiles:
    block_m, block_n = (shape.step, shape.own) if kernel == "keys" else (shape.own, shape.step)
    loops = 2 if work.length == "long" and kernel not in ("weights", "term") else 1
    return Tiles(block_m, block_n, shape.chunk, shape.own // 16, shape.stages, shape.apart, loops)


def _candidates(kernel: str, capability: int, work: Work) -> Iterator[_Shape]:
    """From the fastest to the smallest."""
    width = 64 if work.width <= 64 else 128
    loops, long = kernel not in ("weights", "term"), work.length == "long"
    # Twice the rows halve the traffic in what a program steps along, which is what limits a long sentence.
    owns = (128, 64) if long and loops and (capability == 90 or kernel != "keys") else (64,)
    stages = (1,) if not loops else (3, 2) if long else (2,)
    ladder = [(128, True)] if kernel == "forward" and long and capability == 90 and width == 64 else []
    if kernel == "keys" and not work.moves:
        ladder += [(64, False), (32, False)]
    ladder += [(64, True), (32, True), (16, True)]
    for step, apart in ladder:
        yield from (_Shape(own, step, width, count, apart) for own in owns for count in stages)
    yield from (_Shape(64, step, width // 2, 1, True) for step in (32, 16))


def _registers(kernel: str, capability: int, work: Work, shape: _Shape) -> float:
    """For one thread."""
    sums = {
        "forward": 1 + 2.25 * (work.moves != "" and len(work.kinds) > 1),
        "weights": 0,
        "queries": 1,
        "keys": 1 if shape.apart else 2,
        "term": 0,
        "table": 0.5,
    }[kernel]
    registers = sums * shape.chunk / 2
    # Hopper reads its factors from shared memory, unless they are to be rounded.
    in_registers = capability != 90 or work.arithmetic != "half"
    if in_registers and shape.chunk >= work.width:
        registers += _factors(kernel) * shape.chunk * _element_size(work) / 8
    elif in_registers:  # the addresses of a loop over the columns
        registers += 16
    if kernel == "keys" and work.grouped:
        registers += 24
    registers += 0 if work.fixed_rows else shape.chunk / 8

    strided = sum(reach == "strided" for reach, _ in work.terms)
    unaligned = sum(reach == "unaligned" for reach, _ in work.terms)
    if capability != 90:  # tiles that the compiler finds too large there
        registers += 16 * (shape.own == 128 and unaligned > 1)
        registers += 24 * (not shape.apart and bool(work.terms or work.top))
    per_score = _PER_SCORE[kernel] + sum(max(size, 2) / 4 for _, size in work.terms) + 4 * strided
    long = work.length == "long"  # then the edges, whose tests take registers, have smaller steps
    if kernel == "keys" and long and not in_registers and not work.compose.endswith("weights"):
        per_score -= 2.1 if shape.step > 32 else 1
    per_score += work.dropout + (work.moves != "")
    if kernel == "keys":  # which loads a kind's statistics for each of its columns
        per_score += work.kinds != ("plain",) and not work.moves
        per_score += 1.5 * (len(work.terms) > 1) + 3 * (unaligned > 1)
    extras = _PER_SCORE_OF_EXTRA | (_PER_SCORE_HOPPER_FORWARD if kernel == "forward" and capability == 90 else {})
    if kernel == "keys" and long and not in_registers and work.compose == "add-scores":
        extras["table"] = 0  # `keys_kernel` halves the step of the tiles that load it
    per_score += sum(extras.get(name, 0) for name in work.extras) * (1.5 if kernel == "keys" else 1)
    registers += (24 if in_registers else 16) * ("mass" in work.extras)
    per_score += work.top and kernel == "queries" and not long
    per_score += 0 if work.aligned else shape.chunk / 8
    if in_registers:  # the keys and values pass through them too
        per_score += {"forward": 1.5 if shape.chunk == 128 else strided, "queries": 1.25}.get(kernel, 0)
        per_score += sum(4 if reach == "unaligned" else 1 for reach, _ in work.terms)
        per_score += (work.dropout + (work.moves != "")) / 2
        registers += work.top * (kernel == "forward") * shape.chunk / 2
    return registers + per_score * shape.step / 2


def _shared_memory(kernel: str, capability: int, work: Work, shape: _Shape) -> int:
    row, scores = shape.chunk * _element_size(work), shape.own * shape.step
    streams = 2 + (work.moves != "")
    if capability != 90 or work.arithmetic != "half":  # a tile and its transpose are loaded apart
        streams += {"queries": 1, "keys": 2}.get(kernel, 0)
    fixed = _factors(kernel) * shape.own * row
    ahead = max(1, shape.stages - 1)  # Hopper's products run on while the next tile arrives, so they keep one more
    in_flight = (shape.stages if capability == 90 else ahead) * shape.step * streams * row
    in_flight += ahead * scores * sum(size * (2 if reach == "unaligned" else 1) for reach, size in work.terms)
    if "mass" in work.extras or kernel == "table":  # the factors of a product with one-hot labels
        fixed += 4 * 32 * (shape.own + shape.stages * shape.step)
    # A tile that changes its layout passes through shared memory too.
    changes = any(reach != "aligned" for reach, _ in work.terms) or work.arithmetic != "half" or kernel == "term"
    return fixed + in_flight + 4 * scores * changes + 16 * shape.own * shape.stages


def _factors(kernel: str) -> int:
    """How many tiles stay fixed through the loop."""
    return 1 if kernel in ("forward", "weights") else 2


def _element_size(work: Work) -> int:
    return 2 if work.arithmetic == "half" else 4
