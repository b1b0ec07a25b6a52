"""Choices of layers, heads and kinds, as the command line and Python give them."""

import operator
import re
from collections.abc import Sequence

from attnkern._errors import InputError
from attnkern._interventions import COUNTERFACTUALS

Selection = str | int | Sequence[int] | slice | None


def select_indices(what: str, selection: Selection, count: int) -> tuple[int, ...]:
    """Sorted indices from `"all"`, `"last"`, `"0,2-4"`, a slice, or integers. Negative ones count from the end."""
    if selection is None or isinstance(selection, slice):
        chosen = list(range(count)[selection or slice(None)])
    elif isinstance(selection, str):
        chosen = [index for part in selection.split(",") for index in _parse(what, part.strip().lower(), count)]
    else:
        given = [selection] if isinstance(selection, int) else list(selection)
        if any(isinstance(index, bool) for index in given):
            raise TypeError(f"{what} must hold indices, not flags")
        chosen = [operator.index(index) for index in given]
    if not chosen or not all(-count <= index < count for index in chosen):
        raise InputError(f"--{what} {selection} does not fit this model, whose decoder has {what} 0 to {count - 1}.")
    return tuple(sorted({index % count for index in chosen}))


def _parse(what: str, part: str, count: int) -> Sequence[int]:
    if part in ("all", "last"):
        return range(count) if part == "all" else [-1]
    if re.fullmatch(r"-?\d{1,9}", part):
        return [int(part)]
    if (span := re.fullmatch(r"(\d{1,9})-(\d{1,9})", part)) and int(span[1]) <= int(span[2]):
        return [*range(int(span[1]), min(int(span[2]), count)), int(span[2])]
    raise InputError(f"cannot read {part!r} in --{what}. Give all, last, or indices such as 0,2-4.")


def select_kinds(selection: str | Sequence[str] | None) -> tuple[str, ...]:
    if selection is None or selection == "all":
        return COUNTERFACTUALS
    names = [name.strip() for name in selection.split(",")] if isinstance(selection, str) else list(selection)
    if not names or any(name not in COUNTERFACTUALS for name in names):
        raise InputError(f"--kinds must name some of {', '.join(COUNTERFACTUALS)}, not {selection!r}.")
    return tuple(kind for kind in COUNTERFACTUALS if kind in names)
