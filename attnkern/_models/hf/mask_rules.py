"""Recognise the functions by which transformers describes a mask, so that the mask need not be built.

They are closures, told apart by their code. Anything unknown is left unrecognised, and then gets a dense mask.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from attnkern._core.tuples import replaced


class VisibleKeys(NamedTuple):
    """Query `q` sees the keys from `q - left` to `q + right` that are in its own sentence. `None` is no limit."""

    left: int | None = None
    right: int | None = None
    sentences: Tensor | None = None  # [B, T]: the number of each token's sentence, where several are packed in a row


def _code_of(factory: str, *arguments: object) -> object:
    return getattr(masking_utils, factory)(*arguments).__code__ if hasattr(masking_utils, factory) else None


_ALL_OF = _code_of("and_masks")
_WINDOW = _code_of("sliding_window_overlay", 1)
_TWO_SIDED_WINDOW = _code_of("sliding_window_bidirectional_overlay", 1)
_PACKED = _code_of("packed_sequence_mask_function", None)
_BY_POSITION = _code_of("remap_positions_for_packed_sequence", None, None)


def recognise(function: Callable[..., Any]) -> VisibleKeys | None:
    if function is masking_utils.causal_mask_function:
        return VisibleKeys(right=0)
    if function is masking_utils.bidirectional_mask_function:
        return VisibleKeys()
    if torch.compiler.is_compiling():  # which cannot look into a closure
        return None
    code, held = getattr(function, "__code__", False), _closure(function)
    if code is _WINDOW:
        return VisibleKeys(left=held["sliding_window"] - 1)
    if code is _TWO_SIDED_WINDOW:
        return VisibleKeys(held["sliding_window"], held["sliding_window"])
    if code is _ALL_OF and len(held["mask_functions"]) == 2:
        return _both(*held["mask_functions"])
    return None


def _both(first: Callable[..., Any], second: Callable[..., Any]) -> VisibleKeys | None:
    if getattr(second, "__code__", False) is _PACKED:
        # Within one sentence, two tokens' position ids are as far apart as their columns.
        if getattr(first, "__code__", False) is _BY_POSITION:
            first = _closure(first)["mask_function"]
        rule = recognise(first)
        if rule is None or rule.sentences is not None:
            return None
        return replaced(rule, sentences=_closure(second)["packed_sequence_mask"])
    one, other = recognise(first), recognise(second)
    if one is None or other is None or one.sentences is not None or other.sentences is not None:
        return None
    return VisibleKeys(_nearer(one.left, other.left), _nearer(one.right, other.right))


def _nearer(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _closure(function: Any) -> dict[str, Any]:
    cells = getattr(function, "__closure__", None)
    if not cells:
        return {}
    return {name: cell.cell_contents for name, cell in zip(function.__code__.co_freevars, cells, strict=True)}
