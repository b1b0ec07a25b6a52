"""From source tokens to the token that wins each step under each counterfactual, for any kind of model."""

import abc
import functools
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from attnkern._core.interventions import Counterfactual
from attnkern._decoding.output import TokenChooser
from attnkern._decoding.packing import Packing, batches, length_mask
from attnkern._decoding.rules import Rules
from attnkern._decoding.transfer import upload
from attnkern._decoding.translate import States, Stepper, Trace, translate
from attnkern.functional import attention_weights
from attnkern.probing._search import Finding, Reweigh, Search, StepSearch

# The default. A run stores its kinds, so a kind that is added to the kernels must not be added here.
PAPER_KINDS = ("random_permute", "uniform", "zero_out_max", "zero_out", "last_state", "only_max", "keep_max_uniform")

Ids = Sequence[Sequence[int]]

# A batch holds fewer sentences once they are longer than this many tokens, so that its memory stays bounded.
_USUAL_LENGTH = 64
_MOST_KINDS = 16  # in one pass, likewise
_SEARCHED_STEPS = 8  # at a time, for each sentence that a batch may hold. A backward pass keeps every layer's states.


class SweepCell(NamedTuple):
    """What one test of a sweep changes."""

    layer: int
    head: int | None  # None for all the experiment's heads


@dataclass(frozen=True)
class Experiment:
    layers: tuple[int, ...]
    heads: tuple[int, ...] | None = None
    kinds: tuple[str, ...] = PAPER_KINDS
    seed: int = 0
    permutations: int = 1  # number i is the one that `seed + i` draws
    cells: tuple[SweepCell, ...] = ()
    search: Search | None = None


@dataclass(frozen=True)
class Effect:
    """Of one counterfactual, at each step."""

    winners: list[int]
    logprobs: list[float] = field(compare=False)  # of the translation's token


@dataclass(frozen=True)
class Outcome:
    tokens: list[int]
    forced: list[bool]
    cut: bool
    original: Effect
    effects: dict[str, Effect]  # by kind
    further: list[Effect]  # of the permutations after the first
    cells: list[dict[str, Effect]]  # as in the experiment
    attention: Tensor = field(compare=False)  # [1 + kinds, T, S]
    findings: dict[int, Finding] = field(compare=False)  # of a search, by step

    @property
    def winners(self) -> dict[str, list[int]]:
        return {kind: effect.winners for kind, effect in self.effects.items()}


def sentence_seed(seed: int, source: Sequence[int]) -> int:
    text = " ".join(str(number) for number in (seed, *source))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little", signed=True)


class WeightAverager:
    """Averages the weights that are applied over the changed layers and heads, for the original and for `kinds`."""

    def __init__(
        self, kinds: Sequence[Counterfactual], experiment: Experiment, backend: str, device: torch.device
    ) -> None:
        self._sums: dict[Counterfactual | None, Tensor | float] = dict.fromkeys([None, *kinds], 0.0)
        self._counts = Counter[Counterfactual | None]()
        self._heads = slice(None) if experiment.heads is None else upload(experiment.heads, device)
        self._backend = backend

    def wants(self, kind: Counterfactual | None) -> bool:
        return kind in self._sums

    def add(self, kind: Counterfactual | None, weights: Tensor) -> None:
        """One layer's weights, `[B, H, T, S]`."""
        self._sums[kind] += weights[:, self._heads].mean(1, dtype=torch.float32)
        self._counts[kind] += 1

    def see(self, kinds: Sequence[Counterfactual | None], q: Tensor, k: Tensor, mask: Tensor, scale: float) -> None:
        """Compute the weights of one layer, and add them."""
        for kind in filter(self.wants, kinds):
            self.add(kind, attention_weights(q, k, mask, scale=scale, counterfactual=kind, backend=self._backend))

    def means(self) -> Tensor:
        """`[B, 1 + kinds, T, S]`."""
        return torch.stack([torch.as_tensor(total) / self._counts[kind] for kind, total in self._sums.items()], 1)


class Engine(abc.ABC, Generic[States]):
    def __init__(self, output: TokenChooser, rules: Rules, experiment: Experiment, backend: str) -> None:
        self.output, self.rules, self.experiment, self.backend = output, rules, experiment, backend

    @abc.abstractmethod
    def decoder(self, sources: Ids) -> Stepper[States]:
        """Ready for its first step."""

    @abc.abstractmethod
    def changed(
        self,
        traces: Sequence[Trace[States]],
        tested: Packing,
        kinds: Sequence[Counterfactual],
        layers: Sequence[int],
        averager: WeightAverager | None,
    ) -> Iterable[Tensor]:
        """For each kind, what the output layer takes, with a row for each `tested` step."""

    @abc.abstractmethod
    def reweighed(self, traces: Sequence[Trace[States]], tested: Packing, reweigh: Reweigh) -> Tensor:
        """Likewise, with the weights that `reweigh` gives in the experiment's layers. It is differentiable in those."""

    def searched_steps(self, batch_size: int, source_length: int) -> int:
        """How many steps to search at a time."""
        return max(1, batch_size * _SEARCHED_STEPS * _USUAL_LENGTH // max(source_length, _USUAL_LENGTH))

    @torch.no_grad()
    def run(
        self, sources: Ids, batch_size: int, references: Ids | None = None, spans: Sequence[range] | None = None
    ) -> Iterator[tuple[int, Outcome]]:
        """Each source's index and outcome, in no particular order. With `spans`, only those tokens' weights change."""
        for batch, traces in self.translations(sources, batch_size, references):
            # Grouped again, so that one runaway translation does not pad all the others.
            for group in batches([len(trace.tokens) for trace in traces], batch_size, batch_size * _USUAL_LENGTH // 2):
                indices = [batch[place] for place in group]
                changed = None if spans is None else [spans[index] for index in indices]
                outcomes = _GroupTest(self, [traces[place] for place in group], changed).outcomes(batch_size)
                yield from zip(indices, outcomes, strict=True)
            traces.clear()  # before the next batch's are made

    @torch.no_grad()
    def translations(
        self, sources: Ids, batch_size: int, references: Ids | None = None
    ) -> Iterator[tuple[list[int], list[Trace[States]]]]:
        """The indices and the traces of each batch."""
        for batch in batches([len(source) for source in sources], batch_size, batch_size * _USUAL_LENGTH):
            ids = [sources[index] for index in batch]
            given = None if references is None else [references[index] for index in batch]
            finished = dict(translate(self.decoder(ids), self.output, self.rules, ids, given))
            yield batch, [finished.pop(row) for row in range(len(ids))]


class _GroupTest(Generic[States]):
    """All the tests of one group of translations."""

    def __init__(self, engine: Engine[States], traces: Sequence[Trace[States]], spans: Sequence[range] | None) -> None:
        self._engine, self._traces, self._device = engine, traces, engine.output.device
        self._spans = spans or [range(len(trace.source)) for trace in traces]
        lengths = [len(trace.tokens) for trace in traces]
        self._forced = [engine.rules.forced(step) is not None for step in range(max(lengths))]
        tested = length_mask(lengths) & ~torch.tensor(self._forced, device="cpu")
        self._tested, self._places = Packing(tested, self._device), tested.nonzero().tolist()
        columns = range(max(len(trace.source) for trace in traces))
        self._keys = None if spans is None else upload([[x in span for x in columns] for span in spans], self._device)

    def outcomes(self, batch_size: int) -> list[Outcome]:
        experiment = self._engine.experiment
        names, count = experiment.kinds, len(experiment.kinds)
        kinds = self._kinds(names, experiment.heads)
        averager = WeightAverager(kinds, experiment, self._engine.backend, self._device)
        for draw in range(1, experiment.permutations):
            kinds += self._kinds(["random_permute"], experiment.heads, draw)
        effects = self._effects(kinds, experiment.layers, averager)
        cells = [
            self._effects(self._kinds(names, experiment.heads if head is None else (head,)), [layer], None)
            for layer, head in experiment.cells
        ]
        if self._places:
            attention = (averager.means() * self._tested.mask[:, None, :, None]).cpu()
        else:
            widest = max(len(trace.source) for trace in self._traces)
            attention = torch.zeros(len(self._traces), 1 + count, len(self._forced), widest)
        findings = self._findings(batch_size)
        return [
            Outcome(
                tokens=trace.tokens,
                forced=self._forced[: len(trace.tokens)],
                cut=not self._engine.rules.has_ended(trace.tokens) or self._forced[len(trace.tokens) - 1],
                original=Effect(trace.chosen, trace.logprobs),
                effects=dict(zip(names, effects[row][:count], strict=True)),
                further=effects[row][count:],
                cells=[dict(zip(names, cell[row], strict=True)) for cell in cells],
                attention=attention[row, :, : len(trace.tokens), : len(trace.source)],
                findings=findings[row],
            )
            for row, trace in enumerate(self._traces)
        ]

    def _findings(self, batch_size: int) -> list[dict[int, Finding]]:
        engine, found = self._engine, [dict[int, Finding]() for _ in self._traces]
        if engine.experiment.search is None:
            return found
        size = engine.searched_steps(batch_size, max(len(trace.source) for trace in self._traces))
        for start in range(0, len(self._places), size):
            places = self._places[start : start + size]
            rows = slice(places[0][0], places[-1][0] + 1)
            traces, local = self._traces[rows], [(row - rows.start, step) for row, step in places]
            run = functools.partial(engine.reweighed, traces)
            search = StepSearch(run, engine.output, traces, local, self._spans[rows], engine.experiment.heads)
            for (row, step), finding in zip(places, search.findings(engine.experiment.search), strict=True):
                found[row][step] = finding
        return found

    def _kinds(self, names: Sequence[str], heads: tuple[int, ...] | None, draw: int = 0) -> list[Counterfactual]:
        seed = self._engine.experiment.seed + draw
        seeds = upload([sentence_seed(seed, trace.source) for trace in self._traces], self._device)
        return [Counterfactual(name, heads, seeds, keys=self._keys) for name in names]

    def _effects(
        self, kinds: Sequence[Counterfactual], layers: Sequence[int], averager: WeightAverager | None
    ) -> list[list[Effect]]:
        """By translation, then by kind. A forced step keeps its original result."""
        engine, traces, places = self._engine, self._traces, self._places
        effects = [[Effect(list(trace.chosen), list(trace.logprobs)) for _ in kinds] for trace in traces]
        banned = [traces[row].banned[step] for row, step in places]
        tokens = [traces[row].tokens[step] for row, step in places]
        for first in range(0, len(kinds) if places else 0, _MOST_KINDS):
            part = kinds[first : first + _MOST_KINDS]
            states = engine.changed(traces, self._tested, part, layers, None if first else averager)
            for slot, state in enumerate(states, first):
                for (row, step), winner, logprob in zip(
                    places, *engine.output.choose(state, banned, tokens), strict=True
                ):
                    effects[row][slot].winners[step], effects[row][slot].logprobs[step] = winner, logprob
        return effects
