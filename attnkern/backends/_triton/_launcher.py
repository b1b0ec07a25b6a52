"""Launch one variant of a kernel again and again, without Triton's look-up of the variant."""

from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from attnkern.backends._triton import _hazards
from attnkern.backends._triton._arguments import View
from attnkern.backends._triton._device import INTERPRETED

OPTIONS = {
    "maxnreg": 255,  # without a stated limit, ptxas spills a few registers to reach a round number of them
    # The kernels ask for each fused multiply-add with `tl.fma`. Left to itself, the compiler would also fuse
    # `score * map - row_max`, which then misses 0 at the top key, by enough to overflow when the map is large.
    "enable_fp_fusion": False,
}


class Launcher:
    """Every launch must have the same constants, dtypes and `None`s among its arguments as the first."""

    def __init__(self, kernel: Any, device: torch.device, warps: int, stages: int) -> None:
        self.kernel = kernel
        self._device, self._warps, self._stages = device, warps, stages
        self._loaded: tuple[Any, ...] | None = None

    def __call__(self, programs: int, *args: Any) -> None:
        """On one grid axis, since the other two end at 65,535."""
        if INTERPRETED:
            with np.errstate(all="ignore"):  # a forbidden key's score may overflow before it is discarded
                self.kernel.run(*map(_named, args), grid=(programs,), warmup=False)
            return
        run, function, metadata, index, current_device, current_stream = self._loaded or self._load(args)
        if current_device() == index:
            run(programs, 1, 1, current_stream(index), function, metadata, None, None, None, *args)
        else:
            with torch.cuda.device(index):
                self(programs, *args)

    def compile(self, args: tuple[Any, ...], stages: int | None = None) -> Any:
        options = OPTIONS | {"num_warps": self._warps, "num_stages": stages or self._stages}
        return self.kernel.run(*(_prototype(_named(x)) for x in args), grid=(1,), warmup=True, **options)

    def _load(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        driver = triton.runtime.driver.active
        with torch.cuda.device(-1 if self._device.index is None else self._device.index):
            try:
                compiled, run = _checked(self.compile(args))
            except (triton.OutOfResources, _hazards.Miscompiled):
                # Without pipelining a kernel needs less shared memory, and waits for each product where it stands.
                compiled, run = _checked(self.compile(args, stages=1))
            where = (driver.get_current_device(), driver.get_current_device, driver.get_current_stream)
        self._compiled = compiled  # which keeps its code on the card
        self._loaded = (run, compiled.function, compiled.packed_metadata, *where)
        return self._loaded


def _checked(compiled: Any) -> tuple[Any, Any]:
    _hazards.require_sound(compiled)
    return compiled, compiled.run  # which loads it


def _named(x: Any) -> Any:
    """With each plain tuple that starts with a tensor as the `View` that it is."""
    if not isinstance(x, tuple):
        return x
    is_view = type(x) is tuple and isinstance(x[0], Tensor)
    return View(*x) if is_view else tuple.__new__(type(x), map(_named, x))


def _prototype(x: Any) -> Any:
    """An argument of the same type, from which Triton can assume nothing but what a `View` states.

    It would otherwise compile for an integer that is 1 or a multiple of 16, and for a pointer that happens to be
    aligned. `do_not_specialize` does not reach into tuples.
    """
    if isinstance(x, View):
        return x._replace(data=_Pointer(x.data.dtype, aligned=x.unit.value > 1), strides=(2**40 + 1,) * 4)
    if isinstance(x, tuple):
        return tuple.__new__(type(x), map(_prototype, x))
    if isinstance(x, Tensor):
        return _Pointer(x.dtype, aligned=False)
    return 3 if type(x) is int else x


class _Pointer:
    """What Triton reads of a tensor when it compiles."""

    def __init__(self, dtype: torch.dtype, aligned: bool) -> None:
        self.dtype = dtype
        self.data_ptr = lambda: 0 if aligned else 1
