"""Warn when a position bias, such as ALiBi on a long sequence, falls so far that it is taken for a mask."""

import warnings

import torch
from torch import Tensor

from attnkern._core.call import MASK_THRESHOLD, Call
from attnkern.backends._eager import are_plain, is_traced

# On fewer keys it would have to fall by more than 2 a key. It is a power of two, so one signature lies on one side.
_MOST_UNWATCHED = 4096
_looked_at: set[tuple[object, ...]] = set()  # on a card, where each look is a wait


def warn_of_a_steep_term(call: Call, stacklevel: int) -> bool:
    """Returns whether calls like this one have to be looked at. In decoding, far keys have no weight either way."""
    if torch.compiler.is_compiling() or call.mask_threshold != MASK_THRESHOLD:
        return False
    if call.key.shape[2] <= _MOST_UNWATCHED or call.query.shape[2] == 1:
        return False
    terms = {name: x for name, x in (("attn_mask", call.mask), ("bias", call.bias)) if x is not None}
    terms = {name: x for name, x in terms.items() if x.is_floating_point()}
    for name, x in terms.items():
        if _can_look(x) and _crosses(x.detach()[:, :, :: max(1, x.shape[2] - 1)]):
            warnings.warn(
                f"{name} falls gradually below {MASK_THRESHOLD:,.0f}, where attnkern takes an entry for a mask and "
                "forbids its key. If it is a position bias such as ALiBi, pass mask_threshold=-math.inf",
                stacklevel=stacklevel,
            )
    return bool(terms)


def _can_look(x: Tensor) -> bool:
    if is_traced() or not are_plain([x]) or x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    if x.is_cpu:
        return True
    seen, known = (x.shape, x.dtype, x.device), len(_looked_at)
    _looked_at.add(seen)
    return len(_looked_at) > known


def _crosses(rows: Tensor) -> bool:
    """A mask jumps over the stretch just above the threshold, and a slope does not. `rows` are its first and last."""
    below = rows <= MASK_THRESHOLD
    return bool(((~below & (rows <= 0.9 * MASK_THRESHOLD)).any(-1) & (below & rows.isfinite()).any(-1)).any())
