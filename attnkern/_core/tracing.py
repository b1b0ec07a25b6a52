"""Questions that compiled code asks once, while it is traced."""

from collections.abc import Callable
from typing import TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., object])


def runs_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which itself would import torch._dynamo, and with that triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@runs_while_tracing
def is_exporting() -> bool:
    """Asked outside the trace, in which torch 2.11 answers yes under torch.compile too."""
    return torch.compiler.is_exporting()
