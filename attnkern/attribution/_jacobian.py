"""The gradient of every target token's probability at the source, from one forward pass."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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

    def __call__(self, batch: Batch, states: Tensor, inputs: Sequence[Tensor]) -> Jacobians:
        """At each of the inputs `[N, width]` that `states` came from.

        Pairs do not affect one another, so one backward pass serves step t of them all, and `vmap` runs many steps.
        """
        parts = [self._through_softmax(*part, batch.network.output_weight) for part in batch.logits(states.detach())]
        directions, sizes, saturated = (torch.cat(part) for part in zip(*parts, strict=True))
        steps = batch.targets.mask.nonzero()[:, 1]
        longest = max(batch.target_lengths)
        count = max(1, self.most_rows // max(len(states), len(inputs[0])))

        def backward(seed: Tensor) -> tuple[Tensor, ...]:
            return torch.autograd.grad(states, inputs, seed, retain_graph=True)

        results = [x.new_empty(longest, *x.shape) for x in inputs]
        for first in range(0, longest, count):
            chosen = torch.arange(first, min(first + count, longest), device=steps.device)
            seeds = (chosen[:, None] == steps)[..., None] * directions
            for result, part in zip(results, torch.vmap(backward)(seeds), strict=True):
                result[first : first + count] = part
        scales = sizes[..., None].split(batch.target_lengths)
        by_pair = (zip(result.split(batch.source_lengths, 1), scales, strict=True) for result in results)
        gradients = [[part[: len(scale)].mul_(scale) for part, scale in parts] for parts in by_pair]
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
        rest, own = rivals.sum(1, keepdim=True), weight[tokens[:, 0]]
        exact = rest * own - rivals @ weight
        rounding = torch.zeros_like(own) if self.exact_softmax else (1 - p - rest) * own
        size = rest.clamp(min=_LEAST_PROBABILITY)
        saturated = rounding.abs().amax(1) > _SATURATED * exact.abs().amax(1)
        return (exact + rounding) / size, p * size, saturated


def skip_zero_rows(model: nn.Module) -> None:
    """Have a frozen model's linear layers leave rows of zeros out of their backward products.

    Step t's gradient is zero at every later target position, and in most of the last layer at every other one.
    """
    for module in model.modules():
        if type(module) is nn.Linear and "forward" not in vars(module):
            vars(module)["forward"] = functools.partial(_linear, module.weight, module.bias)


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return _Linear.apply(x, weight, bias) if x.requires_grad else F.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _SparseProduct.apply(grad, *ctx.saved_tensors), None, None


class _SparseProduct(torch.autograd.Function):
    """A Function only so that it has a `vmap` rule, in which it can look at the values of all the steps."""

    @staticmethod
    def forward(grad: Tensor, weight: Tensor) -> Tensor:
        flat = grad.flatten(0, -2)
        rows = ((flat.amax(1) != 0) | (flat.amin(1) != 0)).nonzero()[:, 0]  # NaN is kept
        if 8 * len(rows) > 7 * len(flat):
            return grad @ weight
        product = flat.new_zeros(len(flat), weight.shape[1]).index_copy_(0, rows, flat.index_select(0, rows) @ weight)
        return product.unflatten(0, grad.shape[:-1])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """There is nothing to save."""

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int, None], grad: Tensor, weight: Tensor) -> tuple[Tensor, int]:
        return _SparseProduct.forward(grad.movedim(in_dims[0], 0), weight), 0
