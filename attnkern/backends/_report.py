"""From what a reading pass wrote to the statistics that were asked for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnkern._core.stats import COLUMNS, AttentionStats, Read, Readings


def report(
    wanted: Read, output: Tensor | None, readings: Readings, sinks: Tensor | None = None, eager: bool = False
) -> AttentionStats:
    """An `eager` pass has no sinks, gradients or tracing. Each operation counts there, as the host bounds decoding."""
    rows = readings.rows
    # One split has one gradient of the size of `rows`, where each slice would have its own.
    parts: Sequence[Tensor] = () if eager else rows.split([1] * len(COLUMNS) + [wanted.num_groups], -1)

    def part(name: str) -> Tensor:
        return rows.narrow(3, COLUMNS.index(name), 1) if eager else parts[COLUMNS.index(name)]

    lse = log_share = share = None
    if wanted.lse or sinks is not None:
        lse = log_sum_exp(part("row_max"), part("row_sum"))
        if sinks is not None:
            (log_share,), lse = log_shares([lse], sinks)
            share = log_share.exp().float()

    def column(name: str) -> Tensor:
        if eager:
            return torch.select_copy(rows, 3, COLUMNS.index(name))
        return (part(name) if share is None else share * part(name)).squeeze(-1).contiguous()

    entropy = mass = top_key = top_keys = top_weights = None
    if wanted.entropy and log_share is not None:
        entropy = log_share.exp() * (part("entropy") - log_share.nan_to_num(neginf=0.0))
        entropy = entropy.squeeze(-1).float().contiguous()
    elif wanted.entropy:
        entropy = column("entropy")
    if wanted.num_groups > 0 and eager:
        mass = rows.narrow_copy(3, len(COLUMNS), wanted.num_groups)
    elif wanted.num_groups > 0:
        mass = (parts[-1] if share is None else share * parts[-1]).contiguous()
    if wanted.top or wanted.top_k:
        unknown = (part("row_sum") if share is None else share).isnan()
        if wanted.top:
            top_key = readings.top_key.masked_fill(unknown, -1).squeeze(-1)
        if wanted.top_k:
            top_keys = readings.top_keys.masked_fill(unknown, -1)
            top_weights = readings.top_weights if share is None else share.detach() * readings.top_weights
            top_weights = top_weights.masked_fill(unknown, torch.nan)
    return AttentionStats(
        lse=lse.squeeze(-1).float().contiguous() if lse is not None and wanted.lse else None,
        entropy=entropy,
        top_key=top_key,
        top_weight=column("top_weight") if wanted.top else None,
        mass=mass,
        weight_at=None if wanted.at is None else column("weight_at"),
        received=readings.received.squeeze(2) if wanted.received else None,
        output=output if output is None or share is None else (share * output).to(output.dtype),
        top_keys=top_keys,
        top_weights=top_weights,
        pooled=None if wanted.row_groups is None else readings.pooled,
    )


def log_sum_exp(row_max: Tensor, row_sum: Tensor) -> Tensor:
    """In float64, from the first two of `Readings.rows`."""
    return row_max.detach().double() + row_sum.double().log()


def log_shares(lses: Sequence[Tensor], sinks: Tensor | None) -> tuple[Sequence[Tensor], Tensor]:
    """The log of each part's share, and the whole row's log-sum-exp. An empty row has no shares and no gradient."""
    parts = torch.stack([*lses] if sinks is None else [*lses, sinks.double().expand_as(lses[0])])
    empty = (parts == -torch.inf).all(0)
    lse = parts.masked_fill(empty, 0).logsumexp(0)
    return (parts[: len(lses)] - lse).unbind(), lse.masked_fill(empty, -torch.inf)
