"""One switch decides whether float32 means TF32 on a card: torch's own, for matrix products."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextlib.contextmanager
def cudnn_as_matmul() -> Iterator[None]:
    """cuDNN's recurrent layers and convolutions have switches of their own, which allow TF32 by default."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    _set(cudnn, *["tf32" if allows_tf32() else "ieee"] * 2)
    try:
        yield
    finally:
        _set(cudnn, *before)


def _set(cudnn: Any, conv: str, rnn: str) -> None:
    cudnn.allow_tf32 = rnn == "tf32"  # the older switch, which torch refuses to read if it disagrees with the newer
    cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = conv, rnn
