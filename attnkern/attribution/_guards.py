"""Reducing scores to a map, and finding the rows of it that say nothing."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnkern._errors import InputError
from attnkern.attribution._methods import Scores

FLAGS = ("noise", "constant", "unconverged", "saturated", "cut", "truncated")  # in the order of their stored bits

_NOISE = 1e-5  # of the terms that a mean was taken over. Unrelated signs leave about 1 / sqrt(width) of them.
_CONSTANT = 1e-6  # of the row's largest value
_UNCONVERGED = 0.05


class Reduced(NamedTuple):
    map: Tensor  # float32 [T, S without the prefix], on the CPU
    flagged: dict[str, int]  # the number of rows under each flag that has any


def reduce(scores: Scores, reduction: str) -> Reduced:
    pair, values = scores.pair, scores.values.detach()
    if values.shape[:2] != (len(pair.target), len(pair.source)):
        raise InputError(
            f"on line {pair.line}, {scores.method} gave a {values.shape[0]} × {values.shape[1]} map for "
            f"{len(pair.target)} target and {len(pair.source)} source tokens."
        )
    rows = {} if scores.saturated is None else {"saturated": scores.saturated}
    if scores.change is not None:
        by_token = values.sum(2)
        scale = torch.maximum(scores.change.abs(), by_token.abs().amax(1))
        rows["unconverged"] = (by_token.sum(1) - scores.change).abs() > _UNCONVERGED * scale
    if values.dim() == 2:
        whole = values
    elif reduction == "l2":
        whole = torch.linalg.vector_norm(values, dim=2, dtype=torch.float64)  # the squares may be too small for float32
    else:
        whole = values.mean(2)
        rows["noise"] = whole.abs().amax(1) < _NOISE * values.abs().mean(2).amax(1)
    if not whole.float().isfinite().all():
        raise InputError(
            f"on line {pair.line}, {scores.method} gave values that are not finite. Check the teacher's weights, "
            "or blank that line and use another --out."
        )
    kept = whole[:, pair.columns].float().cpu()
    rows["constant"] = kept.amax(1) - kept.amin(1) <= _CONSTANT * kept.abs().amax(1)
    counts = {name: int(found.sum()) for name, found in rows.items()}
    counts |= {"cut": len(kept) * pair.cut, "truncated": len(kept) * pair.truncated}
    return Reduced(kept, {name: count for name, count in counts.items() if count})
