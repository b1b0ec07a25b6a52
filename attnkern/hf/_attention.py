"""The function that every attention module of a patched model calls."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import output_capturing

from attnkern import _blocks
from attnkern._interventions import Counterfactual
from attnkern.functional import attention, attention_weights
from attnkern.hf import _families, _injection, _masks


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The entry in `AttentionInterface`: the output `[B, T, H, Dv]`, and the weights if they were asked for."""
    config = getattr(module, "config", None)
    _families.check_config(config)
    for name, need in _families.UNSERVED.items():
        if kwargs.get(name) is not None:
            raise NotImplementedError(f"attnkern cannot serve {type(module).__name__}: it needs {need} ({name}=)")

    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    mask, causal = _masks.read(attention_mask, bool(is_causal), query.shape[2])
    if position_bias is not None and position_bias.dim() == 3:
        position_bias = position_bias.unsqueeze(0)
    counterfactual, query = _blocks.counterfactual_of(module, query)
    options: dict[str, Any] = {
        "attn_mask": mask,
        "is_causal": causal,
        "scale": scaling,
        "enable_gqa": True,
        "causal_align": "bottom_right",
        "bias": position_bias,
        "compose": _injection.composition(module, kwargs),
        "counterfactual": _for_beams(counterfactual, query.shape[0]),
    }
    output = attention(query, key, value, dropout_p=dropout, **options).transpose(1, 2).contiguous()

    if kwargs.get("output_attentions"):
        return output, attention_weights(query, key, **options)
    if _weights_are_being_collected(module):
        with _outside_checkpoints(module):
            return output, attention_weights(query, key, **options)
    return output, None


def _for_beams(counterfactual: Counterfactual | None, batch: int) -> Counterfactual | None:
    """`generate` repeats each sentence for its beams and samples, which then share the sentence's seed."""
    if counterfactual is None or not isinstance(counterfactual.seed, Tensor):
        return counterfactual
    seeds = counterfactual.seed
    if not 0 < seeds.shape[0] < batch or batch % seeds.shape[0]:
        return counterfactual
    return dataclasses.replace(counterfactual, seed=seeds.repeat_interleave(batch // seeds.shape[0]))


def _weights_are_being_collected(module: nn.Module) -> bool:
    """GPT-2 keeps `output_attentions` from its attention function, and a config can ask for the weights too."""
    collector = output_capturing._active_collector
    # In a layer that is compiled alone, `get` breaks the graph. Weights are collected by a hook, so then wait for one.
    if torch.compiler.is_compiling() and not collector.compiling and not module._forward_hooks:
        return False
    collected = collector.get()
    return collected is not None and ("attentions" in collected or "cross_attentions" in collected)


def _outside_checkpoints(module: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Nothing collects weights while a checkpoint recomputes, so it must not count on their being computed again."""
    if not module.training or torch.compiler.is_compiling():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
