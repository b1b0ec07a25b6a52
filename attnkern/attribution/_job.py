"""Working through a corpus, shard by shard, alone or as one of torchrun's ranks.

Shard i holds the same lines whatever the number of ranks, and is computed from those lines alone. So the ranks need
only a folder in common, and a run can be resumed with another number of them.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from attnkern._core.errors import InputError
from attnkern._decoding.teacher import Teacher
from attnkern._decoding.tokens import Pair
from attnkern._decoding.transfer import Readback
from attnkern._runs import shards
from attnkern._runs.ranks import Worker, joining
from attnkern._runs.runs import MANIFEST, SKIPPED, SUMMARY, Json, open_run, write_bytes
from attnkern._runs.vocabulary import VOCABULARY, save_vocabulary
from attnkern.attribution._guards import reduce_all
from attnkern.attribution._methods import AttributionEngine, MethodScores
from attnkern.attribution._packing import pack
from attnkern.attribution._result import AttributionResult, finish
from attnkern.corpus.pairs import Filters, Pairs, TextPair
from attnkern.report import for_store


@dataclass(frozen=True)
class AttributionJob:
    teacher: Teacher
    engine: AttributionEngine
    filters: Filters
    settings: Json
    retarget: Callable[[Sequence[Pair]], list[Pair]] = list  # gives the pairs the targets to explain

    def run(self, corpus: Pairs, folder: Path, inputs: Json, overwrite: bool, progress: bool) -> AttributionResult:
        extra = self.teacher.extra_settings(corpus)
        with joining(folder, overwrite) as worker:
            with worker.turn():
                outputs = [SUMMARY, SKIPPED, VOCABULARY, *sorted(path.name for path in folder.glob(shards.PATTERN))]
                if (folder / MANIFEST).exists():  # a report must not outlive the maps that `overwrite` discards
                    outputs += for_store.OUTPUTS
                with open_run(
                    folder, "attribute", self.settings, inputs=inputs, logs=[], outputs=outputs,
                    extra_settings=extra, overwrite=overwrite,
                ) as run:  # fmt: skip
                    if not (folder / SUMMARY).exists():
                        run.save()
                    manifest = run.manifest
                    save_vocabulary(folder, self.teacher.tokenizer)
            worker.admit_others()
            self._work(corpus, worker, progress)
            with worker.turn():
                result = finish(folder, manifest)
        if result.summary is not None and not result.summary["pairs"]:
            raise InputError(f"no pair was left to attribute. {str(result).splitlines()[1]}")
        return result

    def _work(self, corpus: Pairs, worker: Worker, progress: bool) -> None:
        folder, rank, world_size = worker.folder, worker.rank, worker.world_size
        size, methods = self.settings["shard_size"], len(self.settings["methods"])
        assigned = worker.share(range(shards.shard_count(self.settings)))
        lines = {index: min(size, self.settings["lines"] - index * size) for index in assigned}
        wanted = {index for index in assigned if not shards.is_whole(folder, self.settings, index)}
        done = sum(lines[index] for index in assigned if index not in wanted)
        label = ("Resuming" if done else "Attributing") + (f" on rank 0 of {world_size}" if world_size > 1 else "")
        with tqdm(
            desc=label, total=methods * sum(lines.values()), initial=methods * done, unit="map", smoothing=0,
            disable=not progress or rank > 0,
        ) as bar:  # fmt: skip
            texts = iter(corpus)
            for index in range(max(wanted, default=-1) + 1):
                window = list(itertools.islice(texts, size))
                if index in wanted:
                    write_bytes(shards.shard_path(folder, index), self._shard(index, window, bar.update))

    def _shard(self, index: int, texts: Sequence[TextPair], advance: Callable[[int], object]) -> bytes:
        tokenised = {text.number: self.teacher.tokenise(text, self.filters) for text in texts}
        skipped = [(line, reason) for line, reason in tokenised.items() if isinstance(reason, str)]
        pairs = self.retarget([pair for pair in tokenised.values() if isinstance(pair, Pair)])
        advance(len(skipped) * len(self.settings["methods"]))

        def counted() -> Iterator[MethodScores]:
            for scores in self.engine.scores(pairs):
                yield scores
                advance(1)

        readback = Readback()
        if pairs:
            self.engine.check(pairs[0], readback)
        maps = reduce_all(counted(), self.settings["reduce"], readback)
        notes = {"skipped": skipped, "environment": self.engine.environment}
        return pack(self.settings, index, pairs, maps, notes)
