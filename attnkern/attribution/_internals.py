"""`attention` and `value_zeroing`, which both read the cross-attention of one forward pass."""

from collections.abc import Collection, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from attnkern.attribution._forward import Attended, Batch, Fed
from attnkern.attribution._methods import Scores

METHODS = ("attention", "value_zeroing")
THRESHOLD = 1e-5  # Inseq's: a smaller distance counts as none


@torch.no_grad()
def internals(batch: Batch, methods: Collection[str], most_rows: int, threshold: float) -> list[Scores]:
    layers: dict[str, list[Tensor]] = {method: [] for method in methods}  # each [P, S]

    def visit(crossing: Attended, fed: Fed) -> None:
        weights = crossing.weights()
        if "attention" in layers:
            layers["attention"].append(batch.targets.pack(weights.mean(1)))
        if "value_zeroing" in layers:
            distances = _distances(batch, crossing, fed, weights, most_rows)
            distances = distances.masked_fill(distances < threshold, 0)
            total = distances.sum(1, keepdim=True)
            layers["value_zeroing"].append(distances / total.masked_fill(total == 0, 1))

    batch.decode(batch.encode(batch.words()), visit)
    return [scores for method, maps in layers.items() for scores in _by_pair(batch, method, torch.stack(maps).mean(0))]


def _distances(batch: Batch, crossing: Attended, fed: Fed, weights: Tensor, most_rows: int) -> Tensor:
    """`[P, S]`: one minus the cosine between the layer's output and its output without one source token's value.

    A zeroed value takes its share out of the attention's output and changes nothing else. What is left of the layer
    acts on each position alone, so only that is run again, once for each cell of the map.
    """
    decoder = batch.network.decoder
    final = decoder.final if fed.parts is decoder.layers[-1].feed_forward else lambda x: x
    clean = F.normalize(final(fed.parts.after(fed.total)), dim=1)
    sentences, steps = batch.targets.mask.nonzero(as_tuple=True)
    distances = weights.new_zeros(len(steps), weights.shape[3])
    for cells in batch.sources.mask[sentences].nonzero().split(most_rows):
        p, j = cells.T
        b, t = sentences[p], steps[p]
        share = (weights[b, :, t, j, None] * crossing.value[b, :, j]).flatten(1)
        changed = final(fed.parts(crossing.parts.finish(crossing.entry[p], crossing.mixed[p] - share)))
        # Half the squared distance of unit vectors is 1 − cosine, without the cancellation.
        distances[p, j] = (F.normalize(changed, dim=1) - clean[p]).square().sum(1) / 2
    return distances


def _by_pair(batch: Batch, method: str, values: Tensor) -> Iterator[Scores]:
    for pair, rows in zip(batch.pairs, values.split(batch.target_lengths), strict=True):
        yield Scores(pair, method, rows[:, : len(pair.source)])
