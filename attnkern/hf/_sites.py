"""Find the attention modules of a Hugging Face model, and say where each one sits."""

import functools
import inspect
import re
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from attnkern import _layers
from attnkern.hf._families import IMPLEMENTATION

_CROSS = re.compile(r"(^|\.)(encoder_attn|EncDecAttention|cross_?att(n|ention))(\.|$)")
_DECODER = re.compile(r"(^|\.)decoder\.")


def attention_modules(model: nn.Module, site: str, layers: _layers.Layers = None) -> dict[int, nn.Module]:
    """The attention modules at `site`, by layer, in order. Negative `layers` count from the last; keys never do."""
    return _layers.select(sites(model), site, layers, type(model).__name__)


def sites(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """(site, module) for each attention module, in order. `layer_idx` is no guide: most encoders leave it unset."""
    # Only names within a Hugging Face model count: a user may call a whole BART their "decoder".
    names: dict[nn.Module, str] = {}
    for owner in model.modules():
        if owner not in names and isinstance(owner, PreTrainedModel):
            names = {module: name for name, module in owner.named_modules()} | names
    return [(_site(names.get(x, name), x), x) for name, x in model.named_modules() if uses_interface(x)]


def _site(name: str, module: nn.Module) -> str:
    if _CROSS.search(name) or getattr(module, "is_cross_attention", False):
        return "cross"
    if getattr(module, "is_causal", False) or getattr(module, "is_decoder", False) or _DECODER.search(name):
        return "decoder"
    return "encoder"


def uses_interface(module: nn.Module) -> bool:
    """Whether a method of `module` looks its attention function up in `AttentionInterface`."""
    kind: Any = type(module)
    return _uses_interface(kind)


@functools.cache
def _uses_interface(kind: type) -> bool:
    for base in kind.__mro__:
        if base is nn.Module:
            break
        for method in vars(base).values():
            code = getattr(inspect.unwrap(method), "__code__", None) if inspect.isfunction(method) else None
            if code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names:
                return not hasattr(kind, "from_pretrained")
    return False


def is_patched(module: nn.Module) -> bool:
    return getattr(getattr(module, "config", None), "_attn_implementation", None) == IMPLEMENTATION


def head_count(module: nn.Module) -> int | None:
    for owner in (module, getattr(module, "config", None)):
        for name in ("num_heads", "n_heads", "num_attention_heads"):
            if isinstance(count := getattr(owner, name, None), int):
                return count
    return None
