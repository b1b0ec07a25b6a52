"""Send calls down the real Triton launch path without a card, and read what was compiled.

TRITON_INTERPRET must be unset when this module is imported.
"""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from attnkern.backends import _select
from attnkern.backends._triton import _device


class Resources(NamedTuple):
    registers: int
    spills: int  # instructions that store to or load from local memory
    shared: int  # bytes
    products: bool  # whether the kernel has a matrix product at all
    hgmma: int
    hmma: int


class Launch(NamedTuple):
    name: str
    kernel: Any  # `None` when compiling was skipped
    plan: Any  # `None` for a kernel without tiles


class _Driver:
    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps one cache of kernels for each device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


@contextlib.contextmanager
def pretend_card(capability: int) -> Iterator[list[Launch]]:
    """`backend="triton"` takes CPU tensors, and compiles its kernels instead of running them. Yields the launches."""
    launches: list[Launch] = []
    run = triton.JITFunction.run

    def compile_only(self: Any, *args: Any, **options: Any) -> None:
        plan = next((x for x in args if hasattr(x, "warps")), None)
        launches.append(Launch(self.__name__, run(self, *args, **{**options, "warmup": True}), plan))

    with (
        mock.patch.object(triton.runtime.driver, "_active", _Driver(capability)),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(_device, "capability", return_value=capability),
        mock.patch.object(_select, "refusal", return_value=None),
    ):
        yield launches


@contextlib.contextmanager
def counting_variants() -> Iterator[dict[str, set[str]]]:
    """Inside `pretend_card`: compile nothing, and collect Triton's own cache keys for each kernel."""
    variants: dict[str, set[str]] = {}

    def note(*, key: Any, fn: Any, **_: Any) -> bool:
        variants.setdefault(fn.name.rpartition(".")[2], set()).add(str(key))
        return True

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = note
        yield variants


def resources(kernel: Any) -> Resources:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = _output(triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name)
        code = _output(triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf", file.name)
    (registers,) = re.findall(r"\bREG:(\d+)", usage)

    def count(instruction: str) -> int:
        return len(re.findall(rf"\s(?:{instruction})[. ]", code))

    products = "tt.dot " in kernel.asm["ttir"]
    return Resources(int(registers), count("STL|LDL"), kernel.metadata.shared, products, count("HGMMA"), count("HMMA"))


def _output(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
