"""A Hugging Face model's differentiable logits, with each step's attention changed alone.

The decoder runs once, on the original batch with a copy of it for each kind stacked below. In self-attention, a copy's
position sees the original's keys and values at earlier positions, and its own at its own, as in `_parallel.py`.
"""

import dataclasses
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from attnkern._core.interventions import Counterfactual
from attnkern._core.selection import Selection, select_indices
from attnkern._models import patch
from attnkern._studies.routing import AttentionCall, decoder_depth, mixes_tokens_elsewhere, routed
from attnkern._studies.twins import configs, twin
from attnkern.functional import attention

_served = weakref.WeakSet[nn.Module]()  # the models that `patch` has accepted


def transformer_logits(
    model: Any, source: Tensor, labels: Tensor, real: Tensor, kinds: Sequence[Counterfactual], layers: Selection
) -> Sequence[Tensor]:
    """The original logits, then each kind's. `real` is false at the padding of `source`."""
    switches = ("gradient_checkpointing", "activation_checkpointing")
    if any(x.training and vars(x).get(name) for x in model.modules() for name in switches):
        raise ValueError("the backward pass would recompute other attention; call gradient_checkpointing_disable()")
    if model not in _served:
        patch(twin(model))  # it raises for attention that the kernels cannot compute
        _served.add(model)
    depth, copies = decoder_depth(model.config), 1 + len(kinds)
    chosen = select_indices("layers", layers, depth)

    if crosses := model.config.is_encoder_decoder:
        memory = model.get_encoder()(input_ids=source, attention_mask=real).last_hidden_state
        inputs = {
            "encoder_outputs": BaseModelOutput(last_hidden_state=memory.repeat(copies, 1, 1)),
            "attention_mask": real.repeat(copies, 1),
            "decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels=labels.clone()).repeat(copies, 1),
        }
    else:
        inputs, kinds = _prompts_and_answers(source, labels, real, kinds)
        inputs = {name: x.repeat(copies, 1) for name, x in inputs.items()}
    attend = _StackedAttention(kinds, chosen, crosses)
    with routed(configs(model), attend):
        logits = model(**inputs, use_cache=False).logits

    if set(attend.calls.values()) != {depth} or len(attend.calls) != 1 + crosses:
        reason = f"its {depth} layers made {attend.calls.total()} attention calls"
    elif mixes_tokens_elsewhere(model.get_decoder(), depth, depth):
        reason = "it has convolutions or recurrent layers"
    else:
        return logits[:, -labels.shape[1] :].chunk(copies)
    raise NotImplementedError(f"the steps of a {type(model).__name__} cannot be changed side by side: {reason}")


def _prompts_and_answers(
    prompts: Tensor, labels: Tensor, real: Tensor, kinds: Sequence[Counterfactual]
) -> tuple[dict[str, Any], list[Counterfactual]]:
    """The model's inputs, with the padding moved to the left so that all answers start in one column."""
    order = real.to(torch.int8).argsort(dim=1, stable=True)
    answers = labels[:, :-1].clamp(min=0)
    mask = F.pad(real.gather(1, order), (0, answers.shape[1]), value=True)
    inputs = {
        "input_ids": torch.cat([prompts.where(real, 0).gather(1, order), answers], 1),
        "attention_mask": mask.long(),
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
    }
    flags = [F.pad((real if x.keys is None else x.keys).gather(1, order), (0, answers.shape[1])) for x in kinds]
    # Self-attention gets the original keys and then the changed ones, so each position has two columns.
    return inputs, [dataclasses.replace(x, keys=keys.repeat(1, 2)) for x, keys in zip(kinds, flags, strict=True)]


class _StackedAttention:
    def __init__(self, kinds: Sequence[Counterfactual], layers: Sequence[int], changes_cross: bool) -> None:
        self._kinds, self._layers, self._changes_cross = kinds, layers, changes_cross
        self.calls = Counter[bool]()  # by whether they were cross-attention

    def __call__(self, call: AttentionCall) -> Tensor:
        is_cross = self._changes_cross and not getattr(call.module, "is_causal", False)
        changes = is_cross == self._changes_cross and self.calls[is_cross] in self._layers
        self.calls[is_cross] += 1
        q, k, v = (x.chunk(1 + len(self._kinds)) for x in (call.query, call.key, call.value))
        mask, bias = (None if x is None else x[: len(q[0])] for x in (call.mask, call.bias))
        options = {**call.options, "dropout_p": call.dropout, "bias": bias}
        outputs = [attention(q[0], k[0], v[0], mask, is_causal=mask is None and not is_cross, **options)]
        if not is_cross:
            mask, options["bias"] = _doubled(mask, bias, q[0])
        if changes:
            options = {name: x.detach() if isinstance(x, Tensor) else x for name, x in options.items()}
        for kind, query, key, value in zip(self._kinds, q[1:], k[1:], v[1:], strict=True):
            if not is_cross:
                key, value = torch.cat([k[0], key], 2), torch.cat([v[0], value], 2)
            if changes:
                outputs.append(attention(query.detach(), key.detach(), value, mask, counterfactual=kind, **options))
            else:
                outputs.append(attention(query, key, value, mask, **options))
        return torch.cat(outputs)


def _doubled(mask: Tensor | None, bias: Tensor | None, query: Tensor) -> tuple[Tensor, Tensor | None]:
    """The mask and the bias for the original keys followed by the changed ones."""
    same = torch.eye(query.shape[2], dtype=torch.bool, device=query.device)
    allowed = torch.cat([torch.ones_like(same).tril(-1), same], 1)
    if mask is not None:
        both = torch.cat([mask, mask], -1)
        allowed = both & allowed if both.dtype == torch.bool else both.masked_fill(~allowed, -torch.inf)
    return allowed, None if bias is None else torch.cat([bias, bias], -1)
