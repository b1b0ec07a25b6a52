"""A second handle on a user's model, which a study can change without changing theirs."""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedConfig


def twin(model: nn.Module, differentiable: bool = False) -> Any:
    """The model in eval mode, with modules and configs of its own, and the same storage."""
    shared: dict[int, Any] = {id(x): nn.Parameter(x.detach(), differentiable) for x in model.parameters()}
    shared |= {id(x): x for x in model.buffers()}
    return copy.deepcopy(model, shared).eval()


def for_gradients(model: nn.Module) -> Any:
    """The model, or a copy if it was made in inference mode, whose tensors a backward pass cannot use."""
    return copy.deepcopy(model) if any(x.is_inference() for x in model.parameters()) else model


def configs(model: nn.Module) -> list[Any]:
    """Each config that one of its modules holds, once."""
    held = (value for module in model.modules() for value in vars(module).values())
    return list({id(value): value for value in held if isinstance(value, PreTrainedConfig)}.values())


def is_altered(module: Any) -> bool:
    """Whether calling the module may do more than its class says."""
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return "forward" in vars(module) or any(getattr(module, name, None) for name in hooks)
