"""The original pass of a decoder-only model: cached greedy decoding, keeping what the counterfactuals start from."""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attnkern._decoding.causal.forward import PackedModel, PositionRule, rule_of
from attnkern._decoding.packing import Packing, by_head
from attnkern._decoding.tokens import common_start
from attnkern._decoding.transfer import upload
from attnkern._models.hf.attention import AttentionCall
from attnkern.functional import attention

_SPARE_COLUMNS = 32  # by which a full buffer grows


class CausalCache(NamedTuple):
    """Of T tokens from a prompt of P. Each is keyed by the number of the attention call within a pass."""

    keys: dict[int, Tensor]  # [key heads, P + T - 1, D]
    values: dict[int, Tensor]
    queries: dict[int, Tensor]  # [H, T, D], for the calls that were asked for


class CausalDecoder:
    """A token's column is its position. The unfinished sentences fill the first rows of every buffer."""

    def __init__(
        self, model: PackedModel, prompts: Sequence[Sequence[int]], kept_queries: Collection[int], backend: str
    ) -> None:
        self._model, self._kept_queries, self._backend = model, kept_queries, backend
        self._buffers = CausalCache({}, {}, {})  # with a leading axis for the sentences
        self._last_tokens = [prompt[-1] for prompt in prompts]
        self._lengths = [0] * len(prompts)  # of what is cached
        self._longest, self._steps = max(map(len, prompts)), 0

        # The first step is the prompt's last token. What all prompts begin with, such as examples, is run only once.
        contexts = [prompt[:-1] for prompt in prompts]
        if shared := common_start(*contexts):
            self._extend([contexts[0][:shared]])
            for buffer in (*self._buffers.keys.values(), *self._buffers.values.values()):
                buffer[1:, :, :shared] = buffer[:1, :, :shared]
            self._lengths = [shared] * len(prompts)
        if self._longest - 1 > shared:
            self._extend([context[shared:] for context in contexts])

    def step(self, tokens: Sequence[int]) -> Tensor:
        """The last layer's output `[live, width]`. At the first step `tokens` is not read."""
        self._steps += 1
        return self._extend([[token] for token in (tokens if self._steps > 1 else self._last_tokens)])

    def retire(self, row: int, source_length: int) -> CausalCache:
        length, last = self._lengths[row], len(self._lengths) - 1
        kept = CausalCache({}, {}, {})
        for part, buffers, count in zip(kept, self._buffers, (length, length, self._steps), strict=True):
            for number, buffer in buffers.items():
                part[number] = buffer[row, :, :count].clone()
                if row != last:
                    buffer[row] = buffer[last]
        self._lengths[row] = self._lengths[last]
        self._lengths.pop()
        return kept

    def _extend(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        """Add some tokens to each of the first sentences. Returns their packed states."""
        device, rows = self._model.device, len(tokens)
        packing = Packing.of_lengths([len(part) for part in tokens], device)
        grid = upload(self._lengths[:rows], device)[:, None] + torch.arange(packing.mask.shape[1], device=device)
        positions = grid[packing.rows, packing.columns]
        for row, part in enumerate(tokens):
            self._lengths[row] += len(part)
        width = max(self._lengths[:rows])

        @functools.cache
        def mask(rule: PositionRule) -> Tensor:
            return rule.allowed(grid, width)

        def attend(number: int, call: AttentionCall) -> Tensor:
            keys, values, queries = self._buffers
            k = self._buffer(keys, number, call.key, max(width, self._longest))
            v = self._buffer(values, number, call.value, max(width, self._longest))
            k[packing.rows, :, positions], v[packing.rows, :, positions] = call.key[:, :, 0], call.value[:, :, 0]
            if self._steps and number in self._kept_queries:
                self._buffer(queries, number, call.query, self._steps)[:rows, :, self._steps - 1] = call.query[:, :, 0]
            heads = call.query.shape[1]
            q, k, v = by_head(packing.pad(call.query.flatten(1)), heads), k[:rows, :, :width], v[:rows, :, :width]
            mixed = attention(q, k, v, mask(rule_of(call)), backend=self._backend, **call.options)
            return packing.pack(mixed).unflatten(1, (heads, -1))

        return self._model.states(upload([token for part in tokens for token in part], device), positions, attend)

    def _buffer(self, buffers: dict[int, Tensor], number: int, like: Tensor, columns: int) -> Tensor:
        """`[sentences, heads, at least columns, D]`."""
        if number not in buffers:
            shape = len(self._lengths), like.shape[1], columns + _SPARE_COLUMNS, like.shape[3]
            buffers[number] = like.new_zeros(shape)
        elif buffers[number].shape[2] < columns:
            buffers[number] = F.pad(buffers[number][: len(self._lengths)], (0, 0, 0, _SPARE_COLUMNS))
        return buffers[number]
