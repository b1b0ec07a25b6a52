"""Carry `attribution=` to the chosen attention modules.

A hook on the encoder or decoder lays the maps out once. They then travel down as a keyword, because keywords are all
that gradient checkpointing keeps of a forward pass.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from attnkern._core.interventions import Compose
from attnkern._models.hf import maps as map_layouts
from attnkern._models.sites import IMPLEMENTATION

RECORD = "attnkern_injection"  # the attribute of an injected model's config
KEYWORD = "attnkern_map"


@dataclass(frozen=True)
class Injection:
    """The arguments of one `inject`, with heads and layers resolved."""

    op: str
    site: str
    heads: tuple[int, ...] | None
    layers: tuple[int, ...]  # ranks among the site's modules: the layers' numbers, unless some layers have none
    on: str
    rows: str


class LayOutMaps:
    """The forward pre-hook of the stack that holds an injection's modules."""

    def __init__(self, injection: Injection, stack: nn.Module) -> None:
        self.injection = injection
        self.names = tuple(inspect.signature(stack.forward).parameters)

    def __call__(self, stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if (implementation := stack.config._attn_implementation) != IMPLEMENTATION:
            raise RuntimeError(
                f"this model takes maps, which {implementation!r} attention would ignore; call attnkern.patch(model)"
            )
        kwargs = dict(kwargs)
        attribution = kwargs.pop("attribution", None)
        if attribution is None:
            raise ValueError(f"this model has maps injected at site={self.injection.site!r}; pass attribution=")
        given = {**dict(zip(self.names, args, strict=False)), **kwargs}

        if self.injection.site == "encoder":
            mask = given.get("attention_mask")
            maps = map_layouts.padded(attribution, first_given(given, "input_ids", "inputs_embeds"), mask)
            kwargs[KEYWORD] = map_layouts.over_source(maps, mask, self.injection.rows)
        else:
            source = first_given(given, "encoder_hidden_states")
            maps = map_layouts.padded(attribution, source, given.get("encoder_attention_mask"))
            cache = given.get("cache") if given.get("cache") is not None else given.get("past_key_values")
            steps = first_given(given, "input_ids", "inputs_embeds").shape[1]
            kwargs[KEYWORD] = map_layouts.for_steps(maps, 0 if cache is None else cache.get_seq_length(), steps)
        return args, kwargs


def first_given(arguments: dict[str, Any], *names: str) -> Any:
    for name in names:
        if arguments.get(name) is not None:
            return arguments[name]
    raise ValueError(f"a model that takes maps needs {' or '.join(names)}")


def check_takes_maps(model: nn.Module) -> None:
    if not any("_attnkern_injection" in vars(module) for module in model.modules()):
        raise ValueError("this model would ignore attribution=; call attnkern.inject(model) first")


def composition(module: nn.Module, keywords: dict[str, Any]) -> Compose | None:
    """What to compose into this call of an attention module. `inject` marks every one, the unchosen with `None`."""
    if torch.compiler.is_compiling():
        injection: Any = getattr(module, "_attnkern_injection", False)
        settings = getattr(getattr(module, "config", None), "__dict__", ())
    else:  # the same, without the attribute lookups of a module and of a config, which take microseconds
        injection, config = vars(module).get("_attnkern_injection", False), vars(module).get("config")
        settings = object.__getattribute__(config, "__dict__") if isinstance(config, PreTrainedConfig) else ()
    if injection is False:
        if RECORD in settings:
            raise RuntimeError(
                "this model was built from the config of one that takes maps, but without its injection; "
                "load it with attnkern.hf.load, or call attnkern.inject"
            )
        if keywords.get("attribution") is not None:
            check_takes_maps(module)
        return None
    if injection is None:
        return None
    if keywords.get(KEYWORD) is None:
        raise ValueError(
            f"no maps reached {type(module).__name__}: call the model, or its encoder or decoder, with attribution="
        )
    return Compose(keywords[KEYWORD], injection.op, injection.heads, injection.on)
