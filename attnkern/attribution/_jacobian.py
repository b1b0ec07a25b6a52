"""The gradient of every target token's probability at the source, from one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attnkern.attribution import _backward
from attnkern.attribution._forward import Batch

_LEAST_PROBABILITY = 1e-30  # products of smaller ones would be subnormal, which is slow
_SATURATED = 0.01


class Jacobians(NamedTuple):
    gradients: list[list[Tensor]]  # for each input and each pair, [T, S, width]
    saturated: Sequence[Tensor]  # for each pair, bool [T]


@dataclass(frozen=True)
class Differentiator:
    most_rows: int  # in one backward pass
    exact_softmax: bool
    written_out: bool  # use the backward pass of `_backward.py`, which needs a plain network on a CPU

    def __call__(self, batch: Batch, states: Tensor, inputs: Sequence[Tensor]) -> Jacobians:
        """At each of the inputs `[N, width]` that `states` came from."""
        parts = [self._through_softmax(*part, batch.network.output_weight) for part in batch.logits(states.detach())]
        directions, sizes, saturated = (torch.cat(part) for part in zip(*parts, strict=True))
        backward = _backward.jacobians if self.written_out else _by_autograd
        scales = sizes[..., None].split(batch.target_lengths)
        gradients = [
            [grad.mul_(scale) for grad, scale in zip(by_pair, scales, strict=True)]
            for by_pair in backward(batch, states, directions, inputs, self.most_rows)
        ]
        return Jacobians(gradients, saturated.split(batch.target_lengths))

    def _through_softmax(self, logits: Tensor, tokens: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradient at the output layer's input, p · ((1 − p) · W[token] − Σ q[k] · W[k]) over the other tokens k.

        It comes as a direction `[P, width]` and a size `[P, 1]`, so that nothing underflows inside the model. Where p
        is near 1, autograd's 1 − p is mostly the softmax's rounding, and Σ q[k] is what it should be. The third result
        marks the rows that this moves.
        """
        rivals = logits.softmax(1)
        p = rivals.gather(1, tokens)
        F.threshold(rivals.scatter_(1, tokens, 0), _LEAST_PROBABILITY, 0, inplace=True)
        rest, target_row = rivals.sum(1, keepdim=True), weight[tokens[:, 0]]
        exact = rest * target_row - rivals @ weight
        rounding = torch.zeros_like(target_row) if self.exact_softmax else (1 - p - rest) * target_row
        size = rest.clamp(min=_LEAST_PROBABILITY)
        saturated = rounding.abs().amax(1) > _SATURATED * exact.abs().amax(1)
        return (exact + rounding) / size, p * size, saturated


def _by_autograd(
    batch: Batch, states: Tensor, directions: Tensor, inputs: Sequence[Tensor], most_rows: int
) -> list[list[Tensor]]:
    """Pairs do not affect one another, so one backward pass serves step t of them all, and `vmap` runs many steps."""
    steps = batch.targets.columns
    longest = max(batch.target_lengths)
    count = max(1, most_rows // max(len(states), len(inputs[0])))

    def backward(seed: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(states, inputs, seed, retain_graph=True)

    results = [x.new_empty(longest, *x.shape) for x in inputs]
    for first in range(0, longest, count):
        chosen = torch.arange(first, min(first + count, longest), device=steps.device)
        seeds = (chosen[:, None] == steps)[..., None] * directions
        for result, part in zip(results, torch.vmap(backward)(seeds), strict=True):
            result[first : first + count] = part
    by_pair = (zip(result.split(batch.source_lengths, 1), batch.target_lengths, strict=True) for result in results)
    return [[part[:length] for part, length in parts] for parts in by_pair]
