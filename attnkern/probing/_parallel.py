"""A Transformer's counterfactual pass: each step tested alone, and all steps at once.

A changed step attends to the original keys and values of the steps before it, and to its own changed key and value.
Self-attention is therefore given both sets, one after the other, under this mask:

                original    changed
    step 0      0 0 0       1 0 0
    step 1      1 0 0       0 1 0
    step 2      1 1 0       0 0 1
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attnkern._core.interventions import Counterfactual
from attnkern._decoding.packing import Packing, by_head, length_mask
from attnkern._decoding.seq2seq.network import Attention, Stack
from attnkern._decoding.translate import DecoderCache
from attnkern.functional import attention, counterfactuals
from attnkern.probing._engine import WeightAverager


class ParallelPass:
    """States are packed: `[P, width]`, for the P `tested` steps."""

    def __init__(self, stack: Stack, caches: Sequence[DecoderCache], tested: Packing, backend: str) -> None:
        self._stack, self._caches, self._backend = stack, caches, backend
        self._packing, self._steps = tested, tested.mask.shape[1]
        device = tested.mask.device
        self._source_mask = length_mask([len(cache.cross) for cache in caches], device)[:, None, None]
        same = torch.eye(self._steps, dtype=torch.bool, device=device)
        self._self_mask = torch.cat([torch.ones_like(same).tril(-1), same], 1)
        bias = stack.bias(0, self._steps)
        self._self_bias = None if bias is None else torch.cat([bias, bias], -1)

    def run(
        self, kinds: Sequence[Counterfactual], layers: Sequence[int], averager: WeightAverager | None
    ) -> list[Tensor]:
        """For each kind, the last layer's output."""
        first, count = min(layers), len(self._stack.layers)
        states: list[Tensor] = []
        for index, layer in enumerate(self._stack.layers[first:], first):
            cross, place = layer.cross, index - count  # the caches end with the last layer, wherever they start
            assert cross is not None
            source = pad_sequence([cache.cross[:, place] for cache in self._caches], batch_first=True)
            averaging = averager if index in layers else None
            if index == first:  # nothing has changed yet, so all kinds share their queries and scores
                outputs = self._cross_attend(cross, self._entry(place), source, kinds, averaging, [None, *kinds])
                states = [layer.feed_forward(x) for x in outputs]
                continue
            if averaging:
                self._cross_attend(cross, self._entry(place), source, [], averaging, [None])
            original = pad_sequence([cache.self_attn[:, place] for cache in self._caches], batch_first=True)
            both = torch.cat([original, original], 1)
            for slot, kind in enumerate(kinds):
                x = self._self_attend(layer.self_attn, states[slot], both)
                [x] = self._cross_attend(cross, x, source, [kind if index in layers else None], averaging, [kind])
                states[slot] = layer.feed_forward(x)
        return states

    def _entry(self, place: int) -> Tensor:
        return self._packing.pack(pad_sequence([cache.entries[place] for cache in self._caches], batch_first=True))

    def _query(self, block: Attention, normed: Tensor) -> Tensor:
        return by_head(self._packing.pad(block.query(normed)), block.heads)

    def _self_attend(self, block: Attention, x: Tensor, both: Tensor) -> Tensor:
        """`both` is `[B, 2T, 2, inner]`. Its second half is overwritten with the changed keys and values."""
        normed = block.before(x)
        self._packing.pad(block.key(normed), into=both[:, self._steps :, 0])
        self._packing.pad(block.value(normed), into=both[:, self._steps :, 1])
        q, (k, v) = self._query(block, normed), (by_head(part, block.heads) for part in both.unbind(2))
        mixed = attention(q, k, v, self._self_mask, scale=block.scale, bias=self._self_bias, backend=self._backend)
        return block.finish(x, self._packing.pack(mixed))

    def _cross_attend(
        self,
        block: Attention,
        x: Tensor,
        source: Tensor,  # [B, S, 2, inner]
        kinds: Sequence[Counterfactual | None],
        averager: WeightAverager | None,
        shown: Sequence[Counterfactual | None],
    ) -> list[Tensor]:
        """The block's output for each of `kinds`. The watcher is given the weights of those that are `shown`."""
        q, (k, v) = self._query(block, block.before(x)), (by_head(part, block.heads) for part in source.unbind(2))
        if averager:
            averager.see(shown, q, k, self._source_mask, block.scale)
        if not kinds:
            return []
        outputs = counterfactuals(q, k, v, self._source_mask, kinds=kinds, scale=block.scale, backend=self._backend)
        return [block.finish(x, self._packing.pack(mixed)) for mixed in outputs]
