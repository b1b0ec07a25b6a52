"""Pairs of sentences as the LSTM trains on them."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attnkern._core.errors import InputError
from attnkern._fitting import held_out
from attnkern.corpus.pairs import Pairs
from attnkern.probing._lstm.moses import END, PAD, Moses, Vocabulary


@dataclass(frozen=True)
class Bitext:
    sources: list[list[str]]
    targets: list[list[str]]
    references: list[str]  # the targets as they were written
    lines: list[int]

    def __getitem__(self, part: slice) -> "Bitext":
        return Bitext(self.sources[part], self.targets[part], self.references[part], self.lines[part])

    def hold_out(self) -> tuple["Bitext", "Bitext"]:
        """Most of the pairs, and the last few."""
        count = held_out(len(self.lines))
        return self[:-count], self[-count:]


def read_bitext(corpus: Pairs, tokenisers: Sequence[Moses], longest: int) -> tuple[Bitext, Counter[str]]:
    """The pairs with up to `longest` tokens a side, and how many others were skipped for each reason."""
    text, skipped = Bitext([], [], [], []), Counter[str]()
    first, second = tokenisers
    for pair in corpus:
        reference = pair.target or ""
        source, target = list(map(sys.intern, first.split(pair.source))), list(map(sys.intern, second.split(reference)))
        if not source or not target:
            skipped["blank"] += 1
        elif max(len(source), len(target)) > longest:
            skipped["too_long"] += 1
        else:
            text.sources.append(source)
            text.targets.append(target)
            text.references.append(reference)
            text.lines.append(pair.number)
    if not text.lines:
        raise InputError(
            f"no pair of {corpus.source.name} has from 1 to {longest} tokens a side. Put one sentence on each line."
        )
    return text, skipped


class BitextDataset:
    """A bitext's ids, for the training loop."""

    def __init__(self, text: Bitext, source: Vocabulary, target: Vocabulary) -> None:
        self.sources = [source.ids(tokens) for tokens in text.sources]
        self._targets = [[*target.ids(tokens), END] for tokens in text.targets]
        self.lengths = [(len(after), len(before)) for before, after in zip(self.sources, self._targets, strict=True)]

    def batch(self, indices: Sequence[int]) -> dict[str, Tensor | list[int]]:
        batch: dict[str, Tensor | list[int]] = {}
        for name, side in (("source", self.sources), ("target", self._targets)):
            rows = [torch.tensor(side[index]) for index in indices]
            batch[name] = pad_sequence(rows, batch_first=True, padding_value=PAD)
            batch[f"{name}_lengths"] = [len(row) for row in rows]
        return batch

    def log_shares(self, vocabulary: int) -> Tensor:
        """Of each target token, with one added to every count."""
        counts = (
            torch.tensor([token for target in self._targets for token in target]).bincount(minlength=vocabulary) + 1
        )
        return (counts / counts.sum()).log()
