"""A decoder layer's output without each source token's value, rearranged for a CPU.

What the cell (t, j) takes out of the residual is Σ over heads h of weight[h, t, j] · W_O[h] · value[h, j]. A norm only
scales and shifts it, so the output projection and the first feed-forward product are needed once for each (h, j), and
not for each cell. `_internals.py` has the plain version, which defines what is right.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from attnkern._decoding.seq2seq.blocks import AttentionPass, FeedForwardPass
from attnkern._decoding.seq2seq.network import Layer, Step
from attnkern.attribution._forward import Batch
from attnkern.attribution._parts import MOST_ACTIVE, bias_of, by_unit, norm_of, weight_of


class Zeroing:
    def __init__(self, layer: Layer) -> None:
        assert layer.cross is not None
        self._cross, self._feed = cross, feed = layer.cross, layer.feed_forward
        norm = norm_of(cross.after) or norm_of(feed.before)
        assert norm is not None
        self._norm = norm
        to_residual = weight_of(cross.output).T.contiguous()  # [H * D, width]
        normed = (to_residual - to_residual.mean(1, keepdim=True) if norm.centres else to_residual) * norm.weight
        self._to_residual = to_residual.unflatten(0, (cross.heads, -1))
        self._to_inner = [(normed @ weight_of(part).T).unflatten(0, (cross.heads, -1)) for part in feed.inputs]
        self._shifts = [self._shift(part) for part in feed.inputs]

    def __call__(
        self, batch: Batch, cross_attn: AttentionPass, mlp: FeedForwardPass, weights: Tensor, most_rows: int
    ) -> Iterator[tuple[slice, Tensor]]:
        """Some of the batch's target tokens, all from one pair, and their outputs `[S, t, width]`."""
        scales = self._norm.scale(cross_attn.total)
        # The norm's factor, and what is added after it, are taken out, to be put back for each cell.
        bare = [(x if shift is None else x - shift) / scales for x, shift in zip(mlp.inner, self._shifts, strict=True)]
        first = 0
        for pair, (sources, targets) in enumerate(zip(batch.source_lengths, batch.target_lengths, strict=True)):
            values = cross_attn.value[pair, :, :sources]
            at_residual, *at_inner = ((values @ to).transpose(0, 1) for to in (self._to_residual, *self._to_inner))
            for part in weights[pair, :, :targets, :sources].split(max(1, most_rows // sources), 1):
                shares = part.permute(2, 1, 0).contiguous()  # [S, t, H]
                span = slice(first, first := first + shares.shape[1])
                total = torch.baddbmm(cross_attn.total[span], shares, at_residual, alpha=-1)
                inner = [torch.baddbmm(x[span], shares, each, alpha=-1) for x, each in zip(bare, at_inner, strict=True)]
                yield span, self._finish(total, inner)

    def _finish(self, total: Tensor, inner: list[Tensor]) -> Tensor:
        feed, scales = self._feed, self._norm.scale(total)
        for x, shift in zip(inner, self._shifts, strict=True):
            x.mul_(scales) if shift is None else torch.addcmul(shift, x, scales, out=x)
        entry = self._cross.after(total)
        if type(feed.activation) is nn.ReLU and len(inner) == 1:
            active = inner[0].amax(0).relu_() != 0  # [t, units]; NaN is kept
            if active.count_nonzero() <= MOST_ACTIVE * active.numel():
                return feed.after(self._add_active(entry, inner[0], active))
        return feed.after(entry + feed.output(feed.activate(inner)))

    def _add_active(self, entry: Tensor, inner: Tensor, active: Tensor) -> Tensor:
        """Add the second product to `entry`, over the units that fire for some cell of each target token."""
        weight, bias = by_unit(self._feed.output), bias_of(self._feed.output)
        counts, (steps, units) = active.sum(1).tolist(), active.nonzero(as_tuple=True)
        hidden = inner.flatten(1).index_select(1, steps * active.shape[1] + units).relu_()
        for into, x, chosen in zip(entry.unbind(1), hidden.split(counts, 1), units.split(counts), strict=True):
            into.addmm_(x, weight.index_select(0, chosen))
        return entry if bias is None else entry.add_(bias)

    def _shift(self, linear: Step) -> Tensor | None:
        """What the norm's bias and the product's own add to each unit."""
        return bias_of(linear) if self._norm.bias is None else linear(self._norm.bias)
