"""A parallel corpus in the teacher's tokens."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from attnkern._core.errors import InputError
from attnkern._decoding.teacher import Teacher
from attnkern._runs.checksums import digest
from attnkern._runs.runs import Json
from attnkern.corpus.pairs import Filters, Pairs


class Example(NamedTuple):
    """The ids are those of a map's columns and rows."""

    line: int
    source: list[int]
    target: list[int]
    reference: str
    truncated: bool = False


@dataclass(frozen=True)
class Split:
    names: Json  # of the source and the target, as they were given
    identity: Json  # their digests and their count of lines, under the names that a store has for them
    examples: list[Example]
    skipped: Counter[str]


def tokens_digest(splits: Iterable[Split]) -> str:
    return digest([[(example.source, example.target) for example in split.examples] for split in splits])


def read_split(corpus: Pairs, teacher: Teacher, filters: Filters) -> Split:
    assert corpus.target is not None
    examples, skipped = [], Counter[str]()
    for text in corpus:
        pair = teacher.tokenise(text, filters)
        if isinstance(pair, str):
            skipped[pair] += 1
        else:
            source = [pair.source[column] for column in pair.columns]
            examples.append(Example(pair.line, source, pair.target, text.target or "", pair.cut or pair.truncated))
    if not examples:
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in skipped.items())
        raise InputError(f"no pair of {corpus.source.name} is left. Skipped: {reasons}.")
    names = {"source": corpus.source.name, "target": corpus.target.name}
    identity = {"source": corpus.source.digest, "target": corpus.target.digest, "lines": corpus.source.lines}
    return Split(names, identity, examples, skipped)
