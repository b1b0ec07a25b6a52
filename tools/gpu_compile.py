"""Compile the Triton kernels for sm_80, sm_86 and sm_90 through their real launchers, and check what they use.

It needs no card. Run it as `python -m tools.gpu_compile`.
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING, Any

from tools.gpu_compile_jobs import Job, call, covering, sample

if TYPE_CHECKING:
    from tools.offline_triton import Resources

_COLUMNS = "    {:<22}{:>10}{:>10}{:>8}{:>8}{:>7}{:>6}  {}"


def faults(job: Job, name: str, used: "Resources", spec: Any, limit: int) -> list[str]:
    found = []
    if used.shared > limit:
        found.append(f"needs {used.shared} bytes of shared memory, and sm_{job.card} has {limit}")
    found += used.hazards
    if used.products and not used.hgmma + used.hmma:
        found.append("uses no tensor cores")
    if job.dtype in ("fp16", "bf16") and job.width in (64, 128):
        if used.spills:
            found.append("spills registers")
        if used.products and name != "rank_kernel" and _should_pipeline(job, spec) and not used.async_loads:
            found.append("waits for each load")
        if used.hmma and job.card == 90 and job.rows > 128 and not used.hgmma and not job.permutes_by_row:
            found.append("uses no HGMMA")
    return found


def _should_pipeline(job: Job, spec: Any) -> bool:
    holds_rows = spec.key_chunk.value >= job.width
    return spec.stages.value > 1 and spec.softmax.value and holds_rows and not job.odd and not job.far


def inspect(job: Job) -> tuple[list[str], int]:
    """The lines to print, and the number of faults."""
    # Imported here, after `main` has unset TRITON_INTERPRET.
    from attnkern.backends._triton.tiling import SHARED_MEMORY
    from tools import offline_triton

    lines, failures = [], 0
    with offline_triton.pretend_card(job.card) as launches:
        try:
            call(job)
        except Exception as error:  # one call that does not compile must not hide the others
            lines, failures = [f"    FAILED to compile: {_root_cause(error)}"], 1
    for launch in {launch.kernel.hash: launch for launch in launches}.values():
        used = offline_triton.resources(launch.kernel)
        found = faults(job, launch.name, used, launch.spec, SHARED_MEMORY[job.card])
        failures += len(found)
        tile = "" if launch.spec is None else f"{launch.spec.block_m.value}x{launch.spec.block_n.value}"
        verdict = "FAILED: " + "; ".join(found) if found else ""
        numbers = (used.registers, used.spills, used.shared, used.hgmma, used.hmma)
        lines.append(_COLUMNS.format(launch.name, tile, *numbers, verdict).rstrip())
    if not launches and not failures:
        lines, failures = ["    FAILED: it launched no kernel"], 1
    return lines, failures


def _root_cause(error: BaseException) -> str:
    """Triton wraps an error once for each function that it passes through."""
    while type(error.__cause__) is type(error) and error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {error}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_compile", description=__doc__)
    parser.add_argument("--sample", action="store_true", help="compile the few calls that CI does")
    parser.add_argument("--match", default="", metavar="TEXT", help="only the calls whose heading holds this")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes (default: all cores)")
    options = parser.parse_args()
    jobs = [job for job in (sample() if options.sample else covering()) if options.match in str(job)]
    if not jobs:
        parser.error(f"no call matches {options.match!r}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")

    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["OMP_NUM_THREADS"] = "1"
    import triton

    print(f"triton {triton.__version__}")
    print(_COLUMNS.format("kernel", "tile", "registers", "spills", "shared", "HGMMA", "HMMA", "").rstrip())
    failed = []
    with ProcessPoolExecutor(min(options.jobs, len(jobs)), multiprocessing.get_context("spawn")) as pool:
        for job, (lines, failures) in zip(jobs, pool.map(inspect, jobs), strict=True):
            print(job, *lines, sep="\n", flush=True)
            if failures:
                failed.append(job)
    print(f"{len(jobs) - len(failed)} of {len(jobs)} calls passed", *(f"FAILED {job}" for job in failed), sep="\n")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
