"""What every engine gives for a method."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from attnkern._decoding.tokens import Pair
from attnkern._decoding.transfer import Readback
from attnkern._runs.runs import Json


class MethodScores(NamedTuple):
    """One method's result for one pair, with the prefix's columns still in it."""

    pair: Pair
    method: str
    values: Tensor  # [T, S, width] if it has a hidden axis to reduce, or else [T, S]
    change: Tensor | None = None  # [T]: what each row of integrated gradients should sum to
    saturated: Tensor | None = None  # bool [T]: rows that the rounding of a probability near 1 has moved


class AttributionEngine(Protocol):
    settings: Json  # whatever decides its results
    environment: Json

    def check(self, pair: Pair, readback: Readback | None = None) -> None:
        """Raise unless the attributed pass gives the teacher's probabilities. `readback` may put that off."""

    def scores(self, pairs: Sequence[Pair]) -> Iterator[MethodScores]:
        """Each method for each pair, in any order."""
