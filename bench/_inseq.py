"""Inseq as its users call it, with text: the oracle of the tests and the baseline of the benchmark."""

import contextlib
import copy
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import inseq
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from attnkern.attribution._inseq import accept_bare_outputs

TOLERANCE = 1e-3  # of each row's largest value


def load(model: Any, tokenizer: Any, method: str, mended: bool = True) -> Any:
    """`model` has eager attention. Inseq gets a copy of its modules, so that two methods cannot disturb each other."""
    model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    options = {}
    if method == "layer_gradient_x_activation":
        encoder = model.get_encoder()
        names = [name for name in ("final_layer_norm", "layer_norm") if hasattr(encoder, name)]
        options["target_layer"] = getattr(encoder, names[0]) if names else encoder.layers[-1]
    wrapped = inseq.load_model(model, method, tokenizer=tokenizer, device=str(model.device), **options)
    if mended and model.config.model_type == "marian":
        model.get_decoder().embed_scale = 1.0
    if method == "value_zeroing":
        accept_bare_outputs(wrapped.attribution_method.method)
    return wrapped


def run(wrapped: Any, sources: Sequence[str], targets: Sequence[str], **options: Any) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting forward, backward hooks")
        return wrapped.attribute(list(sources), list(targets), show_progress=False, pretty_progress=False, **options)


def rows(output: Any) -> list[Tensor]:
    """Each pair's `[T, S, all other axes]`."""
    return [one.source_attributions.transpose(0, 1).flatten(2) for one in output.sequence_attributions]


def error(found: Tensor, expected: Tensor) -> float:
    """The worst cell of two `[T, S]` maps, as a share of its row's largest value."""
    if found.shape != expected.shape:
        return torch.inf
    shares = (found.cpu() - expected.cpu()).abs().amax(1) / expected.cpu().abs().amax(1).clamp(min=1e-37)
    return float(shares.nan_to_num(torch.inf).max())


@contextlib.contextmanager
def comparable(wrapped: Any, alphas: Sequence[float] = ()) -> Iterator[None]:
    """Give `gradient_shap` these samples at every step, and stop `value_zeroing` before its threshold.

    Without the threshold, the rounding of Inseq's float32 cosine would fill the rows that it had emptied, so the cosine
    is taken in float64.
    """
    method = wrapped.attribution_method
    with contextlib.ExitStack() as stack:
        if method.method_name == "gradient_shap":
            samples = itertools.cycle(alphas)
            uniform = lambda low, high, size: np.fromiter(samples, float, size)  # noqa: E731
            stack.enter_context(mock.patch.object(np.random, "uniform", uniform))
        if method.method_name == "value_zeroing":
            compute = method.method.compute_modules_post_zeroing_similarity
            bare = lambda **options: compute(**options, min_score_threshold=0.0)  # noqa: E731
            stack.enter_context(mock.patch.object(method.method, "compute_modules_post_zeroing_similarity", bare))
            cosine = lambda x, y: F.cosine_similarity(x.double(), y.double(), dim=-1)  # noqa: E731
            stack.enter_context(mock.patch.dict(method.method.SIMILARITY_METRICS, cosine=cosine))
        yield
