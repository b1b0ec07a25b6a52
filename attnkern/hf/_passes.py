"""Which positions of the whole sequence an attention call covers.

The attention function is not told, so hooks on the stack of layers read the cache's length before any layer adds to it.
They are there only while a block that needs positions is open.
"""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import Cache, PreTrainedModel

from attnkern._patching import checkpoints, scopes, sites
from attnkern._patching.positions import ForwardPass, Span
from attnkern.hf import _source

_HOOK = "attnkern_pass"  # a fixed key, for the reason given at `guards.HOOK`


class _CacheState(NamedTuple):
    """How a recorded pass left its cache."""

    opening_pass: ForwardPass
    length: int
    keys: "weakref.ref[Tensor] | None"


class StackPasses:
    """The forward passes that one stack of layers is in, on each thread."""

    def __init__(self, names: list[str]) -> None:
        self.names = names  # of the stack's arguments
        self.blocks = self.recorders = 0
        self.by_thread: dict[int, ForwardPass] = {}
        self.latest: ForwardPass | None = None  # torch.compile cannot tell threads apart
        self.caches = WeakIdKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return StackPasses, (self.names,)  # a copy of the stack is in no block

    def current(self) -> ForwardPass | None:
        if torch.compiler.is_compiling() or not self.by_thread:
            return self.latest
        return self.by_thread.get(threading.get_ident())

    def begin(self, stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.recorders:
            self._begin_recorded(stack, args, kwargs)
        elif self.blocks:
            self._begin(stack, args, kwargs)

    def end(self, stack: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if self.recorders:
            self._end_recorded(output)
        else:
            self._end()

    def _begin(self, stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ForwardPass:
        cache = _cache_among((*args, *kwargs.values()))
        first = 0 if cache is None else cache.get_seq_length()
        if torch.compiler.is_compiling():
            self.latest = ForwardPass(first.clone() if isinstance(first, Tensor) else first, cache)
            return self.latest
        first = int(first)
        if first > 0 and stack.training and torch.is_grad_enabled() and stack.is_gradient_checkpointing:
            raise ValueError("gradient checkpointing keeps a filled cache from the layers, so positions would be wrong")
        mask = {**dict(zip(self.names, args, strict=False)), **kwargs}.get("attention_mask")
        begun = ForwardPass(first, cache, mask if isinstance(mask, Tensor) and mask.dim() == 2 else None)
        self.latest = self.by_thread[threading.get_ident()] = begun
        return begun

    def _end(self) -> None:
        self.latest = None
        if not torch.compiler.is_compiling():
            self.by_thread.pop(threading.get_ident(), None)

    @torch.compiler.disable
    def _begin_recorded(self, stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A pass carries on a sequence only if it finds that sequence's cache as the last pass left it."""
        begun = self._begin(stack, args, kwargs)
        left = None if begun.cache is None else self.caches.get(begun.cache)
        if left is None or begun.first_query == 0 or begun.first_query != left.length:
            return
        begun.opening_pass = left.opening_pass
        if left.keys is not None and left.keys() is not _first_keys(begun.cache):
            warnings.warn(
                "the cache was reordered between two recorded steps, as in beam search, so a row of the log holds "
                "whichever beam stood there at each step; to follow one, record a pass over the returned sequences",
                stacklevel=1,
            )

    @torch.compiler.disable
    def _end_recorded(self, output: Any) -> None:
        ended = self.current()
        self._end()
        if ended is None:
            return
        returned = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else ()
        cache, ended.cache = _cache_among((*returned, ended.cache)), None  # the log must not keep the cache alive
        if cache is not None:
            keys = _first_keys(cache)
            state = (
                ended.opening_pass or ended,
                int(cache.get_seq_length()),
                None if keys is None else weakref.ref(keys),
            )
            self.caches[cache] = _CacheState(*state)


def _cache_among(values: Iterable[Any]) -> Any:
    for value in values:
        if isinstance(value, Cache):
            return value
    return None


def _first_keys(cache: Any) -> Tensor | None:
    """A tensor that reordering the cache's rows replaces."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    return next((x.keys for x in layers if isinstance(getattr(x, "keys", None), Tensor)), None)


@contextlib.contextmanager
def following(model: nn.Module, places: Iterable[sites.Placement], recording: bool) -> Iterator[None]:
    """Inside the block, `locate` works for the modules at these places."""
    followed: dict[nn.Module, StackPasses] = {}
    for place in places:
        above = reversed(sites.lineage(model, place.path).values())
        stack = next((x for x in above if isinstance(x, PreTrainedModel)), None)
        blocks = scopes.blocks_of(place.module)
        if stack is not None:
            followed[stack] = _hooked(stack)
            blocks.stack = place.site, followed[stack]
        elif blocks.stack is None:
            blocks.stack = place.site, None
    for passes in followed.values():
        passes.blocks += 1
        passes.recorders += recording
    try:
        yield
    finally:
        for stack, passes in followed.items():
            passes.blocks -= 1
            passes.recorders -= recording
            if not passes.blocks:
                for hooks in _hook_tables(stack):
                    del hooks[_HOOK]


def _hooked(stack: Any) -> StackPasses:
    if _HOOK not in stack._forward_pre_hooks:
        passes = StackPasses(_source.parameters(stack))
        for hooks, entry in zip(_hook_tables(stack), (passes.begin, True, passes.end, True), strict=True):
            hooks[_HOOK] = entry
    return stack._forward_pre_hooks[_HOOK].__self__


def _hook_tables(x: Any) -> tuple[dict[Any, Any], ...]:
    return x._forward_pre_hooks, x._forward_pre_hooks_with_kwargs, x._forward_hooks, x._forward_hooks_always_called


def locate(module: Any, seqlen_q: int, seqlen_k: int) -> Span:
    """Raises where the positions cannot be told."""
    site, passes = module._attnkern_blocks.stack
    current = None if passes is None else passes.current()
    first, cache = (0, None) if current is None else (current.first_query, current.cache)
    if site == "encoder" and (seqlen_q == seqlen_k or cache is None):
        return Span(0, 0, seqlen_k, seqlen_q == seqlen_k, False, current)
    if site == "cross":
        # A checkpoint reruns a layer without its stack, and never with a cache.
        if current is None and (torch.compiler.is_compiling() or not checkpoints.running_nodes()):
            raise _unknown_positions(module, "it ran outside the model that was passed to the block")
        return Span(first, 0, seqlen_k, False, False, current)

    # Every cache hands over the latest keys. Only a static one has more than there are tokens.
    end = first + seqlen_q
    if isinstance(end, Tensor):
        return Span(first, (end - seqlen_k).clamp(min=0), end.clamp(max=seqlen_k), True, True, current)
    if current is None and seqlen_k != seqlen_q:
        raise _unknown_positions(module, "it ran with a cache, outside the model that was passed to the block")
    if seqlen_k < seqlen_q + min(first, 1) or (seqlen_k > end and not getattr(cache, "is_compileable", False)):
        raise _unknown_positions(module, f"it has {seqlen_k} keys for {seqlen_q} new tokens and {first} cached ones")
    return Span(first, max(end - seqlen_k, 0), min(end, seqlen_k), True, True, current)


def _unknown_positions(module: nn.Module, reason: str) -> NotImplementedError:
    return NotImplementedError(
        f"attnkern cannot tell which positions a {type(module).__name__} attends from and to: {reason}; "
        "pass the whole model to the block and call that, with use_cache=False if it keeps a cache of its own"
    )
