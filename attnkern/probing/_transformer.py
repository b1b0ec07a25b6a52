"""The engine for a Hugging Face encoder-decoder, whose decoder it runs part by part."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attnkern._core.errors import InputError
from attnkern._core.interventions import Counterfactual
from attnkern._core.tf32 import allows_tf32
from attnkern._decoding.output import OutputLayer
from attnkern._decoding.packing import Packing, by_head, length_mask
from attnkern._decoding.rules import Rules
from attnkern._decoding.seq2seq.network import Attention, Network, Stack, with_faster_products
from attnkern._decoding.translate import Decoder, DecoderCache, Trace
from attnkern.functional import attention, attention_weights, counterfactuals
from attnkern.probing._alone import StepsAlone, mix
from attnkern.probing._engine import Engine, Experiment, WeightAverager
from attnkern.probing._search import Reweigh


class TransformerEngine(Engine[DecoderCache]):
    def __init__(self, network: Network, rules: Rules, experiment: Experiment, backend: str = "auto") -> None:
        super().__init__(OutputLayer(network, rules.never), rules, experiment, backend)
        self._network = with_faster_products(network)

    def decoder(self, sources: Sequence[Sequence[int]]) -> Decoder:
        return Decoder(self._network, sources, min(self.experiment.layers), self.backend)

    def changed(
        self,
        traces: Sequence[Trace[DecoderCache]],
        tested: Packing,
        kinds: Sequence[Counterfactual],
        layers: Sequence[int],
        averager: WeightAverager | None,
    ) -> list[Tensor]:
        parallel = _ParallelPass(self._network.decoder, [trace.states for trace in traces], tested, self.backend)
        mask, first = parallel.source_mask, min(layers)

        def attend(layer: int, slot: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Sequence[Tensor]:
            # In the first changed layer nothing has changed yet, so all kinds share their queries and scores.
            own = kinds if layer == first else [kinds[slot] if layer in layers else None]
            if averager and layer in layers:
                if slot == 0:
                    averager.see([None], q if layer == first else parallel.original_query(layer), k, mask, scale)
                averager.see(own, q, k, mask, scale)
            return counterfactuals(q, k, v, mask, kinds=own, scale=scale, backend=self.backend)

        return parallel.run(first, attend)

    def reweighed(self, traces: Sequence[Trace[DecoderCache]], tested: Packing, reweigh: Reweigh) -> Tensor:
        parallel = _ParallelPass(self._network.decoder, [trace.states for trace in traces], tested, self.backend)
        mask, layers = parallel.source_mask, self.experiment.layers

        def attend(layer: int, slot: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Sequence[Tensor]:
            if layer not in layers:
                return [attention(q, k, v, mask, scale=scale, backend=self.backend)]
            return [mix(reweigh(layer, attention_weights(q, k, mask, scale=scale, backend=self.backend), mask), v)]

        [states] = parallel.run(min(layers), attend)
        return states


# Takes the layer, the number of the state, the query, key and value, and the scale. Each output becomes a state.
_CrossAttend = Callable[[int, int, Tensor, Tensor, Tensor, float], Sequence[Tensor]]


class _ParallelPass:
    """The decoder on all `tested` steps at once, each alone. States are packed: `[P, width]` for P steps."""

    def __init__(self, stack: Stack, caches: Sequence[DecoderCache], tested: Packing, backend: str) -> None:
        self._layers, self._caches, self._packing, self._backend = stack.layers, caches, tested, backend
        steps, device = tested.mask.shape[1], tested.mask.device
        self.source_mask = length_mask([len(cache.cross) for cache in caches], device)[:, None, None]
        self._alone = StepsAlone.every_position(steps, device)
        self._bias = self._alone.term(stack.bias(0, steps))

    def run(self, first: int, attend: _CrossAttend) -> list[Tensor]:
        """The last layer's outputs. The pass starts with one state, at the cross-attention of layer `first`."""
        states = [self._entry(first)]
        for index, layer in enumerate(self._layers[first:], first):
            cross, before, states = layer.cross, states, []
            assert cross is not None
            source = self._keys_and_values([cache.cross for cache in self._caches], index, cross)
            if index > first:
                original = self._keys_and_values([cache.self_attn for cache in self._caches], index, layer.self_attn)
            for slot, x in enumerate(before):
                if index > first:
                    x = self._self_attend(layer.self_attn, x, *original)
                outputs = attend(index, slot, self._by_head(cross.query(cross.before(x)), cross), *source, cross.scale)
                states += [layer.feed_forward(cross.finish(x, self._packing.pack(mixed))) for mixed in outputs]
        return states

    def original_query(self, layer: int) -> Tensor:
        cross = self._layers[layer].cross
        assert cross is not None
        return self._by_head(cross.query(cross.before(self._entry(layer))), cross)

    def _entry(self, layer: int) -> Tensor:
        place = layer - len(self._layers)  # the caches end with the last layer, wherever they start
        return self._packing.pack(pad_sequence([cache.entries[place] for cache in self._caches], batch_first=True))

    def _keys_and_values(self, cached: Sequence[Tensor], layer: int, block: Attention) -> tuple[Tensor, Tensor]:
        both = pad_sequence([x[:, layer - len(self._layers)] for x in cached], batch_first=True)
        return by_head(both[:, :, 0], block.heads), by_head(both[:, :, 1], block.heads)

    def _by_head(self, x: Tensor, block: Attention) -> Tensor:
        return by_head(self._packing.pad(x), block.heads)

    def _self_attend(self, block: Attention, x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        normed, alone = block.before(x), self._alone
        q, k, v = (self._by_head(part(normed), block) for part in (block.query, block.key, block.value))
        k, v = alone.join(keys, k), alone.join(values, v)
        mixed = attention(q, k, v, alone.mask(), scale=block.scale, bias=self._bias, backend=self._backend)
        return block.finish(x, self._packing.pack(mixed))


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
    if (error := logit_error(found, expected, found.dtype)) is not None:
        raise InputError(
            f"the probe's logits differ from this model's own by {error:.2g}, so it would study another model. "
            "Remove any hooks, adapters or interventions; if there are none, please report this."
        )


def logit_error(found: Tensor, expected: Tensor, dtype: torch.dtype) -> float | None:
    """The largest difference, if it is more than rounding in `dtype` explains."""
    exact = dtype.itemsize >= 4 and (found.is_cpu or not allows_tf32())
    error = (found.float() - expected.float()).abs().max()
    return float(error) if error > (1e-3 if exact else 1e-1) * expected.abs().max() else None
