"""Keep a `with intervene(...)` block from being silently without effect.

The hooks are there only while a block is open, so that a model which is only patched pays nothing for them.
"""

import contextlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from attnkern._core.interventions import Counterfactual, head_flags
from attnkern._patching import scopes

IMPLEMENTATION = "attnkern"  # the name of our attention function in transformers
# `register_forward_hook` gives each hook a new key, and torch.compile would then compile each block and layer anew.
HOOK = "attnkern"


@contextlib.contextmanager
def guarding(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Stands around the modules' block."""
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
            "attention ran inside attnkern.intervene, but none that it had chosen, so nothing was changed. Did a copy "
            "of the model run, or were encoder_outputs made before the block, or does that site need other inputs?",
            stacklevel=5,
        )


def warn_of_dropped_heads(counts: dict[nn.Module, int | None], inner: Counterfactual) -> None:
    """`counts` holds the modules that a new block chooses, each with its number of heads if that is known."""
    for module, count in counts.items():
        outer = scopes.blocks_of(module).innermost()
        if outer is None or inner.heads is None:
            continue
        if count is None:
            dropped = "its other heads" if inner.heads != outer.counterfactual.heads else None
        else:
            before, now = head_flags(outer.counterfactual.heads, count), head_flags(inner.heads, count)
            heads = [head for head in range(count) if before[head] and not now[head]]
            dropped = f"heads {heads}" if heads else None
        if dropped:
            warnings.warn(
                "this block takes the place of an enclosing attnkern.intervene in a layer that both choose, so "
                f"{dropped} get plain attention there; to change them too, list them in this block's Counterfactual",
                stacklevel=4,
            )
            return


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
            f"the model was switched to {name!r} attention inside attnkern.intervene, which would then change "
            "nothing; call attnkern.patch(model), or switch it after the block"
        )


def _after(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    if torch.compiler.is_compiling() or not scopes.is_in_block(module):
        return
    if threading.get_ident() not in scopes.blocks_of(module).reached_by and not _may_be_compiled(module):
        raise RuntimeError(
            f"a {type(module).__name__} that attnkern.intervene chose ran without attnkern's attention, so its output "
            "is unchanged; its forward or its attention function has been replaced"
        )


def _may_be_compiled(module: nn.Module) -> bool:
    """Compiled code does not count its calls."""
    within = torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None
    return within or hasattr(module.forward, "_torchdynamo_orig_callable")
