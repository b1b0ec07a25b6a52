"""Run a Hugging Face model's own forward pass, with a study's function in place of its attention."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils

_IMPLEMENTATION = "attnkern_study"


class AttentionCall(NamedTuple):
    """What a model hands to its attention function."""

    module: nn.Module
    query: Tensor  # [B, H, T, D]
    key: Tensor  # [B, key heads, S, D]
    value: Tensor
    mask: Any  # from the mask builder. It holds the causal rule and any sliding window.
    bias: Tensor | None  # [1 or B, H, T, S]
    dropout: float
    options: dict[str, Any]  # keywords of `attention`: the scale, grouped heads, and any cap or sinks


Attend = Callable[[AttentionCall], Tensor]  # gives [B, H, T, Dv]

_route: ContextVar[tuple[Attend, Callable[..., Any]]] = ContextVar("route")


@contextlib.contextmanager
def routed(
    configs: Sequence[Any], attend: Attend, build_mask: Callable[..., Any] = masking_utils.eager_mask
) -> Iterator[None]:
    """Inside the block, the model that has these configs calls `attend`."""
    before = [config._attn_implementation for config in configs]
    token = _route.set((attend, build_mask))
    try:
        for config in configs:
            config._attn_implementation = _IMPLEMENTATION
        yield
    finally:
        _route.reset(token)
        for config, implementation in zip(configs, before, strict=True):
            config._attn_implementation = implementation


def decoder_of(model: Any) -> Any:
    """The part that holds the decoder's layers. Llama 4's `get_decoder` gives the whole model, and others' a head."""
    parts = (model.get_decoder(), getattr(model, "model", None))
    return next((part for part in parts if isinstance(part, PreTrainedModel) and part is not model), model)


def mixes_tokens_elsewhere(decoder: nn.Module, attention_calls: int, layers: int) -> bool:
    """Whether it is a hybrid, in which a convolution or a recurrence also carries one token's state to the next."""
    return attention_calls < layers or any(isinstance(module, nn.Conv1d) for module in decoder.modules())


def decoder_depth(config: Any) -> int:
    if depth := getattr(config, "num_decoder_layers", None) or getattr(config, "decoder_layers", None):
        return depth
    return getattr(config.get_text_config(decoder=True), "num_hidden_layers", None) or 0


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    sinks = kwargs.get("s_aux", kwargs.get("sinks"))
    options = {"scale": scaling, "enable_gqa": True, "softcap": kwargs.get("softcap"), "sinks": sinks}
    if position_bias is not None and position_bias.dim() == 3:
        position_bias = position_bias[None]
    call = AttentionCall(module, query, key, value, attention_mask, position_bias, dropout, options)
    return _route.get()[0](call).transpose(1, 2).contiguous(), None


AttentionInterface.register(_IMPLEMENTATION, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION, lambda **request: _route.get()[1](**request))
