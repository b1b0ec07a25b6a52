"""A model's differentiable logits for given targets, with each step's attention changed alone.

The model's own decoder runs once as it is, which leaves the original keys and values, and then once for each kind.
Every pass draws the same dropout, so only the counterfactual tells them apart.
"""

import dataclasses
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from attnkern._core.interventions import Counterfactual
from attnkern._core.selection import Selection, select_indices
from attnkern._core.tf32 import cudnn_as_matmul
from attnkern._decoding.layers import decoder_depth, decoder_of, mixes_tokens_elsewhere
from attnkern._decoding.twins import configs, twin
from attnkern._models import patch
from attnkern._models.hf.attention import AttentionCall, routed
from attnkern.functional import attention, attention_weights, counterfactuals
from attnkern.probing._alone import StepsAlone, mix
from attnkern.probing._transformer import logit_error
from attnkern.probing._translator import Translator

Item = TypeVar("Item")


class _Site(NamedTuple):
    is_cross: bool
    layer: int


# By a module's name, the site of each call that it makes. Counting calls would not do, since LayerDrop skips some.
_Sites = Mapping[str, Sequence[_Site]]

_served = weakref.WeakKeyDictionary[nn.Module, _Sites]()  # the models that have passed `_check`


@cudnn_as_matmul()
def translator_logits(
    model: Translator, source: Tensor, labels: Tensor, real: Tensor, kinds: Sequence[Counterfactual]
) -> list[Tensor]:
    """The original logits, then each kind's. Only the original context goes on to the next step."""
    if (real[:, 1:] & ~real[:, :-1]).any():
        raise ValueError("a Translator's input_ids must be padded on the right")
    keys, values, state = model.encode(source.where(real, 0), ~real)
    k, v, mask = keys[:, None], values[:, None], real[:, None, None]
    inputs = F.pad(labels.where(labels >= 0, model.end)[:, :-1], (1, 0), value=model.start)
    context, steps = torch.zeros_like(values[:, 0]), list[tuple[Any, ...]]()
    for tokens in inputs.unbind(1):
        query, hidden, state = model.advance(tokens, context, state)
        context = attention(query[:, None, None], k, v, mask, scale=1.0)[:, 0, 0]
        steps.append((query.detach().clone(), hidden.clone(), context))  # the model may update its state in place
    queries, hidden, original = (torch.stack(part, 1) for part in zip(*steps, strict=True))
    changed = counterfactuals(queries[:, None], k.detach(), v, mask, kinds=kinds, scale=1.0)

    def predict(context: Tensor) -> Tensor:
        return model.predict(hidden.flatten(0, 1), context.flatten(0, 1)).unflatten(0, labels.shape)

    return _with_one_dropout(predict, [original, *(x[:, 0] for x in changed)], source.device)


def transformer_logits(
    model: Any, source: Tensor, labels: Tensor, real: Tensor, kinds: Sequence[Counterfactual], layers: Selection
) -> list[Tensor]:
    """Likewise for a Hugging Face model. `real` is false at the padding of `source`."""
    switches = ("gradient_checkpointing", "activation_checkpointing")
    if any(x.training and vars(x).get(name) for x in model.modules() for name in switches):
        raise ValueError("the backward pass would recompute other attention; call gradient_checkpointing_disable()")
    if any(getattr(vars(x).get("_attnkern_blocks"), "asked", None) is not None for x in model.modules()):
        raise ValueError("these passes do their own attention, so an open `intervene` or `record` would not reach them")
    if model not in _served:
        _served[model] = _check(model)
    chosen = select_indices("layers", layers, decoder_depth(model.config))
    return _logits(model, _served[model], source, labels, real, kinds, chosen)


def _with_one_dropout(run: Callable[[Item], Tensor], items: Sequence[Item], device: torch.device) -> list[Tensor]:
    """Each run starts from the same random state. Only the last moves it on, so that the next call draws anew."""
    results, devices = [], [] if device.type == "cpu" else [device]
    for item in items[:-1]:
        with torch.random.fork_rng(devices, device_type=device.type):
            results.append(run(item))
    return [*results, run(items[-1])]


@torch.no_grad()
def _check(model: Any) -> _Sites:
    """Refuse a model whose logits change in a padded batch, as they do if it ignores `position_ids`."""
    patched, copy, depth = twin(model), twin(model), decoder_depth(model.config)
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

    source, real = F.pad(source, (0, 2)), F.pad(torch.ones_like(source, dtype=torch.bool), (0, 2))
    sites = _find_sites(copy, _inputs(copy, source, labels, real)[0])
    found, _ = _logits(copy, sites, source, labels, real, [Counterfactual("uniform")], range(depth))
    if found.shape != expected.shape or logit_error(found, expected, found.dtype) is not None:
        raise _not_side_by_side(model, "its logits would differ from its own")
    return sites


def _find_sites(model: Any, inputs: Mapping[str, Any]) -> _Sites:
    names, depth = {module: name for name, module in model.named_modules()}, decoder_depth(model.config)
    sites, calls, crosses = defaultdict(list), Counter[bool](), model.config.is_encoder_decoder

    def note(call: AttentionCall) -> Tensor:
        is_cross = crosses and not getattr(call.module, "is_causal", False)
        sites[names[call.module]].append(_Site(is_cross, calls[is_cross]))
        calls[is_cross] += 1
        return attention(call.query, call.key, call.value, **call.options)

    with routed(configs(model), note):
        model(**inputs, use_cache=False)
    if set(calls.values()) != {depth} or len(calls) != 1 + crosses:
        raise _not_side_by_side(model, f"its {depth} layers made {calls.total()} attention calls")
    if mixes_tokens_elsewhere(decoder_of(model), depth, depth):
        raise _not_side_by_side(model, "it has convolutions or recurrent layers")
    return dict(sites)


def _not_side_by_side(model: Any, reason: str) -> NotImplementedError:
    return NotImplementedError(f"the steps of a {type(model).__name__} cannot be changed side by side: {reason}")


def _logits(
    model: Any,
    sites: _Sites,
    source: Tensor,
    labels: Tensor,
    real: Tensor,
    kinds: Sequence[Counterfactual],
    layers: Sequence[int],
) -> list[Tensor]:
    inputs, order = _inputs(model, source, labels, real)
    crosses, names = model.config.is_encoder_decoder, {module: name for name, module in model.named_modules()}
    alone = StepsAlone.every_position(inputs["decoder_input_ids" if crosses else "input_ids"].shape[1], source.device)
    if order is not None:  # only the weights on the prompt change
        flags = (alone.flags((x.keys if isinstance(x.keys, Tensor) else real).gather(1, order)) for x in kinds)
        kinds = [dataclasses.replace(kind, keys=keys) for kind, keys in zip(kinds, flags, strict=True)]
    originals: dict[_Site, AttentionCall] = {}

    def run(kind: Counterfactual | None) -> Tensor:
        remaining = {name: iter(found) for name, found in sites.items()}

        def attend(call: AttentionCall) -> Tensor:
            site, kept = next(remaining[names[call.module]]), _kept(call)
            if kind is None:
                originals[site] = call
            elif not site.is_cross:
                first, kept = originals[site], alone.term(kept)
                call = call._replace(
                    key=alone.join(first.key, call.key),
                    value=alone.join(first.value, call.value),
                    mask=alone.mask(first.mask, call.mask),  # they differ where a model computes it from the states
                    bias=alone.term(first.bias, call.bias),
                )
            is_changed = site.is_cross == crosses and site.layer in layers
            return _attend(call, kind if is_changed else None, call.mask is None and not site.is_cross, kept)

        with routed(configs(model), attend):
            return model(**inputs, use_cache=False).logits[:, -labels.shape[1] :]

    return _with_one_dropout(run, [None, *kinds], source.device)


def _kept(call: AttentionCall) -> Tensor | None:
    """Dropout's factor for each weight. The kernel's own goes by column, and a step's own key changes column."""
    return (
        F.dropout(call.query.new_ones(*call.query.shape[:3], call.key.shape[2]), call.dropout) if call.dropout else None
    )


def _attend(call: AttentionCall, kind: Counterfactual | None, is_causal: bool, kept: Tensor | None) -> Tensor:
    scoring: dict[str, Any] = {"query": call.query, "key": call.key, "attn_mask": call.mask, "bias": call.bias}
    scoring |= {"is_causal": is_causal, "counterfactual": kind, **call.options}
    if kind is not None:  # a counterfactual's weights are constants
        scoring = {name: x.detach() if isinstance(x, Tensor) else x for name, x in scoring.items()}
    return (
        attention(value=call.value, **scoring) if kept is None else mix(attention_weights(**scoring) * kept, call.value)
    )


def _inputs(model: Any, source: Tensor, labels: Tensor, real: Tensor) -> tuple[dict[str, Any], Tensor | None]:
    """What every pass takes. For a decoder-only model, also the order in which the prompts' columns now stand."""
    if model.config.is_encoder_decoder:
        memory = model.get_encoder()(input_ids=source, attention_mask=real).last_hidden_state
        encoded = {"encoder_outputs": BaseModelOutput(last_hidden_state=memory), "attention_mask": real}
        return {**encoded, "decoder_input_ids": _decoder_inputs(model, labels)}, None
    order = real.to(torch.int8).argsort(dim=1, stable=True)  # padding first, so that all answers start in one column
    answers = labels[:, :-1].clamp(min=0)
    mask = F.pad(real.gather(1, order), (0, answers.shape[1]), value=True)
    ids = torch.cat([source.where(real, 0).gather(1, order), answers], 1)
    return {"input_ids": ids, "attention_mask": mask.long(), "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}, order


def _decoder_inputs(model: Any, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=labels.clone())
    # M2M100 and NLLB have no such method.
    earlier = labels[:, :-1].masked_fill(labels[:, :-1] < 0, model.config.pad_token_id)
    return F.pad(earlier, (1, 0), value=model.config.decoder_start_token_id)
