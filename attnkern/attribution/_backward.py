"""The backward pass written out for a CPU, where it pays to use what all the steps of a pair have in common.

They share each token's few active feed-forward units, and the sentence's queries and keys, which span far fewer
dimensions than the model has. The autograd pass in `_jacobian.py` defines what is right.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from attnkern._decoding.seq2seq.blocks import AttentionPass, FeedForwardPass
from attnkern._decoding.seq2seq.network import Stack, Step
from attnkern.attribution._forward import Batch
from attnkern.attribution._parts import MOST_ACTIVE, by_unit, norm_of, weight_of
from attnkern.attribution._rows import Rows

_TOGETHER = 16  # sweeps under way at a time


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
    at_memory: Tensor  # [S * C, width], for its C steps

    def store(self, grad: Tensor, results: Sequence[Tensor]) -> None:
        results[self.pair][self.steps] = grad.unflatten(0, (self.sources.tokens, -1)).transpose(0, 1)


@torch.no_grad()
def jacobians(
    batch: Batch, states: Tensor, directions: Tensor, inputs: Sequence[Tensor], most_rows: int
) -> list[list[Tensor]]:
    """For each input and pair, `[T, S, width]`. An input is what the batch's encoder read, or what it gave."""
    encoded, decoded, encoder = batch.encoded, batch.decoded, batch.network.encoder
    shapes = list(zip(batch.target_lengths, batch.source_lengths, strict=True))
    found = {id(x): [x.new_empty(*shape, x.shape[1]) for shape in shapes] for x in inputs}
    at_words, at_memory = found.get(id(encoded.input)), found.get(id(decoded.input))
    (seeds,) = torch.autograd.grad(states, decoded.last, directions, retain_graph=True)
    spans, waiting = _spans(batch.source_lengths), _start(batch, seeds, most_rows)
    while sweeps := list(itertools.islice(waiting, _TOGETHER)):
        _descend(decoded.blocks[1:], sweeps)  # the first self-attention does not see the source
        if at_memory is not None:
            for sweep in sweeps:
                sweep.store(sweep.at_memory, at_memory)
        if at_words is not None:
            for sweep in sweeps:
                sweep.span, sweep.rows, sweep.keys = spans[sweep.pair], sweep.sources, sweep.sources
                sweep.grad = _through(encoder.final, encoded.last[sweep.span], sweep.at_memory)
            _descend(encoded.blocks, sweeps)
            for sweep in sweeps:
                place = functools.partial(_place, encoder, batch.pairs[sweep.pair].source)
                sweep.store(_through(place, encoded.input[sweep.span], sweep.grad), at_words)
    return [found[id(x)] for x in inputs]


def _spans(lengths: Sequence[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(lengths, initial=0))))


def _start(batch: Batch, seeds: Tensor, most_rows: int) -> Iterator[_Sweep]:
    for pair, (span, sources) in enumerate(zip(_spans(batch.target_lengths), batch.source_lengths, strict=True)):
        targets = span.stop - span.start
        most_steps = max(1, most_rows // max(sources, targets))
        for chosen in torch.arange(targets).tensor_split(-(-targets // most_steps)):
            steps = slice(int(chosen[0]), int(chosen[-1]) + 1)
            positions = torch.arange(steps.stop)[:, None]
            current, earlier = Rows(positions == chosen), Rows(positions <= chosen)
            every = Rows(torch.ones(sources, len(chosen), dtype=torch.bool))
            seen, at_memory = slice(span.start, span.start + steps.stop), seeds.new_zeros(every.count, seeds.shape[1])
            yield _Sweep(pair, steps, seen, current, seeds[span][steps].clone(), earlier, every, at_memory)


def _place(stack: Stack, source: Sequence[int], words: Tensor) -> Tensor:
    """Add the positions to `[S, C, width]`."""
    return stack.place(words.transpose(0, 1), torch.tensor(source).expand(words.shape[1], -1), 0).transpose(0, 1)


@torch.enable_grad()
def _through(step: Step, x: Tensor, grad: Tensor) -> Tensor:
    """From `[N * C, width]` after a step that acts on each token of `x` `[N, width]` alone, to the same before it."""
    grad = grad.view(len(x), -1, x.shape[1])
    copies = x.detach()[:, None].expand_as(grad).requires_grad_()
    return torch.autograd.grad(step(copies), copies, grad)[0].flatten(0, 1).contiguous()


def _descend(blocks: Sequence[AttentionPass | FeedForwardPass], sweeps: Sequence[_Sweep]) -> None:
    """Block by block and not pair by pair, so that a block's weights stay in the cache."""
    for block in reversed(blocks):
        before, after = _norm_backward(block.parts.before, block.entry), _norm_backward(block.parts.after, block.total)
        inner = _FeedBackward(block) if isinstance(block, FeedForwardPass) else _AttentionBackward(block)
        for sweep in sweeps:
            after(sweep.grad, sweep.rows, sweep.span)
            grad, rows = inner(sweep)
            before(grad, rows, sweep.span)
            if rows is sweep.rows:
                sweep.grad += grad
            else:
                sweep.grad, sweep.rows = grad.index_add_(0, sweep.rows.among(rows), sweep.grad), rows


def _norm_backward(step: Step, x: Tensor) -> Callable[[Tensor, Rows, slice], None]:
    """Takes a gradient back through the norm that read `x`, in place."""
    norm = norm_of(step)
    if norm is None:
        return lambda grad, rows, span: None
    scales = norm.scale(x)
    standardised = norm.centre(x) * scales

    def backward(grad: Tensor, rows: Rows, span: slice) -> None:
        normed = standardised[span].index_select(0, rows.token)
        along = torch.linalg.vecdot(grad.mul_(norm.weight), normed)[:, None]
        if norm.centres:
            grad.sub_(grad.mean(1, keepdim=True))
        grad.addcmul_(normed, along, value=-1 / grad.shape[1]).mul_(scales[span][rows.token])

    return backward


class _FeedBackward:
    def __init__(self, block: FeedForwardPass) -> None:
        # The activation acts on each unit alone, so this gives its slopes, and those of DeepLIFT where it is hooked.
        self._slopes = torch.autograd.grad(block.hidden, block.inner, torch.ones_like(block.hidden), retain_graph=True)
        self._inputs = [weight_of(part) for part in block.parts.inputs]
        self._output = weight_of(block.parts.output)
        self._units: Sequence[Tensor] | None = None
        active = functools.reduce(torch.logical_or, (slope.bool() for slope in self._slopes))
        counts = active.sum(1).tolist()
        if sum(counts) <= MOST_ACTIVE * active.numel():
            tokens, units = active.nonzero(as_tuple=True)
            self._units, self._by_unit = units.split(counts), by_unit(block.parts.output)
            self._active_slopes = [slope[tokens, units].split(counts) for slope in self._slopes]

    def __call__(self, sweep: _Sweep) -> tuple[Tensor, Rows]:
        """The gradient at the block's normed input."""
        rows, result = sweep.rows, torch.zeros_like(sweep.grad)
        if self._units is None:
            at_hidden = sweep.grad @ self._output
            for slope, weight in zip(self._slopes, self._inputs, strict=True):
                result.addmm_(slope[sweep.span].index_select(0, rows.token).mul_(at_hidden), weight)
            return result, rows
        by_token = zip(sweep.grad.split(rows.counts), result.split(rows.counts), strict=True)
        for token, (grad, into) in enumerate(by_token, sweep.span.start):
            if grad.shape[0]:
                units = self._units[token]
                at_hidden = F.linear(grad, self._by_unit.index_select(0, units))
                for slopes, weight in zip(self._active_slopes, self._inputs, strict=True):
                    into.addmm_(at_hidden * slopes[token], weight.index_select(0, units))
        return result, rows


class _AttentionBackward:
    def __init__(self, block: AttentionPass) -> None:
        self._block, self._weights = block, block.weights()

    def __call__(self, sweep: _Sweep) -> tuple[Tensor, Rows]:
        """The gradient at the block's normed input. Cross-attention also adds to that at the encoder's output."""
        block, parts, pair = self._block, self._block.parts, sweep.pair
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
