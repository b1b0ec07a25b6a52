"""Two corpora aligned line by line, and the filters that drop unlikely pairs."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from attnkern._core.errors import InputError, check_counts
from attnkern._core.imports import require
from attnkern.corpus._read import read
from attnkern.corpus._table import WantedSide
from attnkern.corpus.address import parse
from attnkern.corpus.language_codes import Languages
from attnkern.corpus.sentences import Corpus, Source, copied, name_of, open_side, show_first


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
    source: Source, target: Source | None = None, *, languages: Languages = (None, None), need_target: bool = False
) -> Iterator[Pairs]:
    """Read both sides to the end. Without `target`, a table supplies it if it can, and must if `need_target`."""
    with contextlib.ExitStack() as stack:
        sides = _from_one_input(source, target, languages, need_target, stack)
        sides = sides or stack.enter_context(open_side(source, "source", languages))
        if target is not None and len(sides) == 1:
            sides = sides + stack.enter_context(open_side(target, "target", languages))
        first, second = sides[0], sides[1] if len(sides) > 1 else None
        if second is None and need_target:
            raise InputError(f"{first.name} has no translations in it. Give `target`, or a table with both sides.")
        if second is not None and first.lines != second.lines:
            sizes = f"({first.name}) has {first.lines:,} lines and the target ({second.name}) has {second.lines:,}"
            fault = f"the source {sizes}, so line {min(first.lines, second.lines) + 1:,} has no partner"
            raise InputError(f"{fault}. Give two files in which each line translates the same line of the other.")
        show_first(sides)
        yield Pairs(first, second)


def _from_one_input(
    source: Source, target: Source | None, languages: Languages, need_target: bool, stack: contextlib.ExitStack
) -> list[Corpus]:
    """The sides, read in one pass because the input may be a pipe. Empty if they come from different places."""
    other = source if target is None else target
    if not (isinstance(source, str | os.PathLike) and isinstance(other, str | os.PathLike)):
        return []
    first, second = parse(source), parse(other)
    if (first.kind, first.place) != (second.kind, second.place):
        if first.is_stdin and second.is_stdin:
            raise InputError("standard input can be read only once. Give it as `source` alone, with both sides in it.")
        return []
    if target is not None and not (first.format or first.is_stdin or first.columns or second.columns):
        return []  # plain text, given twice
    source_column = next(iter(first.columns), None)
    target_column = next(reversed(second.columns[target is None :]), None)
    wanted = [
        WantedSide("source", languages[0], source_column),
        WantedSide("target", languages[1], target_column, optional=not (need_target or target or target_column)),
    ]
    sides = stack.enter_context(copied(read(first, wanted, languages), [name_of(source), name_of(other)]))
    if target is not None and len(sides) == 1 and first.is_stdin:
        raise InputError("standard input is plain text, so it holds only one side. Give the other as a file.")
    return sides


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
            raise InputError(f"`min_tokens` is {self.min_tokens}, which is above `max_tokens`, {self.max_tokens}.")
        if self.max_ratio is not None and not self.max_ratio >= 1:
            raise InputError(f"`max_ratio` is the longer side over the shorter, so at least 1, not {self.max_ratio}.")
        if self.max_distance is not None and not 0 <= self.max_distance <= 1:
            raise InputError(f"`max_distance` must be from 0 to 1, not {self.max_distance}.")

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
        edits = require("rapidfuzz.distance.Levenshtein", "`max_distance`")
        return "max_distance" if edits.normalized_distance(pair.source, pair.target) > self.max_distance else None


PAPER = Filters(min_tokens=3, max_tokens=128, max_ratio=1.7)  # the paper gives no limit for the distance
