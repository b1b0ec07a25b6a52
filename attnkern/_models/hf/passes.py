"""Follow the forward passes of a Hugging Face model.

Its attention function is told nothing of their tokens. So while a block is open, hooks on each stack of layers, and on
the models around it, read its inputs and its cache before any layer runs.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import Cache, PreTrainedModel

from attnkern._models import sites
from attnkern._models.hf import generation, keywords, source
from attnkern._models.hf.caches import FollowedCache
from attnkern._models.hf.locating import Locator, is_adapter
from attnkern._models.positions import ForwardPass

_HOOK = "attnkern_pass"  # a fixed key, for the reason given at `blocks.HOOK`


class Follower:
    """The calls that one model is in, on each thread. It is a stack of layers, or it holds one."""

    def __init__(self, names: list[str]) -> None:
        self.names = names  # of the model's arguments
        self.blocks = self.recorders = 0
        self.callers: list[Follower] | None = None  # for a stack: itself, and the models around it from the inside out
        self.decodes = self.is_adapter = False
        self.given: dict[int, dict[str, Any]] = {}
        self.passes: dict[int, ForwardPass] = {}
        self.generations: dict[int, generation.Generation] = {}
        # torch.compile cannot tell threads apart, so compiled code reads these.
        self.latest: ForwardPass | None = None
        self.generation: generation.Generation | None = None
        self.caches = WeakIdKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return Follower, (self.names,)  # a copy of the model is in no block

    def current(self) -> ForwardPass | None:
        if torch.compiler.is_compiling() or not self.passes:
            return self.latest
        return self.passes.get(threading.get_ident())

    def begin(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            self._begin(model, args, kwargs)
        elif self.recorders:
            self._begin_uncompiled(model, args, kwargs)
        elif self.callers is not None:
            running = [x.generation for x in self.callers if x.generation is not None]
            self.latest = _counted_by_the_cache(
                _cache_among((*args, *kwargs.values())), running[0] if running else None
            )

    def end(self, model: Any, args: tuple[Any, ...], output: Any) -> None:
        if not torch.compiler.is_compiling():
            self._end(output)
        elif self.recorders:
            self._end_uncompiled(output)
        elif self.callers is not None:
            self.latest = None

    def _begin(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self.blocks:
            return
        thread = threading.get_ident()
        given = self.given[thread] = {**dict(zip(self.names, args, strict=False)), **kwargs}
        if self.callers is None:
            return
        cache = _cache_among(given.values())
        running = generation.running(self.callers, model)
        begun = self.latest = self.passes[thread] = _counted_by_the_cache(cache, running)
        outer = [(x, x.given[thread]) for x in self.callers if thread in x.given]
        self._read_inputs(model, begun, outer)
        if isinstance(begun.first, Tensor) and not (begun.first.is_cpu or self.recorders):
            if running is not None and running.is_aside:
                running.adopt(begun)
            return  # an edit needs no more, and to read the count would be to wait for the card

        length = int(begun.first)
        if length > 0 and model.training and torch.is_grad_enabled() and model.is_gradient_checkpointing:
            raise ValueError("gradient checkpointing keeps a filled cache from the layers, so positions would be wrong")
        cached = self.caches.get(cache) if length else None
        if cached is None:
            outermost, arguments = [(x, y) for x, y in outer if not x.is_adapter][-1]
            cached = FollowedCache(length, {} if "decoder_input_ids" in outermost.names else arguments, begun.width)
            wanted = given.get("use_cache")
            cached.is_coming = cache is None and (
                getattr(model.config, "use_cache", False) if wanted is None else wanted
            )
        else:
            cached.catch_up(cache)
            if cached.seen < (cached.prompt or 0) and begun.width:  # cropped into its prompt, which now goes on anew
                cached.prompt = cached.seen + begun.width
        begun.cached, begun.first, begun.sequence = cached, cached.seen, cached.sequence
        begun.prompt = cached.prompt if running is None else running.prompt
        if running is not None and self.decodes:
            running.adopt(begun)

    def _read_inputs(self, model: Any, begun: ForwardPass, outer: Sequence[tuple["Follower", dict[str, Any]]]) -> None:
        """`outer` holds the arguments of the stack, and then of each model around it."""
        given = outer[0][1]
        first = next((x for x in given.values() if isinstance(x, Tensor)), None)
        ids, embedded = given.get("input_ids"), given.get("inputs_embeds")
        begun.batch = (
            None if first is None or first.dim() == 0 else len(next(x for x in (ids, embedded, first) if x is not None))
        )
        begun.width = (
            embedded.shape[1] if embedded is not None else ids.shape[1] if ids is not None and ids.dim() == 2 else None
        )
        begun.asks_for_weights = any(x.get("output_attentions") for _, x in outer)
        begun.seam = keywords.seam(given) if begun.width != 1 else None
        for follower, arguments in outer[1:] if self.decodes else ():
            ids = arguments.get("decoder_input_ids" if "decoder_input_ids" in follower.names else "input_ids")
            if isinstance(ids, Tensor) and ids.dim() == 2 and not follower.is_adapter:
                begun.width = ids.shape[1]  # so a model that adds tokens of its own is noticed
        if not (self.recorders and self.decodes and begun.width):
            return
        mask = given.get("attention_mask")
        if isinstance(mask, Tensor) and mask.dim() == 2 and mask.shape[1] >= begun.width and len(mask) == begun.batch:
            begun.real = mask[:, -begun.width :] != 0
        elif mask is None:
            begun.real = next(
                (x for f, y in outer if (x := _labelled(model, f.names, y, begun.width)) is not None), None
            )

    def _end(self, output: Any) -> None:
        thread = threading.get_ident()
        self.given.pop(thread, None)
        ended, self.latest = self.passes.pop(thread, None), None
        if ended is None:
            return
        returned = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else ()
        cache = ended.cache if ended.cache is not None else _cache_among(returned)
        if ended.cached is not None:
            ended.cached.close(cache, ended.width)
            if cache is not None:
                self.caches[cache] = ended.cached
            if ended.generation is not None:
                ended.generation.close(ended, cache)
        ended.cache = ended.cached = ended.generation = None  # a log keeps its passes, and must not keep these
        ended.located.clear()
        ended.shortcuts.clear()

    _begin_uncompiled = torch.compiler.disable(_begin)
    _end_uncompiled = torch.compiler.disable(_end)


def _counted_by_the_cache(cache: Any, running: generation.Generation | None) -> ForwardPass:
    first = 0 if cache is None else cache.get_seq_length()
    begun = ForwardPass(first.clone() if isinstance(first, Tensor) else first, cache)
    if running is not None:
        begun.repeats, begun.prompt = running.repeats, running.prompt
    return begun


def _cache_among(values: Iterable[Any]) -> Any:
    for value in values:
        if isinstance(value, Cache):
            return value
    return None


def _labelled(model: Any, names: list[str], given: dict[str, Any], width: int) -> Tensor | None:
    """Bool `[B, T]`: false where `labels` of -100 stand for padding, in a decoder that was given no mask."""
    labels = given.get("labels")
    if not isinstance(labels, Tensor) or labels.dim() != 2 or labels.shape[1] != width:
        return None
    before_the_last = (labels != -100).flip(1).cumsum(1).flip(1) > 0
    if "decoder_input_ids" in names:  # made from the labels, its inputs are padding wherever those are
        is_made = given.get("decoder_input_ids") is None and given.get("decoder_inputs_embeds") is None
        return labels != -100 if is_made else before_the_last
    # A language model's labels also hide its prompt and the user's turns, which are tokens all the same.
    ids, padding = given.get("input_ids"), getattr(model.config, "pad_token_id", None)
    return None if ids is None or padding is None else before_the_last | (ids != padding).to(labels.device)


@contextlib.contextmanager
def following(model: nn.Module, places: Sequence[sites.Placement], recording: bool) -> Iterator[None]:
    """Inside the block, the modules at these places have a `Locator` that works."""
    followed: dict[nn.Module, Follower] = {}
    modules = [place.module for place in places]
    try:
        for place in places:
            line = list(sites.lineage(model, place.path).values())
            stack = next((x for x in reversed(line) if isinstance(x, PreTrainedModel)), None)
            models = [x for x in reversed(line) if isinstance(x, PreTrainedModel) or is_adapter(x)]
            for each_model in models:
                if each_model not in followed:
                    followed[each_model] = _hooked(each_model, recording)
            if stack is not None:
                follower = followed[stack]
                follower.decodes |= place.site != "encoder"
                follower.callers = max(follower.callers or [], [followed[x] for x in models], key=len)
            marks: Any = place.module._attnkern_blocks
            if marks.locator is None or len(marks.open) == 1 or len(line) > marks.locator.depth:
                marks.locator = Locator(
                    place,
                    line,
                    stack,
                    None if stack is None else followed[stack],
                    place.depth if place.reused else modules.count(place.module),
                )
        yield
    finally:
        for each_model, follower in followed.items():
            follower.blocks -= 1
            follower.recorders -= recording
            if not follower.blocks:
                generation.unwatch(each_model)
                for hooks in _hook_tables(each_model):
                    del hooks[_HOOK]


def _hooked(model: Any, recording: bool) -> Follower:
    if _HOOK not in model._forward_pre_hooks or not model._forward_pre_hooks[_HOOK].__self__.blocks:
        follower = Follower(source.parameters(model))
        follower.is_adapter = is_adapter(model)
        for hooks, entry in zip(_hook_tables(model), (follower.begin, True, follower.end, True), strict=True):
            hooks[_HOOK] = entry
        generation.watch(model, follower)
    follower = model._forward_pre_hooks[_HOOK].__self__
    follower.blocks += 1
    follower.recorders += recording
    return follower


def _hook_tables(x: Any) -> tuple[dict[Any, Any], ...]:
    return x._forward_pre_hooks, x._forward_pre_hooks_with_kwargs, x._forward_hooks, x._forward_hooks_always_called
