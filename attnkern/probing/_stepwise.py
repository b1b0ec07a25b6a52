"""The engine for a decoder-only model whose steps cannot run side by side, such as a hybrid with recurrent layers.

It follows the definition: each step runs the whole text so far again, with only its last position changed.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnkern._core.interventions import Counterfactual
from attnkern._decoding.output import TokenChooser
from attnkern._decoding.packing import Packing
from attnkern._decoding.rules import Rules
from attnkern._decoding.transfer import upload
from attnkern._decoding.translate import Trace
from attnkern._decoding.twins import configs
from attnkern._models.hf.attention import Attend, AttentionCall, routed
from attnkern.functional import attention, attention_weights
from attnkern.probing._alone import mix
from attnkern.probing._engine import Engine, Experiment, Ids, Outcome, WeightAverager
from attnkern.probing._search import Reweigh


class WholeModel(TokenChooser):
    """Its states are the logits themselves."""

    def __init__(self, model: Any, vocabulary: int, never: Sequence[int], backend: str) -> None:
        super().__init__(vocabulary, never, model.device)
        self._model, self._configs, self.backend = model, configs(model), backend
        takes = inspect.signature(model.forward).parameters
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}

    def logits(self, states: Tensor) -> Tensor:
        return states.clone()

    def next_logits(self, text: Sequence[int], copies: int = 1, attend: Attend | None = None) -> Tensor:
        """`[copies, vocabulary]`."""
        ids = upload([text] * copies, self.device)
        with routed(self._configs, attend or self.plain_attention):
            output = self._model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **self._options)
        return output.logits[:, -1].clone()

    def plain_attention(self, call: AttentionCall) -> Tensor:
        options = {"is_causal": call.mask is None, "bias": call.bias, "backend": self.backend, **call.options}
        return attention(call.query, call.key, call.value, call.mask, **options)


class StepwiseEngine(Engine[None]):
    def __init__(self, model: WholeModel, call_layers: Sequence[int], rules: Rules, experiment: Experiment) -> None:
        super().__init__(model, rules, experiment, model.backend)
        self._model, self._call_layers = model, call_layers

    def run(
        self, sources: Ids, batch_size: int, references: Ids | None = None, spans: Sequence[range] | None = None
    ) -> Iterator[tuple[int, Outcome]]:
        return super().run(sources, 1, references, spans)  # recurrent layers would read the padding of a batch

    def decoder(self, sources: Ids) -> "_UncachedDecoder":
        [prompt] = sources
        return _UncachedDecoder(self._model, prompt)

    def changed(
        self,
        traces: Sequence[Trace[None]],
        tested: Packing,
        kinds: Sequence[Counterfactual],
        layers: Sequence[int],
        averager: WeightAverager | None,
    ) -> Sequence[Tensor]:
        [trace] = traces
        entries: list[Counterfactual | None] = [None, *kinds]
        steps = [self._step(trace, step, entries, layers) for step in tested.columns.tolist()]
        if averager:
            for by_step in zip(*(weights for _, weights in steps), strict=True):  # for each changed call
                packed = torch.stack(by_step, 2)  # [entries, H, tested steps, prompt]
                weights = packed.new_zeros(*packed.shape[:2], tested.mask.shape[1], packed.shape[3])
                weights[:, :, tested.columns] = packed
                for entry, part in zip(entries, weights.split(1), strict=True):
                    if averager.wants(entry):
                        averager.add(entry, part)
        return torch.stack([logits for logits, _ in steps], 1)[1:].unbind()

    def searched_steps(self, batch_size: int, source_length: int) -> int:
        return 1

    def reweighed(self, traces: Sequence[Trace[None]], tested: Packing, reweigh: Reweigh) -> Tensor:
        [trace], [step], numbers = traces, tested.columns.tolist(), itertools.count()
        prompt = len(trace.source)

        def attend(call: AttentionCall) -> Tensor:
            output = self._model.plain_attention(call)
            if (layer := self._call_layers[next(numbers)]) not in self.experiment.layers:
                return output
            mask, bias = (None if x is None else x[:, :, -1:] for x in (call.mask, call.bias))
            options = {"bias": bias, "backend": self.backend, **call.options}
            weights = attention_weights(call.query[:, :, -1:], call.key, mask, **options)
            allowed = attention_weights(call.query[:, :, -1:], call.key, mask, counterfactual="uniform", **options) > 0
            at_every_step = weights[..., :prompt].expand(-1, -1, len(trace.tokens), -1)
            new = reweigh(layer, at_every_step, allowed[..., :prompt])[:, :, step, None]
            return torch.cat([output[:, :, :-1], mix(torch.cat([new, weights[..., prompt:]], -1), call.value)], 2)

        return self._model.next_logits([*trace.source, *trace.tokens[:step]], 1, attend)

    def _step(
        self, trace: Trace[None], step: int, entries: Sequence[Counterfactual | None], layers: Collection[int]
    ) -> tuple[Tensor, list[Tensor]]:
        """With a row of the batch for each entry: the logits, and each changed call's weights on the prompt."""
        prompt, numbers, applied = len(trace.source), itertools.count(), []
        whole_prompt = torch.ones(1, prompt, dtype=torch.bool, device=self._model.device)
        flagged = [
            x and dataclasses.replace(x, keys=F.pad(x.keys if isinstance(x.keys, Tensor) else whole_prompt, (0, step)))
            for x in entries
        ]

        def attend(call: AttentionCall) -> Tensor:
            output = self._model.plain_attention(call)
            if self._call_layers[next(numbers)] not in layers:
                return output
            weights = []
            for row, kind in enumerate(flagged):
                q, k, v = call.query[row, None, :, -1:], call.key[row, None], call.value[row, None]
                mask, bias = (None if x is None else x[row % len(x), None, :, -1:] for x in (call.mask, call.bias))
                options = {"bias": bias, "counterfactual": kind, "backend": self.backend, **call.options}
                output[row, None, :, -1:] = attention(q, k, v, mask, **options)
                weights.append(attention_weights(q, k, mask, **options)[:, :, 0, :prompt])
            applied.append(torch.cat(weights))
            return output

        return self._model.next_logits([*trace.source, *trace.tokens[:step]], len(entries), attend), applied


class _UncachedDecoder:
    def __init__(self, model: WholeModel, prompt: Sequence[int]) -> None:
        self._model, self._text, self._started = model, list(prompt), False

    def step(self, tokens: Sequence[int]) -> Tensor:
        if self._started:
            self._text += tokens
        self._started = True
        return self._model.next_logits(self._text)

    def retire(self, row: int, source_length: int) -> None:
        pass
