"""Give a Hugging Face model an `attribution=` argument, and restore one that was saved with it."""

import dataclasses
import inspect
import os
from collections.abc import Iterator
from typing import Any

import transformers
from torch import nn
from transformers import AutoConfig, PreTrainedModel

from attnkern import _layers, _models
from attnkern._interventions import Heads, check_name, freeze_heads, head_flags
from attnkern.backends._call import OPS
from attnkern.hf import _patch, _sites, _subclasses
from attnkern.hf._injection import RECORD, Injection, LayOutMaps

FORMAT = 1

_LOCATION = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def inject(model: Any, op: str, site: str, heads: Heads, layers: _layers.Layers, on: str, rows: str) -> None:
    """Every check comes before the first change."""
    check_name("op", op, OPS)
    check_name("site for maps", site, ("encoder", "cross"))
    check_name("value of on", on, ("scores", "weights"))
    check_name("value of rows", rows, ("source", "target"))
    chosen = _sites.attention_modules(model, site, layers)
    injection = Injection(op, site, _resolve(freeze_heads(heads), chosen), tuple(chosen), on, rows)
    stack = _stack_of(model, list(chosen.values()))
    for owner in (model, stack):
        *_, last = inspect.signature(type(owner).forward).parameters.values()
        if last.kind is not inspect.Parameter.VAR_KEYWORD:
            raise NotImplementedError(f"{type(owner).__name__}.forward takes no **kwargs, so maps cannot pass through")

    modules = [module for _, module in _sites.sites(model)]
    present = {x.site: x for module in modules if (x := module.__dict__.get("_attnkern_injection")) is not None}
    if present.get(site, injection) != injection:
        raise ValueError(f"the model already has another injection at site={site!r}: {present[site]}")
    _models.patch(model)
    if site in present:
        return

    for module in modules:
        module.__dict__.setdefault("_attnkern_injection", None)
    for module in chosen.values():
        module.__dict__["_attnkern_injection"] = injection
    stack.register_forward_pre_hook(LayOutMaps(injection, stack), with_kwargs=True)
    _patch.own_configs(model)
    record = {"format": FORMAT, "injections": [dataclasses.asdict(x) for x in (*present.values(), injection)]}
    setattr(model.config, RECORD, record)
    _subclasses.convert(model.config)
    _subclasses.convert(model)


def load(path: str | os.PathLike[str], **options: Any) -> Any:
    """The model that `save_pretrained` wrote to `path`, patched, and with its injection if it had one.

    `options` go to `from_pretrained`: `dtype=`, `device_map=`, `revision=` and so on.
    """
    config = AutoConfig.from_pretrained(path, **{name: options[name] for name in _LOCATION if name in options})
    injections = _read(vars(config).pop(RECORD, None), path)
    if injections and getattr(config, _subclasses.GUARD_KEY, None) == _subclasses.GUARD:
        delattr(config, _subclasses.GUARD_KEY)
    model = _models.patch(_architecture(config, path).from_pretrained(path, config=config, **options))
    for injection in injections:
        inject(model, **dataclasses.asdict(injection))
    return model


def _resolve(heads: Heads, chosen: dict[int, nn.Module]) -> tuple[int, ...] | None:
    if heads is None:
        return None
    counts = {_sites.head_count(module) for module in chosen.values()}
    count = counts.pop()
    if count is None or counts:
        raise NotImplementedError("heads can be chosen only in layers that have one known number of them")
    return tuple(head for head, flag in enumerate(head_flags(heads, count)) if flag)


def _stack_of(model: nn.Module, modules: list[nn.Module]) -> nn.Module:
    """The innermost sub-model that holds all of `modules`: the encoder or the decoder."""
    stacks = [x for x in model.modules() if isinstance(x, PreTrainedModel) and set(modules) <= set(x.modules())]
    return stacks[-1]


def _read(record: Any, path: object) -> list[Injection]:
    if record is None:
        return []
    try:
        if record["format"] != FORMAT:
            raise ValueError(
                f"{path} holds an injection in format {record['format']!r}, and this attnkern reads format {FORMAT}; "
                "upgrade attnkern"
            )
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
        if not _subclasses.is_converted(child):
            yield child
            yield from _descendants(child)
