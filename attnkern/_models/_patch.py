"""`attnkern.patch`."""

from attnkern._models._kinds import Model, check_module, holds_hf_model
from attnkern.nn import torch_layers


def patch(model: Model) -> Model:
    """Make every attention in `model` run through `attnkern.attention`. In place; returns `model`.

    `model` is a Hugging Face model, or any module that holds such models or `torch.nn.MultiheadAttention`s.
    Its parameters and state dict stay as they are. If some attention cannot be served, nothing is changed.
    """
    check_module(model)
    if holds_hf_model(model):
        from attnkern.hf import whole_models

        whole_models.patch(model)
    elif torch_layers.check(model):
        torch_layers.patch(model)
    else:
        raise ValueError(
            f"{type(model).__name__} holds no Hugging Face model and no torch.nn.MultiheadAttention; "
            "where it calls scaled_dot_product_attention, call attnkern.attention instead"
        )
    return model
