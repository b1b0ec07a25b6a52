"""The one place that picks a backend."""

import functools
import importlib
import warnings
from typing import cast

import torch

from attnkern._core.call import Call
from attnkern._core.tracing import runs_while_tracing
from attnkern.backends import tuned
from attnkern.backends._protocol import Fused

_GPU_WIDTH = 1024
_NOT_BUILT = (
    "its kernels were not built when attnkern was installed, which takes a C++ compiler. The reference gives the same "
    "results, but slower and in more memory. Install GCC or Clang, then reinstall attnkern with pip's --no-cache-dir. "
    "If Python was started in attnkern's source folder, it has imported that unbuilt source instead: start it elsewhere"
)
_warned: set[str] = set()


class Miscompiled(RuntimeError):
    """A kernel is wrong on this card, however it is compiled."""


@functools.cache
def load(name: str) -> Fused:
    return cast(Fused, importlib.import_module(f"attnkern.backends._{name}"))


@functools.cache
def refusal(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a fused backend cannot serve such queries, or `None` if it can."""
    try:
        backend = load(name)
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "attnkern.backends._cpu_kernels"
        return _NOT_BUILT if missing else f"it could not be loaded ({error})"
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"it takes float32, float16 and bfloat16, not {dtype}"
    return backend.refusal(device, dtype)


def select(name: str, call: Call) -> str:
    """The backend that serves `call` when the user asks for `name`. "auto" is `triton`, as `_auto.py` wraps it."""
    query = call.query
    wide = False
    if query.shape[3] > _GPU_WIDTH or (call.value is not None and call.value.shape[3] > _GPU_WIDTH):
        wide = True  # a plain bool, also where torch.compile has made the sizes symbolic
    backend = resolve(name, query.device, query.dtype, wide)
    if name == "auto" and backend == "triton":
        return "cuda" if tuned.prefers_cuda(call) and refusal("cuda", query.device, query.dtype) is None else name
    return backend


@runs_while_tracing
def resolve(name: str, device: torch.device, dtype: torch.dtype, wide: bool = False) -> str:
    """The backend for queries of this device and dtype. Raises if a named one cannot serve them."""
    if name == "reference":
        return name
    fused = name if name != "auto" else "triton" if device.type == "cuda" else "cpu"
    reason = refusal(fused, device, dtype)
    if reason is None and wide and fused != "cpu":
        reason = f"it takes head widths up to {_GPU_WIDTH}"
    if reason is None and torch.autograd.forward_ad._current_level >= 0:
        reason = "it has no forward-mode derivative"
    if reason is None:
        return fused
    if name != "auto":
        raise RuntimeError(f"the {name} backend cannot serve this call: {reason}")
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"attnkern is using its slow reference backend instead of {fused}: {reason}", stacklevel=6)
    return "reference"
