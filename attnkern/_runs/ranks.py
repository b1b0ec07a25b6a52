"""Sharing a run between processes, such as torchrun's ranks, that have nothing in common but its folder.

Each process joins the folder, takes its share of the work, and waits for its turn to change the files that all share.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import filelock
import torch

from attnkern._core.errors import InputError
from attnkern._runs.runs import check_idle, holding, taking_turns

Item = TypeVar("Item")

_PRESENT = ".rank.*.lock"  # each process holds one while it runs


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
class Worker:
    folder: Path
    rank: int
    world_size: int
    admit_others: Callable[[], object]  # says that an overwriting process has nothing more to discard

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """This rank's part of the work."""
        return items[self.rank :: self.world_size]

    def turn(self) -> contextlib.AbstractContextManager[None]:
        return taking_turns(self.folder)


@contextlib.contextmanager
def joining(folder: Path, overwrite: bool, *, claims_work: bool = False) -> Iterator[Worker]:
    """Become one of the processes that work in `folder`.

    A second process of the same rank is refused, unless each takes its work through `claiming`. With `overwrite` there
    may be no other process, and new ones wait until `admit_others` is called.
    """
    rank, world_size = rank_and_world()
    if overwrite and world_size > 1:
        raise InputError(
            f"with `overwrite`, one rank would discard another's work. Delete {folder} first, or overwrite it without "
            "torchrun."
        )
    with contextlib.ExitStack() as presence, contextlib.ExitStack() as entrance:
        if overwrite:
            check_idle(folder, _PRESENT)  # so as not to wait at the entrance behind another that overwrites
        entrance.enter_context(holding(folder, ".entrance.lock"))
        if overwrite:
            check_idle(folder, _PRESENT)
        for number in itertools.count(rank):
            name = _PRESENT.replace("*", str(number))
            lock = filelock.FileLock(folder / name, timeout=0) if claims_work else holding(folder, name, timeout=0)
            with contextlib.suppress(filelock.Timeout):
                presence.enter_context(lock)
                break
        if not overwrite:
            entrance.close()
        yield Worker(folder, rank, world_size, entrance.close)


@contextlib.contextmanager
def claiming(folder: Path, wait: bool) -> Iterator[None]:
    """Keep other processes out of one subfolder. Raises `filelock.Timeout` if one is there and `wait` is false."""
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".claim.lock", timeout=-1 if wait else 0):
        yield
