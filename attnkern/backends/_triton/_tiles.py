"""Tile sizes. They stand in for autotuning, which would run again whenever the lengths change.

A program owns one side of its tile, and steps along the other. The step is the longest whose registers and shared
memory fit, by the estimates here; `python -m tools.gpu_compile` holds those to what the compiler really uses.
"""

from collections.abc import Iterator
from typing import NamedTuple

# Bytes that one program may use. Other cards get the least of these.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}

_REGISTERS = 205  # of a thread's 255; the rest hold addresses and each row's statistics
# Registers for each score that a thread holds.
_PER_SCORE = {"forward": 2.0, "weights": 2.0, "queries": 3.5, "keys": 4.5, "term": 5.0}
_TOP = ("zero_out_max", "only_max", "keep_max_uniform")


class Work(NamedTuple):
    """What decides how many registers and how much shared memory a tile takes."""

    arithmetic: str  # "half", "tf32" or "ieee"
    width: int  # the larger of the keys' and the values'
    aligned: bool  # whether queries, keys and values can be loaded 16 bytes at a time
    length: str
    terms: tuple[int, ...]  # bytes an element, for each of mask, bias and map that differs by row
    loose_terms: int  # how many of those must be loaded one element at a time
    dropout: bool
    kinds: tuple[str, ...]
    moves: str
    grouped: bool


class Tiles(NamedTuple):
    rows: int
    keys: int
    chunk: int  # the most columns that a program holds
    warps: int
    stages: int
    apart: bool = False  # whether the gradients of keys and values take a launch each


def length_class(rows: int) -> str:
    return "few" if rows <= 16 else "short" if rows <= 128 else "long"


def choose(kernel: str, capability: int, work: Work) -> Tiles:
    """`kernel` is "forward", "weights", "queries", "keys" or "term"."""
    if work.moves == "by_row":
        return Tiles(16, 16, 64, 8, 1, apart=True)  # its gathers are rows by keys by chunk
    if work.arithmetic == "ieee":  # without tensor cores, a thread holds whole rows of both factors
        return Tiles(32, 32, 64, 8, 1, apart=work.moves != "")
    if work.width > 128:
        rows = 16 if kernel == "forward" and work.length == "few" else 32
        return Tiles(rows, 32, 256 if work.arithmetic == "half" else 128, 8, 1, apart=work.moves != "")

    limit = SHARED_MEMORY.get(capability, min(SHARED_MEMORY.values()))
    for shape in _candidates(kernel, capability, work):
        fits = _registers(kernel, capability, work, shape) <= _REGISTERS
        if fits and _shared_memory(kernel, capability, work, shape) <= limit:
            warps = shape.own // 16
            break
    else:
        warps = 8  # too many for the products, but they share out the addresses of the loads
    rows, keys = (shape.step, shape.own) if kernel == "keys" else (shape.own, shape.step)
    return Tiles(rows, keys, shape.chunk, warps, shape.stages, shape.apart)


class _Shape(NamedTuple):
    own: int  # a warp for each 16, so that four make up the 64 rows of Hopper's wide instructions
    step: int
    chunk: int
    stages: int
    apart: bool


def _candidates(kernel: str, capability: int, work: Work) -> Iterator[_Shape]:
    """From the fastest to the smallest."""
    width = 64 if work.width <= 64 else 128
    loops = kernel not in ("weights", "term")
    # Twice the rows halve the traffic in keys and values, which is what limits a long sentence.
    owns = (128, 64) if work.length == "long" and kernel in ("forward", "queries") else (64,)
    stages = (1,) if not loops else (3, 2) if work.length == "long" else (2,)
    ladder = [(128, True)] if kernel == "forward" and work.length == "long" and capability == 90 else []
    if kernel == "keys" and not work.moves:
        ladder += [(64, False), (32, False)]
    ladder += [(64, True), (32, True), (16, True)]
    for step, apart in ladder:
        yield from (_Shape(own, step, width, count, apart) for own in owns for count in stages)
    yield from (_Shape(64, step, width // 2, 1, True) for step in (32, 16))


def _registers(kernel: str, capability: int, work: Work, shape: _Shape) -> float:
    """For one thread."""
    sums = {
        "forward": 1 + 1.25 * (work.moves != "" and len(work.kinds) > 1) + ("zero_out_max" in work.kinds) / 2,
        "weights": 0,
        "queries": 1,
        "keys": 1 if shape.apart else 2,
        "term": 0,
    }[kernel]
    registers = sums * shape.chunk / 2
    # Hopper reads its factors from shared memory, unless they are to be rounded.
    in_registers = capability != 90 or work.arithmetic == "tf32"
    if in_registers and shape.chunk >= work.width:
        registers += _factors(kernel) * shape.chunk * _element_size(work) / 8
    if kernel == "keys" and work.grouped:
        registers += 24

    per_score = _PER_SCORE[kernel] + sum(max(size, 2) / 4 for size in work.terms) + 4 * work.loose_terms
    per_score += work.dropout + any(kind in _TOP for kind in work.kinds) + (work.moves != "")
    per_score += 0 if work.aligned else shape.chunk / 8
    if in_registers:  # the keys and values pass through them too
        per_score += {"forward": 1.5 if shape.chunk == 128 else work.loose_terms, "queries": 1.25}.get(kernel, 0)
    return registers + per_score * shape.step / 2


def _shared_memory(kernel: str, capability: int, work: Work, shape: _Shape) -> int:
    row, scores = shape.chunk * _element_size(work), shape.own * shape.step
    streams = 2 + (work.moves != "")
    if capability != 90 or work.arithmetic == "tf32":  # a tile and its transpose are loaded apart
        streams += {"queries": 1, "keys": 2}.get(kernel, 0)
    fixed = _factors(kernel) * shape.own * row
    ahead = max(1, shape.stages - 1)  # Hopper's products run on while the next tile arrives, so they keep one more
    in_flight = (shape.stages if capability == 90 else ahead) * shape.step * streams * row
    in_flight += ahead * scores * sum(work.terms)
    # A tile that changes its layout passes through shared memory too.
    passing = 4 * scores * bool(work.loose_terms or work.arithmetic == "tf32" or kernel == "term")
    return fixed + in_flight + passing + 16 * shape.own * shape.stages


def _factors(kernel: str) -> int:
    """How many tiles stay fixed through the loop."""
    return 1 if kernel in ("forward", "weights") else 2


def _element_size(work: Work) -> int:
    return 2 if work.arithmetic == "half" else 4
