"""From source tokens to the token that wins each step under each counterfactual."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from attnkern._errors import InputError
from attnkern._interventions import COUNTERFACTUALS, Counterfactual
from attnkern.hf._network import Network
from attnkern.hf._output import OutputLayer
from attnkern.hf._packing import batches, length_mask
from attnkern.hf._rules import Rules
from attnkern.hf._translate import Decoder, Trace, translate
from attnkern.probing._parallel import changed_states

# A batch holds fewer sentences once they are longer than this many tokens, so that its memory stays bounded.
_USUAL_LENGTH = 64


@dataclass(frozen=True)
class Experiment:
    layers: tuple[int, ...]
    heads: tuple[int, ...] | None = None
    kinds: tuple[str, ...] = COUNTERFACTUALS
    seed: int = 0


@dataclass(frozen=True)
class Outcome:
    tokens: list[int]
    forced: list[bool]
    cut: bool
    winners: dict[str, list[int]]  # by kind, one for each token


def sentence_seed(seed: int, source: Sequence[int]) -> int:
    text = " ".join(str(number) for number in (seed, *source))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little", signed=True)


class Engine:
    def __init__(self, network: Network, rules: Rules, experiment: Experiment, backend: str = "auto") -> None:
        self._network = network
        self._rules = rules
        self._experiment = experiment
        self._backend = backend
        self._output = OutputLayer(network, rules.never)

    @torch.no_grad()
    def run(self, sources: Sequence[Sequence[int]], batch_size: int) -> Iterator[tuple[int, Outcome]]:
        """Each source's index and outcome, in no particular order."""
        budget = batch_size * _USUAL_LENGTH
        for batch in batches([len(source) for source in sources], batch_size, budget):
            traces = self._translate([sources[index] for index in batch])
            # Grouped again, so that one runaway translation does not pad all the others.
            for group in batches([len(trace.tokens) for trace in traces], batch_size, budget // 2):
                outcomes = self._test([traces[place] for place in group])
                yield from zip([batch[place] for place in group], outcomes, strict=True)
            del traces  # before the next batch's are made

    def _translate(self, sources: Sequence[Sequence[int]]) -> list[Trace]:
        decoder = Decoder(self._network, sources, min(self._experiment.layers), self._backend)
        finished = dict(translate(decoder, self._output, self._rules, sources))
        return [finished[index] for index in range(len(sources))]

    def _test(self, traces: Sequence[Trace]) -> list[Outcome]:
        experiment, device = self._experiment, self._network.output_weight.device
        lengths = [len(trace.tokens) for trace in traces]
        forced = [self._rules.forced(step) is not None for step in range(max(lengths))]
        outcomes = [
            Outcome(
                tokens=trace.tokens,
                forced=forced[:length],
                cut=trace.tokens[-1] not in self._rules.ends or forced[length - 1],
                winners={kind: list(trace.tokens) for kind in experiment.kinds},
            )
            for trace, length in zip(traces, lengths, strict=True)
        ]
        tested = length_mask(lengths, device) & ~torch.tensor(forced, device=device)
        places = tested.nonzero().tolist()
        if not places:
            return outcomes

        seeds = torch.tensor([sentence_seed(experiment.seed, trace.source) for trace in traces], device=device)
        kinds = [Counterfactual(kind, experiment.heads, seeds) for kind in experiment.kinds]
        states = changed_states(self._network.decoder, traces, tested, kinds, experiment.layers, self._backend)
        banned = [traces[row].banned[step] for row, step in places]
        for kind, state in zip(experiment.kinds, states, strict=True):
            for (row, step), winner in zip(places, self._output.winners(state, banned), strict=True):
                outcomes[row].winners[kind][step] = winner
        return outcomes


@torch.no_grad()
def check_against_model(network: Network, model: Any, source: Sequence[int], start: int, backend: str) -> None:
    """Refuse a model whose own forward pass is not what the engine makes of its parts."""
    vocabulary, device = len(network.output_weight), network.output_weight.device
    target = [start, vocabulary // 2, vocabulary // 3][: network.positions]
    ids = torch.tensor([source], device=device)
    expected = model(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        decoder_input_ids=torch.tensor([target], device=device),
        use_cache=False,
        return_dict=True,
    ).logits[0]
    decoder = Decoder(network, [source], 0, backend)
    found = OutputLayer(network, ()).logits(torch.cat([decoder.step([token]) for token in target]))
    exact = found.dtype.itemsize >= 4 and (found.is_cpu or torch.backends.cuda.matmul.fp32_precision != "tf32")
    error = (found.float() - expected.float()).abs().max()
    if error > (1e-3 if exact else 1e-1) * expected.abs().max():
        raise InputError(
            f"the probe's logits differ from this model's own by {error:.2g}, so it would study another model. "
            "Remove any hooks, adapters or interventions; if there are none, please report this."
        )
