"""One student's page, and its losses in trackers."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest
from accelerate.state import PartialState
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from attnkern.cli import main
from attnkern.probing import train_lstm
from attnkern.report import report
from tests.report.stored import Page, read_csv
from tests.student.test_train import arguments

RELEASED = Path(__file__).parents[1] / "released/trained"


def scalars(folder, name):
    return [(event.step, event.value) for event in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars(name)]


def expected(epochs, name):
    return [(epoch["step"], pytest.approx(epoch[name])) for epoch in epochs]


def test_a_student_has_a_page_that_says_what_the_reference_gave(run):
    result = run(baseline=run("baseline", method="none").folder)
    test, written = result.summary["test"], (result.folder / "report.html").read_text("utf-8")
    text = " ".join(Page(written).texts)
    assert f"scores {test['bleu']:.1f}† BLEU and {test['chrf']:.1f}† chrF on 6 test pairs" in text
    assert f"(p {test['baseline']['bleu_p']:.3f}, paired bootstrap)" in text
    assert "1 line skipped in test: blank" in text
    for form in (text, *((result.folder / f"tables/test.{end}").read_text() for end in ("csv", "tex"))):
        assert "made from the reference" in form
    losses = [float(row["valid_loss"]) for row in read_csv(result.folder / "tables/epochs.csv")]
    assert losses == pytest.approx([epoch["valid_loss"] for epoch in result.summary["epochs"]])
    assert report(result.folder).read_text("utf-8") == written

    run(test_source=None, test_target=None, test_maps=None)
    assert "no test pairs" in (result.folder / "report.html").read_text("utf-8")
    assert not (result.folder / "tables/test.csv").exists()


@pytest.mark.parametrize(
    ("path", "subject"), [("lstm", "an LSTM"), ("sweep/en-de/students/none.seed-0", "with no maps")]
)
def test_a_model_of_the_first_release_gets_a_page(path, subject, tmp_path):
    text = report(shutil.copytree(RELEASED / path, tmp_path / "model")).read_text("utf-8")
    assert subject in text
    assert "made from the reference" not in text


def test_tensorboard_gets_each_step_and_epoch_and_the_run_is_the_same_without_it(toy, run, tmp_path):
    before = dict(PartialState._shared_state)
    assert main([*arguments(toy, tmp_path / "student"), "--log-with=tensorboard"]) == 0
    epochs = run().summary["epochs"]  # which resumes it
    assert PartialState._shared_state == before
    assert epochs == run("plain").summary["epochs"]
    for name in ("train_loss", "valid_loss"):
        assert scalars(tmp_path / "student", name) == expected(epochs, name)
    steps, losses = zip(*scalars(tmp_path / "student", "loss"), strict=True)
    assert steps == tuple(range(1, epochs[-1]["step"] + 1))
    assert min(losses[: epochs[0]["step"]]) < epochs[0]["train_loss"] < max(losses[: epochs[0]["step"]])


def test_an_lstm_logs_to_both_trackers(toy, tmp_path, monkeypatch):
    import wandb

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    logged, log = [], wandb.Run.log
    monkeypatch.setattr(
        wandb.Run, "log", lambda run, values, step: (logged.append((step, values)), log(run, values, step))
    )
    options = {"source_lang": "en", "target_lang": "de", "epochs": 2, "progress": False}
    try:
        result = train_lstm(
            toy["source"], toy["target"], out=tmp_path / "lstm", log_with=["wandb", "tensorboard"], **options
        )
        assert wandb.run is None  # finished, so that a sweep's next student is a run of its own
    finally:
        wandb.teardown()
    wanted = expected(json.loads((result.folder / "summary.json").read_bytes())["epochs"], "valid_loss")
    assert [(step, values["valid_loss"]) for step, values in logged if "valid_loss" in values] == wanted
    assert scalars(result.folder, "valid_loss") == wanted
    assert len(list(result.folder.glob("wandb/offline-run-*/*.wandb"))) == 1


def test_a_tracker_that_cannot_log_is_refused_before_any_work(run, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="`log_with` must be one of tensorboard, wandb, not 'tb'"):
        run(log_with="tb")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match="pip install wandb"):
        run(log_with="wandb")
    assert not (tmp_path / "student").exists()
