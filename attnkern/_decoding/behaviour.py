"""What decides a model's numbers beside its weights and its vocabulary, for a run's `extra_settings`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnkern._core.tf32 import allows_tf32
from attnkern._runs.runs import SAMPLE_OUTPUT, Json

SAMPLE_LINES = 256  # of a corpus, whose tokens stand for the tokenizer's rules

# The fields that the supported families compute with, but for those that the weights' shapes already show.
_CONFIG = (
    "model_type", "activation_function", "scale_embedding", "encoder_attention_heads", "decoder_attention_heads",
    "pad_token_id", "num_heads", "d_kv", "dense_act_fn", "layer_norm_epsilon", "relative_attention_max_distance",
    "scale_decoder_outputs",
)  # fmt: skip
_CAUSAL_CONFIG = (
    "model_type", "hidden_act", "hidden_activation", "activation_function", "num_attention_heads", "rope_parameters",
    "sliding_window", "layer_types", "attention_chunk_size", "attn_logit_softcapping", "final_logit_softcapping",
)  # fmt: skip


def causal_config_settings(config: Any) -> Json:
    """The usual fields. Families differ too much for a full list, so `sample_output` has to show the rest."""
    return {f"config.{name}": getattr(config, name) for name in _CAUSAL_CONFIG if hasattr(config, name)}


def config_settings(config: Any) -> Json:
    return {f"config.{name}": getattr(config, name) for name in _CONFIG if hasattr(config, name)}


def sample_output(
    log_probabilities: Callable[[list[int], list[int]], Sequence[float]], vocabulary: int, dtype: torch.dtype
) -> Json:
    """What the model makes of a fixed source and target. This shows a hook, an adapter or changed code.

    It is left out in 16 bits and under TF32, where rounding alone could make a run look like another.
    """
    if dtype.itemsize < 4 or allows_tf32():
        return {}
    ids = [vocabulary // divisor for divisor in (2, 3, 5)]
    return {SAMPLE_OUTPUT: [round(x, 4) if math.isfinite(x) else None for x in log_probabilities(ids, ids[::-1])]}
