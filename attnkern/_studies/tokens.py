"""A pair of sentences as the teacher's tokens."""

import dataclasses
import hashlib
from dataclasses import dataclass
from typing import Any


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


def vocabulary_digest(tokenizer: Any) -> str:
    vocabularies = [tokenizer.get_vocab(), getattr(tokenizer, "target_encoder", {})]  # Marian may have two
    return hashlib.sha256(repr([sorted(one.items()) for one in vocabularies]).encode()).hexdigest()
