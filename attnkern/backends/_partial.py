"""Sinks, "frozen", and counterfactuals on some queries and keys, from passes that know none of them.

Split a row's keys into parts. Its softmax is then each part's own softmax, times that part's share of the weight, and
the shares are a softmax over the parts' log-sum-exps. The flagged keys are one part, the others a second, and a sink
is a third that has no value. So each part has its own running maximum, and a share of 1e-30 is exact.

That rounds otherwise than plain attention does. So the heads and rows that a counterfactual does not name come from
the very passes of the call without it, and keep their bits.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attnkern._core.call import FROZEN, KINDS, OPS, Call, Partial
from attnkern._core.stats import AttentionStats, Read
from attnkern._core.tuples import replaced
from attnkern.backends import _reading
from attnkern.backends._report import log_shares, log_sum_exp, report
from attnkern.backends.reference import combine, on_heads

Run = Callable[[Call], Sequence[Tensor]]  # one fused pass


def attend(call: Call, partial: Partial, backend: str, run: Run) -> list[Tensor]:
    """One output for each of `call.kinds`."""
    changed: dict[int, Tensor] = {}
    kinds = list(enumerate(call.kinds))
    for first, keys in enumerate(partial.keys):
        if call.kinds[first] == FROZEN:
            if torch.is_grad_enabled():  # or else it changes nothing
                one = _on_queries(call.only(first).plain(), partial.queries[first])
                changed[first] = _frozen(one, keys, partial.sinks, backend, run)
        elif first not in changed:  # outputs with the same flagged keys share their passes
            indices = [index for index, kind in kinds if kind != FROZEN and partial.keys[index] is keys]
            some = call.only(*indices)
            some = _on_queries(some, partial.queries[first]) if len(indices) == 1 else some
            changed.update(zip(indices, _on_keys(some, keys, partial.sinks, backend, run), strict=True))

    outputs, plain = [], None
    for index, kind in kinds:
        output, queries, heads = changed.get(index), partial.queries[index], call.heads_of(index)
        spares_heads = not all(heads) and (partial.keys[index] is not None or kind == FROZEN)
        if output is None or spares_heads or queries is not None:
            if plain is None:
                (plain,) = _on_keys(call.plain(), None, partial.sinks, backend, run)
            output = plain if output is None else output if all(heads) else on_heads(heads, output, plain)
            output = output if queries is None else torch.where(queries, output, plain)
        outputs.append(output)
    return outputs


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


def is_readable(call: Call) -> bool:
    """A reading pass stops at the softmax. It gives the output only if nothing else stands before that."""
    return len(call.kinds) == 1 and call.kinds[0] == 0 and not call.on_weights and call.dropout_seeds is None


def _on_queries(call: Call, queries: Tensor | None) -> Call:
    """The call with no key left to the other queries, so that a kernel skips them.

    A derangement would then be drawn anew for each row, which costs more than that saves.
    """
    if queries is None or call.query.shape[2] == 1 or call.permute_seeds is not None:
        return call
    first_keys = torch.zeros_like(queries, dtype=torch.int32) if call.first_keys is None else call.first_keys
    return replaced(call, first_keys=torch.where(queries, first_keys, call.key.shape[2]).contiguous())


def _on_keys(call: Call, keys: Tensor | None, sinks: Tensor | None, backend: str, run: Run) -> Sequence[Tensor]:
    """Each output, with its kind on the flagged keys."""
    if keys is None and sinks is None:
        return run(call)
    if not call.on_weights or OPS[call.op] == "multiply":
        return [x.to(call.query.dtype) for x in _from_parts(call, keys, sinks, backend, run)]
    # What such a map adds to the weights takes no share. An output is linear in the weights, so it is added last.
    (of_map,) = run(replaced(call.plain(), op=OPS.index("replace")))
    return [
        on_heads(call.compose_heads, combine(call.op, x, of_map), x).to(call.query.dtype)
        for x in _from_parts(call.without_map(), keys, sinks, backend, run)
    ]


def _frozen(call: Call, keys: Tensor | None, sinks: Tensor | None, backend: str, run: Run) -> Tensor:
    """The output of a plain call, in which the flagged keys' weights are constants.

    The values take their gradient from a pass with all else detached. The rest take theirs from the other keys' part
    of the output, which is what `zero_out` leaves.
    """
    call = call.without_map() if call.on_weights else call  # whose heads have no counterfactual
    constants = {name: _detached(getattr(call, name)) for name in ("query", "key", "mask", "bias", "map")}
    (output,) = _on_keys(replaced(call, **constants), None, _detached(sinks), backend, run)
    zero_out = {"kinds": [KINDS.index("zero_out")], "kind_heads": [1] * len(call.kind_heads)}
    (others,) = _on_keys(replaced(call, value=_detached(call.value), **zero_out), keys, sinks, backend, run)
    return output + (others - others.detach())


def _detached(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.detach()


def _from_parts(call: Call, keys: Tensor | None, sinks: Tensor | None, backend: str, run: Run) -> list[Tensor]:
    outputs, lse = _part(replaced(call, key_mask=keys), backend, run)
    if keys is None:
        (log_share,), _ = log_shares([lse], sinks)
        return [log_share.exp().float() * x for x in outputs]
    (others,), others_lse = _part(replaced(call.plain(), key_mask=~keys), backend, run)
    share, others_share = (x.exp().float() for x in log_shares([lse, others_lse], sinks)[0])
    rest = others_share * others
    return [torch.addcmul(rest, share, x) for x in outputs]


def _part(call: Call, backend: str, run: Run) -> tuple[Sequence[Tensor], Tensor]:
    """The outputs as if the allowed keys were the whole row, and their log-sum-exp."""
    output, readings = _reading.read(_readable(call), Read(), backend)
    return run(call) if output is None else [output], log_sum_exp(*readings.rows[..., :2].split(1, -1))


def _readable(call: Call) -> Call:
    plain = call.plain()
    if is_readable(call):
        return plain
    return replaced(plain.without_map() if call.on_weights else plain, value=None, dropout_seeds=None, dropout_p=0.0)
