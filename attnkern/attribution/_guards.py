"""Reducing scores to a map, and finding the rows of it that say nothing."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern._core.errors import InputError
from attnkern._decoding.tokens import Pair
from attnkern._decoding.transfer import Readback
from attnkern.attribution._methods import MethodScores

_NOISE = 1e-5  # of the terms that a mean was taken over. Unrelated signs leave about 1 / sqrt(width) of them.
_CONSTANT = 1e-6  # of the row's largest value
_UNCONVERGED = 0.05


class Reduced(NamedTuple):
    map: Tensor  # float32 [T, S without the prefix], on the CPU
    flagged: dict[str, int]  # the number of rows under each flag that has any


def reduce_all(found: Iterable[MethodScores], reduction: str, readback: Readback) -> dict[tuple[int, str], Reduced]:
    """By line and method. Each is reduced on its device as it comes, and all are read from there with one wait."""
    maps = {}

    def keep(pair: Pair, method: str, names: list[str], whole: Tensor, *rows: Tensor) -> None:
        maps[pair.line, method] = _finish(pair, method, whole, dict(zip(names, rows, strict=True)))

    for scores in found:
        whole, rows = _over_width(scores, reduction)
        readback.request(functools.partial(keep, scores.pair, scores.method, list(rows)), whole, *rows.values())
    readback.wait()
    return maps


def reduce(scores: MethodScores, reduction: str) -> Reduced:
    return reduce_all([scores], reduction, Readback())[scores.pair.line, scores.method]


def _over_width(scores: MethodScores, reduction: str) -> tuple[Tensor, dict[str, Tensor]]:
    """The float32 map `[T, S]`, and for each flag that needs the hidden axis a bool `[T]`."""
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
    return whole.float(), rows


def _finish(pair: Pair, method: str, whole: Tensor, rows: dict[str, Tensor]) -> Reduced:
    if not whole.isfinite().all():
        raise InputError(
            f"on line {pair.line}, {method} gave values that are not finite. Check the teacher's weights, "
            "or blank that line and use another `out`."
        )
    kept = whole[:, pair.columns]
    rows["constant"] = kept.amax(1) - kept.amin(1) <= _CONSTANT * kept.abs().amax(1)
    counts = {name: int(found.sum()) for name, found in rows.items()}
    counts |= {"cut": len(kept) * pair.cut, "truncated": len(kept) * pair.truncated}
    return Reduced(kept, {name: count for name, count in counts.items() if count})
