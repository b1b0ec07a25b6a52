"""Writes a release's trained models. Run it after ../make.py, in a subfolder `trained` with a copy of study.toml."""

import contextlib
import dataclasses
import json
import shutil
from pathlib import Path
from unittest import mock

import torch

from attnkern._fitting._loop import _Trainer
from attnkern.attribution import open_maps
from attnkern.probing import _lstm, _train, probe, train_lstm
from attnkern.student import open_student, sweep

SOURCES = [line for line in Path("../text.en").read_text(encoding="utf-8").splitlines() if line]
step = _Trainer.step


@contextlib.contextmanager
def interrupted(at):
    def stopping(self, *rest):
        if self.state.step == at:
            raise KeyboardInterrupt
        step(self, *rest)

    with mock.patch.object(_Trainer, "step", stopping), contextlib.suppress(KeyboardInterrupt):
        yield


sweep("study.toml", out="sweep", only=["*/none*", "*.multiply.*"])
with interrupted(at=20):
    sweep("study.toml", out="sweep")
whole = sweep("study.toml", out=shutil.copytree("sweep", "whole"))
expected = {"cells": whole.summary["tasks"][0]["cells"], "students": {}}
maps = [entry.map for entry in open_maps("sweep/en-de/maps/test/attention")]
for folder in sorted(Path("whole/en-de/students").iterdir()):
    student, guides = open_student(folder), None if folder.name.startswith("none") else maps
    inputs = {"input_ids": torch.tensor([[3, 4, 5, 1]]), "labels": torch.tensor([[5, 4, 3, 1]])}
    expected["students"][folder.name] = {
        "translations": student.translate(SOURCES, guides),
        "logits": student.model(**inputs, **{"attribution": maps[:1]} if guides else {}).logits.tolist(),
        "epochs": json.loads((folder / "summary.json").read_text())["epochs"],
    }
shutil.rmtree("whole")

# The smallest size that ships would be megabytes.
_train.SIZES["small"] = dataclasses.replace(_train.SIZES["small"], shape=_lstm.Shape(6, 2, 0.2), least_count=1)
texts = {f"{split}{side}": f"../text.{code}" for split in ("", "valid_", "test_")
         for side, code in (("source", "en"), ("target", "de"))}  # fmt: skip
options = {"source_lang": "en", "target_lang": "de", "epochs": 20, "batch_size": 2, "learning_rate": 0.05}
with interrupted(at=37):
    train_lstm(**texts, **options, patience=20, checkpoint_steps=1, out="unfinished_lstm")
train_lstm(**texts, **options, patience=20, out=shutil.copytree("unfinished_lstm", "lstm"))
probe("lstm", SOURCES, out="whole")
records = map(json.loads, Path("whole/tokens.jsonl").read_text(encoding="utf-8").splitlines())
expected["lstm"] = [{name: record[name] for name in ("translation", "logprob")} for record in records]
shutil.rmtree("whole")

Path("expected.json").write_text(json.dumps(expected) + "\n")
for pattern in ("*.lock", "report.html", "*.tex", "*.csv", "*.pdf", "*.svg"):  # none of these is ever read back
    for path in list(Path().rglob(pattern)):
        path.unlink()
