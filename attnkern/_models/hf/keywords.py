"""Keywords of a model's `forward` that bear on its attention: packing, `output_attentions`, and misplaced ones.

Most models hand them down to the attention function, which checks them. The others get a hook, which does.
"""

import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel
from transformers.utils import output_capturing

from attnkern._models import sites as layers
from attnkern._models.blocks import HOOK
from attnkern._models.hf import families, generation, injection, sites, source

# Those of `attnkern.attention`, and how to do the same to a model.
_MISPLACED = {
    "counterfactual": "call it inside `with attnkern.intervene(model, counterfactual, site):`",
    "compose": "use `with attnkern.intervene(model, compose, site):`, or attnkern.inject(model) and attribution=",
}


def check(module: nn.Module, keywords: dict[str, Any], served: str | None = None) -> None:
    for name in keywords:
        if name in families.UNSERVED and name != served and keywords[name] is not None:
            need = families.UNSERVED[name]
            raise NotImplementedError(f"attnkern cannot serve {type(module).__name__}: it needs {need} ({name}=)")
        if name in _MISPLACED and keywords[name] is not None:
            raise TypeError(f"a Hugging Face model would ignore {name}=; {_MISPLACED[name]}")


def check_unpatched(module: nn.Module, keywords: dict[str, Any], name: str) -> None:
    """For a call of the model's own attention function, `name`, that a block has chosen."""
    if name.startswith("paged") or "Paged" in type(keywords.get("cache")).__name__:
        raise NotImplementedError(generation.PAGED)
    if keywords.get("attribution") is not None:
        injection.check_takes_maps(module)


def packing(keywords: dict[str, Any], query: Tensor, by_position: bool) -> dict[str, Any] | None:
    """The keywords that say where packed sequences start, if there are any."""
    if says_packed(keywords):
        return keywords
    numbers = numbered_by_position(keywords.get("position_ids")) if by_position and query.shape[2] > 1 else None
    return None if numbers is None else {"seq_idx": numbers.expand(len(query), -1)}


def numbered_by_position(positions: Any) -> Tensor | None:
    """The number of each token's sequence, if `position_ids` count up from 0 and start again.

    Positions of any other pattern, such as all 0, are some experiment of the user's on one sequence.
    """
    if not isinstance(positions, Tensor) or positions.dim() != 2 or positions.shape[1] < 2:
        return None
    compiling = torch.compiler.is_compiling()
    if not compiling and _numbered.get(positions, (None,))[0] == (
        version := positions.is_inference() or positions._version
    ):
        return _numbered[positions][1]
    starts = positions == 0
    is_packed = (starts[:, 1:] | (positions.diff(dim=1) == 1)).all() & starts[:, 0].all() & ~starts.all()
    numbers = starts.cumsum(1) * is_packed
    if compiling:
        return numbers
    _numbered[positions] = version, numbers if numbers.max() > 1 else None  # so only the first layer waits for a card
    return _numbered[positions][1]


_numbered = WeakIdKeyDictionary()


def seam(given: dict[str, Any]) -> tuple[int, int] | None:
    """Among a stack's arguments: the row and column at which some packed sequence follows another."""
    ends, numbers = given.get("cu_seq_lens_q"), given.get("seq_idx")
    tokens = given.get("input_ids") if given.get("input_ids") is not None else given.get("inputs_embeds")
    if ends is not None and tokens is not None:
        return next((divmod(int(end), tokens.shape[1]) for end in ends[1:-1] if end % tokens.shape[1]), None)
    if numbers is None and given.get("attention_mask") is None:
        numbers = numbered_by_position(given.get("position_ids"))
    found = [] if numbers is None else numbers.diff(dim=1).nonzero()[:1].tolist()
    return (found[0][0], found[0][1] + 1) if found else None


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
        if not isinstance(owner, PreTrainedModel):
            continue
        # The causal families that are tested hand `position_ids` to their attention. Others use them up on the way.
        if "position_ids" in source.parameters(owner) and (
            owner.config.model_type == "bert" or not families.is_tested(owner.config)
        ):
            _hook_once(owner, _NumberByPosition(owner))
        if families.is_tested(owner.config):
            continue
        lines = [
            [x for x in layers.lineage(owner, path).values() if not isinstance(x, layers.LISTS)]
            for path, module in owner.named_modules()
            if sites.uses_interface(module)
        ]
        own_layers = [x for line in lines if _stack(line) is owner for x in line]
        if any("output_attentions" in source.parameters(x) for x in own_layers):
            _watch_for_weights(owner)

        lines = [line for line in lines if reads_text(getattr(line[-1], "config", None))] or lines
        # An encoder-decoder that is put together from two models hands them to one of the two.
        composite = "decoder_input_ids" in source.parameters(owner) and owner.config.sub_configs
        drops = composite or not all(source.hands_on(x) for line in lines for x in line)
        if lines and drops:
            _hook_once(owner, _CheckKeywords(owner, _stack(lines[0])))


def _hook_once(owner: nn.Module, hook: Any) -> bool:
    if any(type(x) is type(hook) for x in owner._forward_pre_hooks.values()):
        return False
    owner.register_forward_pre_hook(hook, with_kwargs=True)
    return True


class _NumberByPosition:
    """Adds `seq_idx` to a batch that is packed by `position_ids` alone."""

    def __init__(self, owner: Any) -> None:
        self.names = source.parameters(owner)

    def __call__(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        given = {**dict(zip(self.names, args, strict=False)), **kwargs}
        if given.get("attention_mask") is not None or says_packed(given) or torch.compiler.is_compiling():
            return args, kwargs
        numbers, ids = numbered_by_position(given.get("position_ids")), given.get("input_ids")
        return args, kwargs if numbers is None else {
            **kwargs,
            "seq_idx": numbers.expand(-1 if ids is None else len(ids), -1).int(),
        }


def _stack(line: list[nn.Module]) -> Any:
    """The innermost model, which builds the masks and runs the layers."""
    return next(x for x in reversed(line) if isinstance(x, PreTrainedModel))


class _CheckKeywords:
    """The forward pre-hook of a model whose attention does not see its keywords."""

    def __init__(self, owner: nn.Module, stack: Any) -> None:
        self.names = source.parameters(owner)
        self.reads_text = reads_text(stack.config) or "decoder_input_ids" in self.names
        by_position = source.passes(stack, "create_causal_mask", "position_ids")
        by_position = by_position and stack.config.model_type not in families.NO_MASK_BY_DEFAULT
        self.masks_by_position = by_position and "decoder_input_ids" not in self.names

    def __call__(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        extra = {name: x for name, x in kwargs.items() if name not in self.names}
        check(owner, extra)
        if extra.get("attribution") is not None:
            injection.check_takes_maps(owner)
        if not (self.reads_text and says_packed(extra)):
            return args, kwargs
        # Transformers tells the sequences by their positions, but only where there is no mask and no cache.
        given = {name: x for name, x in (*zip(self.names, args, strict=False), *kwargs.items()) if x is not None}
        in_the_way = given.get("use_cache") or {"attention_mask", "cache", "past_key_values"} & given.keys()
        if not self.masks_by_position or in_the_way or "position_ids" not in given:
            remedy = "pass position_ids, and no attention_mask or cache" if self.masks_by_position else "pad them"
            raise ValueError(f"{type(owner).__name__} would let packed sequences attend to each other; {remedy}")
        return args, kwargs if "use_cache" in self.names[: len(args)] else {**kwargs, "use_cache": False}


# The threads that are in a watched model's pass with `output_attentions`. torch.compile can follow neither a
# thread-local nor a thread's id, so compiled code enters as 0, and meanwhile every thread computes its weights.
_asking: dict[int, None] = {}


def _watch_for_weights(model: nn.Module) -> None:
    """For a model that gathers its layers' weights itself, as Falcon does, without transformers' collector."""
    if _hook_once(model, _Begin(source.parameters(model))):
        model.register_forward_hook(_end, always_call=True)


class _Begin:
    def __init__(self, names: list[str]) -> None:
        self.names = names

    def __call__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        asked = {**dict(zip(self.names, args, strict=False)), **kwargs}.get("output_attentions")
        if model.config.output_attentions if asked is None else asked:
            _asking[0 if torch.compiler.is_compiling() else threading.get_ident()] = None


def _end(model: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    if _asking and torch.compiler.is_compiling():
        _asking.clear()
    elif _asking:
        _asking.pop(threading.get_ident(), None)
        _asking.pop(0, None)


def want_weights(module: nn.Module, keywords: dict[str, Any]) -> bool:
    """GPT-2 keeps `output_attentions` from its attention function, and a config can ask for the weights too."""
    if _asking or keywords.get("output_attentions"):
        return True
    collector = output_capturing._active_collector
    # In a layer that is compiled alone, `get` breaks the graph. Weights are collected by a hook, so then wait for one.
    if torch.compiler.is_compiling() and not collector.compiling and all(x == HOOK for x in module._forward_hooks):
        return False
    collected = collector.get()
    return collected is not None and ("attentions" in collected or "cross_attentions" in collected)
