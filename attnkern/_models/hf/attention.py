"""Where the attention calls of Hugging Face models arrive.

A patched model names `attend` as its attention function. Any other keeps its own, and its config is never touched:
while a block is open, transformers' lookup hands out that function inside `_intercepted`, which passes on the calls
of all modules that have no block.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from attnkern._core.call import Packed
from attnkern._models import blocks, checkpoints
from attnkern._models.hf import families, injection, keywords, masks, shortcuts, source
from attnkern._models.operands import Operands
from attnkern._models.sites import IMPLEMENTATION
from attnkern.backends.pinned import Pin
from attnkern.functional import attention, attention_weights
from attnkern.nn.weight_gradients import on_the_path

Result = tuple[Tensor, Tensor | None]  # the output [B, T, H, Dv], and the weights if they were asked for


class AttentionCall(NamedTuple):
    """What a model hands to its attention function."""

    module: nn.Module
    query: Tensor  # [B, H, T, D]
    key: Tensor  # [B, key heads, S, D]
    value: Tensor
    mask: Any  # from the mask builder. It holds the causal rule and any sliding window.
    bias: Tensor | None  # [1 or B, H, T, S]
    dropout: float
    options: dict[str, Any]  # keywords of `attention`: the scale, grouped heads, and any cap or sinks


Attend = Callable[[AttentionCall], Tensor]  # gives [B, H, T, Dv]
_route: ContextVar[tuple[Attend, Callable[..., Any]] | None] = ContextVar("route", default=None)


@contextlib.contextmanager
def routed(
    configs: Sequence[Any], attend: Attend, build_mask: Callable[..., Any] = masking_utils.eager_mask
) -> Iterator[None]:
    """For the studies: inside the block, the model that has these configs calls `attend` in place of the kernels."""
    before = [config._attn_implementation for config in configs]
    token = _route.set((attend, build_mask))
    try:
        for config in configs:
            config._attn_implementation = IMPLEMENTATION
        yield
    finally:
        _route.reset(token)
        for config, implementation in zip(configs, before, strict=True):
            config._attn_implementation = implementation


def build_mask(**request: Any) -> Any:
    """The entry in `AttentionMaskInterface`."""
    route = None if torch.compiler.is_compiling() else _route.get()
    return masks.build(**request) if route is None else route[1](**request)


def attend(module: Any, *args: Any, **kwargs: Any) -> Result:
    """The entry in `AttentionInterface`."""
    marks = _marks_of(module, compiling := torch.compiler.is_compiling())
    if marks is not None and not compiling and (output := shortcuts.take(marks, module, args, kwargs)) is not None:
        return output.transpose(1, 2).contiguous(), None
    call, is_causal, rest = _parsed(module, *args, **kwargs)
    asked, query = None, call.query
    if not compiling and (route := _route.get()) is not None:
        return route[0](call).transpose(1, 2).contiguous(), None
    if marks is None:
        blocks.count_call()
    else:
        asked, query = marks.of_call(query, module.training)
    compose = injection.composition(module, rest)
    if asked is not None:
        in_blocks = _in_blocks_uncompiled if asked.taps and compiling else _in_blocks
        return in_blocks(
            asked, call, query, is_causal, rest, IMPLEMENTATION, () if compose is None else (compose,), None
        )
    _, key, value, options = _operands(call, query, is_causal, rest, IMPLEMENTATION)
    output, weights = attention(query, key, value, dropout_p=call.dropout, compose=compose, **options), None
    if keywords.want_weights(module, rest):
        with checkpoints.outside():  # nothing may be collecting weights while a checkpoint recomputes
            output, weights = on_the_path(output, attention_weights(query, key, compose=compose, **options), value)
    return output.transpose(1, 2).contiguous(), weights


def _intercepted(own: Callable[..., Any], name: str, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`own` is the attention function that transformers knows as `name`."""
    marks = _marks_of(module, compiling := torch.compiler.is_compiling())
    if marks is None or marks.locator is None or (not compiling and threading.get_ident() in _within):
        blocks.count_call()
        return own(module, *args, **kwargs)

    def run_own() -> Result:
        if compiling:
            return own(module, *args, **kwargs)
        _within.add(threading.get_ident())
        try:
            return own(module, *args, **kwargs)
        finally:
            _within.discard(threading.get_ident())

    call, is_causal, rest = _parsed(module, *args, **kwargs)
    asked, zero = marks.of_call(call.query.new_zeros(()) if compiling else call.query, module.training)
    if asked is not None:
        in_blocks = _in_blocks_uncompiled if asked.taps and compiling else _in_blocks
        output, weights = in_blocks(asked, call, call.query, is_causal, rest, name, (), run_own)
    else:
        output, weights = run_own()
        # If only the named layers gave their weights, `attentions[n]` would be another layer's.
        if weights is None and marks.open and (keywords.want_weights(module, rest) or marks.locator.asks_for_weights()):
            query, key, value, options = _operands(call, call.query, is_causal, rest, name)
            with checkpoints.outside():
                output, weights = on_the_path(output.transpose(1, 2), attention_weights(query, key, **options), value)
            output = output.transpose(1, 2).contiguous()
    return output + zero if compiling else output, weights


def _marks_of(module: nn.Module, compiling: bool) -> Any:
    """A module is slow to find that it lacks an attribute, but torch.compile does not watch its `__dict__`."""
    return getattr(module, "_attnkern_blocks", None) if compiling else vars(module).get("_attnkern_blocks")


_within: set[int] = set()  # the threads in a model's own attention function, which may look up another


def _in_blocks(
    asked: blocks.Asked,
    call: AttentionCall,
    query: Tensor,
    is_causal: bool | None,
    rest: dict[str, Any],
    name: str,
    given: Sequence[Any],
    own: Callable[[], Result] | None,
) -> Result:
    module: Any = call.module
    locator = module._attnkern_blocks.locator
    tokens, memo, (_, _, key, value, mask, bias, dropout, options) = locator.locate(module, query, call.key), None, call
    # The layers of a tested family differ in nothing else, so the first of a pass checks for the others.
    if bias is None and options["sinks"] is None and locator.is_tested and not torch.compiler.is_compiling():
        memo = (
            id(mask),
            is_causal,
            options["scale"],
            options["softcap"],
            name,
            rest.get("sliding_window"),
            query.device,
        )
    if memo is None or (known := tokens.memo.get(memo)) is None:
        # Eager attention always returns its weights, and hooks on the module read them.
        with_weights = name == "eager" or keywords.want_weights(module, rest)
        known = _operands(call, query, is_causal, rest, name).options, with_weights, mask  # which keeps its id taken
        if memo is not None:
            tokens.memo[memo] = known
    operands, with_weights = Operands(query, key, value, known[0]), known[1]
    own_output = None
    if own is not None:
        with_weights = with_weights or locator.asks_for_weights()
        masks.check_apart(operands.options, tokens.forward_pass, name)

        def own_output() -> Result:
            output, weights = own()
            return output.transpose(1, 2), weights if isinstance(weights, Tensor) and weights.dim() == 4 else None

    heads, count = locator.share(query.shape[1])
    edits = asked.edits.lined_up(tokens, query, heads, count, given)
    may_pin = memo is not None and own is None and asked.alike is not None and not (given or dropout or with_weights)
    with Pin() if may_pin else contextlib.nullcontext() as pin:
        output, weights = blocks.attend(asked.taps, edits, operands, tokens, dropout, with_weights, own_output)
    if pin is not None:
        shortcuts.keep(asked, tokens, pin.repeat(query, key, value, output), operands, module, mask)
    return output.transpose(1, 2).contiguous(), weights


_in_blocks_uncompiled = torch.compiler.disable(
    _in_blocks, reason="attnkern.record keeps its results in Python objects, which breaks the graph"
)


def _parsed(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **rest: Any,
) -> tuple[AttentionCall, bool | None, dict[str, Any]]:
    sinks = rest.get("s_aux", rest.get("sinks"))
    options = {"scale": scaling, "enable_gqa": True, "softcap": rest.get("softcap"), "sinks": sinks}
    bias = position_bias[None] if position_bias is not None and position_bias.dim() == 3 else position_bias
    return AttentionCall(module, query, key, value, attention_mask, bias, dropout, options), is_causal, rest


def _operands(call: AttentionCall, query: Tensor, is_causal: bool | None, rest: dict[str, Any], name: str) -> Operands:
    """What the attention function `name` would compute, in the kernels' words."""
    module, key = call.module, call.key
    config = getattr(module, "config", None)
    families.check_config(config)
    keywords.check(module, rest, families.served_keyword(config))
    is_causal = bool(getattr(module, "is_causal", name == "sdpa") if is_causal is None else is_causal)
    mask = masks.read(call.mask, is_causal, query, key, name, rest.get("sliding_window"))
    if name != IMPLEMENTATION:
        keywords.check_unpatched(module, rest, name)
    if (name == IMPLEMENTATION and keywords.reads_text(config)) or "flash" in name:
        # A tower's own flash attention takes `cu_seq_lens_q` for its images, and reads `position_ids` in any family.
        by_position = (
            mask.attn_mask is None and mask.is_causal and (name != IMPLEMENTATION or families.is_tested(config))
        )
        packing = keywords.packing(rest, query, by_position)
        mask = mask if packing is None else masks.keep_apart(mask, query, key, packing)
    options = {
        **call.options,
        "attn_mask": mask.attn_mask if mask.first_keys is None else Packed(mask.first_keys, mask.attn_mask),
        "is_causal": mask.is_causal,
        "window": mask.window,
        "causal_align": mask.causal_align,
        "bias": call.bias,
    }
    if name == "sdpa":  # which has no cap, whatever it is told
        options["softcap"] = None
    return Operands(query, key, call.value, options)


class _Intercepting(AttentionInterface):
    """The class of transformers' lookup during a block. torch.compile notices a new class, but not a new method."""

    def get_interface(self, attn_implementation: str, default: Callable[..., Any]) -> Any:
        if attn_implementation == IMPLEMENTATION:
            return attend
        return super().get_interface(attn_implementation, functools.partial(_intercepted, default, "eager"))

    def __getitem__(self, name: str) -> Any:
        found = super().__getitem__(name)
        return found if found is attend else functools.partial(_intercepted, found, name)


_needed: collections.Counter[int] = collections.Counter()  # by how many modules each lookup is, by its id


def intercept(module: nn.Module) -> list[Callable[[], None]]:
    """Returns what undoes it. A lookup is transformers' own again once no module needs it."""
    named = (x.__globals__.get(families.INTERFACE) for x in source.methods(type(module), families.INTERFACE))
    lookups = [x for x in (*named, ALL_ATTENTION_FUNCTIONS) if type(x) in (AttentionInterface, _Intercepting)]
    for lookup in lookups:
        lookup.__class__ = _Intercepting
        _needed[id(lookup)] += 1
    return [functools.partial(_release, lookup) for lookup in lookups]


def _release(lookup: Any) -> None:
    _needed[id(lookup)] -= 1
    if not _needed[id(lookup)]:
        lookup.__class__ = AttentionInterface
