"""Keeps `--overwrite` from discarding the folders in which another process of the sweep is working."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from attnkern._studies.runs import check_idle, holding

_WORKERS = ".worker.*.lock"


@contextlib.contextmanager
def entering(folder: Path, overwrite: bool) -> Iterator[Callable[[], None]]:
    """Be one of the sweep's processes. With `overwrite` there may be no other.

    New ones then wait until the function that this yields is called, to say that nothing is left to discard.
    """
    with contextlib.ExitStack() as presence, contextlib.ExitStack() as door:
        if overwrite:
            check_idle(folder, _WORKERS)  # so as not to wait at the door of another that overwrites
        door.enter_context(holding(folder, ".door.lock"))
        if overwrite:
            check_idle(folder, _WORKERS)
        for number in itertools.count():
            with contextlib.suppress(filelock.Timeout):
                presence.enter_context(filelock.FileLock(folder / _WORKERS.replace("*", str(number)), timeout=0))
                break
        if not overwrite:
            door.close()
        yield door.close
