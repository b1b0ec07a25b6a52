"""What the studies need to know of a decoder's layers, whatever its family."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel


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
