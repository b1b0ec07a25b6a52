"""Give a Hugging Face model an `attribution=` argument, and restore one that was saved with it."""

import dataclasses
import inspect
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

import transformers
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import find_adapter_config_file

from attnkern._core.call import OPS
from attnkern._core.errors import check_format
from attnkern._core.imports import require
from attnkern._core.interventions import Heads, check_name, freeze_heads, head_flags
from attnkern._models.hf import families, patch, sites, subclasses
from attnkern._models.hf.injection import RECORD, Injection, LayOutMaps

FORMAT = 1

_LOCATION = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_LOADING = ("dtype", "torch_dtype", "quantization_config", "generation_config")  # its own, though a config has them too


def inject_model(
    model: Any, op: str, site: str, heads: Heads, layers: Any, on: str, rows: str, by_rank: bool = False
) -> None:
    """Every check comes before the first change. `by_rank` reads `layers` as an `Injection` holds them."""
    check_name("op", op, OPS)
    check_name("site for maps", site, ("encoder", "cross"))
    check_name("value of on", on, ("scores", "weights"))
    check_name("value of rows", rows, ("source", "target"))
    chosen = sites.attention_modules(model, site, None if by_rank else layers)
    if by_rank:
        if not layers or not set(layers) <= set(chosen):
            raise ValueError(f"the saved injection is in modules {layers}, and the model has {len(chosen)} at {site=}")
        chosen = {rank: module for rank, module in chosen.items() if rank in layers}
    injection = Injection(op, site, _resolve(freeze_heads(heads), chosen), tuple(chosen), on, rows)
    stack = _stack_of(model, list(chosen.values()))
    for owner in (model, stack):
        *_, last = inspect.signature(type(owner).forward).parameters.values()
        if last.kind is not inspect.Parameter.VAR_KEYWORD:
            raise NotImplementedError(f"{type(owner).__name__}.forward takes no **kwargs, so maps cannot pass through")
    if site == "cross" and stack.config.model_type in families.CROSS_WITHOUT_KEYWORDS:
        raise NotImplementedError(f"{type(stack).__name__} passes no keywords, and so no maps, to its cross-attention")

    present = _injections(model)
    if present.get(site, injection) != injection:
        raise ValueError(f"the model already has another injection at site={site!r}: {present[site]}")
    patch.patch_model(model)
    if site in present:
        return

    for _, module in sites.sites(model):
        module.__dict__.setdefault("_attnkern_injection", None)
    for module in chosen.values():
        module.__dict__["_attnkern_injection"] = injection
    stack.register_forward_pre_hook(LayOutMaps(injection, stack), with_kwargs=True)
    patch.own_configs(model)
    for owner in (stack, model):  # a stack can be saved alone, and T5's have configs of their own
        _record(owner.config, _injections(owner).values())
    subclasses.convert(model)
    subclasses.guard_adapters(model)


def load(path: str | os.PathLike[str], **options: Any) -> Any:
    """The model that `save_pretrained` wrote to `path`, patched, and with its injection if it had one.

    `options` go to `from_pretrained`: `dtype=`, `device_map=`, `revision=`, changes to the config and so on. A
    format that is newer than this package is refused. Tokenizers load from the folder as usual, and `Trainer` resumes.

    A PEFT adapter that was saved from an injected model is put on `base=`: a model, or its name or folder. By default
    that is the one which the adapter names. `is_trainable=` goes to PEFT.
    """
    location = {name: options[name] for name in _LOCATION if name in options}
    if (adapter := find_adapter_config_file(os.fspath(path), **location)) is not None:
        with open(adapter, encoding="utf-8") as file:
            if RECORD in (settings := json.load(file)):
                return _load_adapter(path, settings, location, **options)
    config = AutoConfig.from_pretrained(path, **location)
    # Once it is given a config, `from_pretrained` no longer takes changes to it.
    if changes := [name for name in options if hasattr(config, name) and name not in (*_LOCATION, *_LOADING)]:
        config = AutoConfig.from_pretrained(path, **location, **{name: options.pop(name) for name in changes})
    injections = _read(vars(config).get(RECORD), path)
    _forget(config)
    model = _architecture(config, path).from_pretrained(path, config=config, **options)
    patch.patch_model(model)
    for injection in injections:
        inject_model(model, **dataclasses.asdict(injection), by_rank=True)
    return model


def _load_adapter(
    path: Any,
    settings: dict[str, Any],
    location: dict[str, Any],
    base: Any = None,
    is_trainable: bool = False,
    **options: Any,
) -> Any:
    peft, record = require("peft", "Loading an adapter"), settings.pop(RECORD)
    injections, base = _read(record, path), settings.get("base_model_name_or_path") if base is None else base
    if not isinstance(base, nn.Module):
        if not base:
            raise ValueError(f"the adapter in {path} does not name the model that it was trained on; pass base=")
        base = load(base, **{name: x for name, x in options.items() if name not in ("revision", "subfolder")})
    for injection in injections:
        inject_model(base, **dataclasses.asdict(injection), by_rank=True)
    config = peft.PeftConfig.from_peft_type(**{**settings, "task_type": record.get("task_type")})
    return peft.PeftModel.from_pretrained(base, path, is_trainable=is_trainable, config=config, **location)


def _record(config: Any, injections: Iterable[Injection]) -> None:
    setattr(config, RECORD, {"format": FORMAT, "injections": [dataclasses.asdict(x) for x in injections]})
    subclasses.convert(config)


def _forget(config: Any) -> None:
    """Take the record and its guard out of a config and its parts."""
    if vars(config).pop(RECORD, None) and getattr(config, subclasses.GUARD_KEY, None) == subclasses.GUARD:
        delattr(config, subclasses.GUARD_KEY)
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            _forget(part)


def _injections(model: nn.Module) -> dict[str, Injection]:
    found = (module.__dict__.get("_attnkern_injection") for module in model.modules())
    return {injection.site: injection for injection in found if injection is not None}


def _resolve(heads: Heads, chosen: dict[int, nn.Module]) -> tuple[int, ...] | None:
    if heads is None:
        return None
    counts = {sites.head_count(module) for module in chosen.values()}
    count = counts.pop()
    if count is None or counts:
        raise NotImplementedError("heads can be chosen only in layers that have one known number of them")
    return tuple(head for head, flag in enumerate(head_flags(heads, count)) if flag)


def _stack_of(model: nn.Module, modules: list[nn.Module]) -> PreTrainedModel:
    """The innermost sub-model that holds all of `modules`: the encoder or the decoder."""
    stacks = [x for x in model.modules() if isinstance(x, PreTrainedModel) and set(modules) <= set(x.modules())]
    return stacks[-1]


def _read(record: Any, path: object) -> list[Injection]:
    if record is None:
        return []
    try:
        check_format(record["format"], FORMAT, path)
        return [Injection(**entry) for entry in record["injections"]]
    except (KeyError, TypeError) as error:
        raise ValueError(f"the {RECORD} entry in the config of {path} is damaged: {error!r}") from error


def _architecture(config: Any, path: object) -> Any:
    if not config.architectures:
        raise ValueError(f"the config of {path} names no architecture")
    name = config.architectures[0]
    kind = getattr(transformers, name, None)
    if kind is None:
        kind = next((x for x in _descendants(PreTrainedModel) if x.__name__ == name), None)
    if kind is None:
        raise ValueError(f"{path} holds a {name}, which is not in transformers; import that class first")
    return kind


def _descendants(kind: Any) -> Iterator[type]:
    """The latest definition of a class comes first."""
    for child in reversed(kind.__subclasses__()):
        if not subclasses.is_converted(child):
            yield child
            yield from _descendants(child)
