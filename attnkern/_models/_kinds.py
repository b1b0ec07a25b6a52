"""Tell Hugging Face models from plain PyTorch ones, without importing transformers."""

import sys
from typing import TypeVar

from torch import nn

from attnkern._patching import guards

Model = TypeVar("Model", bound=nn.Module)


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def holds_hf_model(model: nn.Module) -> bool:
    """Or any part of a patched one, such as one of its stacks of layers."""
    return any(is_hf_model(x) or guards.implementation(x) == guards.IMPLEMENTATION for x in model.modules())


def is_hf_model(module: nn.Module) -> bool:
    loaded = sys.modules.get("transformers.modeling_utils")  # no such model can exist before that is imported
    return loaded is not None and isinstance(module, loaded.PreTrainedModel)
