"""Which finite entries of a float mask or bias forbid their keys, when `mask_threshold` is left out.

Older models write -10,000 for a mask. ALiBi falls by less than 1 a position, so it gets that low only on a long
sequence. There the threshold is one that no position bias reaches, and the masked entries above it are first made -inf.
"""

import torch
from torch import Tensor

from attnkern._core.call import MASK_THRESHOLD
from attnkern._core.tracing import is_exporting

LONGEST_SHORT = 8192  # a power of two, so that all calls with one signature lie on one side of it
LONG_THRESHOLD = -1e8
_DEPTH = 1e4  # of the shallowest mask
_CHUNK = 2**22  # entries that are worked on at once


def with_default_threshold(
    mask: Tensor | None, bias: Tensor | None, seqlen_q: int, seqlen_k: int
) -> tuple[Tensor | None, Tensor | None, float]:
    """The 4-D mask and bias for a `Call`, and its threshold."""
    term = mask if bias is None else bias
    if term is None or not term.is_floating_point():
        return mask, bias, MASK_THRESHOLD
    if (
        torch.compiler.is_compiling() and is_exporting()
    ):  # one program serves every length, so it compares them when it runs
        is_short = torch.scalar_tensor(torch.sym_max(seqlen_q, seqlen_k), device=term.device) <= LONGEST_SHORT
        mask, bias = (
            x.masked_fill(is_short & (x <= MASK_THRESHOLD), -torch.inf)
            if x is not None and x.is_floating_point()
            else x
            for x in (mask, bias)
        )
    elif seqlen_q <= LONGEST_SHORT and seqlen_k <= LONGEST_SHORT:
        return mask, bias, MASK_THRESHOLD
    threshold = max(LONG_THRESHOLD, torch.finfo(term.dtype).min)
    if mask is not None and mask.is_floating_point():
        mask = with_infinite_depth(mask, threshold)
    return mask, bias, threshold


def with_infinite_depth(mask: Tensor, threshold: float) -> Tensor:
    """A long float mask, with -inf at each entry that masks its key but lies above `threshold`."""
    if mask.numel() == 0:
        return mask
    values = mask.detach()
    if torch.compiler.is_compiling():
        parts = [values]
    else:
        values = values[tuple(slice(1) if stride == 0 else slice(None) for stride in values.stride())]
        parts = list(values.split(max(1, _CHUNK * values.shape[2] // values.numel()), 2))
        # Most masks hold only 0 and the lowest number, and need no copy.
        if _may_branch_on(values) and not _has_entry(parts, threshold, MASK_THRESHOLD).any():
            return mask
    # A slope passes through values that no mask has, or else the queries see only its low end.
    slopes = _has_entry(parts, MASK_THRESHOLD, MASK_THRESHOLD / 2) | ~_has_entry(parts, MASK_THRESHOLD, torch.inf)
    masked = torch.cat([(x <= MASK_THRESHOLD) & (~slopes | _lies_below_a_step(x, threshold)) for x in parts], 2)
    return (mask if mask.requires_grad else values).masked_fill(masked, -torch.inf).expand_as(mask)


def _has_entry(parts: list[Tensor], above: float, up_to: float) -> Tensor:
    """Bool `[B or 1, H or 1, 1, 1]`."""
    return torch.stack([((x > above) & (x <= up_to)).any((2, 3), keepdim=True) for x in parts]).any(0)


def _lies_below_a_step(x: Tensor, threshold: float) -> Tensor:
    """A mask that was added to a slope shows as steps between neighbouring keys, which add up to each key's level."""
    right = x.float()
    left = right.roll(1, -1)  # a step from the last key round to the first moves every level alike
    steps = right - left
    counts = (left > threshold) & (right > threshold) & (64 * steps.abs() > right.abs())  # more than bfloat16 rounds
    levels = torch.where(counts, (steps / _DEPTH).round(), 0).cumsum(-1)
    return levels < levels.amax(-1, keepdim=True)


def _may_branch_on(x: Tensor) -> bool:
    """On a card that takes a wait, which costs more than the copy of a single row does."""
    if torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return False
    return type(x) is Tensor and (
        x.is_cpu or (x.is_cuda and x.shape[2] > 1 and not torch.cuda.is_current_stream_capturing())
    )
