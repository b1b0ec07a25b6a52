"""`attnkern.patch` and `attnkern.inject`, which change a model for good."""

import sys

from torch import nn

from attnkern._core.interventions import Heads
from attnkern._models import torch_layers
from attnkern._models.sites import IMPLEMENTATION, Layers, Model, check_module, implementation, is_hf_model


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
    - Packed sequences stay apart if the batch has `cu_seq_lens_q` or `seq_idx`, or no mask and `position_ids` that
      start again from 0, as `DataCollatorWithFlattening` makes them; with a filled or static cache that raises. A
      hybrid's recurrent layers are transformers' own, and may carry state across.
    - A 4-D mask of bools, or of the integers 0 and 1, allows the keys that are true. One of floats is added.
    - A query with no allowed key, such as left padding, attends to nothing. `nn.TransformerEncoder` loses its fast
      path, and so no longer zeroes padded positions in eval mode.
    - A Hugging Face model refuses `counterfactual=`, `compose=` and, unless it is injected, `attribution=`.
    """
    check_module(model)
    if any(is_hf_model(x) or implementation(x) == IMPLEMENTATION for x in model.modules()):
        from attnkern._models import hf

        hf.patch_model(model)
    elif torch_layers.check(model):
        torch_layers.patch(model)
    else:
        raise ValueError(
            f"{type(model).__name__} holds no Hugging Face model and no torch.nn.MultiheadAttention; "
            "where it calls scaled_dot_product_attention, call attnkern.attention instead"
        )
    return model


def inject(
    model: Model,
    op: str = "multiply",
    site: str = "encoder",
    heads: Heads = None,
    layers: Layers = None,
    on: str = "scores",
    rows: str = "source",
) -> Model:
    """Make a Hugging Face model compose maps into its attention. In place; patches `model` and returns it.

    From then on `forward` and `generate` need `attribution=`: a list of `[target, source]` maps, each as wide as its
    unpadded source, or one zero-padded `[B, rows, S]` tensor as wide as `input_ids`. `save_pretrained` keeps the
    injection, and `attnkern.hf.load` restores it.

    Maps are tensors or arrays of any float dtype, and may require gradients. Rows beyond a map's last are zeros, and
    rows that do not fit are unused. The tokens of a prefix need columns of their own. `attention_mask` places the maps
    of a list, under left padding too. One tensor avoids a wait for the card, and `torch.compile(fullgraph=True)` and
    `DataParallel` need it. `model.get_encoder()` takes `attribution=` too. GPT-2 takes no maps in its cross-attention.

    An encoder that is saved alone keeps its injection. A model of which only a part was passed here does not. A PEFT
    adapter keeps it too, and then loads only through `attnkern.hf.load`.

    Args:
        model: the whole model, before DDP or `torch.compile` wraps it. A `PeftModel` is fine, except under prompt or
            prefix tuning, whose virtual tokens would shift the maps.
        op: `"add"`, `"multiply"`, `"average"` or `"replace"`.
        site: `"encoder"` or `"cross"`. Each can be injected once, and both then read the same maps.
        heads: head indices or a slice; `None` is all of them.
        layers: layer indices, negative ones too, or a slice; `None` is all of them.
        on: `"scores"`, or `"weights"`: after the softmax, with no renormalising.
        rows: in the encoder, query `i` and key `j` read `map[j, i]` under `"source"`, and `map[i, j]` under `"target"`.
    """
    check_module(model)
    base = _without_adapters(model)
    if not is_hf_model(base):
        raise TypeError(
            f"inject takes a Hugging Face model, before anything but PEFT wraps it, not a {type(model).__name__}; "
            "attnkern.nn's modules take compose= directly"
        )
    from attnkern._models import hf

    hf.inject_model(base, op, site, heads, layers, on, rows)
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
