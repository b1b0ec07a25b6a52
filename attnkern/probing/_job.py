"""Working through a corpus, a window of lines at a time, alone or as one of torchrun's ranks.

The ranks take the windows in turn. A window's records depend on its lines alone, and enter the logs in order: those
that are ready early wait in a part file. So the logs are the same whatever the number of ranks.
"""

import contextlib
import itertools
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from attnkern._core.errors import InputError
from attnkern._runs.checksums import digest
from attnkern._runs.ranks import Worker, joining
from attnkern._runs.runs import FORMAT_VERSION, SKIPPED, Json, Run, open_run, write_text
from attnkern.corpus.pairs import Pairs
from attnkern.probing._prober import Prober
from attnkern.probing._result import OUTPUTS, TOKENS, ProbeResult, finish
from attnkern.report.for_probe import check_lines

_WINDOW = 8  # batches. Lines are sorted by length, and saved, a window at a time.
_PARTS = "part-*.json"


@dataclass(frozen=True)
class ProbeJob:
    corpus: Pairs
    prober: Prober
    folder: Path
    settings: Json
    extra_settings: Json
    inputs: Json
    batch_size: int

    def run(self, overwrite: bool, progress: bool) -> ProbeResult:
        with joining(self.folder, overwrite) as worker:
            with self._opened(worker, overwrite) as run:
                self._check_logs(run)
                done = self._take_in_parts(run)
            worker.admit_others()
            self._work(worker, done, progress and worker.rank == 0)
            with self._opened(worker) as run:
                if self._take_in_parts(run) < self.corpus.source.lines:
                    if worker.world_size == 1:
                        raise InputError(f"{self.folder} lost results during this run. Run the same command again.")
                    return ProbeResult(self.folder, {})
                result = finish(self.folder)
                for path in self.folder.glob(_PARTS):  # from an attempt with another batch size
                    path.unlink()
        if result.summary["sentences"]["probed"] == 0:
            limit, cap = self.settings["max_source_tokens"], self.settings["decoding"]["max_new_tokens"]
            also = f", with a reference of 1 to {cap}" if "reference" in self.settings else ""
            raise InputError(
                f"no sentence fits in {limit} tokens{also}, so none was probed. Put one sentence on each line."
            )
        return result

    @contextlib.contextmanager
    def _opened(self, worker: Worker, overwrite: bool = False) -> Iterator[Run]:
        with worker.turn():
            outputs = [*OUTPUTS, *(path.name for path in self.folder.glob(_PARTS))]
            with open_run(
                self.folder, "probe", self.settings, inputs=self.inputs, logs=[TOKENS, SKIPPED], outputs=outputs,
                extra_settings=self.extra_settings, overwrite=overwrite,
            ) as run:  # fmt: skip
                yield run

    def _check_logs(self, run: Run) -> None:
        """Before anything is added to them. Complete ones are checked when they are counted."""
        if run.progress.get("lines", 0) < self.corpus.source.lines:
            check_lines(self.folder, run.manifest, run.manifest["logs"])  # which needs no checksum
            for name in (TOKENS, SKIPPED):
                run.check_log(name)

    def _work(self, worker: Worker, done: int, progress: bool) -> None:
        """Ranks may start from different values of `done`, but those are whole windows apart."""
        total, size = self.corpus.source.lines, _WINDOW * self.batch_size
        if done == total:
            if progress:
                print(f"{self.folder} already holds this run. Overwrite it to compute it again.", file=sys.stderr)
            return
        if progress and done:
            print(f"Resuming {self.folder} after line {done:,}.", file=sys.stderr)
        starts = range(done, total, size)
        share = worker.share(range(done % size, total, size))
        assigned = {start for start in share if start >= done and not self._read_part(start)}
        label = f"Probing on the {self.prober.environment['backend']} backend"
        label += f", rank 0 of {worker.world_size}" if worker.world_size > 1 else ""
        before = done if worker.world_size == 1 else 0
        lines = before + sum(min(size, total - start) for start in assigned)
        texts = itertools.islice(self.corpus, done, None)
        # Lines finish a batch at a time, so only the overall mean rate says anything.
        with tqdm(desc=label, total=lines, initial=before, unit="line", smoothing=0, disable=not progress) as bar:
            for start in starts:
                window = list(itertools.islice(texts, size))
                if start in assigned:
                    probed, skipped = self.prober.run(window, self.batch_size, bar.update)
                    part = {TOKENS: probed, SKIPPED: skipped, "environment": self.prober.environment}
                    self._hand_in(worker, start, part)

    def _hand_in(self, worker: Worker, start: int, part: Json) -> None:
        with self._opened(worker) as run:
            done = run.progress.get("lines", 0)
            if start == done:
                self._commit(run, start, part)
                self._take_in_parts(run)
            elif start > done:
                write_text(
                    self._part_path(start),
                    json.dumps({"format_version": FORMAT_VERSION, **part, "digest": digest(part)}),
                )

    def _take_in_parts(self, run: Run) -> int:
        """Move the parts that come next into the logs. Returns how many lines those then hold."""
        while part := self._read_part(done := run.progress.get("lines", 0)):
            self._commit(run, done, part)
            self._part_path(done).unlink()
        return done

    def _commit(self, run: Run, start: int, part: Json) -> None:
        progress = {"lines": self._end(start), "total": self.corpus.source.lines}
        run.commit({name: part[name] for name in (TOKENS, SKIPPED)}, progress, part["environment"])

    def _end(self, start: int) -> int:
        return min(start + _WINDOW * self.batch_size, self.corpus.source.lines)

    def _part_path(self, start: int) -> Path:
        return self.folder / _PARTS.replace("*", f"{start + 1}-{self._end(start)}")

    def _read_part(self, start: int) -> Json | None:
        """None if it has still to be computed."""
        try:
            stored = json.loads(self._part_path(start).read_bytes())
            part = {name: stored[name] for name in (TOKENS, SKIPPED, "environment")}
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return None
        return part if stored.get("digest") in (None, digest(part)) else None
