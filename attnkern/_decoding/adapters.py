"""Models with PEFT's adapters, and models whose weights are quantised."""

import re
import sys
import warnings
from typing import Any

from torch import nn

from attnkern._core.errors import InputError
from attnkern._core.imports import require

_EMBEDDINGS = re.compile(r"\b(shared|embed_tokens|embed_in|wte|lm_head)(\.base_layer)?\.weight$")
_PART_OF_A_PASS = ("XLORA", "POLY")  # whose `PeftModel` picks the adapter anew in each forward pass


def unwrapped(model: Any) -> Any:
    """The Hugging Face model within a `PeftModel` or `torch.compile`. Its layers keep their adapters, unmerged."""
    model, peft = getattr(model, "_orig_mod", model), sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel | peft.PeftMixedModel):
        return model
    for name in model.active_adapters:
        _check_adapter(model.peft_config[name])
    return unwrapped(model.base_model.model)


def base_of(folder: str) -> str:
    """The name of the model that a saved adapter goes on."""
    config = require("peft", f"the adapter in {folder}").PeftConfig.from_pretrained(folder)
    _check_adapter(config)
    if not config.base_model_name_or_path:
        raise InputError(f"the adapter in {folder} names no model. Set base_model_name_or_path in adapter_config.json.")
    return config.base_model_name_or_path


def with_adapter(model: Any, folder: str) -> Any:
    """An adapter that was trained with added tokens holds the larger embeddings, and the model grows to take them."""
    import peft

    for name, weight in peft.load_peft_weights(folder, device="cpu").items():
        if _EMBEDDINGS.search(name) and len(weight) != len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(len(weight), mean_resizing=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")  # they would keep their random start
        return unwrapped(peft.PeftModel.from_pretrained(model, folder, torch_device="cpu"))


def is_quantised(model: nn.Module) -> bool:
    """Libraries keep such weights as integers, as 8-bit floats, or in a subclass of tensor."""
    plain = (type(x) is nn.Parameter and x.is_floating_point() and x.itemsize > 1 for x in model.parameters())
    return bool(getattr(model, "is_quantized", False)) or not all(plain)


def _check_adapter(config: Any) -> None:
    """The studies call the model's parts, so an adapter must lie wholly in those."""
    kind = "activated LoRA" if getattr(config, "alora_invocation_tokens", None) else config.peft_type.value
    if config.is_prompt_learning or config.is_adaption_prompt or kind in (*_PART_OF_A_PASS, "activated LoRA"):
        raise InputError(
            f"this model has a PEFT adapter of the kind {kind}, which does more than change weights. "
            "Give one that PEFT can merge, such as LoRA, DoRA or IA3."
        )
