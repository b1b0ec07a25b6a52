"""What each step trains on, and at which rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from attnkern._core.errors import InputError, check_counts

_POOL = 100  # batches whose pairs are sorted together


class Dataset(Protocol):
    @property
    def lengths(self) -> Sequence[tuple[int, int]]:
        """For each pair, the tokens to predict and the tokens of the source."""

    def batch(self, indices: Sequence[int]) -> dict[str, Tensor | list[int]]:
        """The model's keyword arguments. Each has a row for each index, so that ranks can share them out.

        Tensors go to the model's device. Lists stay on the host, where the model can read them without waiting.
        """


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch_size: int  # pairs in a step, over all ranks
    learning_rate: float
    warmup: float = 0.0  # the share of the steps over which the rate rises
    decay: bool = True  # after that, it falls linearly to 0
    betas: tuple[float, float] = (0.9, 0.98)
    weight_decay: float = 0.01
    label_smoothing: float = 0.1
    clip: float = 1.0  # the gradient's largest norm
    patience: int = 3  # epochs without a lower validation loss
    max_steps: int | None = None

    def __post_init__(self) -> None:
        check_counts(epochs=self.epochs, batch_size=self.batch_size, patience=self.patience, max_steps=self.max_steps)
        if not (isinstance(self.learning_rate, int | float) and 0 < self.learning_rate < math.inf):
            raise InputError(f"`learning_rate` must be a number above 0, not {self.learning_rate!r}.")

    def but(self, **changes: Any) -> "Recipe":
        """A value of None changes nothing."""
        return replace(self, **{name: value for name, value in changes.items() if value is not None})

    def steps(self, pairs: int) -> tuple[int, int]:
        """In an epoch, and in all."""
        each = math.ceil(pairs / self.batch_size)
        return each, min(each * self.epochs, self.max_steps or each * self.epochs)

    def rate(self, step: int, steps: int) -> float:
        """At `step`, which counts from 0."""
        rising = round(self.warmup * steps)
        if step < rising:
            return self.learning_rate * (step + 1) / rising
        return self.learning_rate * ((steps - step) / (steps - rising) if self.decay else 1)


def check_seed(seed: object) -> None:
    if type(seed) is not int or not 0 <= seed < 2**63:
        raise InputError(f"`seed` must be a whole number from 0 to 2**63 - 1, not {seed!r}.")


def epoch_batches(lengths: Sequence[tuple[int, int]], size: int, seed: int, epoch: int) -> list[list[int]]:
    """Every index once, in batches of like length and in random order."""
    generator = np.random.default_rng([seed, epoch])
    order = generator.permutation(len(lengths)).tolist()
    found = [batch for pool in _chunks(order, size * _POOL) for batch in by_length(pool, lengths, size)]
    return [found[index] for index in generator.permutation(len(found))]


def by_length(indices: Sequence[int], lengths: Sequence[tuple[int, int]], size: int) -> list[list[int]]:
    return _chunks(sorted(indices, key=lambda index: (max(lengths[index]), lengths[index])), size)


def _chunks(items: list[int], size: int) -> list[list[int]]:
    return [items[first : first + size] for first in range(0, len(items), size)]
