"""Sentences as a model's tokens."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Encoded(NamedTuple):
    ids: list[int]  # all that the model reads before it starts to translate
    sentence: range  # where the sentence lies among them, without a prefix, a template or special tokens


@dataclass(frozen=True)
class Pair:
    line: int
    source: list[int]  # all that the encoder reads
    target: list[int]  # without the decoder's start token
    prefix: range  # the positions in `source` that are not stored
    cut: bool = False  # the target is a translation that reached the length cap, or was truncated
    truncated: bool = False  # the source was

    @property
    def columns(self) -> list[int]:
        return [position for position in range(len(self.source)) if position not in self.prefix]

    def translated(self, target: list[int], cut: bool) -> "Pair":
        return dataclasses.replace(self, target=target, cut=cut)


def common_start(*sequences: Sequence[int]) -> int:
    """How many tokens all the sequences begin with."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, columns))
