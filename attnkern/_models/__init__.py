"""`patch`, `intervene` and `inject`: the calls that take a whole model, Hugging Face's or plain PyTorch's."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TypeVar

from torch import nn

from attnkern._core.interventions import Counterfactual, Heads, head_flags
from attnkern._patching import guards, scopes, sites
from attnkern.nn import _patch as plain

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model) -> Model:
    """Make every attention in `model` run through `attnkern.attention`. In place; returns `model`.

    `model` is a Hugging Face model, or any module that holds such models or `torch.nn.MultiheadAttention`s.
    Its parameters and state dict stay as they are. If some attention cannot be served, nothing is changed.
    """
    _check_module(model)
    if _holds_hf_model(model):
        from attnkern.hf import _patch

        _patch.patch(model)
    elif plain.check(model):
        plain.patch(model)
    else:
        raise ValueError(
            f"{type(model).__name__} holds no Hugging Face model and no torch.nn.MultiheadAttention; "
            "where it calls scaled_dot_product_attention, call attnkern.attention instead"
        )
    return model


@contextlib.contextmanager
def intervene(
    model: Model, counterfactual: str | Counterfactual, site: str = "cross", layers: sites.Layers = None
) -> Iterator[Model]:
    """Swap attention weights for a counterfactual inside a `with` block. Patches `model` if needed.

    Args:
        model: a Hugging Face model, or a module that holds torch's Transformer layers.
        counterfactual: a name, or a `Counterfactual` with its heads and seed.
        site: `"encoder"` or `"decoder"` for self-attention there, or `"cross"`.
        layers: the model's own layer indices, negative ones too, or a slice; `None` is all of them.

    Where nested blocks choose the same layer, the inner one holds, and warns if it leaves out heads of the outer one.
    """
    _check_module(model)
    if not isinstance(counterfactual, Counterfactual):
        counterfactual = Counterfactual(counterfactual)
    places = plain.places(model)
    head_count = plain.head_count
    if _holds_hf_model(model):
        from attnkern.hf import _sites

        order = {path: index for index, (path, _) in enumerate(model.named_modules(remove_duplicate=False))}
        places, head_count = sorted(_sites.places(model) + places, key=lambda x: order[x.path]), _sites.head_count
    modules = sites.select(places, site, layers, type(model).__name__)
    counts = {module: head_count(module) for module in modules}
    for count in counts.values():
        if count is not None:
            head_flags(counterfactual.heads, count)
    patch(model)
    guards.warn_of_dropped_heads(counts, counterfactual)
    with guards.guarding(modules), contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(scopes.applying(module, counterfactual))
        yield model


def inject(
    model: Model,
    op: str = "multiply",
    site: str = "encoder",
    heads: Heads = None,
    layers: sites.Layers = None,
    on: str = "scores",
    rows: str = "source",
) -> Model:
    """Make a Hugging Face model compose maps into its attention. In place; patches `model` and returns it.

    From then on `forward` and `generate` need `attribution=`: a list of `[target, source]` maps, each as wide as its
    unpadded source, or one zero-padded `[B, rows, S]` tensor as wide as `input_ids`. `save_pretrained` keeps the
    injection, and `attnkern.hf.load` restores it.

    Args:
        model: the whole model, before anything but PEFT wraps it.
        op: `"add"`, `"multiply"`, `"average"` or `"replace"`.
        site: `"encoder"` or `"cross"`. Each can be injected once, and both then read the same maps.
        heads: head indices or a slice; `None` is all of them.
        layers: layer indices, negative ones too, or a slice; `None` is all of them.
        on: `"scores"` or `"weights"`.
        rows: in the encoder, query `i` and key `j` read `map[j, i]` under `"source"`, and `map[i, j]` under `"target"`.
    """
    _check_module(model)
    base = _without_adapters(model)
    if not _is_hf_model(base):
        raise TypeError(
            f"inject takes a Hugging Face model, before anything but PEFT wraps it, not a {type(model).__name__}; "
            "attnkern.nn's modules take compose= directly"
        )
    from attnkern.hf import _inject

    _inject.inject(base, op, site, heads, layers, on, rows)
    return model


def _without_adapters(model: nn.Module) -> nn.Module:
    """The model within a `PeftModel`, which hands it every keyword."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel):
        return model
    if any(config.is_prompt_learning for config in model.peft_config.values()):
        raise NotImplementedError(
            "prompt and prefix tuning add virtual tokens, which would shift the maps' rows and columns; "
            "inject works with adapters that change weights, such as LoRA"
        )
    return model.get_base_model()


def _check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _holds_hf_model(model: nn.Module) -> bool:
    """Or any part of a patched one, such as one of its stacks of layers."""
    return any(_is_hf_model(x) or guards.implementation(x) == guards.IMPLEMENTATION for x in model.modules())


def _is_hf_model(module: nn.Module) -> bool:
    loaded = sys.modules.get("transformers.modeling_utils")  # no such model can exist before that is imported
    return loaded is not None and isinstance(module, loaded.PreTrainedModel)
