"""Give returned attention weights the gradient that they have in eager attention.

The fused kernels store no weights, so those that are returned come from a second pass, which the output does not
depend on. Gradient × attention, head importance and the like need d loss / d weights all the same.
"""

import math
from typing import Any

import torch
from torch import Tensor


def on_the_path(output: Tensor, weights: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """`output` and `weights`, unchanged, but with autograd taking `output` for `weights @ value`.

    They are `[B, H, T, Dv]`, `[B, H, T, S]` and `[B, Hk, S, Dv]`; or all without the heads, and `T` may then go too.
    """
    if not weights.requires_grad or torch.compiler.is_compiling():  # a compiled graph shows no gradient within it
        return output, weights
    returned = weights.view_as(weights)
    return _ShowGradient.apply(output, returned, weights, value), returned


class _ShowGradient(torch.autograd.Function):
    """Sends the weights' gradient to `returned`, and takes it away again at `weights`, which that is a view of.

    The fused backward pass already carries it on to the scores. Only what a hook changes of it goes on from here.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(output: Tensor, returned: Tensor, weights: Tensor, value: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.shape = inputs[1].shape
        ctx.save_for_backward(inputs[3])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (value,) = ctx.saved_tensors
        # The query heads that share a value head become more rows of it.
        groups = value.shape[1:-2]
        count = math.prod(grad_output.shape[1:-1]) // math.prod(groups)
        rows = grad_output.reshape(grad_output.shape[0], *groups, count, value.shape[-1])
        grad_weights = (rows @ value.mT.to(rows.dtype)).reshape(ctx.shape)
        return grad_output, grad_weights, -grad_weights, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *others: Tensor) -> Tensor:
        return tangent.clone()
