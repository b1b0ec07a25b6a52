"""Which Hugging Face models the kernels can serve."""

import re
import sys
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from attnkern._models.hf import source

INTERFACE = "ALL_ATTENTION_FUNCTIONS"  # what transformers' modeling files call their `AttentionInterface`

# Model types whose layers are tested to hand the mask to the attention function untouched.
TESTED = frozenset({
    "bart", "bert", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "gpt_oss", "llama", "m2m_100", "marian", "mbart",
    "mistral", "mt5", "olmo2", "phi3", "qwen2", "qwen3", "t5", "t5_gemma_module", "t5gemma",
})  # fmt: skip

# Model types whose attention is SDPA's and one thing more, with the keyword by which they ask for it. In any other
# model that keyword is refused, since nothing shows that its eager attention would do the same with it.
BEYOND_SDPA = {
    **dict.fromkeys(("gemma2", "t5_gemma_module", "t5gemma", "vaultgemma"), "softcap"),
    **dict.fromkeys(("flint", "gpt_oss", "mimo_v2_flash", "openai_privacy_filter"), "s_aux"),
}

# Model types whose layers call their cross-attention without the keywords that they were given.
CROSS_WITHOUT_KEYWORDS = frozenset({"gpt2"})

# Model types that, in some versions, build no mask unless they are given one, and so cannot find packed sequences.
NO_MASK_BY_DEFAULT = frozenset({"kyutai_speech_to_text", "moshi"})

# Keywords by which a model asks its attention function for more than SDPA computes.
UNSERVED = {
    "softcap": "soft-capped scores",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "indices": "sparse attention",
    "block_indices": "block-sparse attention",
    "head_mask": "a head mask",
}
# A module that can do without one of those has this attribute set to None.
_SWITCHES = {"softcap": "attn_logit_softcapping", "s_aux": "sinks", "indices": "indexer", "block_indices": "indexer"}


def is_tested(config: Any) -> bool:
    return getattr(type(config), "model_type", None) in TESTED  # a config's own attributes take microseconds to read


def served_keyword(config: Any) -> str | None:
    """The one among `UNSERVED` that this model may pass all the same."""
    return BEYOND_SDPA.get(getattr(type(config), "model_type", ""))


def check_config(config: Any) -> None:
    """Raise unless the model that `config` describes has plain attention, reached through `AttentionInterface`."""
    if config is None or is_tested(config) or served_keyword(config):
        return
    reason = _refusal(type(config).__module__)
    if getattr(config, "attn_logit_softcapping", None) is not None:
        reason = f"it needs {UNSERVED['softcap']}"
    if reason is not None:
        raise NotImplementedError(f"attnkern cannot serve a {config.model_type} model: {reason}")


def check_served(module: nn.Module, path: str) -> None:
    """Raise if the module's family is refused, or if it is going to pass its attention function one of `UNSERVED`."""
    check_config(getattr(module, "config", None))
    served = served_keyword(getattr(module, "config", None))
    for keyword, text in source.keywords(module, INTERFACE).items():
        if keyword not in UNSERVED or keyword == served or text == "None" or text in source.parameters(module):
            continue  # what only a caller can ask for is refused at that call
        switch = text.removeprefix("self.") if text.startswith("self.") else _SWITCHES.get(keyword, keyword)
        value: object = module
        for name in switch.split("."):
            value = getattr(value, name, True)  # what cannot be read may be anything
        if value is not None:
            raise NotImplementedError(
                f"attnkern cannot serve {path}, a {type(module).__name__}: it needs {UNSERVED[keyword]}"
            )


@torch.compiler.assume_constant_result
def _refusal(config_module: str) -> str | None:
    if config_module not in _refusals:
        _refusals[config_module] = _inspect(re.sub(r"\.configuration_(\w+)$", r".modeling_\1", config_module))
    return _refusals[config_module]


_refusals: dict[str, str | None] = {}


def _inspect(name: str) -> str | None:
    names = vars(sys.modules[name]) if name in sys.modules else {}
    classes = [x for x in names.values() if isinstance(x, type) and x.__module__ == name]
    models: list[Any] = [x for x in classes if issubclass(x, PreTrainedModel)]
    if not models or not any(x.__name__.endswith("Attention") for x in classes):
        return None  # a composite, whose parts are checked by their own configs
    if INTERFACE not in names:
        return "it computes attention itself, without transformers' AttentionInterface"
    if not any(model._supports_sdpa for model in models):
        return "transformers marks its attention as more than scaled dot-product attention"
    return None
