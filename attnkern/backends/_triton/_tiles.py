"""The table of tile sizes. It stands in for autotuning, which would run again whenever the lengths change."""

from typing import NamedTuple

KERNELS = ("forward", "weights", "queries", "keys", "term")


class Work(NamedTuple):
    """What decides how many registers and how much shared memory a tile takes."""

    element_size: int
    width: int  # the larger of the keys' and the values'
    length: str
    term_bytes: int  # of mask, bias and map, for each score
    dropout: bool
    kinds: tuple[str, ...]
    moves: str


class Tiles(NamedTuple):
    rows: int
    keys: int
    chunk: int
    warps: int
    stages: int


def length_class(rows: int) -> str:
    return "few" if rows <= 16 else "short" if rows <= 128 else "long"


def choose(kernel: str, capability: int, work: Work) -> Tiles:
    if work.moves == "by_row":
        return Tiles(16, 16, 32, 4, 1)
    if work.element_size == 4 or work.width > 128:
        return Tiles(32, 32, 128, 4, 1)
    return Tiles(64, 64, 128, 4, 2)
