"""The students, LSTMs, checkpoints and sweeps of each release. trained/make.py says how they were made."""

import csv
import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch

import attnkern.hf
from attnkern._fitting._loop import _Trainer
from attnkern.attribution import open_maps
from attnkern.probing import _lstm, _train, probe, train_lstm
from attnkern.report import report
from attnkern.student import open_student, sweep

SOURCES = [line for line in Path(__file__).with_name("text.en").read_text(encoding="utf-8").splitlines() if line]
BASELINE, GUIDED, UNFINISHED = "none.seed-0", "attention.multiply.encoder.seed-0", "attention.add.encoder.seed-0"


def recorded(release):
    return json.loads((release / "trained/expected.json").read_text())


@pytest.fixture
def trained(release, tmp_path):
    return shutil.copytree(release, tmp_path / "released") / "trained"


@pytest.fixture
def steps(monkeypatch):
    """The number of each step that was taken. Training from the start would reach the same weights."""
    taken, step = [], _Trainer.step
    monkeypatch.setattr(_Trainer, "step", lambda self, *rest: (taken.append(self.state.step), step(self, *rest))[1])
    return taken


def check_student(release, folder):
    expected = recorded(release)["students"][folder.name]
    stored = [entry.map for entry in open_maps(release / "trained/sweep/en-de/maps/test/attention")]
    maps = None if folder.name == BASELINE else stored
    assert open_student(folder).translate(SOURCES, maps) == expected["translations"]
    ids = {"input_ids": torch.tensor([[3, 4, 5, 1]]), "labels": torch.tensor([[5, 4, 3, 1]])}
    logits = attnkern.hf.load(folder)(**ids, **{"attribution": maps[:1]} if maps else {}).logits
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), rtol=0, atol=1e-4)
    epochs = json.loads((folder / "summary.json").read_text())["epochs"]
    assert epochs == [pytest.approx(epoch, rel=1e-4) for epoch in expected["epochs"]]


def check_lstm(release, folder, out):
    probe(folder, SOURCES, out=out, progress=False)
    records = [json.loads(line) for line in (out / "tokens.jsonl").read_text(encoding="utf-8").splitlines()]
    for record, expected in zip(records, recorded(release)["lstm"], strict=True):
        assert record["translation"] == expected["translation"]
        assert record["logprob"] == pytest.approx(expected["logprob"], abs=2e-4)  # stored to 4 decimals


@pytest.mark.parametrize("name", [BASELINE, GUIDED])
def test_a_student_gives_the_same_translations_and_logits(release, name):
    check_student(release, release / "trained/sweep/en-de/students" / name)


def test_a_sweep_is_reported_without_its_teacher(release, tmp_path):
    folder = shutil.copytree(release / "trained/sweep", tmp_path / "sweep")
    report(folder)
    with (folder / "results.csv").open(encoding="utf-8-sig") as file:
        found = [(row["method"], float(row["chrf"])) for row in csv.DictReader(file)]
    assert found == [(cell["method"], pytest.approx(cell["chrf"])) for cell in recorded(release)["cells"][:2]]


def test_a_sweep_keeps_its_maps_and_students_and_resumes_its_checkpoint(release, trained, steps):
    kept = [*trained.glob("sweep/*/maps/*/*/shard*"), *trained.glob("sweep/*/students/*/model.safetensors")]
    written = [path.stat().st_mtime_ns for path in kept]
    result = sweep(trained / "study.toml", out=trained / "sweep", device="cpu", progress=False)
    assert steps == [20, 21, 22, 23]
    assert len(kept) == 5
    assert [path.stat().st_mtime_ns for path in kept] == written
    for cell, expected in zip(result.summary["tasks"][0]["cells"], recorded(release)["cells"], strict=True):
        assert {name: cell[name] for name in expected} == pytest.approx(expected)
    check_student(release, trained / "sweep/en-de/students" / UNFINISHED)


def test_an_lstm_gives_the_same_translations(release, tmp_path):
    check_lstm(release, release / "trained/lstm", tmp_path)


def test_an_lstm_resumes_within_an_epoch(release, trained, steps, monkeypatch, tmp_path):
    size = dataclasses.replace(_train.SIZES["small"], shape=_lstm.Shape(6, 2, 0.2), least_count=1)
    monkeypatch.setitem(_train.SIZES, "small", size)
    texts = {f"{split}source": release / "text.en" for split in ("", "valid_", "test_")}
    texts |= {name.replace("source", "target"): release / "text.de" for name in texts}
    result = train_lstm(
        **texts, source_lang="en", target_lang="de", epochs=20, batch_size=2, learning_rate=0.05, patience=20,
        out=trained / "unfinished_lstm", device="cpu", progress=False,
    )  # fmt: skip
    assert steps == [37, 38, 39]
    epochs = json.loads((trained / "lstm/summary.json").read_text())["epochs"]
    assert result.summary["epochs"] == [pytest.approx(epoch, rel=1e-4) for epoch in epochs]
    check_lstm(release, result.folder, tmp_path / "probe")
