"""One student, from checked pairs to a scored model in its folder."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from attnkern._decoding.seq2seq.sides import target_tokenizer
from attnkern._decoding.teacher import Teacher
from attnkern._fitting import CHECKPOINT, ProcessGroup, Recipe, TrainResult, fit, tracking
from attnkern._runs.map_rows import normalise
from attnkern._runs.methods import BASELINE
from attnkern._runs.runs import FORMAT_VERSION, SUMMARY, Json, Run, open_run, versions, write_json
from attnkern._runs.tensor_files import check_tensors
from attnkern.backends.select import resolve
from attnkern.report import for_training
from attnkern.student._maps import Guided, teacher_behaviour
from attnkern.student._marian import StudentDataset, build, learning
from attnkern.student._options import Guidance, MarianShape
from attnkern.student._splits import tokens_digest
from attnkern.student._student import MODEL_FILES, RECORD, WEIGHTS, open_student, save_student, student_files
from attnkern.student._testing import TRANSLATIONS, Test
from attnkern.student._vocabulary import StudentVocabulary

_TOKENISING = ("tokenizer", "prefix", "max_length", "truncate")


@dataclass(frozen=True)
class StudentJob:
    teacher_name: str
    teacher: Teacher
    train: Guided
    valid: Guided
    test: Test | None
    guidance: Guidance
    shape: MarianShape
    recipe: Recipe
    seed: int

    @property
    def settings(self) -> Json:
        """All that decides the weights. The test is left out, so that a trained student can take another."""
        multilingual = hasattr(self.teacher.tokenizer, "src_lang")
        names = (*_TOKENISING, "source_lang", "target_lang") if multilingual else _TOKENISING
        return {
            **{name: self.teacher.settings[name] for name in names if name in self.teacher.settings},
            "training_pairs": self.train.identity,
            "validation_pairs": self.valid.identity,
            "method": self.guidance.method,
            "normalise": self._normalisation,
            "injection": self.guidance.injection(self.shape),
            "shape": dataclasses.asdict(self.shape),
            **dataclasses.asdict(self.recipe),
            "seed": self.seed,
        }

    def run(
        self,
        folder: Path,
        group: ProcessGroup,
        *,
        baseline: Path | None = None,
        overwrite: bool = False,
        checkpoint_steps: int = 500,
        progress: bool = True,
        trackers: Sequence[str] = (),
    ) -> TrainResult:
        # Whatever can be refused is read before the folder is touched.
        settings, test = self.settings, self.test
        rival = None if test is None or baseline is None else test.translations_of(baseline)
        untrained = overwrite or not (folder / RECORD).exists()
        untested = test is not None and (untrained or test.stored(folder) is None)
        test_maps = test.pairs.read(self.seed) if test is not None and untested else None
        maps = [part.read(self.seed) for part in (self.train, self.valid)] if untrained else []

        with contextlib.ExitStack() as stack:
            run = stack.enter_context(self._open(folder, settings, overwrite)) if group.is_main else None
            if run is not None and not untrained:
                check_student(run)
            group.wait()
            if untrained:
                self._fit(folder, maps, run, group, checkpoint_steps, progress, trackers)
            if run is None:
                return TrainResult(folder, None)
            scores = None
            if test is not None:
                scores = test.stored(folder) or test.run(
                    folder, open_student(folder, group.device), test_maps, progress
                )
                if rival is not None:
                    scores["baseline"] = {
                        "folder": str(baseline),
                        **test.scores_of(rival),
                        **test.against(folder / scores["translations"], rival),
                    }
            parts = {"train": self.train, "valid": self.valid, **({} if test is None else {"test": test.pairs})}
            summary = {
                "format_version": FORMAT_VERSION,
                **{name: run.manifest[name] for name in ("command", "inputs", "settings", "environments")},
                "pairs": {name: len(part.split.examples) for name, part in parts.items()},
                "skipped": {name: dict(part.split.skipped) for name, part in parts.items()},
                "truncated": {name: sum(x.truncated for x in part.split.examples) for name, part in parts.items()},
                "epochs": run.progress["epochs"],
                "test": scores,
            }
            (folder / CHECKPOINT).unlink(missing_ok=True)
            for_training.write(folder, summary)
            write_json(folder / SUMMARY, summary)  # last, since a sweep never comes back to a student that has one
        return TrainResult(folder, summary)

    @property
    def _normalisation(self) -> str | None:
        return None if self.guidance.method == BASELINE else self.guidance.normalise

    def _open(self, folder: Path, settings: Json, overwrite: bool) -> contextlib.AbstractContextManager[Run]:
        inputs: Json = {"teacher": self.teacher_name}
        for name, part in (("train", self.train), ("valid", self.valid)):
            inputs[name] = {**part.split.names, "maps": None if part.store is None else str(part.store.folder)}
        outputs = [*_results(folder), *student_files(folder), CHECKPOINT]
        extra = {
            **teacher_behaviour(self.train.store),
            "token_ids": tokens_digest([self.train.split, self.valid.split]),
        }
        return open_run(
            folder,
            "train",
            settings,
            inputs=inputs,
            logs=[],
            outputs=outputs,
            extra_settings=extra,
            overwrite=overwrite,
        )

    def _fit(
        self,
        folder: Path,
        maps: list[list[Tensor] | None],
        run: Run | None,
        group: ProcessGroup,
        every: int,
        progress: bool,
        trackers: Sequence[str],
    ) -> None:
        source, target = vocabularies = self._vocabularies()
        train, valid = (
            self._dataset(*part, source, target) for part in zip((self.train, self.valid), maps, strict=True)
        )
        cap = min(2 * max(length for length, _ in train.lengths), self.teacher.limit - 1)
        model = build(
            self.shape, source, target, self.teacher.limit, cap, self.guidance.injection(self.shape), self.seed
        )
        environment = {
            "backend": resolve("auto", group.device, getattr(torch, group.precision)),
            "device": group.device.type,
            "precision": group.precision,
            "ranks": group.world_size,
            "threads": torch.get_num_threads(),
            "versions": versions(),
        }

        def start() -> None:
            if run is not None:
                for name in _results(folder):  # of earlier weights, if the student's record was lost
                    (folder / name).unlink(missing_ok=True)
                run.commit({}, {}, environment)
                run.seal([])

        with learning(model) as learner, tracking(trackers if group.is_main else (), folder, self.settings) as log:
            epochs = fit(
                learner, train, valid, self.recipe,
                seed=self.seed, folder=folder, group=group, checkpoint_steps=every, progress=progress, on_start=start,
                log=log,
            )  # fmt: skip
        if run is not None:
            run.commit({}, {"epochs": epochs}, environment)
            renumbered = None if isinstance(source.teacher_ids, range) else vocabularies
            save_student(folder, model, self.teacher.tokenizer, self.teacher.prefix, self._normalisation, renumbered)
            run.seal(name for name in student_files(folder) if (folder / name).exists())

    def _vocabularies(self) -> tuple[StudentVocabulary, StudentVocabulary]:
        tokenizer, examples = self.teacher.tokenizer, self.train.split.examples
        other = target_tokenizer(tokenizer)
        if self.shape.trim_vocabulary:
            sources, targets = [x.source for x in examples], [x.target for x in examples]
            return StudentVocabulary.of(sources, tokenizer), StudentVocabulary.of(targets, other)
        inputs = range(len(self.teacher.model.get_encoder().embed_tokens.weight))
        outputs = range(len(self.teacher.network.output_weight))
        if other is not tokenizer:  # a Marian has one padding id for both sides, so they are numbered anew
            return StudentVocabulary.of([inputs], tokenizer), StudentVocabulary.of([outputs], other)
        source = StudentVocabulary(inputs, tokenizer)
        return source, StudentVocabulary(outputs, tokenizer) if getattr(tokenizer, "separate_vocabs", False) else source

    def _dataset(
        self, part: Guided, maps: list[Tensor] | None, source: StudentVocabulary, target: StudentVocabulary
    ) -> StudentDataset:
        examples = part.split.examples
        for map_ in maps or ():  # in place, so that only one copy is held
            map_.copy_(normalise(map_, self.guidance.normalise))
        return StudentDataset(
            [torch.tensor(source.encode(example.source)) for example in examples],
            [torch.tensor(target.encode(example.target)) for example in examples],
            maps,
            source.pad,
            [(len(example.target), len(example.source)) for example in examples],
        )


def check_student(run: Run) -> None:
    """Refuse a trained student whose files are not as they were written."""
    remedy = f"Restore it, or delete {run.folder} to train the student again."
    run.check_outputs([RECORD, *MODEL_FILES], remedy)
    check_tensors(run.folder / WEIGHTS, remedy)  # an older run sealed nothing


def _results(folder: Path) -> list[str]:
    translations = (f"{TRANSLATIONS}/{path.name}" for path in (folder / TRANSLATIONS).glob("*"))
    return [SUMMARY, *for_training.OUTPUTS, *translations]
