"""Everything that needs a card, in one command: build, test, time. It works offline, with what is installed.

    python -m tools.gpu_check --out DIR
    python -m tools.gpu_check --out DIR --rehearse    # the same steps on the CPU, at toy size

Each step is a process with a share of the time, so neither a crash nor a hang hides the steps after it. check.log and
summary.json are written as it goes.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
FORMAT = 1
GRACE = 5  # seconds between asking a late step to stop and killing it; pytest reports its failures in them


class Step(NamedTuple):
    name: str
    share: float  # of the time; what a step leaves unused goes to those after it
    arguments: Sequence[str]  # to Python


def plan(out: Path, jobs: int, scratch: Path | None = None) -> list[Step]:
    """A rehearsal gives `scratch`, and builds there so as to leave the extensions in the checkout alone."""

    def choose(real: list[str], rehearsed: list[str]) -> list[str]:
        return real if scratch is None else rehearsed

    pytest = [
        *("-m", "pytest", "-v", "-rfEs", "--tb=short", "--show-capture=no", "--continue-on-collection-errors"),
        *("-p", "tests.gpu.restart", f"--numprocesses={jobs}", "--max-worker-restart=200", "--dist=worksteal"),
    ]
    marked = choose(["tests", "-m", "gpu and not pretrained"], ["tests/gpu", "-m", "not gpu"])
    # Left out because they spend their time in compilers, and a card adds nothing to them.
    builds = [f"--ignore=tests/backends/{name}" for name in ("cuda_kernel", "test_cpu_sanitized.py")]
    unmarked = ["tests/backends", *builds, "-m", "not gpu", *choose([], ["-k", "worked_example"])]
    where = choose(["--inplace"], [f"--build-lib={scratch}/lib", f"--build-temp={scratch}/temp"])
    results = ["--out", str(out)]
    bench = [*results, "--device", *choose(["cuda"], ["cpu"])]
    toy_probe = ["--sentences=2", "--layers=last", "--repeats=1"]
    edits = ["-m", "bench.edits", *bench, "--memory", *choose([], ["512", "--length=300"])]
    toy_tuning = ["--width=64", "--mode=multiply-scores", "--length", "decoding", "short"]
    return [
        Step("build", 80, ["setup.py", "build_ext", *where]),
        Step("gpu-tests", 160, [*pytest, *marked]),
        Step("doctor", 50, ["-m", "attnkern", "doctor"]),
        Step("backend-tests", 60, [*pytest, *unmarked]),
        Step("bench-peers", 150, ["-m", "bench.gpu_peers", *bench, f"--jobs={min(jobs, 12)}"]),
        Step("bench", 55, ["-m", "bench", "--quick", *bench, f"--jobs={min(jobs, 8)}"]),
        Step("bench-edits", 60, edits),
        Step("bench-probe", 35, ["-m", "bench.probe", "--random", *bench, *choose([], toy_probe)]),
        Step("tune", 55, choose(["-m", "attnkern", "tune", *toy_tuning], [*pytest, "tests/machine/test_tune.py"])),
    ]


def environment(rehearse: bool) -> dict[str, str]:
    # One thread a process, because the workers fill the cores.
    settings = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    settings |= {"ATTNKERN_REQUIRE_KERNELS": "1", "ATTNKERN_CUDA": "1"}
    settings |= {"ATTNKERN_REHEARSE": str(int(rehearse)), "TRITON_INTERPRET": str(int(rehearse))}
    return settings | {"CUDA_VISIBLE_DEVICES": ""} if rehearse else settings


def run_step(step: Step, seconds: float, log: Path, settings: Mapping[str, str]) -> str:
    """Returns "passed", "failed" or "out of time". No process that the step started outlives it."""
    with log.open("a") as file:
        print(f"\n===== {step.name}: python {' '.join(step.arguments)}", file=file, flush=True)
        process = subprocess.Popen(
            [sys.executable, *step.arguments],
            cwd=ROOT, env=settings, stdin=subprocess.DEVNULL, stdout=file, stderr=file, process_group=0,
        )  # fmt: skip
    try:
        return "passed" if process.wait(seconds) == 0 else "failed"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(GRACE)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run(
    steps: Sequence[Step], out: Path, seconds: float, settings: Mapping[str, str], about: Mapping[str, Any]
) -> bool:
    log, deadline = out / "check.log", time.monotonic() + seconds
    log.write_text("")
    results: dict[str, dict[str, Any]] = {step.name: {"status": "not run"} for step in steps}

    def record(name: str, **result: Any) -> None:
        results[name] = result
        partial = out / "summary.partial"
        partial.write_text(json.dumps({"format": FORMAT, **about, "steps": results}, indent=2) + "\n")
        partial.replace(out / "summary.json")

    for index, step in enumerate(steps):
        start, logged = time.monotonic(), log.stat().st_size
        reserved = seconds * sum(later.share for later in steps[index + 1 :]) / sum(each.share for each in steps)
        record(step.name, status="cut short")  # stands if this process is killed
        status = run_step(step, max(deadline - start - reserved, 1), log, settings)
        lines = log.read_bytes()[logged:].decode(errors="replace").strip().splitlines()
        record(step.name, status=status, seconds=round(time.monotonic() - start, 1), last_line=lines[-1])
        print(f"{step.name:<14} {status:<12} {time.monotonic() - start:4.0f} s  {lines[-1].strip('= ')}", flush=True)
        if status != "passed":
            print(*(f"    {line[:160]}" for line in lines[-10:-1]), sep="\n", flush=True)
    return all(result["status"] == "passed" for result in results.values())


def describe_machine(settings: Mapping[str, str]) -> dict[str, str]:
    """From another process: this one must not load an extension that it is about to replace."""
    code = "import json, attnkern._machine.doctor as doctor; print(json.dumps(doctor.environment()))"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=settings, stdout=subprocess.PIPE, check=False)
    if done.returncode != 0:
        sys.exit("attnkern could not be imported with this Python")
    return json.loads(done.stdout.splitlines()[-1])


def main(arguments: Sequence[str] | None = None) -> int:
    names = [step.name for step in plan(Path(), 1)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder for the results")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="STEP", help=", ".join(names))
    parser.add_argument("--minutes", type=float, help="the time for all steps (default: 9.5, or 30 in a rehearsal)")
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1), help="processes that compile")
    parser.add_argument("--overwrite", action="store_true", help="replace the results of an earlier run in DIR")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at toy size")
    options = parser.parse_args(arguments)
    out = options.out.resolve()
    settings = environment(options.rehearse) | {"ATTNKERN_CACHE": str(out)}  # the user's own tuning is left out
    if (out / "summary.json").exists() and not options.overwrite:
        parser.error(f"{out} holds an earlier run; name another folder, or pass --overwrite")
    machine = describe_machine(settings)
    if machine["cards"].startswith("none") and not options.rehearse:
        parser.error(f"cards: {machine['cards']}. --rehearse runs the same steps on the CPU")

    out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the running step is stopped too
    with tempfile.TemporaryDirectory() as scratch:
        steps = plan(out, options.jobs, Path(scratch) if options.rehearse else None)
        seconds = 60 * (options.minutes or (30 if options.rehearse else 9.5))
        about = {"rehearsal": options.rehearse, "machine": machine}
        passed = run([step for step in steps if step.name in options.only], out, seconds, settings, about)
    print(f"{'Passed' if passed else 'FAILED'}{' as a rehearsal, with no card' * options.rehearse}. Results: {out}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
