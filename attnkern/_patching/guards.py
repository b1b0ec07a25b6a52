"""Keep an `intervene` or `record` block from being silently without effect.

The hooks are there only while a block is open, so that a model which is only patched pays nothing for them.
"""

import contextlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from attnkern._core.interventions import Compose, head_flags
from attnkern._patching import scopes
from attnkern._patching.edits import Edit, is_positional, positions_of

IMPLEMENTATION = "attnkern"  # the name of our attention function in transformers
# `register_forward_hook` gives each hook a new key, and torch.compile would then compile each block and layer anew.
HOOK = "attnkern"


@contextlib.contextmanager
def guarding(modules: Sequence[nn.Module], call: str) -> Iterator[None]:
    """Stands around the modules' block. `call` is "intervene" or "record"."""
    for module in modules:
        module._forward_pre_hooks[HOOK] = _before  # type: ignore[index]
        module._forward_hooks[HOOK] = _after  # type: ignore[index]
    before = scopes.tally.calls, _calls(modules)
    try:
        yield
    finally:
        for module in modules:
            if not scopes.is_in_block(module):
                module._forward_pre_hooks.pop(HOOK, None)  # type: ignore[call-overload]
                module._forward_hooks.pop(HOOK, None)  # type: ignore[call-overload]
    if scopes.tally.calls > before[0] and _calls(modules) == before[1] and not scopes.tally.misses_some:
        warnings.warn(
            f"attention ran inside attnkern.{call}, but none that it had chosen, so the block did nothing. Did a copy "
            "of the model run, or were encoder_outputs made before the block, or does that site need other inputs?",
            stacklevel=5,
        )


def warn_of_what_is_dropped(edits: dict[nn.Module, tuple[Edit, ...]], counts: dict[nn.Module, int | None]) -> None:
    """For a new block with these `edits`. `counts` holds each module's number of heads, if that is known."""
    for module, inner in edits.items():
        outer = scopes.blocks_of(module).innermost()
        if outer is not None and (dropped := _dropped(outer.edits(), inner, counts[module])):
            warnings.warn(
                "this block takes the place of an enclosing attnkern.intervene in a layer that both choose, so "
                f"{dropped} there; to apply both, pass them to one block as a list",
                stacklevel=4,
            )
            return


def _dropped(outer: Sequence[Edit], inner: Sequence[Edit], count: int | None) -> str | None:
    if count is not None:
        before, now = (
            {head for edit in edits for head, flag in enumerate(head_flags(edit.heads, count)) if flag}
            for edits in (outer, inner)
        )
        if before - now:
            return f"heads {sorted(before - now)} get plain attention"
    elif all(x.heads is not None for x in inner) and [x.heads for x in inner] != [x.heads for x in outer]:
        return "its other heads get plain attention"
    # One kind plainly overrides another. Maps and edits of some positions look as if they would add up.
    lost = [edit for edit in outer if edit not in inner]
    if lost and any(isinstance(x, Compose) or is_positional(x) for x in (*outer, *inner)):
        return f"the outer {type(lost[0]).__name__} has no effect"
    return None


def warn_of_missed_positions(edits: Sequence[Edit], covered: dict[str, range]) -> bool:
    """For a block that has run on the `covered` positions. Returns whether it has warned."""
    for edit in () if scopes.tally.misses_some else edits:
        for axis, x in positions_of(edit):
            ran = covered.get(axis)
            if x is None or ran is None or x[:, ran.start : ran.stop].any():
                continue
            if x.dtype == torch.bool or x.any():
                warnings.warn(
                    f"an intervention singles out none of the {axis} that ran in its block, at positions {ran.start} "
                    f"to {ran.stop - 1}; positions are columns of the whole sequence, padding included",
                    stacklevel=4,
                )
                return True
    return False


def implementation(module: nn.Module) -> str | None:
    """The name of the attention function that a Hugging Face module uses."""
    config: Any = getattr(module, "config", None)
    # Any module may have a config, and some raise KeyError for an attribute that they lack.
    return config._attn_implementation if hasattr(type(config), "_attn_implementation") else None


def _calls(modules: Sequence[nn.Module]) -> int:
    return sum(scopes.blocks_of(module).calls for module in modules)


def _before(module: Any, args: tuple[Any, ...]) -> None:
    """A Hugging Face module looks its attention function up at each call, by a name that anyone can change."""
    if not scopes.is_in_block(module):  # a copy that was made in a block keeps the hooks
        return
    compiling = torch.compiler.is_compiling()
    if not compiling:
        scopes.blocks_of(module).reached_by.discard(threading.get_ident())
    if isinstance(module, nn.MultiheadAttention):
        return
    name = implementation(module)
    if name == "eager" and not compiling:
        # Whisper switches to it for the weights, which ours gives too. Ours also reads the masks made for it.
        module.config._attn_implementation = IMPLEMENTATION
    elif name not in (IMPLEMENTATION, None):
        raise RuntimeError(
            f"the model was switched to {name!r} attention inside attnkern.intervene or attnkern.record, which would "
            "then do nothing; call attnkern.patch(model), or switch it after the block"
        )


def _after(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    if torch.compiler.is_compiling() or not scopes.is_in_block(module):
        return
    if threading.get_ident() not in scopes.blocks_of(module).reached_by and not _may_be_compiled(module):
        raise RuntimeError(
            f"a {type(module).__name__} that attnkern.intervene or attnkern.record chose ran without attnkern's "
            "attention, so the block missed it; its forward or its attention function has been replaced"
        )


def _may_be_compiled(module: nn.Module) -> bool:
    """Compiled code does not count its calls."""
    within = torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None
    return within or hasattr(module.forward, "_torchdynamo_orig_callable")
