"""Choices of layers and heads. Everywhere, they count from 0, and -1 is the last."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence

import torch

from attnkern._core.errors import InputError

Indices = Iterable[int] | slice | int | None
Selection = str | int | Sequence[int] | slice | None  # the studies take text too


def as_indices(what: str, selection: Iterable[int] | int) -> tuple[int, ...]:
    """Check what can be checked without knowing how many there are. `what` is `"layers"` or `"heads"`."""
    if isinstance(selection, Mapping):  # iterating over a dict from layers to heads would silently take its keys
        raise TypeError(
            f"{what} must hold indices, as in {what}=[6, 9], and not be a dict: {selection!r}. For other heads in each "
            "layer, nest a block for each: intervene(model, Counterfactual(kind, heads=[6, 9]), site, layers=[9])"
        )
    if isinstance(selection, (str, bytes)) or getattr(selection, "ndim", None) == 0:
        return (as_index(what, selection),)
    return tuple(as_index(what, x) for x in (selection if isinstance(selection, Iterable) else [selection]))


def resolve_indices(what: str, selection: Indices, count: int) -> list[int]:
    """The chosen ones among `count` layers or heads, each once and in order. None is all of them."""
    if selection is None:
        return list(range(count))
    chosen: Sequence[int]
    if isinstance(selection, slice):
        chosen = range(count)[selection]
        outside = any(end is not None and not -count <= end <= count for end in (selection.start, selection.stop))
    else:
        chosen = as_indices(what, selection)
        outside = any(not -count <= index < count for index in chosen)
        _check_not_flags(what, chosen, count)
    if outside:
        raise InputError(f"`{what}` {selection} is out of range: the {what} are 0 to {count - 1}.")
    if len(chosen) == 0:
        raise InputError(f"`{what}` {selection} selects none of the {count} {what}. Leave it out to select all.")
    return [index for index in range(count) if index in chosen or index - count in chosen]


def select_indices(what: str, selection: Selection, count: int) -> tuple[int, ...]:
    """As `resolve_indices`. It also reads text, such as `"last"` or `"0,2-4"`, and a slice may run past the end."""
    if isinstance(selection, str):
        parts = (part.strip().lower() for part in selection.split(","))
        selection = sorted({index for part in parts for index in _parse(what, part, count)})
    elif isinstance(selection, slice):
        selection = list(range(count)[selection])
    return tuple(resolve_indices(what, selection, count))


def as_index(what: str, x: object) -> int:
    flag = isinstance(x, bool) or (not isinstance(x, int) and getattr(x, "dtype", None) in (torch.bool, bool))
    if flag or not hasattr(x, "__index__"):
        raise TypeError(f"{what} must hold integer {what.removesuffix('s')} indices, not {x!r}")
    return x if isinstance(x, int) else operator.index(x)


def _check_not_flags(what: str, chosen: Sequence[int], count: int) -> None:
    """A mask of 0s and 1s, such as transformers' `head_mask`, would be read as the indices 0 and 1."""
    if len(chosen) == count > 2 and all(index in (0, 1) for index in chosen):
        flagged = [index for index, flag in enumerate(chosen) if flag]
        raise InputError(f"{what}={list(chosen)} looks like a mask; give indices, as in {what}={flagged or [0]}")


def _parse(what: str, part: str, count: int) -> Sequence[int]:
    named: dict[str, Sequence[int]] = {
        "all": range(count),
        "last": [-1],
        "even": range(0, count, 2),
        "odd": range(1, count, 2),
    }
    if part in named:
        return named[part]
    if re.fullmatch(r"-?\d{1,9}", part):
        return [int(part)]
    if (span := re.fullmatch(r"(\d{1,9})-(\d{1,9})", part)) and int(span[1]) <= int(span[2]):
        return [*range(int(span[1]), min(int(span[2]), count)), int(span[2])]
    raise InputError(f"cannot read {part!r} in `{what}`. Give all, last, even, odd, or indices such as 0,2-4.")
