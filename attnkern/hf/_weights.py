"""When a model wants an attention module's weights, though the attention function is not told so."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import output_capturing

from attnkern._guards import HOOK


def are_being_collected(module: nn.Module) -> bool:
    """GPT-2 keeps `output_attentions` from its attention function, and a config can ask for the weights too."""
    collector = output_capturing._active_collector
    # In a layer that is compiled alone, `get` breaks the graph. Weights are collected by a hook, so then wait for one.
    if torch.compiler.is_compiling() and not collector.compiling and all(x == HOOK for x in module._forward_hooks):
        return False
    collected = collector.get()
    return collected is not None and ("attentions" in collected or "cross_attentions" in collected)


def outside_checkpoints(module: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Nothing collects weights while a checkpoint recomputes, so it must not count on their being computed again."""
    if not module.training or torch.compiler.is_compiling():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
