"""The engine for a decoder-only model: each step tested alone, and all steps and kinds in one forward pass.

A changed step attends to the original keys and values of the positions before it, and to its own changed key and value.
So each layer has one buffer: the original columns, then a column for each step, which each kind overwrites in turn.
For a prompt of three tokens, whose last is step 0:

                prompt   generated   changed
    step 0      1 1 0    0 0         1 0 0
    step 1      1 1 1    0 0         0 1 0
    step 2      1 1 1    1 0         0 0 1
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnkern._core.interventions import Counterfactual
from attnkern._decoding.causal.decoder import CausalCache, CausalDecoder
from attnkern._decoding.causal.forward import PackedModel, PositionRule, rule_of
from attnkern._decoding.packing import Packing, by_head, length_mask
from attnkern._decoding.routing import AttentionCall
from attnkern._decoding.rules import Rules
from attnkern._decoding.transfer import upload
from attnkern._decoding.translate import Trace
from attnkern.functional import attention, attention_weights
from attnkern.probing._engine import Engine, Experiment, Ids, WeightAverager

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
        changed_pass = _ChangedPass(traces, tested, self._calls(layers), averager, self.backend)
        size = max(1, _MOST_TOKENS // len(tested.rows))
        for first in range(0, len(kinds), size):
            yield from changed_pass.run(self._model, kinds[first : first + size], with_original=first == 0)

    def _calls(self, layers: Collection[int]) -> set[int]:
        return {number for number, layer in enumerate(self._call_layers) if layer in layers}


class _ChangedPass:
    def __init__(
        self,
        traces: Sequence[Trace[CausalCache]],
        tested: Packing,
        changed_calls: Collection[int],
        averager: WeightAverager | None,
        backend: str,
    ) -> None:
        self._caches, self._packing = [trace.states for trace in traces], tested
        self._changed_calls, self._averager, self._backend = changed_calls, averager, backend
        device, (_, self._steps) = tested.mask.device, tested.mask.shape
        self._prompts = length_mask([len(trace.source) for trace in traces], device)
        self._originals = max(len(trace.source) + len(trace.tokens) - 1 for trace in traces)  # columns
        self._last = upload([len(trace.source) - 1 for trace in traces], device)  # the position of step 0
        self._positions = self._last[:, None] + torch.arange(self._steps, device=device)
        inputs = [[trace.source[-1], *trace.tokens[:-1]] for trace in traces]
        self._ids = upload([row + [0] * (self._steps - len(row)) for row in inputs], device)
        self._buffers: dict[int, tuple[Tensor, Tensor]] = {}

    def run(self, model: PackedModel, kinds: Sequence[Counterfactual], with_original: bool) -> Sequence[Tensor]:
        """For each kind, the last layer's output at the tested steps."""
        packing, mask_of = self._packing, functools.cache(self._mask)
        flags = self._flags(kinds[0].keys)  # which all kinds share
        flagged = [dataclasses.replace(kind, keys=flags) for kind in kinds]
        columns = flags.any(0).nonzero()[:, 0]

        def attend(number: int, call: AttentionCall) -> Tensor:
            heads, changes = call.query.shape[1], number in self._changed_calls
            (k, v), mask = self._keys_and_values(number), mask_of(rule_of(call))
            options = {**call.options, "backend": self._backend}
            if changes and with_original and self._averager:
                self._average_original(number, k, mask, options)
            outputs = []
            parts = zip(*(x[:, :, 0].chunk(len(kinds)) for x in (call.query, call.key, call.value)), strict=True)
            for kind, counterfactual, (query, key, value) in zip(kinds, flagged, parts, strict=True):
                k[:, :, self._originals :][packing.rows, :, packing.columns] = key
                v[:, :, self._originals :][packing.rows, :, packing.columns] = value
                q = by_head(packing.pad(query.flatten(1)), heads)
                mixed = attention(q, k, v, mask, counterfactual=counterfactual if changes else None, **options)
                outputs.append(packing.pack(mixed))
                if changes and self._averager and self._averager.wants(kind):
                    weights = _applied_weights(q, k, mask, counterfactual, columns, options)
                    self._averager.add(kind, self._on_prompt(weights))
            return torch.cat(outputs).unflatten(1, (heads, -1))

        ids, positions = (x[packing.rows, packing.columns].repeat(len(kinds)) for x in (self._ids, self._positions))
        return model.states(ids, positions, attend).chunk(len(kinds))

    def _keys_and_values(self, number: int) -> tuple[Tensor, Tensor]:
        if number not in self._buffers:
            columns = self._originals + self._steps
            keys = _padded([cache.keys[number] for cache in self._caches], columns)
            self._buffers[number] = keys, _padded([cache.values[number] for cache in self._caches], columns)
        return self._buffers[number]

    def _mask(self, rule: PositionRule) -> Tensor:
        device = self._positions.device
        earlier = torch.arange(self._originals, device=device) < self._positions[:, None, :, None]
        same = torch.eye(self._steps, dtype=torch.bool, device=device).expand(len(earlier), 1, -1, -1)
        return torch.cat([rule.allowed(self._positions, self._originals) & earlier, same], -1)

    def _flags(self, keys: Tensor | None) -> Tensor:
        """From flags on the prompt to flags on the buffer, where step 0's changed column is the prompt's last token."""
        keys = self._prompts if keys is None else keys
        flags = F.pad(keys, (0, self._originals + self._steps - keys.shape[1]))
        flags[:, self._originals] = keys.gather(1, self._last[:, None])[:, 0]
        return flags

    def _on_prompt(self, weights: Tensor) -> Tensor:
        """The other way, for weights `[B, H, T, columns]`."""
        rows = torch.arange(len(weights), device=weights.device)
        weights[rows, :, 0, self._last] = weights[:, :, 0, self._originals].clone()
        return weights[..., : self._prompts.shape[1]]

    def _average_original(self, number: int, k: Tensor, mask: Tensor, options: dict[str, Any]) -> None:
        """An original step's own key is among the original columns."""
        assert self._averager is not None
        q = _padded([cache.queries[number] for cache in self._caches], self._steps)
        itself = torch.arange(self._originals, device=q.device) == self._positions[:, None, :, None]
        allowed = mask[..., : self._originals] | itself
        weights = attention_weights(q, k[:, :, : self._originals], allowed, **options)
        self._averager.add(None, weights[..., : self._prompts.shape[1]])


def _applied_weights(
    q: Tensor, k: Tensor, mask: Tensor, kind: Counterfactual, columns: Tensor, options: dict[str, Any]
) -> Tensor:
    """What `attention_weights` gives for `kind`, at less cost where the `columns` that hold its keys are few.

    The other columns keep their weights, so the kind is worked out on these alone and scaled to their total.
    """
    assert kind.keys is not None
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
