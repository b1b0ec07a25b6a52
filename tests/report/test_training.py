"""What the page of one trained model opens with."""

import json
from pathlib import Path

import pytest

from attnkern.report import report
from tests.report.stored import Page

STUDENT = Path(__file__).parents[1] / "released/trained/sweep/en-de/students/none.seed-0/summary.json"


def student(folder, bleu=4.0, baseline=None, losses=(3.0, 2.0), **settings):
    summary = json.loads(STUDENT.read_bytes())
    summary["settings"] |= {"epochs": len(losses), **settings}
    summary["epochs"] = [{"step": 2 * n, "train_loss": x, "valid_loss": x} for n, x in enumerate(losses, 1)]
    summary["test"] |= {
        "bleu": bleu,
        **({"baseline": {"bleu_p": 0.001, "chrf_p": 0.1, **baseline}} if baseline else {}),
    }
    folder.mkdir(exist_ok=True)
    (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def text(folder):
    return " ".join(Page(report(folder).read_text("utf-8")).texts)


@pytest.mark.parametrize(
    ("baseline", "verdict"),
    [
        ({"bleu": 95.0}, "91.0 BLEU worse than the baseline's 95.0."),
        ({"bleu": 3.9, "bleu_p": 0.3}, "0.10 BLEU better than the baseline's 3.9, which may be chance."),
        ({"bleu": 4.0, "bleu_p": 1.0}, "the same BLEU as the baseline."),
        ({}, "Its own score was not stored"),
    ],
)
def test_it_says_which_way_and_how_far_it_is_from_the_baseline(baseline, verdict, tmp_path):
    assert verdict in text(student(tmp_path, baseline={"folder": str(tmp_path / "gone"), **baseline}))


def test_a_run_that_did_not_store_the_baselines_score_finds_it(tmp_path):
    baseline = {"folder": str(student(tmp_path / "baseline", 95.0))}
    assert "91.0 BLEU worse" in text(student(tmp_path / "student", baseline=baseline))


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        ({}, "at its limit of 2 epochs, while the validation loss was still falling. Epoch 2 was kept"),
        ({"losses": (2.0, 3.0)}, "at its limit of 2 epochs. Epoch 1 was kept"),
        ({"losses": (2.0, 3.0), "epochs": 9, "max_steps": 4}, "at its limit of 4 steps, in epoch 2."),
        (
            {"losses": (2.0, 3.0, 2.5), "epochs": 9},
            "early, after epoch 3 of 9: the validation loss had not fallen for 2",
        ),
    ],
)
def test_it_says_why_training_stopped(run, reason, tmp_path):
    assert f"Training stopped {reason}" in text(student(tmp_path, **run))
