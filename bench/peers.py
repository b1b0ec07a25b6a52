"""Time the CPU kernel against plain attention in SDPA, ONNX Runtime and OpenVINO, and write peers-cpu.csv.

    pip install '.[bench]'
    python -m bench.peers --out bench/results

attnkern multiplies a map in, except when it decodes or permutes. No peer changes anything.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attnkern
from attnkern.backends.accuracy import largest, violation
from attnkern.backends.select import load
from bench import _measure, _runtimes
from bench._checks import peer_fault

CPU = torch.device("cpu")
_SETTLE = 0.01  # seconds that a contender runs untimed, while the last one's idle threads stop spinning
RUNTIMES = {
    "onnxruntime": _runtimes.onnx_attention,
    "onnxruntime_mha": _runtimes.onnx_multi_head,
    "openvino": _runtimes.openvino,
}


class Shape(NamedTuple):
    batch: int
    rows: int
    keys: int
    heads: int = 8
    key_heads: int = 8
    width: int = 64
    causal: bool = False
    padded: bool = False  # lengths are drawn from the top quarter
    dtype: torch.dtype = torch.float32
    mode: str = "multiply"  # or plain, or random_permute
    runtimes: tuple[str, ...] = tuple(RUNTIMES)


SHAPES = {
    "32": Shape(64, 32, 32),
    "128": Shape(16, 128, 128),
    "1024": Shape(1, 1024, 1024),
    "1024-causal": Shape(1, 1024, 1024, causal=True),
    "1024-causal-grouped": Shape(1, 1024, 1024, key_heads=2, width=128, causal=True),
    "1024-bf16": Shape(1, 1024, 1024, dtype=torch.bfloat16, runtimes=("openvino",)),
    "cache-8-on-8": Shape(1, 1, 8192, width=256, mode="plain", runtimes=()),
    "cache-32-on-8": Shape(1, 1, 8192, heads=32, width=128, mode="plain", runtimes=()),
    "cache-8-on-1": Shape(1, 1, 8192, key_heads=1, width=256, mode="plain", runtimes=()),
    "4096-permuted": Shape(1, 4096, 4096, causal=True, mode="random_permute", runtimes=()),
}
SHORT = {
    f"short-{length}{'-padded' * padded}": Shape(64, length, length, padded=padded, runtimes=())
    for length in range(17, 64)
    for padded in (False, True)
}


def contenders(shape: Shape) -> dict[str, Callable[[], Tensor]]:
    """Each has been checked on the last sentence's last group of heads."""
    torch.manual_seed(0)
    query = torch.randn(shape.batch, shape.heads, shape.rows, shape.width, dtype=shape.dtype)
    key, value = torch.randn(2, shape.batch, shape.key_heads, shape.keys, shape.width, dtype=shape.dtype)
    lengths = torch.randint(shape.keys * 3 // 4 + 1, shape.keys + 1, (shape.batch, 1, 1, 1))
    mask = torch.arange(shape.keys) < lengths if shape.padded else None
    maps = torch.rand(shape.batch, shape.rows, shape.keys, dtype=shape.dtype) if shape.mode == "multiply" else None
    options, group = {"is_causal": shape.causal, "enable_gqa": True}, shape.heads // shape.key_heads

    def edit(mode: str, maps: Tensor | None) -> dict[str, object]:
        if mode == "multiply":
            return {"compose": attnkern.Compose(maps, mode)}
        return {} if mode == "plain" else {"counterfactual": mode}

    @functools.cache
    def reference(mode: str, dtype: torch.dtype) -> Tensor:
        sample = (x.to(dtype) for x in (query[-1:, -group:], key[-1:, -1:], value[-1:, -1:]))
        changes = edit(mode, None if maps is None else maps[-1:])
        return attnkern.attention(
            *sample, None if mask is None else mask[-1:], **options, **changes, backend="reference"
        )

    ours = functools.partial(attnkern.attention, query, key, value, mask, **options)
    runs = {
        "attnkern": functools.partial(ours, **edit(shape.mode, maps)),
        **({"attnkern_plain": ours} if shape.mode == "random_permute" else {}),
        "sdpa": functools.partial(scaled_dot_product_attention, query, key, value, mask, **options),
        **{name: RUNTIMES[name](query, key, value, shape.causal) for name in shape.runtimes},
    }
    for name, run in runs.items():
        mode, found = shape.mode if name == "attnkern" else "plain", run()[-1:, -group:]
        exact = reference(mode, torch.float64)
        if name.startswith("attnkern"):
            fault = violation(found, reference(mode, shape.dtype), exact, terms=largest(value))
        else:
            fault = peer_fault(found, exact, shape.dtype)
        if fault:
            raise SystemExit(f"{name} is wrong on {shape}: {fault}")
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, metavar="DIR", help="write peers-cpu.csv and peers-cpu-machine.csv there")
    parser.add_argument(
        "--work", nargs="+", choices=[*SHAPES, "short"], default=[*SHAPES, "short"], help="default: all"
    )
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({1, torch.get_num_threads()}))
    parser.add_argument("--seconds", type=float, default=2, help="for each shape; a tenth for each of the short ones")
    options = parser.parse_args()
    shapes = {name: SHAPES[name] for name in options.work if name != "short"} | (
        SHORT if "short" in options.work else {}
    )

    if not load("cpu").instruction_set().endswith("_bf16") and shapes.pop("1024-bf16", None):
        print("1024-bf16 is left out: this processor has no bfloat16 products, so OpenVINO would only emulate them")

    rows, machine = [], []
    for threads in options.threads:
        torch.set_num_threads(threads)
        for name, shape in shapes.items():
            seconds = options.seconds / (10 if name in SHORT else 1)
            times = _measure.race(contenders(shape), CPU, seconds, settle=_SETTLE if shape.runtimes else 0)
            ratios = {peer: statistics.median(x) / statistics.median(times["attnkern"]) for peer, x in times.items()}
            labels = {"work": name, "mode": shape.mode, "threads": threads}
            rows += [
                {**labels, "contender": peer, **_measure.summary(times[peer]), "time_over_attnkern": f"{ratio:.2f}"}
                for peer, ratio in ratios.items()
            ]
            print(
                f"{name}, {threads} threads:", *(f"{peer} {x:.2f}" for peer, x in ratios.items() if peer != "attnkern")
            )
        machine.append({
            "hardware": _measure.hardware(CPU), "threads": threads, "instruction_set": load("cpu").instruction_set(),
            **_measure.limits(CPU, torch.float32),
            **{package: _measure.version(package) for package in ("torch", "onnxruntime", "openvino")},
        })  # fmt: skip
    if options.out:
        _measure.write_csv(options.out / "peers-cpu.csv", rows)
        _measure.write_csv(options.out / "peers-cpu-machine.csv", machine)


if __name__ == "__main__":
    main()
