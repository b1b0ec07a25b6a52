"""Sharing a run's folder between torchrun's ranks, which need nothing else in common."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from attnkern._core.errors import InputError
from attnkern._studies.runs import check_idle, holding, taking_turns


def rank_and_world() -> tuple[int, int]:
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return 0, 1
    rank, world = os.environ["RANK"], os.environ["WORLD_SIZE"]
    if not (rank.isdecimal() and world.isdecimal() and int(rank) < int(world)):
        raise InputError(f"RANK is {rank!r} and WORLD_SIZE is {world!r}. Unset them, or start this with torchrun.")
    return int(rank), int(world)


def rank_device(given: str | torch.device | None) -> str | torch.device | None:
    """Where to load a model: as given, or else on this rank's own GPU. None leaves the choice open."""
    if given is None and rank_and_world()[1] > 1 and torch.cuda.is_available():
        return f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    return given


@dataclass(frozen=True)
class Member:
    folder: Path
    rank: int
    world: int

    def turn(self) -> contextlib.AbstractContextManager[None]:
        return taking_turns(self.folder)


@contextlib.contextmanager
def joining(folder: Path, overwrite: bool) -> Iterator[Member]:
    """Take this process's place in `folder`. A second process of the same rank is refused."""
    rank, world = rank_and_world()
    if overwrite and world > 1:
        raise InputError(f"with --overwrite, one rank would discard another's work. Delete {folder} first.")
    if overwrite:
        check_idle(folder, ".rank.*.lock")  # the first rank of a torchrun may have ended before the others
    with holding(folder, f".rank.{rank}.lock", timeout=0):
        yield Member(folder, rank, world)
