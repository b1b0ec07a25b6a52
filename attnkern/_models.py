"""`patch`, `intervene` and `inject`: the calls that take a whole model, Hugging Face's or plain PyTorch's."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TypeVar

from torch import nn

from attnkern import _blocks, _layers
from attnkern._interventions import Counterfactual, Heads, head_flags
from attnkern.nn import _patch as plain

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model) -> Model:
    """Make every attention in `model` run through `attnkern.attention`. In place; returns `model`.

    `model` is a Hugging Face model, or any module that holds such models or `torch.nn.MultiheadAttention`s.
    Its parameters and state dict stay as they are. If some attention cannot be served, nothing is changed.
    """
    _check_module(model)
    has_plain = plain.check(model)
    if _holds_hf_model(model):
        from attnkern.hf import _patch

        _patch.patch(model)
    elif not has_plain:
        raise ValueError(
            f"{type(model).__name__} holds no Hugging Face model and no torch.nn.MultiheadAttention; "
            "where it calls scaled_dot_product_attention, call attnkern.attention instead"
        )
    plain.patch(model)
    return model


@contextlib.contextmanager
def intervene(
    model: Model, counterfactual: str | Counterfactual, site: str = "cross", layers: _layers.Layers = None
) -> Iterator[Model]:
    """Swap attention weights for a counterfactual inside a `with` block. Patches `model` if needed.

    Args:
        model: a Hugging Face model, or a module that holds torch's Transformer layers.
        counterfactual: a name, or a `Counterfactual` with its heads and seed.
        site: `"encoder"` or `"decoder"` for self-attention there, or `"cross"`.
        layers: layer indices, negative ones too, or a slice; `None` is all of them.

    Where nested blocks choose the same layer, the inner one holds.
    """
    _check_module(model)
    if not isinstance(counterfactual, Counterfactual):
        counterfactual = Counterfactual(counterfactual)
    found = plain.sites(model)
    heads = plain.head_count
    if _holds_hf_model(model):
        from attnkern.hf import _sites

        found, heads = _sites.sites(model) + found, _sites.head_count
    modules = _layers.select(found, site, layers, type(model).__name__).values()
    for module in modules:
        if (count := heads(module)) is not None:
            head_flags(counterfactual.heads, count)
    patch(model)
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(_blocks.applying(module, counterfactual))
        yield model


def _check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _holds_hf_model(model: nn.Module) -> bool:
    loaded = sys.modules.get("transformers.modeling_utils")  # no such model can exist before that is imported
    return loaded is not None and any(isinstance(module, loaded.PreTrainedModel) for module in model.modules())
