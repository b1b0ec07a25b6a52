"""The engine for a `Translator`. Attention comes once in a step, so all counterfactuals share their scores."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attnkern._core.errors import InputError
from attnkern._core.interventions import Counterfactual
from attnkern._decoding.output import TokenChooser
from attnkern._decoding.packing import Packing, length_mask
from attnkern._decoding.rules import DEFAULT_MAX_NEW_TOKENS, Rules
from attnkern._decoding.transfer import upload
from attnkern._decoding.translate import Trace
from attnkern.functional import attention, attention_weights, counterfactuals
from attnkern.probing._engine import Engine, Experiment, Ids, WeightAverager
from attnkern.probing._search import Reweigh
from attnkern.probing._translator import Translator

DEFAULT_SOURCE_LIMIT = 512
SINGLE = Experiment(layers=(0,), heads=(0,))


class Steps(NamedTuple):
    queries: Tensor  # [T, D]
    hidden: Tensor  # [T, H]
    keys: Tensor  # [S, D]
    values: Tensor  # [S, V]


def rules_of(model: Translator, max_new_tokens: int | None) -> Rules:
    return Rules(model.start, (model.end,), max_new_tokens or DEFAULT_MAX_NEW_TOKENS, never=tuple(model.banned))


class RecurrentEngine(Engine[Steps]):
    def __init__(self, model: Translator, rules: Rules, experiment: Experiment = SINGLE, backend: str = "auto") -> None:
        self._model, self._predictor = model, _Predictor(model, rules.never)
        super().__init__(self._predictor, rules, experiment, backend)

    def decoder(self, sources: Ids) -> "_RecurrentDecoder":
        decoder = _RecurrentDecoder(self._model, sources, self.output.device, self.backend)
        self._predictor.context_width = decoder.values.shape[2]
        return decoder

    def changed(
        self,
        traces: Sequence[Trace[Steps]],
        tested: Packing,
        kinds: Sequence[Counterfactual],
        layers: Sequence[int],
        averager: WeightAverager | None,
    ) -> list[Tensor]:
        q, hidden, k, v, mask = _padded(traces)
        if averager:
            averager.see([None, *kinds], q, k, mask, 1.0)
        contexts = counterfactuals(q, k, v, mask, kinds=kinds, scale=1.0, backend=self.backend)
        return [torch.cat([tested.pack(hidden), tested.pack(context)], 1) for context in contexts]

    def reweighed(self, traces: Sequence[Trace[Steps]], tested: Packing, reweigh: Reweigh) -> Tensor:
        q, hidden, k, v, mask = _padded(traces)
        weights = reweigh(0, attention_weights(q, k, mask, scale=1.0, backend=self.backend), mask)
        return torch.cat([tested.pack(hidden), tested.pack(weights @ v)], 1)


def _padded(traces: Sequence[Trace[Steps]]) -> tuple[Tensor, ...]:
    """The fields of `Steps` as batches with one head, and then the sources' mask."""
    parts = [
        pad_sequence(list(part), batch_first=True)[:, None] for part in zip(*(x.states for x in traces), strict=True)
    ]
    return *parts, length_mask([len(trace.source) for trace in traces], parts[0].device)[:, None, None]


class _Predictor(TokenChooser):
    """Its states are `predict`'s two arguments, side by side."""

    context_width: int

    def __init__(self, model: Translator, never: Sequence[int]) -> None:
        super().__init__(len(model.target_vocabulary), never, next(model.parameters()).device)
        self._model = model

    def logits(self, states: Tensor) -> Tensor:
        hidden, context = (part.contiguous() for part in states.tensor_split([-self.context_width], 1))
        logits = self._model.predict(hidden, context)
        _check(self._model, "predict", "logits", logits, len(states), len(self._model.target_vocabulary))
        return logits


class _RecurrentDecoder:
    """The model's state is opaque, so a finished sentence stays in its batch. Only the output layer drops it."""

    def __init__(self, model: Translator, sources: Ids, device: torch.device, backend: str) -> None:
        self._model, self._backend = model, backend
        self._mask = length_mask([len(source) for source in sources], device)
        ids = upload(pad_sequence([torch.tensor(source) for source in sources], batch_first=True), device)
        self._keys, self.values, self._state = model.encode(ids, ~self._mask)
        _check(model, "encode", "keys", self._keys, *ids.shape, None)
        _check(model, "encode", "values", self.values, *ids.shape, None)
        self._context = torch.zeros_like(self.values[:, 0])
        self._live = list(range(len(sources)))
        self._queries: list[Tensor] = []
        self._hidden: list[Tensor] = []

    def step(self, tokens: Sequence[int]) -> Tensor:
        model, rows = self._model, len(self._mask)
        latest = torch.full((rows,), model.end, device=self._mask.device)
        live, given = upload([self._live, tokens], latest.device)
        latest[live] = given
        query, hidden, self._state = model.advance(latest, self._context, self._state)
        _check(model, "advance", "query", query, rows, self._keys.shape[2])
        _check(model, "advance", "hidden state", hidden, rows, None)
        self._queries.append(query.clone())  # the model may update its state in place
        self._hidden.append(hidden.clone())
        q, k, v, mask = query[:, None, None], self._keys[:, None], self.values[:, None], self._mask[:, None, None]
        self._context = attention(q, k, v, mask, scale=1.0, backend=self._backend)[:, 0, 0]
        return torch.cat([hidden[live], self._context[live]], 1)

    def retire(self, row: int, source_length: int) -> Steps:
        index, self._live[row] = self._live[row], self._live[-1]
        self._live.pop()
        queries, hidden = (torch.stack([step[index] for step in steps]) for steps in (self._queries, self._hidden))
        return Steps(queries, hidden, self._keys[index, :source_length], self.values[index, :source_length])


def _check(model: Translator, method: str, what: str, found: object, *shape: int | None) -> None:
    """None stands for any size."""
    sizes = list(found.shape) if isinstance(found, Tensor) else []
    if len(sizes) != len(shape) or any(wanted not in (None, size) for wanted, size in zip(shape, sizes, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise InputError(
            f"{type(model).__name__}.{method} must return its {what} as a tensor [{wanted}], "
            f"not {sizes or type(found).__name__}."
        )
