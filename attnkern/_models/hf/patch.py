"""Switch one Hugging Face model, and no other, to the kernels."""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from attnkern._models import torch_layers
from attnkern._models.hf import families, keywords, sites
from attnkern._models.sites import IMPLEMENTATION, implementation


def patch_model(model: nn.Module) -> None:
    """`model` is a Hugging Face model, or holds some. Any `torch.nn.MultiheadAttention` in it is patched too."""
    torch_layers.check(model)
    check_model(model)
    torch_layers.patch(model)
    keywords.install_hooks(model)
    if all(implementation(module) == IMPLEMENTATION for module in model.modules() if sites.uses_interface(module)):
        return
    # `set_attn_implementation` misses T5's stacks in some versions, and only logs a refusal.
    for config in own_configs(model):
        config._attn_implementation = IMPLEMENTATION


def own_configs(model: nn.Module) -> list[Any]:
    """Give `model` copies of its configs, which other models may share, and return them."""
    copies: dict[int, Any] = {}  # one memo, so that configs shared within the model stay shared
    configs = {}
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                config = vars(module)[name] = copy.deepcopy(value, copies)
                configs[id(config)] = config
    return list(configs.values())


def check_model(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            families.check_config(module.config)
    if not count_served(model, "", False):
        raise NotImplementedError(f"{type(model).__name__} has no attention that uses transformers' AttentionInterface")


def count_served(module: nn.Module, path: str, in_hf_model: bool) -> int:
    """The attention modules under `module` that will reach the kernels. Raises at one that will not."""
    if sites.uses_interface(module):
        families.check_served(module, path[:-1])
        return 1
    if isinstance(module, nn.MultiheadAttention):
        return 1
    in_hf_model = in_hf_model or isinstance(module, PreTrainedModel)
    count = sum(count_served(child, f"{path}{name}.", in_hf_model) for name, child in module.named_children())
    if in_hf_model and not count and type(module).__name__.endswith("Attention"):
        raise NotImplementedError(
            f"attnkern cannot serve {path[:-1]}, a {type(module).__name__}: "
            "it computes attention itself, without transformers' AttentionInterface"
        )
    return count
