"""`attnkern.inject`."""

import sys

from torch import nn

from attnkern._core.interventions import Heads
from attnkern._models._kinds import Model, check_module, is_hf_model
from attnkern._patching import sites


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

    Maps are tensors or arrays of any float dtype, and may require gradients. Rows beyond a map's last are zeros, and
    rows that do not fit are unused. The tokens of a prefix need columns of their own. `attention_mask` places the maps
    of a list, under left padding too. One tensor avoids a wait for the card, and `torch.compile(fullgraph=True)` and
    `DataParallel` need it. `model.get_encoder()` takes `attribution=` too. GPT-2 takes no maps in its cross-attention.

    An encoder that is saved alone keeps its injection. A model of which only a part was passed here does not.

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
    from attnkern.hf import whole_models

    whole_models.inject(base, op, site, heads, layers, on, rows)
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
