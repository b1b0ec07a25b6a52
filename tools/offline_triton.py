"""Send calls down the real Triton launch path without a card, and read what was compiled.

TRITON_INTERPRET must be unset when this module is imported.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from attnkern.backends import plan, select
from attnkern.backends._triton import card
from attnkern.backends._triton.hazards import Instruction, disassemble, find_hazards, run_on
from attnkern.backends._triton.launch import Launcher


class Resources(NamedTuple):
    registers: int
    spills: int  # instructions that store to or load from local memory
    shared: int  # bytes
    products: bool  # whether the kernel has a matrix product at all
    hgmma: int
    hmma: int
    async_loads: int  # which a pipelined loop has
    hazards: list[str]


class Launch(NamedTuple):
    name: str
    programs: int
    kernel: Any  # `None` when compiling was skipped
    spec: Any  # `None` for a kernel without tiles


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

    def compile_only(self: Launcher, programs: int, *args: Any) -> None:
        spec = next((x for x in args if hasattr(x, "warps")), None)
        launches.append(Launch(self.kernel.__name__, programs, self.compile(args), spec))

    with (
        mock.patch.object(triton.runtime.driver, "_active", _Driver(capability)),
        mock.patch.object(Launcher, "__call__", compile_only),
        mock.patch.object(card, "capability", return_value=capability),
        mock.patch.object(select, "refusal", return_value=None),
    ):
        plan.forget()  # they were made for another card
        yield launches
    plan.forget()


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
    usage = run_on(kernel.asm["cubin"], triton.knobs.nvidia.cuobjdump.path, "-res-usage")
    (registers,) = re.findall(r"\bREG:(\d+)", usage)
    code = disassemble(kernel.asm["cubin"])
    return Resources(
        registers=int(registers),
        spills=count(code, "STL", "LDL"),
        shared=kernel.metadata.shared,
        products="tt.dot " in kernel.asm["ttir"],
        hgmma=count(code, "HGMMA"),
        hmma=count(code, "HMMA"),
        async_loads=count(code, "LDGSTS"),
        hazards=list(find_hazards(code)) if count(code, "HGMMA") else [],
    )


def count(code: Sequence[Instruction], *names: str) -> int:
    return sum(instruction.name.partition(".")[0] in names for instruction in code)


class Loop(NamedTuple):
    """The instructions of one turn, by its shortest and its longest way."""

    shortest: int
    longest: int


def product_loops(kernel: Any) -> list[Loop]:
    """The innermost loops that hold a matrix product, in order."""
    code = disassemble(kernel.asm["cubin"])
    jumps = [(start, end) for end, x in enumerate(code) for start in x.following if start <= end]
    spans = [(start, end) for start, end in jumps if count(code[start:end], "HGMMA", "HMMA")]
    inner = [x for x in spans if not any(x[0] <= a and b <= x[1] and (a, b) != x for a, b in spans)]
    return [_ways(code, *span) for span in inner]


def _ways(code: Sequence[Instruction], start: int, end: int) -> Loop:
    ways = {start: Loop(1, 1)}
    for place in range(start, end):
        if place not in ways:
            continue
        for after in code[place].following:
            if after <= place or (after > end and len(code[place].following) == 1):
                raise RuntimeError("a loop holds another, or a branch that lies outside it")
            known = ways.get(after, Loop(len(code), 0))
            ways[after] = Loop(
                min(known.shortest, ways[place].shortest + 1), max(known.longest, ways[place].longest + 1)
            )
    return ways[end]
