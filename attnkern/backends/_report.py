"""From what a reading pass wrote to the statistics that were asked for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnkern._core.stats import COLUMNS, AttentionStats, Read, Readings


def report(
    wanted: Read, output: Tensor | None, readings: Readings, sinks: Tensor | None = None, eager: bool = False
) -> AttentionStats:
    """Each operation counts here, since decoding is bound by the host.

    An `eager` pass has no sinks, gradients or tracing, and may slice and copy in one operation.
    """
    rows = readings.rows
    lse = log_share = share = None
    if wanted.lse or sinks is not None:
        lse = log_sum_exp(rows)
        if sinks is not None:
            (log_share,), lse = log_shares([lse], sinks)
            share = log_share.exp().float()
        lse = lse.squeeze(-1).float().contiguous()

    def column(name: str) -> Tensor:
        if eager:
            return torch.select_copy(rows, 3, COLUMNS.index(name))
        x = rows.select(3, COLUMNS.index(name))
        return (x if share is None else x * share.squeeze(-1)).contiguous()

    entropy = mass = top_key = top_keys = top_weights = None
    if wanted.entropy and log_share is not None:
        without_sink = rows.narrow(3, COLUMNS.index("entropy"), 1)
        entropy = (log_share.exp() * (without_sink - log_share.nan_to_num(neginf=0.0))).squeeze(-1).float().contiguous()
    elif wanted.entropy:
        entropy = column("entropy")
    if wanted.num_groups > 0 and eager:
        mass = rows.narrow_copy(3, len(COLUMNS), wanted.num_groups)
    elif wanted.num_groups > 0:
        mass = rows.narrow(3, len(COLUMNS), wanted.num_groups)
        mass = (mass if share is None else share * mass).contiguous()
    if wanted.top or wanted.top_k:
        unknown = (rows.narrow(3, COLUMNS.index("row_sum"), 1) if share is None else share).isnan()
        if wanted.top:
            top_key = readings.top_key.masked_fill(unknown, -1).squeeze(-1)
        if wanted.top_k:
            top_keys = readings.top_keys.masked_fill(unknown, -1)
            top_weights = readings.top_weights if share is None else share.detach() * readings.top_weights
            top_weights = top_weights.masked_fill(unknown, torch.nan)
    return AttentionStats(
        lse=lse if wanted.lse else None,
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


def log_sum_exp(rows: Tensor) -> Tensor:
    """Float64 `[B, H, T, 1]`, from `Readings.rows`."""
    return rows.narrow(3, 0, 1).detach().double() + rows.narrow(3, 1, 1).double().log()


def log_shares(lses: Sequence[Tensor], sinks: Tensor | None) -> tuple[Sequence[Tensor], Tensor]:
    """The log of each part's share, and the whole row's log-sum-exp. An empty row has no shares and no gradient."""
    parts = torch.stack([*lses] if sinks is None else [*lses, sinks.double().expand_as(lses[0])])
    empty = (parts == -torch.inf).all(0)
    lse = parts.masked_fill(empty, 0).logsumexp(0)
    return (parts[: len(lses)] - lse).unbind(), lse.masked_fill(empty, -torch.inf)
