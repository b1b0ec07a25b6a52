"""Time, memory, and what the machine can do at most."""

import csv
import ctypes
import importlib.metadata
import platform
import random
import re
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch

Name = TypeVar("Name", bound=Hashable)

_SHORTEST_SAMPLE = 0.003  # seconds; quicker calls are timed several at once


def _seconds(run: Callable[[], object], calls: int, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait()
    return (time.perf_counter() - start) / calls


def race(
    runs: Mapping[Name, Callable[[], object]], device: torch.device, budget: float, rounds: int = 5, settle: float = 0
) -> dict[Name, list[float]]:
    """Seconds a call, Python included. Contenders take turns in shuffled order, for `rounds` or the whole `budget`.

    Each first runs untimed for `settle` seconds.
    """
    first = {name: _seconds(run, 1, device) for name, run in runs.items()}
    calls = {name: max(1, round(_SHORTEST_SAMPLE / seconds)) for name, seconds in first.items()}
    times: dict[Name, list[float]] = {name: [] for name in runs}
    order, shuffler, end = list(runs), random.Random(0), time.perf_counter() + budget
    while rounds > 0 or time.perf_counter() < end:
        rounds -= 1
        shuffler.shuffle(order)
        for name in order:
            settled = time.perf_counter() + settle
            while time.perf_counter() < settled:
                runs[name]()
            times[name].append(_seconds(runs[name], calls[name], device))
    return times


def summary(times: Sequence[float]) -> dict[str, object]:
    low, median, high = (f"{x * 1e3:.5g}" for x in statistics.quantiles(times, n=4, method="inclusive"))
    return {"median_ms": median, "lower_quartile_ms": low, "upper_quartile_ms": high, "rounds": len(times)}


def peak_mib(run: Callable[[], object], device: torch.device) -> str:
    """How far one call raises the memory in use, its results included. Empty where that cannot be told."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return f"{(torch.cuda.max_memory_allocated() - before) / 2**20:.1f}"
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except (AttributeError, OSError):
        return ""
    before = _high_water_kib()
    run()
    return f"{(_high_water_kib() - before) / 2**10:.1f}"


def _high_water_kib() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks, whose page faults are much of what eager PyTorch pays on a CPU."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)


def return_freed_memory() -> None:
    """Make glibc return each large block at once. Holes in its heap would otherwise vary a model's peak twofold."""
    mmap_threshold = -3
    ctypes.CDLL(None).mallopt(mmap_threshold, 2**20)


def limits(device: torch.device, dtype: torch.dtype) -> dict[str, object]:
    """The rate of torch's fastest large matrix product, and of a copy that no cache holds."""
    size = 8192 if device.type == "cuda" else 1024
    a, c = torch.randn(2, size, size, device=device, dtype=dtype)
    source, target = torch.ones(2, 2**28, device=device, dtype=torch.uint8)
    products = {"default": lambda: torch.mm(a, a, out=c)}
    if device.type == "cpu" and torch.backends.mkldnn.is_available():  # MKL runs at half speed on some AMD cores
        packed = torch.ops.mkldnn._reorder_linear_weight(a, size)
        products["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(a, packed, None, "none", [], "")
    times = race({**products, "copy": lambda: target.copy_(source)}, device, 0.5)
    fastest = min(statistics.median(times[name]) for name in products)
    return {
        "matmul_gflops": f"{2 * size**3 / fastest / 1e9:.0f}",
        "copy_gb_per_s": f"{2 * source.nbytes / statistics.median(times['copy']) / 1e9:.0f}",
    }


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return names[0] if names else platform.machine()


def version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
