"""Time attnkern against its peers, and write NAME-DEVICE.csv, NAME-DEVICE-machine.csv and a plot."""

import argparse
import multiprocessing
import platform
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from attnkern.backends.select import load, resolve
from bench import _measure
from bench._checks import checked_runs, fill_caches
from bench._contenders import MODES, Run
from bench._work import WORK

HEADLINE = ("multiply", "zero_out_max", "seven")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench/results"), metavar="DIR")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--work", nargs="+", choices=[work.name for work in WORK], help="default: all")
    parser.add_argument("--modes", nargs="+", choices=MODES, help="default: all")
    parser.add_argument(
        "--compile", nargs="*", choices=MODES, metavar="MODE", dest="compiled",
        help=f"the modes that also get compiled peers, on all heads; default: {' '.join(HEADLINE)}",
    )  # fmt: skip
    parser.add_argument("--threads", nargs="+", type=int, help="on a CPU; default: one, and all")
    parser.add_argument("--seconds", type=float, default=8, help="spent on each group, after five rounds")
    parser.add_argument("--keep-memory", action="store_true", help="stop glibc from returning freed memory")
    parser.add_argument("--all-heads", action="store_true", help="leave out the runs on half the heads")
    parser.add_argument("--name", default="attention", help="of the result file, before the device")
    parser.add_argument("--quick", action="store_true", help="multiply and zero_out_max alone, on a few shapes")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile everything before it is timed")
    options = parser.parse_args()
    on_gpu = options.device.type == "cuda"
    options.dtype = torch.bfloat16 if on_gpu else torch.float32
    options.threads = options.threads or sorted({torch.get_num_threads(), *([] if on_gpu else [1])})
    if options.quick:
        options.work = options.work or (["32", "128", "4096", "decode"] if on_gpu else ["32", "decode"])
        options.modes = options.modes or HEADLINE[:2]
        options.compiled, options.seconds, options.all_heads = options.compiled or [], 0.3, True
    options.modes = [mode for mode in MODES if mode == "plain" or mode in (options.modes or MODES)]
    options.compiled = HEADLINE if options.compiled is None else options.compiled
    return options


def time_group(
    runs: dict[tuple[str, bool, str], Run], options: argparse.Namespace, **labels: object
) -> list[dict[str, object]]:
    peaks = {}
    for name, run in runs.items():
        run()  # a compiled peer is traced again when the number of threads changes
        peaks[name] = _measure.peak_mib(run, options.device)
    times = _measure.race(runs, options.device, options.seconds)
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    return [
        {
            **labels,
            "mode": mode,
            "heads": "half" if half else "all",
            "contender": contender,
            **_measure.summary(samples),
            "time_over_attnkern": f"{medians[mode, half, contender] / medians[mode, half, 'attnkern']:.2f}",
            "peak_mib": peaks[mode, half, contender],
        }
        for (mode, half, contender), samples in times.items()
    ]


def describe_machine(options: argparse.Namespace) -> list[dict[str, object]]:
    backend = resolve("auto", options.device, options.dtype)
    rows: list[dict[str, object]] = []
    for threads in options.threads:
        torch.set_num_threads(threads)
        rows.append({
            "hardware": _measure.hardware(options.device), "threads": threads, "dtype": options.dtype,
            "backend": f"cpu ({load('cpu').instruction_set()})" if backend == "cpu" else backend,
            **_measure.limits(options.device, options.dtype), "python": platform.python_version(),
            **{package: _measure.version(package) for package in ("torch", "triton")},
        })  # fmt: skip
    return rows


def main() -> None:
    options = parse()
    label = options.device.type + "-kept-memory" * options.keep_memory
    if options.keep_memory:
        _measure.keep_freed_memory()
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000
    _measure.write_csv(options.out / f"{options.name}-{label}-machine.csv", describe_machine(options))

    table = options.out / f"{options.name}-{label}.csv"
    rows: list[dict[str, object]] = []
    usual = [work.name for work in WORK if options.device.type == "cuda" or not work.gpu_only]
    works = [work for work in WORK if work.name in (options.work or usual)]
    groups = [(work, backward) for work in works for backward in (False, True) if work.trains or not backward]
    if options.jobs > 1:
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            for future in [pool.submit(fill_caches, *group, options) for group in groups]:
                future.result()
    for work, backward in groups:
        torch.compiler.reset()
        runs = checked_runs(work, backward, options)
        passes = "forward+backward" if backward else "forward"
        for threads in options.threads:
            torch.set_num_threads(threads)
            rows += time_group(runs, options, work=work.name, passes=passes, threads=threads)
            _measure.write_csv(table, rows)  # so that a run that is cut short keeps what it has
            print(f"{work.name}, {passes}, {threads} threads: {len(runs)} contenders checked and timed", flush=True)

    from bench import report

    report.show(table)


if __name__ == "__main__":
    main()
