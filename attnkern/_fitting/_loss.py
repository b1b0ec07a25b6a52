"""The output layer and its cross-entropy in one pass, which never holds all the logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attnkern._decoding.output import logit_rows
from attnkern._decoding.packing import Packing


class Prediction(NamedTuple):
    """What a model in training returns. N counts the tokens to predict, without padding."""

    states: Tensor  # [N, width]
    labels: Tensor  # [N]
    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None = None
    penalty: Tensor | None = None  # a scalar that is added to the summed loss

    def unpadded(self, lengths: Sequence[int]) -> "Prediction":
        """From states `[B, T, width]` and labels `[B, T]` that are padded on the right."""
        real = Packing.of_lengths(lengths, self.states.device)
        return self._replace(states=real.pack(self.states), labels=self.labels[real.rows, real.columns])


def summed_loss(prediction: Prediction, smoothing: float) -> Tensor:
    """`F.cross_entropy(F.linear(states, weight, bias), labels, reduction="sum", label_smoothing=smoothing)`."""
    *operands, penalty = prediction
    loss = _Loss.apply(*operands, smoothing, torch.is_grad_enabled())
    return loss if penalty is None else loss + penalty


class _Loss(torch.autograd.Function):
    """The loss is a scalar, so each part's gradients can be taken while its logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, labels: Tensor, weight: Tensor, bias: Tensor | None, smoothing: float, learns: bool
    ) -> Tensor:
        size = logit_rows(len(weight), states.device)
        total, d_states, d_bias = weight.new_zeros(()), [], weight.new_zeros(len(weight))
        d_weight = torch.zeros_like(weight) if learns else weight
        for x, wanted in zip(states.split(size), labels[:, None].split(size), strict=True):
            log_p = F.linear(x, weight, bias).log_softmax(1, dtype=weight.dtype)
            total -= (1 - smoothing) * log_p.gather(1, wanted).sum() + smoothing / len(weight) * log_p.sum()
            if learns:
                d_logits = log_p.exp_().sub_(smoothing / len(weight))
                d_logits.scatter_add_(1, wanted, d_logits.new_full(wanted.shape, smoothing - 1))
                d_states.append(d_logits @ weight)
                d_weight += d_logits.T @ x
                if bias is not None:
                    d_bias += d_logits.sum(0)
        if learns:
            ctx.save_for_backward(torch.cat(d_states), d_weight, None if bias is None else d_bias)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        d_states, d_weight, d_bias = (None if part is None else part * grad for part in ctx.saved_tensors)
        return d_states, None, d_weight, d_bias, None, None
