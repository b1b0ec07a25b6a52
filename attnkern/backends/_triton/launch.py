"""Compile one variant of a kernel, and launch it again and again without Triton's look-up of the variant.

On a card, a variant is launched only once it is known to be right there. Until then its launcher raises `Untried`,
except inside a `trial`. `proof.py` holds the trials.
"""

import contextlib
import hashlib
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor
from triton.runtime.cache import triton_key

from attnkern.backends import tuned
from attnkern.backends._triton import card, hazards
from attnkern.backends._triton.arguments import View
from attnkern.backends.select import Miscompiled

OPTIONS = {
    "maxnreg": 255,  # without a stated limit, ptxas spills a few registers to reach a round number of them
    # The kernels ask for each fused multiply-add with `tl.fma`. Left to itself, the compiler would also fuse
    # `score * map - row_max`, which then misses 0 at the top key, by enough to overflow when the map is large.
    "enable_fp_fusion": False,
}


_SLOW = 0.25  # seconds; Triton finds a kernel in its cache sooner than this, and compiles none as soon
_log = logging.getLogger("attnkern")
_thread = threading.local()


class Untried(Exception):
    """Its argument is the launcher."""


class Build(NamedTuple):
    digest: str  # of its source, its constants and the compiler
    pipelined: bool
    launch: Callable[..., None]  # takes the number of programs, and the arguments


@contextlib.contextmanager
def trial() -> Iterator[dict[str, Build]]:
    """Lets this thread launch variants that have no verdict, and collects them by their digests."""
    outer, _thread.untried = getattr(_thread, "untried", None), {}
    try:
        yield _thread.untried
    finally:
        _thread.untried = outer


class Launcher:
    """Every launch must have the same constants, dtypes and `None`s among its arguments as the first."""

    def __init__(self, kernel: Any, device: torch.device, warps: int, stages: int) -> None:
        self.kernel = kernel
        self._device, self._warps, self._stages = device, warps, stages
        self._trusted: Callable[..., None] | None = None

    def __call__(self, programs: int, *args: Any) -> None:
        """On one grid axis, since the other two end at 65,535."""
        (self._trusted or self._choose(args))(programs, args)

    def compile(self, args: tuple[Any, ...], stages: int | None = None) -> Any:
        options = OPTIONS | {"num_warps": self._warps, "num_stages": stages or self._stages}
        return self.kernel.run(*(_prototype(_named(x)) for x in args), grid=(1,), warmup=True, **options)

    def _choose(self, args: tuple[Any, ...]) -> Callable[..., None]:
        # Without pipelining a kernel needs less shared memory, and waits for each product where it stands.
        for stages in dict.fromkeys((self._stages, 1)):
            try:
                variant = self._interpreted(args, stages) if card.INTERPRETED else self._loaded(args, stages)
            except (triton.OutOfResources, Miscompiled):
                if stages == 1:
                    raise
                continue
            is_right = tuned.verdict(self._device, variant.digest) if card.needs_proof(self._device) else True
            if is_right:
                self._trusted = variant.launch
                return variant.launch
            if is_right is None:
                self._admit(variant)
                return variant.launch
        raise Miscompiled(
            f"{self.kernel.__name__} differs from the reference on this card with Triton {triton.__version__}, "
            "also without pipelining"
        )

    def _admit(self, variant: Build) -> None:
        if getattr(_thread, "untried", None) is not None:
            _thread.untried[variant.digest] = variant
        elif card.is_capturing(self._device):
            warnings.warn(
                f"attnkern cannot check {self.kernel.__name__} against the reference while a CUDA graph is being "
                "captured. Make the same call once before the capture",
                stacklevel=2,
            )
        else:
            raise Untried(self)

    def _loaded(self, args: tuple[Any, ...], stages: int) -> Build:
        driver = triton.runtime.driver.active
        with torch.cuda.device(-1 if self._device.index is None else self._device.index):
            with _saying_if_slow(self.kernel):
                compiled = self.compile(args, stages)
            hazards.require_sound(compiled)
            run, index = compiled.run, driver.get_current_device()  # `run` loads it
        function, metadata = compiled.function, compiled.packed_metadata
        current_device, current_stream = driver.get_current_device, driver.get_current_stream

        def launch(programs: int, args: tuple[Any, ...], _keeps_code_on_card: Any = compiled) -> None:
            if current_device() == index:
                run(programs, 1, 1, current_stream(index), function, metadata, None, None, None, *args)
            else:
                with torch.cuda.device(index):
                    launch(programs, args)

        return Build(compiled.hash, stages > 1, launch)

    def _interpreted(self, args: tuple[Any, ...], stages: int) -> Build:
        def launch(programs: int, args: tuple[Any, ...]) -> None:
            with np.errstate(all="ignore"):  # a forbidden key's score may overflow before it is discarded
                self.kernel.run(*map(_named, args), grid=(programs,), warmup=False)

        text = repr((self.kernel.__name__, stages, _prototype(_named(args))))
        return Build(hashlib.sha256(text.encode()).hexdigest(), stages > 1, launch)


@contextlib.contextmanager
def _saying_if_slow(kernel: Any) -> Iterator[None]:
    _ = kernel.cache_key, triton_key()  # these take a while once in each process, even where nothing is compiled
    message = "attnkern is compiling %s for this card. It is kept in Triton's cache for later runs."
    timer = threading.Timer(_SLOW, _log.warning, (message, kernel.__name__))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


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
        return x._replace(data=_Pointer(x.data.dtype, aligned=x.unit.value > 1), strides=(2**40 + 1,) * len(x.strides))
    if isinstance(x, tuple):
        return tuple.__new__(type(x), map(_prototype, x))
    if isinstance(x, Tensor):
        return _Pointer(x.dtype, aligned=False)
    return 3 if type(x) is int else 1.5 if type(x) is float else x


class _Pointer:
    """What Triton reads of a tensor when it compiles."""

    def __init__(self, dtype: torch.dtype, aligned: bool) -> None:
        self.dtype = dtype
        self.data_ptr = lambda: 0 if aligned else 1

    def __repr__(self) -> str:
        return f"{self.dtype} at {self.data_ptr()}"
