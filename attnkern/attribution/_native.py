"""The native engine: it groups pairs into batches, and methods into the passes that they share."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch

from attnkern._core.errors import InputError
from attnkern._decoding.packing import batch_rows, batches
from attnkern._decoding.teacher import Teacher
from attnkern._decoding.tokens import Pair
from attnkern._decoding.transfer import Readback
from attnkern._runs.methods import FORWARD_ONLY, ONE_PASS
from attnkern._runs.runs import Json, versions
from attnkern.attribution import _gradients, _internals
from attnkern.attribution._forward import Batch
from attnkern.attribution._jacobian import Differentiator
from attnkern.attribution._methods import MethodScores
from attnkern.attribution._parts import is_plain
from attnkern.backends.select import resolve

# For each unit of the batch size: tokens in a forward pass, tokens in one that is differentiated, and rows that a
# backward pass or value zeroing multiplies at once.
_TOKENS, _GRADIENT_TOKENS, _ROWS = 64, 8, 32


class NativeEngine:
    def __init__(
        self,
        teacher: Teacher,
        methods: Sequence[str],
        batch_size: int,
        *,
        steps: int = 50,
        samples: int = 5,
        seed: int = 0,
        exact_softmax: bool = False,
        threshold: float = _internals.THRESHOLD,
        backend: str = "auto",
    ) -> None:
        try:
            backend_used = resolve(backend, teacher.device, teacher.dtype)
        except RuntimeError as error:
            raise InputError(f"{error}.") from error
        self._teacher, self._methods, self._size, self._backend = teacher, methods, batch_size, backend
        self._steps, self._samples, self._seed = steps, samples, seed
        rows = _ROWS * batch_size
        # On a GPU, finding the active units would make the host wait at every layer.
        rearranged = teacher.device.type == "cpu" and is_plain(teacher.network)
        self._differentiate = Differentiator(rows, exact_softmax, rearranged)
        self._internal = [method for method in methods if method in FORWARD_ONLY]
        self._internals = _internals.Internals(teacher.network, self._internal, rows, threshold, rearranged)
        self._rescaled = _gradients.rescaled_modules(teacher.frozen)
        self.settings: Json = {"engine": "native", "exact_softmax": exact_softmax}
        if "integrated_gradients" in methods:
            self.settings |= {"steps": steps}
        if "gradient_shap" in methods:
            self.settings |= {"samples": samples, "seed": seed}
        self.environment: Json = {"backend": backend_used, "device": teacher.device.type, "versions": versions()}

    @torch.no_grad()
    def check(self, pair: Pair, readback: Readback | None = None) -> None:
        batch = Batch(self._teacher, [pair], self._backend)
        parts = batch.logits(batch.decode(batch.encode(batch.words())))
        found = torch.cat([logits.log_softmax(1).gather(1, tokens)[:, 0] for logits, tokens in parts])
        remedy = "Remove any hooks, adapters or interventions; if there are none, please report this."
        self._teacher.check(pair, found, remedy, readback)

    def scores(self, pairs: Sequence[Pair]) -> Iterator[MethodScores]:
        if self._internal:
            for batch in self._batches(pairs, _TOKENS):
                yield from self._internals(batch)
        shared = ONE_PASS if self._rescaled else (*ONE_PASS, "deeplift")
        if methods := [method for method in self._methods if method in shared]:
            for batch in self._batches(pairs, _GRADIENT_TOKENS):
                yield from _gradients.one_pass(batch, methods, self._differentiate)
        if "deeplift" in self._methods and self._rescaled:
            for batch in self._batches(pairs, _GRADIENT_TOKENS):
                yield from _gradients.deeplift(batch, self._rescaled, self._differentiate)
        if "gradient_shap" in self._methods:
            yield from self._sums("gradient_shap", pairs, lambda x: _gradients.draws(x, self._samples, self._seed))
        if "integrated_gradients" in self._methods:
            for scores in self._sums("integrated_gradients", pairs, lambda x: _gradients.quadrature(x, self._steps)):
                yield scores._replace(change=self._teacher.change(scores.pair))

    def _sums(
        self, method: str, pairs: Sequence[Pair], path: Callable[[Pair], list[_gradients.Point]]
    ) -> Iterator[MethodScores]:
        """Points are made as their turn comes, and one sum is open at a time, so that memory stays flat."""
        points = (point for pair in sorted(pairs, key=_length, reverse=True) for point in path(pair))
        for _, terms in itertools.groupby(self._terms(method, points), lambda term: term.pair.line):
            yield functools.reduce(lambda total, term: total._replace(values=total.values.add_(term.values)), terms)

    def _terms(self, method: str, points: Iterator[_gradients.Point]) -> Iterator[MethodScores]:
        for longest in points:
            size = batch_rows(_length(longest.pair), self._size, _GRADIENT_TOKENS * self._size)
            group = [longest, *itertools.islice(points, size - 1)]
            batch = Batch(self._teacher, [point.pair for point in group], self._backend)
            yield from _gradients.along_path(batch, method, group, self._differentiate)

    def _batches(self, pairs: Sequence[Pair], tokens: int) -> Iterator[Batch]:
        for group in batches([_length(pair) for pair in pairs], self._size, tokens * self._size):
            yield Batch(self._teacher, [pairs[index] for index in group], self._backend)


def _length(pair: Pair) -> int:
    return len(pair.source) + len(pair.target)
