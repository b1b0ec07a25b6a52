"""Where the kernels run: on a card, or in Triton's interpreter."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret

Result = TypeVar("Result")


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if isinstance(tl.zeros, triton.JITFunction) == INTERPRETED:
        return "TRITON_INTERPRET was changed after triton had been imported"
    if INTERPRETED:
        if device.type not in ("cpu", "cuda"):
            return f"Triton's interpreter takes CPU and CUDA tensors, not {device.type} ones"
        wrong = dtype == torch.bfloat16 and not interprets_bfloat16()
        return "Triton's interpreter computes bfloat16 wrongly" if wrong else None
    if device.type != "cuda":
        return f"it takes CUDA tensors, not {device.type} ones (with TRITON_INTERPRET=1 it takes CPU tensors)"
    if torch.version.hip is not None:
        return "it runs on NVIDIA cards only"
    if capability(device) < 80:
        return f"it needs sm_80 or newer, and this card is sm_{capability(device)}"
    return None


def interprets_bfloat16() -> bool:
    """Only with the mends in tests/triton_interpreter.py, which leave this mark."""
    from triton.runtime import interpreter

    return getattr(interpreter, "computes_bfloat16", False)


@functools.cache
def capability(device: torch.device) -> int:
    """90 for sm_90. Without a card, this and the next describe an H100."""
    if device.type != "cuda":
        return 90
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132


def needs_proof(device: torch.device) -> bool:
    return device.type == "cuda" and not INTERPRETED


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def aside(device: torch.device, work: Callable[[], Result]) -> Result:
    """Do `work` on a thread and a stream of its own, and wait for it.

    So it is outside the caller's stream, memory pool, autocast, gradient mode and default device.
    """

    def run() -> Result:
        if device.type != "cuda":
            return work()
        with torch.cuda.device(device), torch.cuda.stream(stream := torch.cuda.Stream()):
            try:
                return work()
            finally:
                stream.synchronize()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()
