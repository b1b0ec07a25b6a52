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
from attnkern._fitting import Team, join
from attnkern._studies.ranks import rank_and_world, rank_device
from attnkern._studies.runs import SUMMARY, Json, taking_turns, write_text
from attnkern.report import _student as report
from attnkern.report._pages import REPORT
from attnkern.student._sharing import entering
from attnkern.student._standing import FAILURE, SweepResult, finished, is_intact, record, record_failure
from attnkern.student._study import Cell, Study, Task, read_study
from attnkern.student._task import OpenTask, claiming, mark


@torch.inference_mode(False)
def sweep(
    study: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    only: str | Sequence[str] = "*",
    device: str | torch.device | None = None,
    precision: str = "auto",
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
        raise InputError(f"--only matches no cell of this study. Its cells have names such as {example}.")
    if overwrite and sum(map(len, chosen.values())) < len(plan.tasks) * len(plan.cells):
        raise InputError("--overwrite discards every student. To train only some again, delete their folders.")
    rank, world = rank_and_world()
    if overwrite and world > 1:
        raise InputError("with --overwrite, one rank would discard another's work. Delete the students' folders first.")
    device = rank_device(device)

    with _alone(), contextlib.ExitStack() as stack:
        worker = _Worker(plan, folder, join(device, precision), progress and rank == 0)
        admit_others = stack.enter_context(entering(folder, overwrite))
        mark(folder, plan.settings, inputs={}, outputs=[SUMMARY, REPORT, report.RESULTS], overwrite=overwrite)
        errors = []
        for task in (task for task in plan.tasks if task.name in chosen):
            try:
                opened = OpenTask(plan, task, folder / task.name, worker.team.device, overwrite, worker.progress)
            except InputError as error:
                errors.append(error)
                summary = record_failure(folder, plan, task, str(error))
            else:
                if task is plan.tasks[-1]:
                    admit_others()
                summary = worker.work(opened, chosen[task.name])
            with taking_turns(folder):
                report.write(folder)
    if errors:
        raise InputError(" ".join(map(str, errors)))
    return SweepResult(folder, summary)


@dataclass(frozen=True)
class _Worker:
    study: Study
    folder: Path
    team: Team
    progress: bool

    def work(self, task: OpenTask, cells: Sequence[Cell]) -> Json:
        """First what no other process is busy with. Then wait for the rest, since that process may be killed."""
        busy = []
        for cell in cells:
            try:
                self._train(task, cell, wait=False)
            except filelock.Timeout:
                busy.append(cell)
        for cell in busy:
            self._train(task, cell, wait=True)
        return record(self.folder, self.study, task, entropies=True)

    def _train(self, task: OpenTask, cell: Cell, wait: bool) -> None:
        folder = task.student(cell)
        with claiming(folder, wait):
            if finished(task, cell) and is_intact(folder):
                return
            (folder / FAILURE).unlink(missing_ok=True)
            self._say(f"{task.task.name}/{cell.name}")
            try:
                task.job(cell, wait).run(folder, self.team, progress=self.progress)
            except filelock.Timeout:
                raise
            except Exception as error:
                if is_disk_full(error):  # every other cell would fail too
                    raise
                message = _explain(error)
                write_text(folder / FAILURE, f"{' '.join(message.split())}\n\n{traceback.format_exc()}")
                self._say(f"It failed, and the sweep goes on: {message}")
        record(self.folder, self.study, task)

    def _say(self, text: str) -> None:
        if self.progress:
            tqdm.write(text, sys.stderr)


def _explain(error: Exception) -> str:
    if is_out_of_memory(error):
        return "out of memory. Lower batch_size in [attribution] or in [training]."
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def _choose(task: Task, cells: Sequence[Cell], only: str | Sequence[str]) -> list[Cell]:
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
