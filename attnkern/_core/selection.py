"""Choices of layers and heads, as the command line and Python give them."""

import operator
import re
from collections.abc import Mapping, Sequence

from attnkern._core.errors import InputError

Selection = str | int | Sequence[int] | slice | None


def select_indices(what: str, selection: Selection, count: int) -> tuple[int, ...]:
    """Sorted indices from `"all"`, `"last"`, `"even"`, `"odd"`, `"0,2-4"`, a slice, or integers (-1 is the last)."""
    if selection is None or isinstance(selection, slice):
        chosen = list(range(count)[selection or slice(None)])
    elif isinstance(selection, str):
        chosen = [index for part in selection.split(",") for index in _parse(what, part.strip().lower(), count)]
    elif isinstance(selection, Mapping):
        raise TypeError(f"{what} must hold indices, as in {what}=[6, 9], and not be a dict: {selection!r}")
    else:
        given = [selection] if isinstance(selection, int) else list(selection)
        if any(isinstance(index.item() if hasattr(index, "item") else index, bool) for index in given):
            raise TypeError(f"{what} must hold indices, not flags")
        chosen = [operator.index(index) for index in given]
    if not chosen or not all(-count <= index < count for index in chosen):
        raise InputError(f"--{what} {selection} does not fit this model, which has {what} 0 to {count - 1}.")
    return tuple(sorted({index % count for index in chosen}))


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
    raise InputError(f"cannot read {part!r} in --{what}. Give all, last, even, odd, or indices such as 0,2-4.")
