"""One task of a sweep: its teacher, its pairs and its stores, which all its students share."""

import contextlib
import dataclasses
import itertools
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from attnkern._core.errors import InputError
from attnkern._decoding.loading import resolve_model
from attnkern._decoding.teacher import Teacher
from attnkern._runs.map_rows import entropy
from attnkern._runs.methods import BASELINE, CONTROLS, DRAWN, FORWARD_ONLY, GENERATED, ONE_PASS
from attnkern._runs.ranks import claiming
from attnkern._runs.runs import MANIFEST, SUMMARY, Json, open_run, read_summary, taking_turns
from attnkern.attribution import Maps, attribute, open_maps
from attnkern.corpus.pairs import Filters, open_pairs
from attnkern.student._job import StudentJob
from attnkern.student._maps import Guided
from attnkern.student._splits import read_split, tokens_digest
from attnkern.student._study import SPLITS, GridCell, Study, Task, Text
from attnkern.student._testing import Test

_ENTROPY_PAIRS = 2000
_GENERATED_BY = "attention"  # the method of the `generated` control's maps


def mark(folder: Path, settings: Json, **options: Any) -> None:
    """Record that `folder` is a sweep's, or check that it is this one's. Other processes may be doing the same."""
    with taking_turns(folder), open_run(folder, "sweep", settings, logs=[], **options):
        pass


class OpenTask:
    def __init__(
        self, study: Study, task: Task, folder: Path, device: torch.device, overwrite: bool, progress: bool
    ) -> None:
        self.study, self.task, self.folder, self._progress = study, task, folder, progress
        _, model, tokenizer = resolve_model(task.teacher, None, device, None)
        self._languages: Json = {
            "prefix": task.prefix,
            "source_lang": task.source_lang,
            "target_lang": task.target_lang,
        }
        self._teacher = Teacher(model, tokenizer, **self._languages, truncate=study.attribution.get("truncate", False))
        self._tokenizer = tokenizer
        self._texts, self.splits = {}, {}
        for split, text in task.texts.items():
            names, self._texts[split] = self._read(text)
            with open_pairs(*self._texts[split]) as corpus:
                found = read_split(corpus, self._teacher, self._filters(split))
            self.splits[split] = dataclasses.replace(found, names=names)
        self._stores: dict[Path, Exception | None] = {}  # those that were tried, and how that failed
        self._guard(overwrite)

    def student(self, cell: GridCell) -> Path:
        return self.folder / "students" / cell.name

    @property
    def test(self) -> Test:
        """As the baseline takes it."""
        return Test(Guided(self.splits["test"], BASELINE, None), self.study.beams)

    def job(self, cell: GridCell, wait: bool) -> StudentJob:
        """Makes the maps that are missing."""
        method, study = cell.guidance.method, self.study
        train, valid, test = (
            Guided.match(self.splits[split], method, self._store(split, method, wait), self._teacher.settings)
            for split in SPLITS
        )
        scored = dataclasses.replace(self.test, pairs=test)
        return StudentJob(
            self.task.teacher, self._teacher, train, valid, scored, cell.guidance, study.shape, study.recipe, cell.seed
        )

    def entropies(self) -> dict[str, list[float]]:
        """For each method whose training maps are made, on the same pairs."""
        found = {}
        for method in self._methods:
            if not (self._store_folder("train", method) / SUMMARY).exists():
                continue
            with contextlib.suppress(InputError):  # a store that is not this study's
                maps = itertools.islice(self._store("train", method, wait=True) or (), _ENTROPY_PAIRS)
                found[method] = {entry.line: bits for entry in maps if (bits := entropy(entry.map)) is not None}
        lines = sorted(set.intersection(*map(set, found.values()))) if found else []
        return {method: [round(bits[line], 5) for line in lines] for method, bits in found.items() if lines}

    def flagged(self, method: str) -> Json:
        """The `rows` of a method's maps in all splits, and under `flags` how many of them each guard doubts."""
        rows, flags = 0, Counter[str]()
        for split in SPLITS:
            with contextlib.suppress(InputError):  # a damaged store fails the cells that still need it
                if summary := read_summary(self._store_folder(split, method)):
                    rows += summary["rows"]
                    counts = summary["flagged"][_GENERATED_BY if method == GENERATED else method]
                    flags.update({name: count["rows"] for name, count in counts.items()})
        return {"rows": rows, "flags": dict(+flags)}

    @property
    def _methods(self) -> list[str]:
        """Those that explain the references."""
        named = dict.fromkeys(cell.guidance.method for cell in self.study.cells)
        return [method for method in named if method not in (BASELINE, *CONTROLS)]

    def _filters(self, split: str) -> Filters:
        return Filters() if split == "test" else self.study.filters

    def _read(self, text: Text) -> tuple[Json, tuple[list[str], list[str]]]:
        languages = self.task.source_lang, self.task.target_lang
        with open_pairs(text.source, text.target, languages=languages, need_target=True) as corpus:
            assert corpus.target is not None
            if corpus.source.lines < (needed := text.skip + (text.take or 1)):
                raise InputError(
                    f"{corpus.source.name} has {corpus.source.lines:,} lines, and the study needs {needed:,}."
                )
            pairs = list(itertools.islice(corpus, text.skip, text.take and text.skip + text.take))
            names = {"source": corpus.source.name, "target": corpus.target.name}
        return names, ([pair.source for pair in pairs], [pair.target or "" for pair in pairs])

    def _guard(self, overwrite: bool) -> None:
        """The grid may grow, but students that were trained in another way must not meet in one table."""
        texts = {split: found.identity for split, found in self.splits.items()}
        settings = {**self._teacher.settings, **texts, **self.study.settings}
        inputs = {"teacher": self.task.teacher, **{split: found.names for split, found in self.splits.items()}}
        if overwrite and (self.folder / MANIFEST).exists() and (self.folder / "students").exists():
            shutil.rmtree(self.folder / "students")
        extra = {**self._teacher.behaviour, "token_ids": tokens_digest(self.splits.values())}
        mark(self.folder, settings, inputs=inputs, outputs=[], extra_settings=extra, overwrite=overwrite)

    def _store_folder(self, split: str, method: str) -> Path:
        """Named for its methods. A new store takes all the missing ones that share a pass with `method`."""
        root = self.folder / "maps" / split
        held = {name: folder for folder in sorted(root.glob("*")) for name in folder.name.split("+")}
        if method in held or method == GENERATED:
            return held.get(method, root / method)
        family = next((group for group in (ONE_PASS, FORWARD_ONLY) if method in group), [method])
        return root / "+".join(sorted(name for name in family if name in self._methods and name not in held))

    def _store(self, split: str, method: str, wait: bool) -> Maps | None:
        if method in (BASELINE, *DRAWN):
            return None
        folder, generated = self._store_folder(split, method), method == GENERATED
        if folder not in self._stores:
            with claiming(folder, wait):
                try:
                    self._attribute(split, folder, generated)
                    self._stores[folder] = None
                except InputError as error:  # the other cells that need it fail at once
                    remedy = str(error).replace("Choose another `out`, or pass `overwrite` to discard it", "Delete it")
                    self._stores[folder] = InputError(remedy)
        if failure := self._stores[folder]:
            raise failure
        return open_maps(folder, None if generated else method)

    def _attribute(self, split: str, folder: Path, generated: bool) -> None:
        sources, targets = self._texts[split]
        attribute(
            self._teacher.model,
            sources,
            targets,
            tokenizer=self._tokenizer,
            method=_GENERATED_BY if generated else folder.name.split("+"),
            generate=generated,
            out=folder,
            progress=self._progress and not (folder / SUMMARY).exists(),
            **self._languages,
            **self.study.attribution,
            **dataclasses.asdict(self._filters(split)),
        )
