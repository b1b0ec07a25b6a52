"""`attnkern.patch`."""

from attnkern._models._kinds import Model, check_module, holds_hf_model
from attnkern.nn import torch_layers


def patch(model: Model) -> Model:
    """Make every attention in `model` run through `attnkern.attention`. In place; returns `model`.

    `model` is a Hugging Face model, or any module that holds such models or `torch.nn.MultiheadAttention`s.
    Its parameters and state dict stay as they are. If some attention cannot be served, nothing is changed: so for a
    subclass of `nn.MultiheadAttention`, though parametrizations such as weight norm, and PEFT's LoRA, are fine.

    A Hugging Face model gets its own copy of its config, so read `model.config` afresh. After `import attnkern.hf`,
    `from_pretrained(..., attn_implementation="attnkern")` patches too. For a family that gets a dense mask, prefer
    `patch`: it checks the model first, and adds a hook where the model keeps keywords from its attention.

    In a patched model:

    - `output_attentions=True` gives the weights before dropout, and costs a second pass forward and backward. Outside
      `torch.compile`, `retain_grad`, `torch.autograd.grad` and tensor hooks work on them. Under dropout their gradient
      is that at the dropped weights.
    - Packed sequences stay apart if the batch has `cu_seq_lens_q` or `seq_idx`, as from
      `DataCollatorWithFlattening(return_flash_attn_kwargs=True)`; with a filled or static cache that raises. With
      `position_ids` alone they stay apart only where eager attention keeps them so, which needs `use_cache=False`. A
      hybrid's recurrent layers are transformers' own, and may carry state across.
    - A 4-D mask of bools, or of the integers 0 and 1, allows the keys that are true. One of floats is added.
    - A query with no allowed key, such as left padding, attends to nothing. `nn.TransformerEncoder` loses its fast
      path, and so no longer zeroes padded positions in eval mode.
    - A Hugging Face model refuses `counterfactual=`, `compose=` and, unless it is injected, `attribution=`.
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
