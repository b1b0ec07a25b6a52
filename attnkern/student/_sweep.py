"""`sweep`: every cell of a study's grid, by any number of processes."""

import contextlib
import fnmatch
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock
import torch
from tqdm import tqdm

from attnkern._core.errors import InputError, is_disk_full, is_out_of_memory
from attnkern._fitting import ProcessGroup, choose_trackers, join
from attnkern._runs.ranks import Worker, claiming, joining, rank_device
from attnkern._runs.runs import REPORT, SUMMARY, Json, read_summary, write_text
from attnkern.report import for_sweep as report
from attnkern.student._standing import FAILURE, SweepResult, finished, is_intact, record, record_failure
from attnkern.student._study import GridCell, Study, Task, read_study
from attnkern.student._task import OpenTask, mark


@torch.inference_mode(False)
def sweep(
    study: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    only: str | Sequence[str] = "*",
    device: str | torch.device | None = None,
    precision: str = "auto",
    log_with: str | Sequence[str] | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> SweepResult:
    """Make the maps that a study lacks, train the students that it lacks, and write its report.

    Processes that are given the same `out`, such as torchrun's, share the cells out. A cell that fails is listed in
    the result's `failed`, and is tried again by the next call.

    Args:
        study: a TOML file, or the name of a bundled study: `"sample"` or `"paper"`.
        out: the sweep's folder. By default `runs/` and the study's name.
        only: shell patterns for `TASK/CELL`, such as `"de-en/attention.*"`. Other cells are left as they are.
        device: by default the GPU if there is one, and under torchrun the rank's own.
        precision: as in `train`.
        log_with: as in `train`. Each student is a run of its own.
        overwrite: discard the students that `out` holds. Their maps are kept. It is refused while another process
            of the sweep is running.
        progress: show progress on standard error.

    Raises:
        ValueError: for a study that cannot be read, and, once the others are done, for a task that cannot be opened.
    """
    plan, folder = read_study(Path(study)), Path("runs", Path(study).stem) if out is None else Path(out)
    chosen = {task.name: cells for task in plan.tasks if (cells := _choose(task, plan.cells, only))}
    if not chosen:
        example = f"{plan.tasks[0].name}/{plan.cells[-1].name}"
        raise InputError(f"`only` matches no cell of this study. Its cells have names such as {example}.")
    if overwrite and sum(map(len, chosen.values())) < len(plan.tasks) * len(plan.cells):
        raise InputError("`overwrite` discards every student. To train only some again, delete their folders.")
    device, trackers = rank_device(device), choose_trackers(log_with)
    with _alone():
        group = join(device, precision)

    with joining(folder, overwrite, claims_work=True) as worker, _alone():
        trainer = _CellTrainer(plan, worker, group, progress and worker.rank == 0, trackers)
        mark(folder, plan.settings, inputs={}, outputs=[SUMMARY, REPORT, report.RESULTS], overwrite=overwrite)
        errors = []
        for task in (task for task in plan.tasks if task.name in chosen):
            try:
                opened = OpenTask(plan, task, folder / task.name, trainer.group.device, overwrite, trainer.progress)
            except InputError as error:
                errors.append(error)
                summary = record_failure(folder, plan, task, str(error))
            else:
                if task is plan.tasks[-1]:
                    worker.admit_others()
                summary = trainer.work(opened, chosen[task.name])
            with worker.turn():
                report.write(folder, read_summary(folder) or summary)  # another process may have added to it
    if errors:
        raise InputError(" ".join(map(str, errors)))
    return SweepResult(folder, summary)


@dataclass(frozen=True)
class _CellTrainer:
    study: Study
    worker: Worker
    group: ProcessGroup
    progress: bool
    trackers: Sequence[str]

    def work(self, task: OpenTask, cells: Sequence[GridCell]) -> Json:
        """This rank's share, then any cell that no process is busy with. Then wait for the rest, which may fail."""
        busy, share = [], self.worker.share(cells)
        for cell in (*share, *(cell for cell in cells if cell not in share)):
            try:
                self._train(task, cell, wait=False)
            except filelock.Timeout:
                busy.append(cell)
        for cell in busy:
            self._train(task, cell, wait=True)
        return record(self.worker.folder, self.study, task, last=True)

    def _train(self, task: OpenTask, cell: GridCell, wait: bool) -> None:
        folder = task.student(cell)
        with claiming(folder, wait):
            if finished(task, cell) and is_intact(folder):
                return
            (folder / FAILURE).unlink(missing_ok=True)
            self._say(f"{task.task.name}/{cell.name}")
            try:
                task.job(cell, wait).run(folder, self.group, progress=self.progress, trackers=self.trackers)
            except filelock.Timeout:
                raise
            except Exception as error:
                if is_disk_full(error):  # every other cell would fail too
                    raise
                message = _explain(error)
                write_text(folder / FAILURE, f"{' '.join(message.split())}\n\n{traceback.format_exc()}")
                self._say(f"It failed, and the sweep goes on: {message}")
        record(self.worker.folder, self.study, task)

    def _say(self, text: str) -> None:
        if self.progress:
            tqdm.write(text, sys.stderr)


def _explain(error: Exception) -> str:
    if is_out_of_memory(error):
        return "out of memory. Lower batch_size in [attribution] or in [training]."
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def _choose(task: Task, cells: Sequence[GridCell], only: str | Sequence[str]) -> list[GridCell]:
    patterns = [only] if isinstance(only, str) else only
    return [cell for cell in cells if any(fnmatch.fnmatchcase(f"{task.name}/{cell.name}", x) for x in patterns)]


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """A rank takes whole stores and whole students, so those must not find the others."""
    hidden = os.environ.pop("WORLD_SIZE", None)
    try:
        yield
    finally:
        if hidden is not None:
            os.environ["WORLD_SIZE"] = hidden
