"""`attention` and `value_zeroing`, which both read the cross-attention of one forward pass."""

from collections.abc import Callable, Collection, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from attnkern._decoding.seq2seq.blocks import AttentionPass, FeedForwardPass
from attnkern._decoding.seq2seq.network import Network, same
from attnkern.attribution._forward import Batch
from attnkern.attribution._methods import MethodScores
from attnkern.attribution._zeroing import Zeroing

THRESHOLD = 1e-5  # Inseq's: a smaller distance counts as none


class Internals:
    def __init__(
        self, network: Network, methods: Collection[str], most_rows: int, threshold: float, rearranged: bool
    ) -> None:
        self._decoder, self._methods, self._rows, self._threshold = network.decoder, methods, most_rows, threshold
        self._zeroings: list[
            Callable[[Batch, AttentionPass, FeedForwardPass, Tensor, int], Iterator[tuple[slice, Tensor]]]
        ] = []
        if "value_zeroing" in methods:
            self._zeroings = [Zeroing(layer) if rearranged else _without_values for layer in self._decoder.layers]

    @torch.no_grad()
    def __call__(self, batch: Batch) -> list[MethodScores]:
        layers: dict[str, list[Tensor]] = {method: [] for method in self._methods}  # each [P, S]

        def visit(cross_attn: AttentionPass, mlp: FeedForwardPass) -> None:
            weights = cross_attn.weights()
            if "attention" in layers:
                layers["attention"].append(batch.targets.pack(weights.mean(1)))
            if (maps := layers.get("value_zeroing")) is not None:
                distances = self._distances(len(maps), batch, cross_attn, mlp, weights)
                distances = distances.masked_fill(distances < self._threshold, 0)
                total = distances.sum(1, keepdim=True)
                maps.append(distances / total.masked_fill(total == 0, 1))

        batch.decode(batch.encode(batch.words()), visit)
        means = {method: torch.stack(maps).mean(0) for method, maps in layers.items()}
        return [scores for method, values in means.items() for scores in _by_pair(batch, method, values)]

    def _distances(
        self, layer: int, batch: Batch, cross_attn: AttentionPass, mlp: FeedForwardPass, weights: Tensor
    ) -> Tensor:
        """`[P, S]`: one minus the cosine between the layer's output and its output without one source token's value."""
        final = self._decoder.final if layer == len(self._decoder.layers) - 1 else same
        clean = F.normalize(final(mlp.parts.after(mlp.total)), dim=1)
        distances = weights.new_zeros(len(clean), weights.shape[3])
        for span, changed in self._zeroings[layer](batch, cross_attn, mlp, weights, self._rows):
            # Half the squared distance of unit vectors is 1 − cosine, without the cancellation.
            apart = torch.linalg.vector_norm(F.normalize(final(changed), dim=2).sub_(clean[span]), dim=2)
            distances[span, : len(apart)] = apart.T.square() / 2
        return distances.masked_fill_(~batch.sources.mask[batch.targets.rows], 0)


def _without_values(
    batch: Batch, cross_attn: AttentionPass, mlp: FeedForwardPass, weights: Tensor, most_rows: int
) -> Iterator[tuple[slice, Tensor]]:
    """Some of the batch's target tokens, and the layer's output `[S, t, width]` without each source token's value.

    A zeroed value takes its share out of the attention's output and changes nothing else. What is left of the layer
    acts on each position alone, so only that is run again, once for each cell of the map.
    """
    sentences, steps = batch.targets.rows, batch.targets.columns
    count = max(1, most_rows // weights.shape[3])
    for first in range(0, len(steps), count):
        span = slice(first, first + count)
        b, t = sentences[span], steps[span]
        shares = (weights[b, :, t, :, None] * cross_attn.value[b]).permute(2, 0, 1, 3).flatten(2)
        yield span, mlp.parts(cross_attn.parts.finish(cross_attn.entry[span], cross_attn.mixed[span] - shares))


def _by_pair(batch: Batch, method: str, values: Tensor) -> Iterator[MethodScores]:
    for pair, rows in zip(batch.pairs, values.split(batch.target_lengths), strict=True):
        yield MethodScores(pair, method, rows[:, : len(pair.source)])
