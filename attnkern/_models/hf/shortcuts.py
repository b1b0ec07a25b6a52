"""The way of a patched model's later layers through a block: straight to the launch that its first layer made.

In decoding the host's time decides, and the layers of a pass differ only in their query, key and value.
"""

from typing import Any

from torch import Tensor, nn

from attnkern._models import checkpoints
from attnkern._models.blocks import Asked
from attnkern._models.operands import Operands
from attnkern._models.positions import Tokens


def keep(asked: Asked, tokens: Tokens, repeat: Any, call: Operands, module: nn.Module, mask: Any) -> None:
    current, step = tokens.forward_pass, None
    if repeat is None or current is None or tokens.unknown is not None or checkpoints.is_in_function():
        return
    if asked.taps:
        step = tokens.memo.get((asked.taps[0].recorder, call.query.device))
        if step is None or step.sequence.start <= 0:  # its first pass has to meet every layer
            return
    held = current.cached.held if current.cached is not None and module in current.cached.held else None
    scores = call.options["scale"], call.options["softcap"]
    current.shortcuts[asked.alike, id(mask), call.key.shape, *scores] = repeat, tokens, step, held, mask


def take(marks: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The call's output, `[B, H, T, Dv]`, if an earlier layer has left a shortcut for it."""
    asked, locator = marks.asked, marks.locator
    current = None if asked is None or locator.stack is None else locator.stack.current()
    if current is None or not current.shortcuts or len(args) != 4 or "_attnkern_injection" in vars(module):
        return None
    query, key, value, mask = args
    kept = current.shortcuts.get((asked.alike, id(mask), key.shape, kwargs.get("scaling"), kwargs.get("softcap")))
    if kept is None or kwargs.get("dropout") or checkpoints.is_in_function():
        return None
    repeat, tokens, step, held, _ = kept
    if (found := repeat(query, key, value)) is None:
        return None
    marks.count_call()
    if held is not None:
        held[module] = key, tokens.keys
    if step is None:
        return found
    asked.taps[0].repeat(step, found)
    return found.output
