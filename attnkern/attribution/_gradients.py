"""The six gradient methods. Each yields scores `[T, S, width]`."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from attnkern._decoding.tokens import Pair
from attnkern._decoding.transfer import upload
from attnkern.attribution._forward import Batch
from attnkern.attribution._jacobian import Differentiator, Jacobians
from attnkern.attribution._methods import MethodScores

_RESCALED = (nn.ReLU, nn.ELU, nn.LeakyReLU, nn.Sigmoid, nn.Tanh, nn.Softplus)  # those that Captum has a rule for
_LEAST_CHANGE = 1e-10


class Point(NamedTuple):
    """A place on the straight line from a pair's baseline, at 0, to its source, at 1."""

    pair: Pair
    alpha: float
    weight: float


def one_pass(batch: Batch, methods: Collection[str], differentiate: Differentiator) -> Iterator[MethodScores]:
    """The methods that need only the gradients at the source itself. `deeplift` is one if nothing is rescaled."""
    at_words = [method for method in methods if method != "layer_gradient_x_activation"]
    words = batch.words().requires_grad_(bool(at_words))
    memory = batch.encode(words).requires_grad_()
    found = differentiate(batch, batch.decode(memory), [words, memory] if at_words else [memory])
    for method in methods:
        if method == "saliency":
            signed = zip(batch.pairs, found.gradients[0], found.saturated, strict=True)
            yield from (MethodScores(pair, method, grad.abs(), saturated=rows) for pair, grad, rows in signed)
        elif method == "layer_gradient_x_activation":
            yield from _times(batch, method, found, memory, -1)
        else:
            yield from _times(batch, method, found, words - batch.baseline() if method == "deeplift" else words)


def rescaled_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if type(module) in _RESCALED]


def deeplift(batch: Batch, modules: Sequence[nn.Module], differentiate: Differentiator) -> Iterator[MethodScores]:
    """The backward pass takes each activation's slope between its input at the baseline and at the source."""
    seen: list[tuple[Tensor, Tensor]] = []

    def rescale(module: nn.Module, inputs: tuple[Tensor], y: Tensor) -> Tensor:
        x, (x0, y0) = inputs[0], seen.pop(0)
        change = x.detach() - x0
        unchanged = change.abs() < _LEAST_CHANGE
        slope = ((y.detach() - y0) / change).masked_fill_(unchanged, 0)
        return torch.where(unchanged, y, y.detach() + (x - x.detach()) * slope)

    words, baseline = batch.words().requires_grad_(), batch.baseline()
    with _hooked(modules, lambda module, inputs, y: seen.append((inputs[0], y))):
        batch.decode(batch.encode(baseline))
    with _hooked(modules, rescale):
        states = batch.decode(batch.encode(words))
    return _times(batch, "deeplift", differentiate(batch, states, [words]), words - baseline)


def quadrature(pair: Pair, steps: int) -> list[Point]:
    """`integrated_gradients`: Gauss-Legendre's points."""
    return [Point(pair, alpha, weight) for alpha, weight in _gauss_legendre(steps)]


@functools.lru_cache(maxsize=1)
def _gauss_legendre(steps: int) -> list[tuple[float, float]]:
    """On [0, 1]. NumPy's `leggauss` would build a matrix of `steps` by `steps`."""
    from scipy.special import roots_legendre

    return [(float(node + 1) / 2, float(weight) / 2) for node, weight in zip(*roots_legendre(steps), strict=True)]


def draws(pair: Pair, samples: int, seed: int) -> list[Point]:
    """`gradient_shap`: uniform points, which all the pair's rows share."""
    return [Point(pair, pair_hash(pair, seed, index) / 2**64, 1 / samples) for index in range(samples)]


def pair_hash(pair: Pair, seed: int, index: int = 0) -> int:
    """64 bits that depend on the pair's tokens, and not on its line or its batch."""
    return int.from_bytes(hashlib.sha256(repr((seed, index, pair.source, pair.target)).encode()).digest()[:8])


def along_path(
    batch: Batch, method: str, points: Sequence[Point], differentiate: Differentiator
) -> Iterator[MethodScores]:
    """Each point's term of the sum. The batch holds a pair once for each of its points."""
    words, baseline = batch.words(), batch.baseline()
    each_token = [(point.alpha, point.weight) for point in points for _ in point.pair.source]
    alphas, weights = upload(each_token, words.device, words.dtype).split(1, dim=1)
    between = torch.lerp(baseline, words, alphas).requires_grad_()
    found = differentiate(batch, batch.decode(batch.encode(between)), [between])
    # A saturated point adds next to nothing to the sum, so its rounding does not matter.
    return (term._replace(saturated=None) for term in _times(batch, method, found, (words - baseline) * weights))


def _times(batch: Batch, method: str, found: Jacobians, factor: Tensor, which: int = 0) -> Iterator[MethodScores]:
    factors = factor.detach().split(batch.source_lengths)
    for pair, grad, x, rows in zip(batch.pairs, found.gradients[which], factors, found.saturated, strict=True):
        yield MethodScores(pair, method, grad * x, saturated=rows)


@contextlib.contextmanager
def _hooked(modules: Sequence[nn.Module], hook: Callable[..., Tensor | None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(hook))
        yield
