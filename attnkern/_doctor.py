"""`attnkern doctor`: what is installed, which backends can run, and whether they agree with the reference."""

import platform
from importlib import metadata

import torch
from torch import Tensor

import attnkern
from attnkern.backends import _accuracy, _select
from attnkern.backends._call import KINDS

_LIBRARIES = ("torch", "triton", "transformers", "numpy")


def doctor() -> bool:
    """Print the report. True if every usable backend is right, and `auto` has a fused backend on every device."""
    for name, text in environment().items():
        print(f"{name:<16} {text}")
    has_card = torch.cuda.is_available()
    cpu = torch.device("cpu")
    gpu = torch.device("cuda", torch.cuda.current_device()) if has_card else cpu

    print("\nbackends")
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
        from attnkern.backends import _cpu
    except (ImportError, ValueError):  # the cpu backend's own line gives the reason
        return "unknown"
    return f"{_cpu.instruction_set()} (this CPU runs {', '.join(_cpu.instruction_sets())})"


def _cards() -> str:
    if not torch.cuda.is_available():
        built = torch.version.cuda
        return f"none found (torch is built for CUDA {built})" if built else "none (torch is built without CUDA)"
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    names = [f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB)" for card in cards]
    return f"{', '.join(names)}; CUDA {torch.version.cuda}"


def _examine(backend: str, device: torch.device, needed: bool) -> tuple[bool, str]:
    try:
        reason = _select.refusal(backend, device, torch.float32)
        if reason is not None:
            return not needed, f"{'PROBLEM: ' * needed}not usable: {reason}"
        return _compare(backend, device)
    except Exception as error:  # one broken backend must not end the report
        return False, f"PROBLEM: {type(error).__name__}: {error}"


def _compare(backend: str, device: torch.device) -> tuple[bool, str]:
    got = _results(backend, device, torch.float32)
    ref, ref64 = (_results("reference", device, dtype) for dtype in (torch.float32, torch.float64))
    for name, x in got.items():
        # The inputs are of order 1, and so are the terms of each result.
        fault = _accuracy.violation(x, ref[name], ref64[name], gradient=name.startswith("gradient"), terms=2.0)
        if fault is not None:
            return False, f"PROBLEM: differs from the reference in {name}: {fault}"
    error = max(_accuracy.largest(x - ref64[name]) for name, x in got.items())
    return True, f"usable on {device}; outputs and gradients match the reference (largest error {error:.1e})"


def _results(backend: str, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """Every counterfactual on a padded batch, then a composed map with its gradients."""
    generator = torch.Generator().manual_seed(0)  # the caller's own seed is left alone
    shapes = {"query": (2, 2, 5, 32), "key": (2, 2, 19, 32), "value": (2, 2, 19, 32), "map": (2, 5, 19)}
    mask = (torch.arange(19) < torch.tensor([19, 11]).view(2, 1, 1, 1)).to(device)
    inputs = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes.values()]
    query, key, value, map_ = inputs
    outputs = attnkern.counterfactuals(query, key, value, mask, kinds=[None, *KINDS[1:]], backend=backend)
    results = dict(zip(KINDS, outputs, strict=True))

    with torch.enable_grad():
        for x in inputs:
            x.requires_grad_()
        output = attnkern.attention(query, key, value, mask, compose=attnkern.Compose(map_), backend=backend)
        gradients = torch.autograd.grad(output, inputs, query.detach())
    results["the composed output"] = output.detach()
    return results | {f"gradient of {name}": x for name, x in zip(shapes, gradients, strict=True)}
