"""Keywords that a model's `forward` takes without complaint, and that must not then be ignored.

Most models hand them down to the attention function, which checks them. The others get a hook, which does.
"""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from attnkern._patching import sites
from attnkern.hf import _families, _injection, _sites, _source, _weights

# Those of `attnkern.attention`, and how to do the same to a model.
_MISPLACED = {
    "counterfactual": "call it inside `with attnkern.intervene(model, counterfactual, site):`",
    "compose": "use `with attnkern.intervene(model, compose, site):`, or attnkern.inject(model) and attribution=",
}


def check(module: nn.Module, keywords: dict[str, Any], served: str | None = None) -> None:
    for name in keywords:
        if name in _families.UNSERVED and name != served and keywords[name] is not None:
            need = _families.UNSERVED[name]
            raise NotImplementedError(f"attnkern cannot serve {type(module).__name__}: it needs {need} ({name}=)")
        if name in _MISPLACED and keywords[name] is not None:
            raise TypeError(f"a Hugging Face model would ignore {name}=; {_MISPLACED[name]}")


def says_packed(keywords: dict[str, Any]) -> bool:
    """Whether they hold what `DataCollatorWithFlattening` adds, and may then stand for more than one sequence."""
    ends = keywords.get("cu_seq_lens_q")
    return keywords.get("seq_idx") is not None if ends is None else len(ends) > 2


def reads_text(config: Any) -> bool:
    """A vision or audio tower is handed the keywords that describe the text too."""
    return hasattr(config, "vocab_size")


def install_hooks(model: nn.Module) -> None:
    """On each model within `model` that keeps a keyword from its attention."""
    for owner in model.modules():
        if not isinstance(owner, PreTrainedModel) or _families.is_tested(owner.config):
            continue
        lines = [
            [x for x in sites.lineage(owner, path).values() if not isinstance(x, sites.LISTS)]
            for path, module in owner.named_modules()
            if _sites.uses_interface(module)
        ]
        own_layers = [x for line in lines if _stack(line) is owner for x in line]
        if any("output_attentions" in _source.parameters(x) for x in own_layers):
            _weights.watch(owner)

        lines = [line for line in lines if reads_text(getattr(line[-1], "config", None))] or lines
        # An encoder-decoder that is put together from two models hands them to one of the two.
        composite = "decoder_input_ids" in _source.parameters(owner) and owner.config.sub_configs
        drops = composite or not all(_source.hands_on(x) for line in lines for x in line)
        if lines and drops and not any(isinstance(x, _CheckKeywords) for x in owner._forward_pre_hooks.values()):
            owner.register_forward_pre_hook(_CheckKeywords(owner, _stack(lines[0])), with_kwargs=True)


def _stack(line: list[nn.Module]) -> Any:
    """The innermost model, which builds the masks and runs the layers."""
    return next(x for x in reversed(line) if isinstance(x, PreTrainedModel))


class _CheckKeywords:
    """The forward pre-hook of a model whose attention does not see its keywords."""

    def __init__(self, owner: nn.Module, stack: Any) -> None:
        self.names = _source.parameters(owner)
        self.reads_text = reads_text(stack.config) or "decoder_input_ids" in self.names
        by_position = _source.passes(stack, "create_causal_mask", "position_ids")
        by_position = by_position and stack.config.model_type not in _families.NO_MASK_BY_DEFAULT
        self.masks_by_position = by_position and "decoder_input_ids" not in self.names

    def __call__(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        extra = {name: x for name, x in kwargs.items() if name not in self.names}
        check(owner, extra)
        if extra.get("attribution") is not None:
            _injection.check_takes_maps(owner)
        if not (self.reads_text and says_packed(extra)):
            return args, kwargs
        # Transformers tells the sequences by their positions, but only where there is no mask and no cache.
        given = {name: x for name, x in (*zip(self.names, args, strict=False), *kwargs.items()) if x is not None}
        in_the_way = given.get("use_cache") or {"attention_mask", "cache", "past_key_values"} & given.keys()
        if not self.masks_by_position or in_the_way or "position_ids" not in given:
            remedy = "pass position_ids, and no attention_mask or cache" if self.masks_by_position else "pad them"
            raise ValueError(f"{type(owner).__name__} would let packed sequences attend to each other; {remedy}")
        return args, kwargs if "use_cache" in self.names[: len(args)] else {**kwargs, "use_cache": False}
