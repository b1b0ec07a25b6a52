"""No contender is timed before its result has been checked."""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from attnkern._core.call import OPS
from attnkern.backends.accuracy import largest, violation
from bench import _contenders
from bench._contenders import Run, ours
from bench._work import Inputs, Work, draw


def with_gradients(run: Run, x: Inputs) -> Run:
    """The outputs and then, if the inputs take them, the gradients of query, key and value (`None` for a zero)."""
    if not x.query.requires_grad:
        return run

    def train() -> Sequence[Tensor]:
        outputs = run()
        return [*outputs, *torch.autograd.grad(outputs, x.leaves, [x.grad] * len(outputs), allow_unused=True)]

    return train


def peer_fault(result: Tensor, ref64: Tensor, dtype: torch.dtype) -> str | None:
    """A peer need only be seen to compute the same thing."""
    error = largest(result - ref64)
    return None if error <= torch.finfo(dtype).eps ** 0.5 * largest(ref64) else f"the error is {error:.3g}"


class Expected:
    """The reference's results for one mode, on the sample of the inputs."""

    def __init__(self, mode: str, half: bool, x: Inputs) -> None:
        self._mode = mode
        self._ref, self._ref64 = (
            [None if result is None else result.detach() for result in run()]
            for sample in (x.sample(x.query.dtype), x.sample(torch.float64))
            for run in [with_gradients(ours(mode, half, sample, "reference"), sample)]
        )
        self._outputs = len(self._ref) - 3 * x.query.requires_grad
        self._value = largest(x.value)

    def check(self, contender: str, results: Sequence[Tensor | None]) -> None:
        """attnkern must meet its accuracy rule, and a peer have no `peer_fault`."""
        for place, (result, ref, ref64) in enumerate(zip(results, self._ref, self._ref64, strict=True)):
            gradient = place >= self._outputs
            if result is None or ref is None or ref64 is None:
                fault = "it should be zero" if any(x is not None and x[-2:].any() for x in (result, ref)) else None
            elif contender == "attnkern":
                terms = 0.0 if gradient else self._value
                fault = violation(result[-2:].detach(), ref, ref64, gradient=gradient, terms=terms)
            else:
                fault = peer_fault(result[-2:], ref64, ref.dtype)
            if fault:
                raise SystemExit(f"{contender} is wrong on {self._mode}, in result {place}: {fault}")


def makers(mode: str, half: bool, x: Inputs, options: argparse.Namespace) -> dict[str, Callable[[], Run]]:
    made = {"attnkern": partial(_contenders.ours, mode, half, x), "eager": partial(_contenders.eager, mode, half, x)}
    if mode == "plain":
        made["sdpa"] = partial(_contenders.sdpa, x)
    if mode == "add":
        made["sdpa_bias"] = partial(_contenders.sdpa_with_bias, half, x)
    compiles = mode in options.compiled and not half
    if compiles:
        made["compiled"] = partial(_contenders.eager, mode, half, x, compiled=True)
    # FlexAttention has no CPU backward and takes no width of 500. On a GPU it is the main peer, so it always runs.
    if mode in OPS and x.query.shape[3] == 64 and (x.query.is_cuda or (compiles and not x.query.requires_grad)):
        made["flex"] = partial(_contenders.flex, mode, half, x)
    return made


def checked_runs(work: Work, backward: bool, options: argparse.Namespace) -> dict[tuple[str, bool, str], Run]:
    x = draw(work, options.device, options.dtype, backward)
    runs = {}
    for mode in options.modes:
        for half in (False, True) if work.heads > 1 and mode != "plain" and not options.all_heads else (False,):
            expected = Expected(mode, half, x)
            for contender, make in makers(mode, half, x, options).items():
                try:
                    run = with_gradients(make(), x)
                    results = run()
                except RuntimeError as error:
                    if contender == "attnkern":
                        raise
                    print(f"{contender} cannot run {mode} on {work.name}: {error}".splitlines()[0], file=sys.stderr)
                    continue
                expected.check(contender, results)
                runs[mode, half, contender] = run
    return runs


def fill_caches(work: Work, backward: bool, options: argparse.Namespace) -> None:
    """In a worker: what it compiles is then found on disk by the process that does the timing."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000
    checked_runs(work, backward, options)
