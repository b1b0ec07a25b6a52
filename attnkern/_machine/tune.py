"""`attnkern tune`: time a few tile shapes, and `cuda` against `triton`, on this card, and keep the winners.

Nothing wins before it has met the accuracy rule.
"""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from attnkern._core.errors import InputError, first_line
from attnkern._machine.trials import DTYPES, Trial, in_parallel
from attnkern._runs.runs import write_text
from attnkern.backends import plan, select
from attnkern.backends import tuned as _tuned
from attnkern.backends.tuned import Size

# A challenger wins if it takes at most this share of the time, so that noise does not make a winner.
TILE_MARGIN, CUDA_MARGIN = 0.97, 0.9
_HEADS, _CHECKED_LENGTH = 8, 456  # several tiles, and part of one
_ROUNDS, _SHORTEST_SAMPLE = 5, 0.005

# Rows, keys, sentences and limit. Each is large enough for its time to be the kernel's and not Python's.
SHAPES = {
    "decoding": [(1, 4096, 32, "padded")],
    "short": [(96, 96, 256, "padded"), (90, 91, 256, "padded")],
    "long": [(2048, 2048, 4, ""), (2048, 2048, 4, "causal")],
}
CUDA_SIZES = [Size(*sizes) for sizes in itertools.product((8, 64, 512), (1, 4), (32, 128, 1024))]


class Entry(NamedTuple):
    """One kernel of one class of call, with tiles to try."""

    trial: Trial
    kernel: str
    key: str
    tiles: Any  # the triton backend's record of sizes, warps and stages


def tune(
    dtypes: Sequence[str],
    widths: Sequence[int],
    modes: Sequence[str],
    lengths: Sequence[str],
    groups: Sequence[int],
    device: torch.device,
) -> bool:
    """Print what wins, and store it after each class of call. False if an untuned backend was itself wrong."""
    about = _tuned.machine(device)
    if about is None:
        raise InputError("there is no NVIDIA card to tune for. The CPU kernel needs no tuning.")
    if reason := select.refusal("triton", device, torch.float16):
        raise InputError(f"the triton backend is not usable: {reason}.")
    tuned, path = _tuned.load(device), _tuned.path(about)

    def save() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, _tuned.dumps(tuned, about))
        plan.forget()

    save()  # so that a folder that cannot be written shows before the work
    print(f"{about['card']}. Results go to {path}", flush=True)
    no_cuda = select.refusal("cuda", device, torch.float16)
    healthy, done = True, set[str]()
    with in_parallel(device) as mapper:
        for dtype, width, group, mode in itertools.product(dtypes, widths, groups, modes):
            base = Trial(mode, dtype, width, 1, 1, heads=group * max(1, _HEADS // group), group=group)
            for rows, keys, batch, limit in (shape for length in lengths for shape in SHAPES[length]):
                trial = base._replace(rows=rows, keys=keys, batch=batch, limit=limit)
                healthy &= _tune_tiles(trial, device, done, mapper)
                save()
            if "decoding" in lengths and mode == "plain" and no_cuda is None:
                healthy &= _tune_backend(base, device)
                save()
    if no_cuda is not None:
        print(f"The cuda backend was left out: {no_cuda}")
    print("Done." if healthy else "There are problems: see the lines marked PROBLEM.")
    return healthy


def _entries(trial: Trial, device: torch.device) -> Iterator[list[Entry]]:
    """For each kernel, the table's tiles and then their neighbours."""
    triton: Any = select.load("triton")
    inputs = trial._replace(batch=2).inputs(device)
    call = trial._replace(batch=2).call(inputs)
    for kernel in ("forward",) if trial.rows == 1 else ("forward", "queries", "keys"):
        key, choices = triton.tiles_to_try(call, kernel, None if kernel == "forward" else inputs["grad"])
        yield [Entry(trial, kernel, key, tiles) for tiles in choices]


def _tune_tiles(
    trial: Trial, device: torch.device, done: set[str], mapper: Callable[..., Iterator[str | None]]
) -> bool:
    contests = [entries for entries in _entries(trial, device) if entries[0].key not in done]
    everyone = list(itertools.chain(*contests))
    faults = dict(zip(everyone, mapper(functools.partial(_fault, device=device), everyone), strict=True))
    healthy, inputs = True, trial.inputs(device)
    for default, *others in contests:
        done.add(default.key)
        _tuned.load(device).tiles.pop(default.key, None)
        heading = f"{_describe(trial)}, {trial.rows}x{trial.keys} {trial.limit}".rstrip() + f", {default.kernel}:"
        if faults[default]:
            print(heading, f"PROBLEM: the untuned kernel {faults[default]}", flush=True)
            healthy = False
            continue
        seconds = {}
        for entry in (default, *(x for x in others if not faults[x])):
            with _trying(entry, device):
                seconds[entry] = time_of(trial.runner(inputs, "triton", entry.kernel != "forward"), device)
        best = min(seconds, key=seconds.__getitem__)
        verdict = "the table's tiles stay"
        if seconds[best] <= TILE_MARGIN * seconds[default]:
            _tuned.load(device).tiles[best.key] = tuple(best.tiles)
            verdict = f"{best.tiles.block_m}x{best.tiles.block_n}, {best.tiles.warps} warps, {best.tiles.stages} stages"
            verdict += f" take {seconds[best] / seconds[default]:.0%} of the time"
        refused = sum(bool(faults[x]) for x in others)
        print(heading, verdict + f" ({refused} of {len(others)} others failed their check)" * (refused > 0), flush=True)
    return healthy


@contextlib.contextmanager
def _trying(entry: Entry, device: torch.device) -> Iterator[None]:
    table = _tuned.load(device).tiles
    before = dict(table)
    table[entry.key] = tuple(entry.tiles)
    plan.forget()
    try:
        yield
    finally:
        table.clear()
        table.update(before)
        plan.forget()


def _fault(entry: Entry, device: torch.device) -> str | None:
    """On a smaller call of the same class, since the reference stores the scores. One query is also tried on all its
    keys, which are then split."""
    whole = entry.trial._replace(batch=2)
    trials = [whole._replace(rows=min(whole.rows, _CHECKED_LENGTH), keys=min(whole.keys, _CHECKED_LENGTH))]
    with _trying(entry, device):
        faults = (
            _checked(x, "triton", device, entry.kernel != "forward") for x in trials + [whole] * (whole.rows == 1)
        )
        return next(filter(None, faults), None)


def _checked(trial: Trial, backend: str, device: torch.device, backward: bool) -> str | None:
    try:
        return trial.fault(backend, device, backward)
    except Exception as error:  # such as tiles that do not fit this card
        return f"raised {type(error).__name__}: {first_line(error)}"


def _tune_backend(base: Trial, device: torch.device) -> bool:
    """Finds the sizes of few-query calls at which `cuda` wins, Python's time included."""
    key = _tuned.cuda_key(DTYPES[base.dtype], base.width, base.group)
    table, won = _tuned.load(device).cuda, {}
    table.pop(key, None)
    for size in CUDA_SIZES:
        trial = base._replace(batch=max(1, size.batch_heads // base.heads), rows=size.rows, keys=size.keys)
        for backend in ("cuda", "triton"):
            if fault := _checked(trial, backend, device, backward=False):
                print(f"{_describe(base)}, {size.rows}x{size.keys}: PROBLEM: {backend} {fault}", flush=True)
                return False
        inputs = trial.inputs(device)
        cuda, triton = (time_of(trial.runner(inputs, backend, False), device) for backend in ("cuda", "triton"))
        won[size] = cuda <= CUDA_MARGIN * triton
    if boxes := winning_boxes(won):
        table[key] = boxes
    print(f"{_describe(base)}, few queries: cuda wins at {sum(won.values())} of {len(won)} sizes", flush=True)
    return True


def winning_boxes(won: dict[Size, bool]) -> list[Size]:
    """The largest sizes at and below which every measurement was a win."""
    boxes = [box for box in won if all(wins for size, wins in won.items() if size.fits(box))]
    return [box for box in boxes if not any(box != other and box.fits(other) for other in boxes)]


def time_of(run: Callable[[], object], device: torch.device) -> float:
    """The median seconds of a call."""

    def sample(calls: int) -> float:
        torch.get_device_module(device).synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            run()
        torch.get_device_module(device).synchronize(device)
        return (time.perf_counter() - start) / calls

    run()  # which loads the kernels
    calls = max(1, round(_SHORTEST_SAMPLE / sample(1)))
    return statistics.median(sample(calls) for _ in range(_ROUNDS))


def _describe(trial: Trial) -> str:
    return f"{trial.mode}, {trial.dtype}, width {trial.width}" + f", groups of {trial.group}" * (trial.group > 1)
