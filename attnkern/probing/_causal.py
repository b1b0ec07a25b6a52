"""The engine for a decoder-only model: all steps, and several kinds, in one forward pass of its own."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern._core.interventions import Counterfactual
from attnkern._decoding.causal.decoder import CausalCache, CausalDecoder
from attnkern._decoding.causal.forward import PackedModel, PositionRule, rule_of
from attnkern._decoding.packing import Packing, by_head, length_mask
from attnkern._decoding.rules import Rules
from attnkern._decoding.transfer import upload
from attnkern._decoding.translate import Trace
from attnkern._models.hf.attention import AttentionCall
from attnkern.functional import attention, attention_weights
from attnkern.probing._alone import StepsAlone, mix
from attnkern.probing._engine import Engine, Experiment, Ids, WeightAverager
from attnkern.probing._search import Reweigh

_MOST_TOKENS = 2048  # in a forward pass that holds several kinds


class CausalEngine(Engine[CausalCache]):
    def __init__(
        self, model: PackedModel, call_layers: Sequence[int], rules: Rules, experiment: Experiment, backend: str
    ) -> None:
        """`call_layers` has the layer of each attention call in a forward pass."""
        super().__init__(model, rules, experiment, backend)
        self._model, self._call_layers = model, call_layers

    def decoder(self, sources: Ids) -> CausalDecoder:
        return CausalDecoder(self._model, sources, self._calls(self.experiment.layers), self.backend)

    def changed(
        self,
        traces: Sequence[Trace[CausalCache]],
        tested: Packing,
        kinds: Sequence[Counterfactual],
        layers: Sequence[int],
        averager: WeightAverager | None,
    ) -> Iterator[Tensor]:
        changed_pass, calls = _ChangedPass(self._model, traces, tested), self._calls(layers)
        keys = kinds[0].keys  # which all kinds share
        assert not isinstance(keys, slice)
        flags = changed_pass.alone.flags(changed_pass.prompts if keys is None else keys)
        flagged, columns = [dataclasses.replace(kind, keys=flags) for kind in kinds], flags.any(0).nonzero()[:, 0]

        def attend(number: int, slot: int, call: AttentionCall) -> Tensor:
            q, k, mask, options = call.query, call.key, call.mask, {**call.options, "backend": self.backend}
            if averager and number in calls:
                if slot == 0:
                    averager.add(None, changed_pass.original_weights(number, call, options))
                if averager.wants(kinds[slot]):
                    weights = _applied_weights(q, k, mask, flagged[slot], columns, options)
                    averager.add(kinds[slot], changed_pass.on_prompt(weights))
            return attention(
                q, k, call.value, mask, counterfactual=flagged[slot] if number in calls else None, **options
            )

        size = max(1, _MOST_TOKENS // len(tested.rows))
        for first in range(0, len(kinds), size):
            yield from changed_pass.run(range(len(kinds))[first : first + size], attend)

    def reweighed(self, traces: Sequence[Trace[CausalCache]], tested: Packing, reweigh: Reweigh) -> Tensor:
        changed_pass, calls = _ChangedPass(self._model, traces, tested), self._calls(self.experiment.layers)

        def attend(number: int, slot: int, call: AttentionCall) -> Tensor:
            options = {**call.options, "backend": self.backend}
            if number not in calls:
                return attention(call.query, call.key, call.value, call.mask, **options)
            weights = attention_weights(call.query, call.key, call.mask, **options)
            new = reweigh(self._call_layers[number], changed_pass.on_prompt(weights), changed_pass.on_prompt(call.mask))
            return mix(weights.scatter(-1, changed_pass.prompt_columns.expand_as(new), new), call.value)

        [states] = changed_pass.run([0], attend)
        return states

    def _calls(self, layers: Sequence[int]) -> set[int]:
        return {number for number, layer in enumerate(self._call_layers) if layer in layers}


class _ChangedPass:
    def __init__(self, model: PackedModel, traces: Sequence[Trace[CausalCache]], tested: Packing) -> None:
        self._model, self._caches, self._packing = model, [trace.states for trace in traces], tested
        device, (_, steps) = tested.mask.device, tested.mask.shape
        self.prompts = length_mask([len(trace.source) for trace in traces], device)
        last = upload([len(trace.source) - 1 for trace in traces], device)  # step 0 is the prompt's last token
        self._positions = last[:, None] + torch.arange(steps, device=device)
        self.alone = StepsAlone(self._positions, max(len(trace.source) + len(trace.tokens) - 1 for trace in traces))
        self.prompt_columns = self.alone.columns(self.prompts.shape[1])
        inputs = [[trace.source[-1], *trace.tokens[:-1]] for trace in traces]
        self._ids = upload([row + [0] * (steps - len(row)) for row in inputs], device)
        self._buffers: dict[int, tuple[Tensor, Tensor]] = {}

    def run(self, slots: Sequence[int], attend: Callable[[int, int, AttentionCall], Tensor]) -> Sequence[Tensor]:
        """For each of `slots`, the last layer's output at the tested steps.

        `attend` takes the number of the call, the slot, and a padded call in which each step is alone.
        """
        packing, alone = self._packing, self.alone

        @functools.cache
        def mask_of(rule: PositionRule) -> Tensor:
            return alone.mask(rule.allowed(self._positions, alone.width))

        def attend_packed(number: int, call: AttentionCall) -> Tensor:
            (keys, values), mask, outputs = self._keys_and_values(number), mask_of(rule_of(call)), []
            parts = zip(*(x.chunk(len(slots)) for x in (call.query, call.key, call.value)), strict=True)
            for slot, packed in zip(slots, parts, strict=True):
                q, k, v = (by_head(packing.pad(x.flatten(1)), x.shape[1]) for x in packed)
                padded = call._replace(query=q, key=alone.join(keys, k), value=alone.join(values, v), mask=mask)
                outputs.append(packing.pack(attend(number, slot, padded)))
            return torch.cat(outputs).unflatten(1, (call.query.shape[1], -1))

        ids, positions = (x[packing.rows, packing.columns].repeat(len(slots)) for x in (self._ids, self._positions))
        return self._model.states(ids, positions, attend_packed).chunk(len(slots))

    def on_prompt(self, x: Tensor) -> Tensor:
        """The prompt's entries of weights or of a mask, `[B, H or 1, T, columns]`."""
        return x.gather(-1, self.prompt_columns.expand(-1, x.shape[1], -1, -1))

    def original_weights(self, number: int, call: AttentionCall, options: dict[str, Any]) -> Tensor:
        """On the prompt. An original step's own key is among the original columns."""
        q, width = _padded([cache.queries[number] for cache in self._caches], self.alone.steps), self.alone.width
        itself = torch.arange(width, device=q.device) == self._positions[:, None, :, None]
        weights = attention_weights(q, call.key[:, :, :width], call.mask[..., :width] | itself, **options)
        return weights[..., : self.prompts.shape[1]]

    def _keys_and_values(self, number: int) -> tuple[Tensor, Tensor]:
        """The original ones, with room for the changed ones, which each slot overwrites in turn."""
        if number not in self._buffers:
            columns = self.alone.width + self.alone.steps
            keys = _padded([cache.keys[number] for cache in self._caches], columns)
            self._buffers[number] = keys, _padded([cache.values[number] for cache in self._caches], columns)
        return self._buffers[number]


def _applied_weights(
    q: Tensor, k: Tensor, mask: Tensor, kind: Counterfactual, columns: Tensor, options: dict[str, Any]
) -> Tensor:
    """What `attention_weights` gives for `kind`, at less cost where the `columns` that hold its keys are few.

    The other columns keep their weights, so the kind is worked out on these alone and scaled to their total.
    """
    assert isinstance(kind.keys, Tensor)
    if 2 * len(columns) > k.shape[2]:
        return attention_weights(q, k, mask, counterfactual=kind, **options)
    weights = attention_weights(q, k, mask, **options)
    narrow: dict[str, Any] = {
        **options,
        "sinks": None,
        "counterfactual": dataclasses.replace(kind, keys=kind.keys[:, columns]),
    }
    total = weights[..., columns].sum(-1, keepdim=True)
    weights[..., columns] = total * attention_weights(q, k[:, :, columns], mask[..., columns], **narrow)
    return weights


def _padded(parts: Sequence[Tensor], columns: int) -> Tensor:
    """`[B, heads, columns, D]` from each sentence's `[heads, length, D]`."""
    buffer = parts[0].new_zeros(len(parts), parts[0].shape[0], columns, parts[0].shape[2])
    for row, part in enumerate(parts):
        buffer[row, :, : part.shape[1]] = part
    return buffer
