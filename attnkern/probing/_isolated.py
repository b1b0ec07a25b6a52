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
from attnkern._decoding.routing import AttentionCall, decoder_depth, decoder_of, mixes_tokens_elsewhere, routed
from attnkern._decoding.twins import configs, twin
from attnkern._models import patch
from attnkern.functional import attention
from attnkern.probing._transformer import logit_error

_served = weakref.WeakSet[nn.Module]()  # the models that have passed `_check`


def transformer_logits(
    model: Any, source: Tensor, labels: Tensor, real: Tensor, kinds: Sequence[Counterfactual], layers: Selection
) -> Sequence[Tensor]:
    """The original logits, then each kind's. `real` is false at the padding of `source`."""
    switches = ("gradient_checkpointing", "activation_checkpointing")
    if any(x.training and vars(x).get(name) for x in model.modules() for name in switches):
        raise ValueError("the backward pass would recompute other attention; call gradient_checkpointing_disable()")
    if model not in _served:
        _check(model)
        _served.add(model)
    return _stacked_logits(model, source, labels, real, kinds, layers)


@torch.no_grad()
def _check(model: Any) -> None:
    """Refuse a model whose logits change in a stacked, padded batch, as they do if it ignores `position_ids`."""
    patched, stacked = twin(model), twin(model)
    patch(patched)  # it raises for attention that the kernels cannot compute
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    source = torch.tensor([[vocabulary // divisor for divisor in (2, 3, 5, 7)]], device=model.device)
    labels = source.flip(1)
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": source, "decoder_input_ids": _decoder_inputs(model, labels)}
    else:
        inputs = {"input_ids": torch.cat([source, labels[:, :-1]], 1)}
    mask = torch.ones_like(inputs["input_ids"])
    expected = patched(**inputs, attention_mask=mask, use_cache=False).logits[:, -labels.shape[1] :]
    real = F.pad(torch.ones_like(source, dtype=torch.bool), (0, 2))
    found, _ = _stacked_logits(stacked, F.pad(source, (0, 2)), labels, real, [Counterfactual("uniform")], None)
    if found.shape != expected.shape or logit_error(found, expected, found.dtype) is not None:
        raise _not_side_by_side(model, "its logits would differ from its own")


def _not_side_by_side(model: Any, reason: str) -> NotImplementedError:
    return NotImplementedError(f"the steps of a {type(model).__name__} cannot be changed side by side: {reason}")


def _stacked_logits(
    model: Any, source: Tensor, labels: Tensor, real: Tensor, kinds: Sequence[Counterfactual], layers: Selection
) -> Sequence[Tensor]:
    depth, copies = decoder_depth(model.config), 1 + len(kinds)
    chosen = select_indices("layers", layers, depth)

    if crosses := model.config.is_encoder_decoder:
        memory = model.get_encoder()(input_ids=source, attention_mask=real).last_hidden_state
        inputs = {
            "encoder_outputs": BaseModelOutput(last_hidden_state=memory.repeat(copies, 1, 1)),
            "attention_mask": real.repeat(copies, 1),
            "decoder_input_ids": _decoder_inputs(model, labels).repeat(copies, 1),
        }
    else:
        inputs, kinds = _prompts_and_answers(source, labels, real, kinds)
        inputs = {name: x.repeat(copies, 1) for name, x in inputs.items()}
    attend = _StackedAttention(kinds, chosen, crosses)
    with routed(configs(model), attend):
        logits = model(**inputs, use_cache=False).logits

    if set(attend.calls.values()) != {depth} or len(attend.calls) != 1 + crosses:
        raise _not_side_by_side(model, f"its {depth} layers made {attend.calls.total()} attention calls")
    if mixes_tokens_elsewhere(decoder_of(model), depth, depth):
        raise _not_side_by_side(model, "it has convolutions or recurrent layers")
    return logits[:, -labels.shape[1] :].chunk(copies)


def _decoder_inputs(model: Any, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=labels.clone())
    # M2M100 and NLLB have no such method.
    earlier = labels[:, :-1].masked_fill(labels[:, :-1] < 0, model.config.pad_token_id)
    return F.pad(earlier, (1, 0), value=model.config.decoder_start_token_id)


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
        copies = 1 + len(self._kinds)
        q, k, v = (x.chunk(copies) for x in (call.query, call.key, call.value))
        masks, biases = (_by_copy(x, copies) for x in (call.mask, call.bias))
        options = {**call.options, "dropout_p": call.dropout}
        is_causal = call.mask is None and not is_cross
        outputs = [attention(q[0], k[0], v[0], masks[0], is_causal=is_causal, bias=biases[0], **options)]
        for copy, kind in enumerate(self._kinds, 1):
            value, weighing = (
                v[copy],
                {"query": q[copy], "key": k[copy], "attn_mask": masks[copy], "bias": biases[copy]},
            )
            if not is_cross:
                value = torch.cat([v[0], value], 2)
                weighing["key"] = torch.cat([k[0], k[copy]], 2)
                weighing["attn_mask"] = _each_step_alone(_joined(masks[0], masks[copy]), q[0])
                weighing["bias"] = _joined(biases[0], biases[copy])
            arguments: dict[str, Any] = {**weighing, **options}
            if changes:  # a counterfactual's weights are constants
                arguments = {name: x.detach() if isinstance(x, Tensor) else x for name, x in arguments.items()}
            outputs.append(attention(value=value, counterfactual=kind if changes else None, **arguments))
        return torch.cat(outputs)


def _by_copy(term: Tensor | None, copies: int) -> Sequence[Tensor | None]:
    """Each copy's rows of a mask or a bias. They differ where the model computes it from the tokens' states."""
    return [term] * copies if term is None or len(term) == 1 else term.chunk(copies)


def _joined(original: Tensor | None, changed: Tensor | None) -> Tensor | None:
    """A mask or a bias for the original keys followed by the changed ones."""
    return None if original is None or changed is None else torch.cat([original, changed], -1)


def _each_step_alone(mask: Tensor | None, query: Tensor) -> Tensor:
    """That mask, cut down to the earlier original keys and the step's own changed key."""
    same = torch.eye(query.shape[2], dtype=torch.bool, device=query.device)
    allowed = torch.cat([torch.ones_like(same).tril(-1), same], 1)
    if mask is None:
        return allowed
    return mask & allowed if mask.dtype == torch.bool else mask.masked_fill(~allowed, -torch.inf)
