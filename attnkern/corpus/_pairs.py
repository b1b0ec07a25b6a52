"""Two corpora aligned line by line, and the filters that drop unlikely pairs."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from attnkern._errors import InputError, check_counts
from attnkern.corpus._corpus import Corpus, Source, open_corpus


class TextPair(NamedTuple):
    number: int  # the line, from 1
    source: str
    target: str | None  # None where there is no target corpus


@dataclass(frozen=True)
class Pairs:
    source: Corpus
    target: Corpus | None

    def __iter__(self) -> Iterator[TextPair]:
        targets = itertools.repeat(None) if self.target is None else (line.text for line in self.target)
        return (TextPair(*line, target) for line, target in zip(self.source, targets, strict=False))


@contextlib.contextmanager
def open_pairs(
    source: Source,
    target: Source | None = None,
    *,
    languages: tuple[str | None, str | None] = (None, None),
    need_target: bool = False,
) -> Iterator[Pairs]:
    if need_target and target is None:
        raise InputError("give --target, with a translation of each line of the source.")
    with open_corpus(source) as first, contextlib.nullcontext() if target is None else open_corpus(target) as second:
        if second is not None and first.lines != second.lines:
            raise InputError(
                f"the source ({first.name}) has {first.lines:,} lines and the target ({second.name}) has "
                f"{second.lines:,}, so line {min(first.lines, second.lines) + 1:,} has no partner. "
                "Give two files in which each line translates the same line of the other."
            )
        yield Pairs(first, second)


@dataclass(frozen=True)
class Filters:
    """A limit that is None drops nothing. Token counts leave out the prefix and the special tokens."""

    min_tokens: int | None = None
    max_tokens: int | None = None
    max_ratio: float | None = None  # the longer side's tokens over the shorter side's
    max_distance: float | None = None  # character edits over the length of the longer text

    def __post_init__(self) -> None:
        check_counts(min_tokens=self.min_tokens, max_tokens=self.max_tokens)
        if self.min_tokens and self.max_tokens and self.min_tokens > self.max_tokens:
            raise InputError(f"--min-tokens is {self.min_tokens}, which is above --max-tokens, {self.max_tokens}.")
        if self.max_ratio is not None and not self.max_ratio >= 1:
            raise InputError(f"--max-ratio is the longer side over the shorter, so at least 1, not {self.max_ratio}.")
        if self.max_distance is not None and not 0 <= self.max_distance <= 1:
            raise InputError(f"--max-distance must be from 0 to 1, not {self.max_distance}.")

    def drops(self, pair: TextPair, lengths: list[int]) -> str | None:
        """The name of the first limit that the pair breaks, given the token count of each side that it has."""
        if self.min_tokens is not None and min(lengths) < self.min_tokens:
            return "min_tokens"
        if self.max_tokens is not None and max(lengths) > self.max_tokens:
            return "max_tokens"
        if self.max_ratio is not None and max(lengths) / min(lengths) > self.max_ratio:
            return "max_ratio"
        if self.max_distance is None or pair.target is None:
            return None
        return "max_distance" if Levenshtein.normalized_distance(pair.source, pair.target) > self.max_distance else None


PAPER = Filters(min_tokens=3, max_tokens=128, max_ratio=1.7)  # the paper gives no limit for the distance
