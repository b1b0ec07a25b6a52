"""When a model wants an attention module's weights, though the attention function is not told so."""

import contextlib
import threading
from typing import Any

import torch
from torch import nn
from transformers.utils import output_capturing

from attnkern._patching import checkpoints
from attnkern._patching.guards import HOOK
from attnkern.hf import _source

# The threads that are in a watched model's pass with `output_attentions`. torch.compile can follow neither a
# thread-local nor a thread's id, so compiled code enters as 0, and meanwhile every thread computes its weights.
_asking: dict[int, None] = {}


def watch(model: nn.Module) -> None:
    """For a model that gathers its layers' weights itself, as Falcon does, without transformers' collector."""
    if _end not in model._forward_hooks.values():
        model.register_forward_pre_hook(_Begin(_source.parameters(model)), with_kwargs=True)
        model.register_forward_hook(_end, always_call=True)


class _Begin:
    def __init__(self, names: list[str]) -> None:
        self.names = names

    def __call__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        asked = {**dict(zip(self.names, args, strict=False)), **kwargs}.get("output_attentions")
        if model.config.output_attentions if asked is None else asked:
            _asking[0 if torch.compiler.is_compiling() else threading.get_ident()] = None


def _end(model: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    if _asking and torch.compiler.is_compiling():
        _asking.clear()
    elif _asking:
        _asking.pop(threading.get_ident(), None)
        _asking.pop(0, None)


def are_being_collected(module: nn.Module) -> bool:
    """GPT-2 keeps `output_attentions` from its attention function, and a config can ask for the weights too."""
    if _asking:
        return True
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
    return checkpoints.outside()
