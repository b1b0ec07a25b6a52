"""`attnkern doctor`: what is installed, which backends can run, and whether they agree with the reference."""

import functools
import platform
from importlib import metadata
from typing import Any

import torch

import attnkern
from attnkern._machine.trials import DTYPES, MODES, Trial, in_parallel
from attnkern.backends import select

_LIBRARIES = ("torch", "triton", "transformers", "numpy")


def doctor() -> bool:
    """Print the report. True if every usable backend is right, and `auto` has a fused backend on every device."""
    for name, text in environment().items():
        print(f"{name:<16} {text}")
    has_card = torch.cuda.is_available()
    cpu = torch.device("cpu")
    gpu = torch.device("cuda", torch.cuda.current_device()) if has_card else cpu

    print("\nbackends" + " (the first time, compiling their kernels takes minutes)" * has_card, flush=True)
    healthy = True
    for name, device, needed in (("cpu", cpu, True), ("triton", gpu, has_card), ("cuda", gpu, False)):
        passed, text = _examine(name, device, needed)
        print(f"  {name:<14} {text}", flush=True)
        healthy &= passed
    print(f"  {'reference':<14} usable on any device")
    print("\nNo problems found." if healthy else "\nThere are problems: see the lines marked PROBLEM.")
    return healthy


def environment() -> dict[str, str]:
    found = {"attnkern": attnkern.__version__, "python": f"{platform.python_version()} on {platform.platform()}"}
    for library in _LIBRARIES:
        try:
            found[library] = metadata.version(library)
        except metadata.PackageNotFoundError:
            found[library] = "not installed"
    return found | {"instruction set": _instruction_set(), "threads": str(torch.get_num_threads()), "cards": _cards()}


def _instruction_set() -> str:
    try:
        cpu: Any = select.load("cpu")
    except (ImportError, ValueError):  # the cpu backend's own line gives the reason
        return "unknown"
    return f"{cpu.instruction_set()} (this CPU runs {', '.join(cpu.instruction_sets())})"


def _cards() -> str:
    if not torch.cuda.is_available():
        built = torch.version.cuda
        return f"none found (torch is built for CUDA {built})" if built else "none (torch is built without CUDA)"
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    names = [f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB)" for card in cards]
    return f"{', '.join(names)}; CUDA {torch.version.cuda}"


def _examine(backend: str, device: torch.device, needed: bool) -> tuple[bool, str]:
    try:
        refusals = {name: select.refusal(backend, device, dtype) for name, dtype in DTYPES.items()}
        if refusals["float32"] is not None:
            return not needed, f"{'PROBLEM: ' * needed}not usable: {refusals['float32']}"
        dtypes = [name for name, reason in refusals.items() if reason is None]
        trials = [Trial(mode, dtype, 32, 5, 19, learns_map=True) for dtype in dtypes for mode in MODES]
        with in_parallel(device) as mapper:
            faults = list(mapper(functools.partial(Trial.fault, backend=backend, device=device), trials))
    except Exception as error:  # one broken backend must not end the report
        return False, f"PROBLEM: {type(error).__name__}: {error}"
    wrong = [f"{trial.mode} in {trial.dtype} {fault}" for trial, fault in zip(trials, faults, strict=True) if fault]
    if wrong:
        return False, f"\n  {'':<14} ".join(f"PROBLEM: {line}" for line in wrong)
    return (
        True,
        f"usable on {device}; {len(MODES)} modes and their gradients match the reference in {', '.join(dtypes)}",
    )
