"""Training, validation and test pairs, as a user gives them."""

import math

from attnkern._core.errors import InputError

KEYWORDS = {"train": "", "valid": "valid_", "test": "test_"}  # how each split's keywords begin

_HELD_OUT = 0.05


def held_out(pairs: int) -> int:
    """How many of the last training pairs serve for validation, when none are given for that."""
    if pairs < 2:
        raise InputError("one pair is too few to hold some out. Give more, or `valid_source`.")
    return math.ceil(pairs * _HELD_OUT)


def check_split(split: str, source: object, **others: object) -> None:
    if source is None and (given := [name for name, value in others.items() if value is not None]):
        raise InputError(f"`{KEYWORDS[split]}{given[0]}` needs `{KEYWORDS[split]}source`.")
