"""The engine for a Hugging Face Transformer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern._core.errors import InputError
from attnkern._core.interventions import Counterfactual
from attnkern._core.tf32 import allows_tf32
from attnkern._decoding.output import OutputLayer
from attnkern._decoding.packing import Packing
from attnkern._decoding.rules import Rules
from attnkern._decoding.seq2seq.network import Network, with_faster_products
from attnkern._decoding.translate import Decoder, DecoderCache, Trace
from attnkern.probing._engine import Engine, Experiment, WeightAverager
from attnkern.probing._parallel import ParallelPass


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
        caches = [trace.states for trace in traces]
        return ParallelPass(self._network.decoder, caches, tested, self.backend).run(kinds, layers, averager)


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
