"""Sinks, and counterfactuals on some queries and keys, from passes that know neither.

Split a row's keys into parts. Its softmax is then each part's own softmax, times that part's share of the weight, and
the shares are a softmax over the parts' log-sum-exps. The flagged keys are one part, the others a second, and a sink
is a third that has no value. So each part has its own running maximum, and a share of 1e-30 is exact.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attnkern._core.call import OPS, Call, Partial
from attnkern._core.stats import COLUMNS, AttentionStats, Read, Readings
from attnkern._core.tuples import replaced
from attnkern.backends import _reading
from attnkern.backends.reference import combine, on_heads

Run = Callable[[Call], Sequence[Tensor]]  # one fused pass


def attend(call: Call, partial: Partial, backend: str, run: Run) -> list[Tensor]:
    """One output for each of `call.kinds`."""
    rescales = partial.sinks is not None or any(keys is not None for keys in partial.keys)
    if not (rescales and call.on_weights and OPS[call.op] != "multiply"):
        return [x.to(call.query.dtype) for x in _from_parts(call, partial, backend, run)]
    # What such a map adds to the weights takes no share. An output is linear in the weights, so it is added last.
    (of_map,) = run(replaced(call.plain(), op=OPS.index("replace")))
    return [
        on_heads(call.compose_heads, combine(call.op, x, of_map), x).to(call.query.dtype)
        for x in _from_parts(call.without_map(), partial, backend, run)
    ]


def read(call: Call, partial: Partial | None, wanted: Read, backend: str, run: Run) -> AttentionStats:
    """The statistics, and the output if there is a value."""
    sinks = None if partial is None else partial.sinks
    if sinks is not None and (wanted.received or wanted.row_groups is not None):
        wanted = replaced(wanted, sinks=sinks.contiguous())
    output, readings = _reading.read(_readable(call), wanted, backend)
    found = report(wanted, output, readings, sinks)
    if output is None and call.value is not None:
        return replaced(found, output=run(call)[0] if partial is None else attend(call, partial, backend, run)[0])
    return found


def report(wanted: Read, output: Tensor | None, readings: Readings, sinks: Tensor | None = None) -> AttentionStats:
    """What was asked for, from what a kernel wrote. Each operation counts here, since decoding is bound by the host."""
    rows = readings.rows
    lse = log_share = share = None
    if wanted.lse or sinks is not None:
        lse = _lse(rows)
        if sinks is not None:
            (log_share,), lse = _log_shares([lse], sinks)
            share = log_share.exp().float()
        lse = lse.squeeze(-1).float().contiguous()

    def column(name: str) -> Tensor:
        x = rows.select(3, COLUMNS.index(name))
        return (x if share is None else x * share.squeeze(-1)).contiguous()

    entropy = mass = top_key = top_keys = top_weights = None
    if wanted.entropy and log_share is not None:
        without_sink = rows.narrow(3, COLUMNS.index("entropy"), 1)
        entropy = (log_share.exp() * (without_sink - log_share.nan_to_num(neginf=0.0))).squeeze(-1).float().contiguous()
    elif wanted.entropy:
        entropy = column("entropy")
    if wanted.num_groups > 0:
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


def _from_parts(call: Call, partial: Partial, backend: str, run: Run) -> list[Tensor]:
    """Outputs with the same flagged keys share their passes."""
    outputs: dict[int, Tensor] = {}
    for first, keys in enumerate(partial.keys):
        if first in outputs:
            continue
        indices = [index for index, other in enumerate(partial.keys) if other is keys]
        flagged, queries = replaced(call.only(*indices), key_mask=keys), [partial.queries[index] for index in indices]
        if keys is None and partial.sinks is None:
            outputs.update(zip(indices, _on_queries(flagged, queries, run), strict=True))
            continue
        results, lse = _part(flagged, queries, backend, run)
        if keys is None:
            (log_share,), _ = _log_shares([lse], partial.sinks)
            results = [log_share.exp().float() * x for x in results]
        else:
            (others,), others_lse = _part(replaced(call.plain(), key_mask=~keys), [None], backend, run)
            share, others_share = (x.exp().float() for x in _log_shares([lse, others_lse], partial.sinks)[0])
            rest = others_share * others
            results = [torch.addcmul(rest, share, x) for x in results]
        outputs.update(zip(indices, results, strict=True))
    return [outputs[index] for index in range(len(call.kinds))]


def _part(call: Call, queries: Sequence[Tensor | None], backend: str, run: Run) -> tuple[Sequence[Tensor], Tensor]:
    """The outputs as if the allowed keys were the whole row, and their log-sum-exp, float64 `[B, H, T, 1]`."""
    output, readings = _reading.read(_readable(call), Read(), backend)
    return _on_queries(call, queries, run) if output is None else [output], _lse(readings.rows)


def _lse(rows: Tensor) -> Tensor:
    return rows.narrow(3, 0, 1).detach().double() + rows.narrow(3, 1, 1).double().log()


def _on_queries(call: Call, queries: Sequence[Tensor | None], run: Run) -> Sequence[Tensor]:
    """Each output on its flagged queries, and plain attention on the others."""
    if all(flags is None for flags in queries):
        return run(call)
    seeds = None if call.permute_seeds is None else torch.cat([call.permute_seeds, call.permute_seeds[:1]])
    kinds, kind_heads = [*call.kinds, 0], [*call.kind_heads, *call.plain().kind_heads]
    *changed, plain = run(replaced(call, kinds=kinds, kind_heads=kind_heads, permute_seeds=seeds))
    return [x if flags is None else torch.where(flags, x, plain) for x, flags in zip(changed, queries, strict=True)]


def _readable(call: Call) -> Call:
    """A reading pass stops at the softmax. It keeps the value only if nothing else stands before the output."""
    plain = call.plain()
    if len(call.kinds) == 1 and call.kinds[0] == 0 and not call.on_weights and call.dropout_seeds is None:
        return plain
    return replaced(plain.without_map() if call.on_weights else plain, value=None, dropout_seeds=None, dropout_p=0.0)


def _log_shares(lses: Sequence[Tensor], sinks: Tensor | None) -> tuple[Sequence[Tensor], Tensor]:
    """The log of each part's share, and the whole row's log-sum-exp. An empty row has no shares and no gradient."""
    parts = torch.stack([*lses] if sinks is None else [*lses, sinks.double().expand_as(lses[0])])
    empty = (parts == -torch.inf).all(0)
    lse = parts.masked_fill(empty, 0).logsumexp(0)
    return (parts[: len(lses)] - lse).unbind(), lse.masked_fill(empty, -torch.inf)
