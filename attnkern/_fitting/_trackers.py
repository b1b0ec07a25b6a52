"""Logging a run's losses to TensorBoard or Weights & Biases, through Accelerate's trackers."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from attnkern._core.errors import InputError, check_choices
from attnkern._runs.runs import Json

TRACKERS = ("tensorboard", "wandb")  # each is also the name of its package

Log = Callable[[Mapping[str, float], int], None]  # takes values by name, and the step


def choose_trackers(log_with: str | Sequence[str] | None) -> tuple[str, ...]:
    """Accelerate would pass over a tracker that is not installed, and a long run would end with no curves."""
    names = tuple(dict.fromkeys([log_with] if isinstance(log_with, str) else log_with or ()))
    for name in names:
        check_choices(log_with=(name, TRACKERS))
        if importlib.util.find_spec(name) is None:
            raise InputError(f"logging to {name} needs its package: pip install {name}")
    return names


@contextlib.contextmanager
def tracking(names: Sequence[str], folder: Path, settings: Json) -> Iterator[Log]:
    """For the rank that writes the run's files."""
    with contextlib.ExitStack() as stack:
        if names:
            stack.enter_context(_accelerate_state())
        trackers = []
        for name in names:
            trackers.append(tracker := _start(name, folder, settings))
            stack.callback(tracker.finish)

        def log(values: Mapping[str, float], step: int) -> None:
            for tracker in trackers:
                tracker.log(dict(values), step=step)

        yield log


@contextlib.contextmanager
def _accelerate_state() -> Iterator[None]:
    """Trackers need Accelerate's global state. One made here must not decide a later `Accelerator`'s device."""
    from accelerate.state import PartialState

    if PartialState._shared_state:
        yield
        return
    PartialState(cpu=True)  # on a GPU it would wait for the other ranks, which in a sweep work alone
    try:
        yield
    finally:
        PartialState._reset_state()


def _start(name: str, folder: Path, settings: Json) -> Any:
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS

    # In a sweep, every rank has students of its own to log.
    alone = type("Alone", (LOGGER_TYPE_TO_CLASS[name],), {"main_process_only": False})
    if name == "tensorboard":
        tracker = alone("tensorboard", folder)
    else:
        tracker = alone(os.environ.get("WANDB_PROJECT", "attnkern"), name=folder.name, dir=folder, config=settings)
    if hasattr(tracker, "start"):  # before Accelerate 1.8, a tracker starts when it is made
        tracker.start()
    return tracker
