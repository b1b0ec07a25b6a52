"""Time the cuda backend against triton on this card, and write the table of calls that `auto` may give to cuda.

    python -m tools.cuda_wins --out DIR

writes cuda_timings.csv and cuda_wins.json. To adopt the table, add its wins to attnkern/backends/_cuda_wins.json.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attnkern
from attnkern.backends import _accuracy, _cuda_wins, _select
from attnkern.backends._call import KINDS
from bench import _measure

BACKENDS = ("cuda", "triton")
MARGIN = 0.9  # a win takes at most this share of triton's time, so that noise does not make one


class Sort(NamedTuple):
    dtype: str
    width: int
    mode: str


class Size(NamedTuple):
    batch_heads: int
    rows: int
    keys: int


class Timing(NamedTuple):
    sort: Sort
    size: Size
    cuda_us: float
    triton_us: float
    fault: str  # empty when both are right

    @property
    def won(self) -> bool:
        return not self.fault and self.cuda_us <= MARGIN * self.triton_us


# The likeliest first, in case the run is cut short.
SORTS = [
    Sort(*choice)
    for choice in itertools.product(("bfloat16", "float32", "float16"), (64, 500, 128), ("compose", *KINDS))
]
SIZES = [Size(*choice) for choice in itertools.product((8, 64, 512), (1, 4), (32, 128, 1024))]


def make_call(sort: Sort, size: Size, device: torch.device) -> tuple[Callable[..., Tensor], list[Tensor]]:
    """A padded batch: `call(backend, *inputs)`, and its query, key and value."""
    heads = 1 if sort.width > 256 else min(8, size.batch_heads)  # a wide head is an RNN's only one
    batch, dtype = size.batch_heads // heads, getattr(torch, sort.dtype)
    torch.manual_seed(0)
    query, key, value = (
        torch.randn(batch, heads, length, sort.width, dtype=dtype, device=device)
        for length in (size.rows, size.keys, size.keys)
    )
    # Small integers and a power of two: no score is rounded, so every backend finds the same top key.
    query, key = (x.round().clamp(-1, 1) for x in (query, key))
    options: dict[str, Any] = {"scale": 2.0 ** -(sort.width.bit_length() // 2)}
    lengths = torch.randint(size.keys - size.keys // 4, size.keys + 1, (batch, 1, 1, 1), device=device)
    options["attn_mask"] = torch.arange(size.keys, device=device) < lengths
    if sort.mode == "compose":
        map_ = torch.rand(batch, size.rows, size.keys, dtype=dtype, device=device)
        options["compose"] = attnkern.Compose(map_, "multiply")
    elif sort.mode != "plain":
        options["counterfactual"] = sort.mode
    return lambda backend, *inputs: attnkern.attention(*inputs, **options, backend=backend), [query, key, value]


def measure(sort: Sort, size: Size, device: torch.device) -> Timing:
    call, inputs = make_call(sort, size, device)
    ref, ref64 = call("reference", *inputs), call("reference", *(x.double() for x in inputs))
    for backend in BACKENDS:
        fault = _accuracy.violation(call(backend, *inputs), ref, ref64, terms=_accuracy.largest(inputs[2]))
        if fault is not None:
            return Timing(sort, size, torch.nan, torch.nan, f"{backend}: {fault}")
    runs = {backend: functools.partial(call, backend, *inputs) for backend in BACKENDS}
    times = _measure.race(runs, device, budget=0, rounds=3)
    cuda_us, triton_us = (round(1e6 * statistics.median(times[backend]), 2) for backend in BACKENDS)
    return Timing(sort, size, cuda_us, triton_us, "")


def within(size: Size, box: Size) -> bool:
    return all(a <= b for a, b in zip(size, box, strict=True))


def winning_boxes(timings: Sequence[Timing]) -> list[Size]:
    """For one sort of call, the largest sizes at and below which every measurement was a win. A fault voids all."""
    if any(timing.fault for timing in timings):
        return []
    boxes = [t.size for t in timings if all(other.won for other in timings if within(other.size, t.size))]
    return [box for box in boxes if not any(box != other and within(box, other) for other in boxes)]


def table(card: str, measured: Iterable[Sequence[Timing]]) -> dict[str, Any]:
    modes: dict[tuple[str, int, Size], list[str]] = {}
    for timings in measured:
        sort = timings[0].sort
        for box in winning_boxes(timings):
            modes.setdefault((sort.dtype, sort.width, box), []).append(sort.mode)
    wins = [
        {"card": card, "dtype": dtype, "width": width, **box._asdict(), "modes": names}
        for (dtype, width, box), names in modes.items()
    ]
    return {"format": _cuda_wins.FORMAT, "wins": wins}


def compile_triton(sort: Sort, sizes: Sequence[Size], device: torch.device) -> None:
    """Fills Triton's cache on disk. The smallest batch, because many of these share the card's memory."""
    for size in {size._replace(batch_heads=sizes[0].batch_heads) for size in sizes}:
        call, inputs = make_call(sort, size, device)
        call("triton", *inputs)


def stand_in_for_the_card() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    import pytest

    import tests.triton_interpreter  # noqa: F401
    from tests.backends.cuda_kernel import host

    host.serve_cuda_backend(pytest.MonkeyPatch())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1), help="processes that compile")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU at toy size; the times mean nothing")
    options = parser.parse_args()

    device, sorts, sizes = torch.device("cuda"), SORTS, SIZES
    prepare = stand_in_for_the_card if options.rehearse else None
    if prepare is not None:
        prepare()
        device, sizes = torch.device("cpu"), [Size(2, 1, 8)]
        sorts = [sort for sort in SORTS if sort.dtype == "float16" and sort.width == 64]
    for backend in BACKENDS:
        if reason := _select.refusal(backend, device, torch.float16):
            sys.exit(f"the {backend} backend is not usable: {reason}")
    card = "rehearsal" if options.rehearse else _cuda_wins.card(device)

    # A sort that fails to compile here raises again below, where it is recorded.
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), prepare) as pool:
        for sort in sorts:
            pool.submit(compile_triton, sort, sizes, device)

    measured: list[list[Timing]] = []
    rows: list[dict[str, object]] = []
    for sort in sorts:
        try:
            timings = [measure(sort, size, device) for size in sizes]
        except Exception as error:
            timings = [Timing(sort, sizes[0], torch.nan, torch.nan, f"{type(error).__name__}: {error}"[:300])]
        measured.append(timings)
        for _, size, cuda_us, triton_us, fault in timings:
            result = {"cuda_us": cuda_us, "triton_us": triton_us, "fault": fault}
            rows.append({"card": card, **sort._asdict(), **size._asdict(), **result})
        _measure.write_csv(options.out / "cuda_timings.csv", rows)
        (options.out / "cuda_wins.json").write_text(json.dumps(table(card, measured), indent=2) + "\n")
        fault = next((timing.fault for timing in timings if timing.fault), "")
        print(*sort, fault or f"cuda wins {sum(timing.won for timing in timings)} of {len(timings)}", flush=True)
    return int(any(timing.fault for timings in measured for timing in timings))


if __name__ == "__main__":
    sys.exit(main())
