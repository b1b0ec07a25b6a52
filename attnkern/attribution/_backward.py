"""The backward pass written out for a CPU, where it pays to use what all the steps of a pair have in common.

They share each token's few active feed-forward units, and the sentence's queries and keys, which span far fewer
dimensions than the model has. The autograd pass in `_jacobian.py` defines what is right.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attnkern.attribution._forward import Attended, Batch, Fed
from attnkern.attribution._parts import MOST_ACTIVE, Norm, by_unit, norm_of, weight_of
from attnkern.attribution._rows import Rows
from attnkern.hf._network import Attention, Step


@dataclass
class _Sweep:
    """Some steps of one pair, on their way down a stack."""

    pair: int
    steps: slice
    span: slice  # of the batch's packed tokens: those of the pair that the steps depend on
    rows: Rows
    grad: Tensor  # [R, width]
    keys: Rows  # the rows that self-attention spreads the gradient to
    sources: Rows
    at_memory: Tensor  # [S * C, width]


@torch.no_grad()
def jacobians(
    batch: Batch, states: Tensor, directions: Tensor, inputs: Sequence[Tensor], most_rows: int
) -> list[list[Tensor]]:
    """For each input and pair, `[T, S, width]`. An input is what the batch's encoder read, or what it gave."""
    encoded, decoded = batch.encoded, batch.decoded
    (seeds,) = torch.autograd.grad(states, decoded.last, directions, retain_graph=True)
    sweeps = _start(batch, seeds, most_rows)
    _descend(decoded.blocks[1:], sweeps)  # the first self-attention does not see the source
    found = {id(decoded.input): _collect(batch, sweeps, [sweep.at_memory for sweep in sweeps])}

    if any(x is encoded.input for x in inputs):
        stack, spans = batch.network.encoder, _spans(batch.source_lengths)
        for sweep in sweeps:
            sweep.span, sweep.rows, sweep.keys = spans[sweep.pair], sweep.sources, sweep.sources
            sweep.grad = _through(stack.final, encoded.last[sweep.span], sweep.at_memory)
        _descend(encoded.blocks, sweeps)
        grads = []
        for sweep in sweeps:
            ids = torch.tensor(batch.pairs[sweep.pair].source).expand(sweep.rows.steps, -1)
            place = functools.partial(_place, batch, ids)
            grads.append(_through(place, encoded.input[sweep.span], sweep.grad))
        found[id(encoded.input)] = _collect(batch, sweeps, grads)
    return [found[id(x)] for x in inputs]


def _spans(lengths: Sequence[int]) -> list[slice]:
    return [slice(sum(lengths[:index]), sum(lengths[: index + 1])) for index in range(len(lengths))]


def _start(batch: Batch, seeds: Tensor, most_rows: int) -> list[_Sweep]:
    sweeps = []
    for pair, (span, sources) in enumerate(zip(_spans(batch.target_lengths), batch.source_lengths, strict=True)):
        targets = span.stop - span.start
        most_steps = max(1, most_rows // max(sources, targets))
        for chosen in torch.arange(targets).tensor_split(-(-targets // most_steps)):
            steps = slice(int(chosen[0]), int(chosen[-1]) + 1)
            positions = torch.arange(steps.stop)[:, None]
            own, earlier = Rows(positions == chosen), Rows(positions <= chosen)
            every = Rows(torch.ones(sources, len(chosen), dtype=torch.bool))
            seen, at_memory = slice(span.start, span.start + steps.stop), seeds.new_zeros(every.count, seeds.shape[1])
            sweeps.append(_Sweep(pair, steps, seen, own, seeds[span][steps].clone(), earlier, every, at_memory))
    return sweeps


def _collect(batch: Batch, sweeps: Sequence[_Sweep], grads: Sequence[Tensor]) -> list[Tensor]:
    parts: list[list[Tensor]] = [[] for _ in batch.pairs]
    for sweep, grad in zip(sweeps, grads, strict=True):
        parts[sweep.pair].append(grad.view(sweep.sources.tokens, sweep.sources.steps, -1).transpose(0, 1))
    return [torch.cat(part) for part in parts]


def _place(batch: Batch, ids: Tensor, words: Tensor) -> Tensor:
    return batch.network.encoder.place(words.transpose(0, 1), ids, 0).transpose(0, 1)


@torch.enable_grad()
def _through(step: Step, x: Tensor, grad: Tensor) -> Tensor:
    """From `[N * C, width]` after a step that acts on each token of `x` `[N, width]` alone, to the same before it."""
    grad = grad.view(len(x), -1, x.shape[1])
    copies = x.detach()[:, None].expand_as(grad).requires_grad_()
    return torch.autograd.grad(step(copies), copies, grad)[0].flatten(0, 1).contiguous()


def _descend(blocks: Sequence[Attended | Fed], sweeps: Sequence[_Sweep]) -> None:
    """Block by block and not pair by pair, so that a block's weights stay in the cache."""
    for block in reversed(blocks):
        before, after = _NormBackward(block.parts.before, block.entry), _NormBackward(block.parts.after, block.total)
        inner = _FeedBackward(block) if isinstance(block, Fed) else _AttentionBackward(block)
        for sweep in sweeps:
            residual = sweep.grad = after(sweep.grad, sweep.rows, sweep.span)
            grad, rows = inner(sweep)
            grad = before(grad, rows, sweep.span)
            sweep.grad = (
                grad.add_(residual) if rows is sweep.rows else grad.index_add_(0, sweep.rows.among(rows), residual)
            )
            sweep.rows = rows


class _NormBackward:
    def __init__(self, step: Step, x: Tensor) -> None:
        self._norm: Norm | None = norm_of(step)
        if self._norm is not None:
            self._unit, self._scale = self._norm.standardise(x)

    def __call__(self, grad: Tensor, rows: Rows, span: slice) -> Tensor:
        """Overwrites `grad`."""
        if self._norm is None:
            return grad
        unit = self._unit[span].index_select(0, rows.token)
        grad.mul_(self._norm.weight)
        along = torch.linalg.vecdot(grad, unit)[:, None]
        if self._norm.centres:
            grad.sub_(grad.mean(1, keepdim=True))
        return grad.addcmul_(unit, along, value=-1 / grad.shape[1]).mul_(self._scale[span][rows.token])


class _FeedBackward:
    def __init__(self, block: Fed) -> None:
        # The activation acts on each unit alone, so this gives its slopes, and those of DeepLIFT where it is hooked.
        self._slopes = torch.autograd.grad(block.hidden, block.inner, torch.ones_like(block.hidden), retain_graph=True)
        self._inputs = [weight_of(part) for part in block.parts.inputs]
        self._output = weight_of(block.parts.output)
        self._units: Sequence[Tensor] | None = None
        active = functools.reduce(torch.logical_or, (slope != 0 for slope in self._slopes))
        counts = active.sum(1).tolist()
        if sum(counts) <= MOST_ACTIVE * active.numel():
            tokens, units = active.nonzero(as_tuple=True)
            self._units, self._by_unit = units.split(counts), by_unit(block.parts.output)
            self._active_slopes = [slope[tokens, units].split(counts) for slope in self._slopes]

    def __call__(self, sweep: _Sweep) -> tuple[Tensor, Rows]:
        rows, result = sweep.rows, torch.zeros_like(sweep.grad)
        if self._units is None:
            at_hidden = sweep.grad @ self._output
            for slope, weight in zip(self._slopes, self._inputs, strict=True):
                result.addmm_(slope[sweep.span].index_select(0, rows.token).mul_(at_hidden), weight)
            return result, rows
        by_token = zip(sweep.grad.split(rows.counts), result.split(rows.counts), strict=True)
        for token, (grad, into) in enumerate(by_token, sweep.span.start):
            if len(grad):
                units = self._units[token]
                at_hidden = grad @ self._by_unit.index_select(0, units).T
                for slopes, weight in zip(self._active_slopes, self._inputs, strict=True):
                    into.addmm_(at_hidden * slopes[token], weight.index_select(0, units))
        return result, rows


class _AttentionBackward:
    def __init__(self, block: Attended) -> None:
        self._block, self._weights = block, block.weights()

    def __call__(self, sweep: _Sweep) -> tuple[Tensor, Rows]:
        """The gradient at the block's normed input. Cross-attention also adds to that at the encoder's output."""
        block, pair = self._block, sweep.pair
        parts: Attention = block.parts
        heads, steps = parts.heads, sweep.rows.steps
        queries, keys = (sweep.rows, sweep.sources) if block.crosses else (sweep.keys, sweep.keys)
        n, m = queries.tokens, keys.tokens
        q, k, v = block.query[pair, :, :n], block.key[pair, :, :m], block.value[pair, :, :m]
        p = self._weights[pair, :, :n, :m]

        at_mixed = sweep.rows.by_head(sweep.grad @ weight_of(parts.output), heads)  # [H, N, C, D]
        at_values = (p.mT @ at_mixed.flatten(2)).view(heads, m, steps, -1)
        at_weights = (at_mixed.flatten(1, 2) @ v.mT).view(heads, n, steps, m)
        p = p[:, :, None]
        at_scores = at_weights.sub_((at_weights * p).sum(3, keepdim=True)).mul_(p * parts.scale)

        result = sweep.grad.new_zeros(queries.count, sweep.grad.shape[1])
        at_keys = sweep.at_memory if block.crosses else result
        _project(result, queries, at_scores, k, weight_of(parts.query))
        _project(at_keys, keys, at_scores.transpose(1, 3), q, weight_of(parts.key))
        at_keys.addmm_(keys.join_heads(at_values), weight_of(parts.value))
        return result, queries


def _project(into: Tensor, rows: Rows, at_scores: Tensor, others: Tensor, weight: Tensor) -> None:
    """Add the product of `[H, N, C, M]`, `[H, M, D]` and `[H * D, width]`, multiplied in the cheaper order."""
    heads, length, size = others.shape
    if length * (size + rows.count) < size * rows.count:
        into.addmm_(rows.join_heads(at_scores), (others @ weight.view(heads, size, -1)).flatten(0, 1))
    else:
        into.addmm_(rows.join_heads((at_scores.flatten(1, 2) @ others).unflatten(1, at_scores.shape[1:3])), weight)
