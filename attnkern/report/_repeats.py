"""Translations that are caught in a loop. Each has many tokens that are all alike, so a few can move a rate."""

from collections.abc import Sequence

import numpy as np

# A stretch is a loop if it comes this many times in a row, or fewer times but at some length.
_MANY_TIMES = 5
_FEW_TIMES, _LEAST_TOKENS = 3, 12
_LONGEST_STRETCH = 16


def repeats_itself(tokens: Sequence[str]) -> bool:
    ids = np.unique(tokens, return_inverse=True)[1]
    for period in range(1, min(_LONGEST_STRETCH, len(ids) // _FEW_TIMES) + 1):
        needed = min(_MANY_TIMES * period, max(_FEW_TIMES * period, _LEAST_TOKENS))
        if b"\1" * (needed - period) in (ids[period:] == ids[:-period]).tobytes():
            return True
    return False
