"""The formulas behind a network's modules, for the passes that rearrange them instead of calling them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnkern._decoding.seq2seq.network import Network, Step, same
from attnkern._decoding.twins import is_altered

MOST_ACTIVE = 0.25  # of a feed-forward block's units. Above it, gathering their weights costs more than it saves.

_ROOT_MEAN_SQUARE = ("T5LayerNorm", "MT5LayerNorm")


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    centres: bool

    def scale(self, x: Tensor) -> Tensor:
        """`[..., 1]`: the factor of each row, which comes after the centring and before the weight."""
        length = torch.linalg.vector_norm(self.centre(x), dim=-1, keepdim=True)
        return (length.square() / x.shape[-1] + self.epsilon).rsqrt()

    def centre(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centres else x


def is_plain(network: Network) -> bool:
    """Whether every block is what its formula says, with no hook, adapter or replaced module."""
    linear: list[Step] = []
    norms: list[Step] = []
    activations = []
    for layer in (*network.encoder.layers, *network.decoder.layers):
        feed = layer.feed_forward
        linear += [*feed.inputs, feed.output]
        norms += [feed.before, feed.after]
        activations.append(feed.activation)
        for block in filter(None, (layer.self_attn, layer.cross)):
            linear += [block.query, block.key, block.value, block.output]
            norms += [block.before, block.after]
    norms = [norm for norm in norms if norm is not same]
    return (
        all(type(part) is nn.Linear and type(part.weight) is nn.Parameter for part in linear)
        and all(type(norm) is nn.LayerNorm or type(norm).__name__ in _ROOT_MEAN_SQUARE for norm in norms)
        and not any(map(is_altered, (*linear, *norms, *activations)))
    )


def norm_of(step: Any) -> Norm | None:
    if step is same:
        return None
    if isinstance(step, nn.LayerNorm):
        return Norm(step.weight, step.bias, step.eps, centres=True)
    return Norm(step.weight, None, step.variance_epsilon, centres=False)


def weight_of(linear: Any) -> Tensor:
    return linear.weight


def bias_of(linear: Any) -> Tensor | None:
    return linear.bias


def by_unit(linear: Any) -> Tensor:
    """The weight as `[inputs, outputs]`, so that an input's part can be gathered. The module keeps the copy."""
    if "_by_unit" not in vars(linear):
        vars(linear)["_by_unit"] = linear.weight.T.contiguous()
    return vars(linear)["_by_unit"]
