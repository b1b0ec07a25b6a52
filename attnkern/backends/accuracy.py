"""The accuracy rule that a fused backend must meet, for the tests, the benchmarks and `attnkern doctor`."""

import torch
from torch import Tensor

_FLOOR_EPS = 4


def violation(x: Tensor, ref: Tensor, ref64: Tensor, *, gradient: bool = False, terms: float = 0.0) -> str | None:
    """How `x` breaks the rule, or `None` if it does not.

    `x` must be finite, and `max|x - ref64| <= 2 (max|ref - ref64| + eps max|ref64|)`, with 3 for a gradient. `ref` is
    the reference in the tested dtype, and `eps` is that dtype's. A true value can be 0 by cancellation, so the bound
    is never below `4 eps terms`, where `terms` is the size of what was summed.
    """
    if x.shape != ref.shape or x.dtype != ref.dtype:
        return f"got {x.dtype} {list(x.shape)}, expected {ref.dtype} {list(ref.shape)}"
    if not x.isfinite().all():
        return f"{int((~x.isfinite()).sum())} of {x.numel()} values are not finite"
    eps = torch.finfo(ref.dtype).eps
    error = largest(x.double() - ref64)
    bound = (3 if gradient else 2) * (largest(ref.double() - ref64) + eps * largest(ref64))
    bound = max(bound, _FLOOR_EPS * eps * terms)
    if not error <= bound < torch.inf:
        return f"the error is {error:.3g} and the bound {bound:.3g}"
    return None


def largest(x: Tensor) -> float:
    return float(x.detach().abs().max()) if x.numel() else 0.0
