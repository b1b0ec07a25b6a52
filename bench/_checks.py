"""No contender is timed before its result has been checked."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnkern.backends.accuracy import largest, violation
from bench._contenders import Run, ours
from bench._work import Inputs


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
