"""Measure what can be known of the GPU path's speed without a card, and hold each figure to its limit.

    python -m tools.gpu_static --out DIR

writes DIR/gpu-static.csv. These are proxies, not speeds: docs/triton.md says what each one counts.
"""

import argparse
import csv
import functools
import math
import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from tools.gpu_compile_jobs import Job, call

COLUMNS = ("measure", "case", "ours", "yardstick")
_WIDTHS = (64, 128)
_MULTIPROCESSORS = 132  # of an H100
_HOST_LIMITS = {"host_forward": 2.5, "host_backward": 10.0, "host_autograd": math.inf}


class Row(NamedTuple):
    measure: str
    case: str
    ours: float
    yardstick: float
    most: float | None = None  # times the yardstick; `None` where ours must reach the yardstick instead

    @property
    def holds(self) -> bool:
        return self.ours >= self.yardstick if self.most is None else self.ours <= self.most * self.yardstick


class Loops(NamedTuple):
    """Instructions that one score takes, in all the loops that it passes through."""

    forward: float
    backward: float  # 0 where it was not compiled
    mixed_forward: float = 0  # the same on a tile whose labels, flags or mask are mixed
    mixed_backward: float = 0
    spills: int = 0
    hazards: int = 0


def _per_score(kernel: Any, lengths: Sequence[int], scores: int) -> float:
    if not lengths:
        raise RuntimeError(f"no loop with a matrix product was found in {kernel.name}")
    return sum(lengths) * 32 * kernel.metadata.num_warps / scores


def our_loops(job: Job) -> Loops:
    """Each pass over the tiles has a loop over the edges, one over the interior, and perhaps one over clean tiles.

    A tile of one label takes the last of them, and the short way through it where that branches on the label.
    """
    from tools.offline_triton import pretend_card, product_loops, resources

    with pretend_card(job.card) as launches:
        call(job)
    counts = {"forward": [0.0, 0.0], "backward": [0.0, 0.0]}
    for name, _, kernel, spec in (x for x in launches if x.spec is not None and x.name != "list_kernel"):
        loops, each, scores = product_loops(kernel), spec.loops.value, spec.block_m.value * spec.block_n.value
        if each < 2 or len(loops) % each:
            raise RuntimeError(f"{kernel.name} of {job} has no interior loop for each pass")
        branches = spec.branches.value and (spec.lists_labels.value or spec.groups.value > 0)
        total = counts["forward" if name == "forward_kernel" else "backward"]
        total[0] += _per_score(kernel, [x.shortest if branches else x.longest for x in loops[each - 1 :: each]], scores)
        halves = name == "keys_kernel" and spec.lists_labels.value and spec.key_chunk.value > 64
        turns = 2 if halves and spec.block_m.value > 32 else 1  # as `_keys_step` has it
        total[1] += _per_score(kernel, [turns * x.longest for x in loops[1::each]], scores)
    used = [resources(launch.kernel) for launch in launches]
    (forward, mixed_forward), (backward, mixed_backward) = counts.values()
    spills, hazards = sum(x.spills for x in used), sum(len(x.hazards) for x in used)
    return Loops(forward, backward, mixed_forward, mixed_backward, spills, hazards)


def yardstick_loops(width: int, has_map: bool) -> Loops:
    from tools import yardstick
    from tools.offline_triton import pretend_card, product_loops

    with pretend_card(90):
        kernels = list(yardstick.compiled(width, has_map))
    forward, *backward = (_per_score(x, [loop.longest for loop in product_loops(x)], n) for x, n in kernels)
    return Loops(forward, sum(backward))


def loop_rows(width: int) -> list[Row]:
    job = functools.partial(Job, 90, dtype="bf16", width=width, rows=4096, keys=4096)
    bare, bare_with_map = yardstick_loops(width, False), yardstick_loops(width, True)
    plain, multiply = our_loops(job("plain")), our_loops(job("multiply-scores"))
    cases = [
        ("plain", plain, bare, 1.3),
        ("causal", our_loops(job("plain", causal=True)), bare, 1.3),
        ("multiply", multiply, bare_with_map, 1.3),
        ("multiply with 4095 keys against aligned", our_loops(job("multiply-scores", keys=4095)), multiply, 1.5),
        ("zero_out_max against plain", our_loops(job("zero_out_max")), plain, 1.5),
    ]
    return _rows_of(f"bf16 width {width}", cases, f"bf16 width {width}")


def edit_rows(width: int) -> list[Row]:
    """Against our own plain loop. Limits above 1.25 stand a little above the counts, so that a lost fast path shows."""
    job = functools.partial(Job, 90, dtype="bf16", width=width, rows=4096, keys=4096, causal=True)
    forward = functools.partial(job, backward=False)
    # A call, the limit on tiles of one label, and that on mixed ones if it tells them apart.
    jobs = {
        "knockout": (job("add-scores", table=2), 1.15, 1.6),
        "8x8 groups": (job("add-scores", table=8), 1.15, 1.6),
        "mass": (forward(stats=("mass",)), 1.15, 2.15),
        "entropy": (forward(stats=("entropy",)), 1.25, None),
    }
    if width == _WIDTHS[0]:
        jobs |= {
            "mask with a row axis": (forward(mask="bool"), 1.15, 2.05),
            "window": (forward(window=True), 1.1, None),
            "softcap": (forward(softcap=True), 2.6, None),
            "statistics": (forward(stats=("lse", "entropy", "top_key", "mass")), 2.5, 3.5),
        }
    plain, cases = our_loops(job("plain")), []
    for name, (edited, most, most_if_mixed) in jobs.items():
        ours = our_loops(edited)
        cases.append((f"{name} against plain", ours, plain, most))
        if most_if_mixed:
            cases.append((f"{name} on mixed tiles against plain", Loops(*ours[2:4]), plain, most_if_mixed))
    return _rows_of(f"bf16 width {width}", cases, f"bf16 width {width} edits and statistics")


def _rows_of(prefix: str, cases: Sequence[tuple[str, Loops, Loops, float]], together: str) -> list[Row]:
    rows = []
    for name, ours, other, most in cases:
        rows.append(Row("loop_forward", f"{prefix} {name}", ours.forward, other.forward, most))
        if ours.backward:
            rows.append(Row("loop_backward", f"{prefix} {name}", ours.backward, other.backward, most))
    for count in ("spills", "hazards"):
        rows.append(Row(count, together, sum(getattr(ours, count) for _, ours, _, _ in cases), 0, 1))
    return rows


def decoding_rows() -> list[Row]:
    import torch

    import attnkern
    from tools.offline_triton import counting_variants, pretend_card

    rows = []
    for key_heads, kind in ((32, None), (8, None), (1, None), (8, "zero_out_max")):
        query, key = (torch.empty(1, *sizes, 128, dtype=torch.bfloat16) for sizes in ((32, 1), (key_heads, 32768)))
        with pretend_card(90) as launches, counting_variants():
            attnkern.attention(query, key, key, enable_gqa=True, counterfactual=kind, backend="triton")
        case = f"{kind or 'plain'} with 32 heads on {key_heads} and 32768 keys"
        rows.append(Row("decode_programs", case, launches[0].programs, _MULTIPROCESSORS))
    return rows


def host_rows() -> list[Row]:
    from tools.host_time import measure

    return [Row(*found, _HOST_LIMITS[found[0]]) for found in measure()]


def measure_all(jobs: int, timed: bool) -> Iterator[Row]:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, spawn) as pool:
        loops = [pool.submit(rows, width) for rows in (loop_rows, edit_rows) for width in _WIDTHS]
        for rows in [*loops, pool.submit(decoding_rows)]:
            yield from rows.result()
    if timed:  # alone, and in a process of its own, which the stub driver takes over
        with ProcessPoolExecutor(1, spawn) as pool:
            yield from pool.submit(host_rows).result()


def write(path: Path, rows: Sequence[Row], suffix: str) -> None:
    """The rows of other versions of Triton stay."""
    path.parent.mkdir(parents=True, exist_ok=True)
    earlier = list(csv.reader(path.read_text().splitlines()))[1:] if path.exists() else []
    lines = [(row.measure, row.case + suffix, round(row.ours, 2), round(row.yardstick, 2)) for row in rows]
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [COLUMNS, *(x for x in earlier if not x[1].endswith(suffix)), *lines]
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder for the results")
    parser.add_argument("--untimed", action="store_true", help="leave out the host's time, as CI does")
    parser.add_argument("--jobs", type=int, default=min(4, os.cpu_count() or 1), help="processes that compile")
    options = parser.parse_args()
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ |= {"OMP_NUM_THREADS": "1", "TRITON_DEFAULT_FP_FUSION": "1"}
    import triton

    print(f"triton {triton.__version__}")
    rows = []
    for row in measure_all(options.jobs, not options.untimed):
        rows.append(row)
        ratio = f"{row.ours / row.yardstick:5.2f}x" if row.yardstick else ""
        verdict = "" if row.holds else "MISSED"
        print(f"{row.measure:<16}{row.case:<66}{row.ours:7.1f}{row.yardstick:7.1f} {ratio} {verdict}", flush=True)
    write(options.out / "gpu-static.csv", rows, f" on triton {triton.__version__}")
    # A time depends on the machine, so only the counts decide.
    return 0 if all(row.holds or row.measure in _HOST_LIMITS for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
