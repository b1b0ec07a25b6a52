"""Searching for weights that avoid each head's top keys, and still give the model's own token.

Each step has scores of its own for every changed layer and head, and no step's loss reads another's. So one optimiser
searches many steps side by side, and a step leaves the passes once its token has won.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern._core.errors import InputError, first_line, is_out_of_memory
from attnkern._decoding.output import TokenChooser, logit_rows
from attnkern._decoding.packing import Packing
from attnkern._decoding.transfer import download, upload
from attnkern._decoding.translate import Trace

RATE = 0.5  # Adam's
_CLEAR_LEAD = 0.01  # nats. A token that wins by less is searched further, so that rounding cannot undo its replay.

# Takes a layer, its weights on the source `[B, H, T, S]`, and which of those keys are allowed, in a shape that
# broadcasts to that. Gives the weights to apply. A pass calls it for each attention call of the changed layers.
Reweigh = Callable[[int, Tensor, Tensor], Tensor]
Pass = Callable[[Packing, Reweigh], Tensor]  # gives what the output layer takes, for the steps that it is given


class Search(NamedTuple):
    steps: int  # of Adam
    forbid: int  # how many top keys of each head


class Attempt(NamedTuple):
    """What some weights gave at one step."""

    winner: int
    logprob: float  # of the translation's token
    lead: float  # of the model's own token over the best other, in nats
    shown: Tensor  # [S]: the weights that were applied, averaged over the changed layers and heads


@dataclass(frozen=True)
class Finding:
    """Of the search at one step."""

    removed: Attempt  # the original weights, without the forbidden keys
    best: Attempt
    steps: int | None  # how many of Adam's it took until the token won, if it did
    weights: list[tuple[int, Tensor]]  # if so: each call's layer, and float16 [changed heads, changed keys]


class StepSearch:
    """The search for the N `places`, each a row of `traces` and a step, in order."""

    def __init__(
        self,
        run: Pass,
        output: TokenChooser,
        traces: Sequence[Trace[Any]],
        places: Sequence[Sequence[int]],
        spans: Sequence[range],
        heads: Sequence[int] | None,
    ) -> None:
        """`spans` has the keys whose weights change, for each trace."""
        self._run, self._output, self._traces, self._places, device = run, output, traces, places, output.device
        self._heads = slice(None) if heads is None else upload(heads, device)
        self._spans = [spans[row] for row, _ in places]
        starts, stops = upload([[span.start, span.stop] for span in self._spans], device).T[:, :, None, None]
        columns = starts + torch.arange(max(map(len, self._spans)), device=device)
        self._inside, self._columns = columns < stops, columns.minimum(stops - 1)  # [N, 1, W], for the widest span's W

    def findings(self, search: Search) -> list[Finding]:
        layers, allowed, removed = self._without_top_keys(search.forbid)
        scores = [torch.zeros_like(x, requires_grad=True) for x in removed]
        optimiser = torch.optim.Adam(scores, lr=RATE)
        searched = list(range(len(self._places)))
        first, _ = self._try(searched, [x.half() for x in removed])
        best, kept = list(first), [x.half() for x in removed]
        steps = [0 if self._wins(place, first[place]) else None for place in searched]

        for step in range(search.steps + 1):
            if not (searched := [place for place in searched if best[place].lead < _CLEAR_LEAD]):
                break
            rows = upload(searched, self._output.device)
            with torch.enable_grad():
                exact = [_softmax(x[rows], flags[rows]) for x, flags in zip(scores, allowed, strict=True)]
            tried = [x.detach().half() for x in exact]  # as they are stored, so that a replay meets the very same ones
            attempts, gradients = self._try(searched, tried, learn=step < search.steps)
            better = []
            for index, (place, attempt) in enumerate(zip(searched, attempts, strict=True)):
                if (self._wins(place, attempt), attempt.lead) > (self._wins(place, best[place]), best[place].lead):
                    best[place] = attempt
                    better.append(index)
                if steps[place] is None and self._wins(place, attempt):
                    steps[place] = step
            improved = upload(better, rows.device, torch.int64)
            for old, new in zip(kept, tried, strict=True):
                old[rows[improved]] = new[improved]
            if gradients:
                optimiser.zero_grad()
                torch.autograd.backward(exact, gradients)
                optimiser.step()

        kept, findings = download(kept), []
        for place, span in enumerate(self._spans):
            weights = [(layer, x[place, :, : len(span)]) for layer, x in zip(layers, kept, strict=True)]
            findings.append(Finding(first[place], best[place], steps[place], [] if steps[place] is None else weights))
        return findings

    def _wins(self, place: int, attempt: Attempt) -> bool:
        row, step = self._places[place]
        return attempt.winner == self._traces[row].chosen[step]

    def _packing(self, places: Sequence[int]) -> Packing:
        mask = torch.zeros(len(self._traces), max(len(x.tokens) for x in self._traces), dtype=torch.bool, device="cpu")
        rows, steps = zip(*(self._places[place] for place in places), strict=True)
        mask[list(rows), list(steps)] = True
        return Packing(mask, self._output.device)

    def _without_top_keys(self, count: int) -> tuple[list[int], list[Tensor], list[Tensor]]:
        """For each call: its layer, the keys `[N, heads, W]` that are left, and the original weights on those."""
        tested, layers, left, removed = self._packing(range(len(self._places))), [], [], []

        def note(layer: int, weights: Tensor, allowed: Tensor) -> Tensor:
            p, flags = (
                x[tested.rows, :, tested.columns][:, self._heads].take_along_dim(self._columns, -1)
                for x in (weights, allowed.expand_as(weights))
            )
            flags = flags & self._inside
            top = p.masked_fill(~flags, -1).argsort(dim=-1, descending=True, stable=True)[..., :count]
            layers.append(layer)
            left.append(flags.scatter(-1, top, False))
            removed.append(_softmax(p.float().clamp(min=torch.finfo(torch.float32).tiny).log(), left[-1]))
            return weights

        self._run(tested, note)
        return layers, left, removed

    def _try(
        self, places: Sequence[int], candidates: Sequence[Tensor], learn: bool = False
    ) -> tuple[list[Attempt], Sequence[Tensor]]:
        """What each call's weights `[places, heads, W]` give. With `learn`, also the loss's gradient in them."""
        tested, rows = self._packing(places), upload(places, self._output.device)
        columns, inside = self._columns[rows], self._inside[rows]
        leaves = [x.float().requires_grad_(learn) for x in candidates]
        remaining, shown = iter(leaves), []

        def reweigh(layer: int, weights: Tensor, allowed: Tensor) -> Tensor:
            whole = weights[tested.rows, :, tested.columns].float()
            p, new = whole[:, self._heads], next(remaining)
            index = columns.expand_as(new)
            total = (p.gather(-1, index) * inside).sum(-1, keepdim=True)  # which the changed keys keep
            p = p.scatter(-1, index, 0.0).scatter_add(-1, index, total * new)
            shown.append(p.detach().mean(1))
            whole, weights = whole.clone(), weights.clone()
            whole[:, self._heads] = p
            weights[tested.rows, :, tested.columns] = whole.to(weights.dtype)
            return weights

        with torch.set_grad_enabled(learn):
            states = self._run(tested, reweigh)
        *columns_of_results, d_states = (torch.cat(x) for x in zip(*self._judge(states, places, learn), strict=True))
        *figures, means = download([*columns_of_results, torch.stack(shown).mean(0)])
        attempts = [Attempt(*x) for x in zip(*(column.tolist() for column in figures), means, strict=True)]
        return attempts, [x.nan_to_num(0, 0, 0) for x in _gradients(states, leaves, d_states)] if learn else []

    def _judge(self, states: Tensor, places: Sequence[int], learn: bool) -> Iterator[tuple[Tensor, ...]]:
        """For some rows at a time: the winners, log-probabilities and leads, and the cross-entropy's gradient."""
        output, size = self._output, logit_rows(self._output.vocabulary, self._output.device)
        for start in range(0, len(places), size):
            steps = [
                (self._traces[row], step) for row, step in map(self._places.__getitem__, places[start : start + size])
            ]
            own, token = upload([[x.chosen[step], x.tokens[step]] for x, step in steps], output.device).T[:, :, None]
            part = states[start : start + size].detach().requires_grad_(learn)
            with torch.set_grad_enabled(learn):
                logits = output.logits(part)
            log_p = output.ban(logits.detach().to(torch.float32, copy=True), [x.banned[step] for x, step in steps])
            winners, log_p = log_p.argmax(1), log_p.log_softmax(1)
            logprobs, mine = log_p.gather(1, token), log_p.gather(1, own)
            lead = mine - log_p.scatter_(1, own, -torch.inf).amax(1, keepdim=True)
            if learn:
                [part] = _gradients(logits, [part], log_p.exp_().scatter_(1, own, mine.expm1()).to(logits.dtype))
            yield winners, logprobs[:, 0], lead[:, 0], part


def _softmax(scores: Tensor, allowed: Tensor) -> Tensor:
    """Zeros where no key is left."""
    return scores.masked_fill(~allowed, torch.finfo(scores.dtype).min).softmax(-1) * allowed


def _gradients(output: Tensor, inputs: Sequence[Tensor], d_output: Tensor) -> Sequence[Tensor]:
    """This leaves the `grad` of the model's own weights alone."""
    try:
        return torch.autograd.grad(output, inputs, d_output)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"`search` needs this model's gradients, and cannot get them: {first_line(error)}") from error
