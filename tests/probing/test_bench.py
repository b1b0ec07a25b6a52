"""The benchmarks' own code, at toy size."""

import csv
import json
import sys

import pytest

from attnkern._decoding.tokens import Encoded
from bench import faithful, probe_causal
from bench._stepwise import Decisions
from tests.probing.language_models import language_model
from tests.probing.translators import sources

PROMPTS = [Encoded(ids, range(2, len(ids) - 1)) for ids in sources([12, 7, 9])]


def test_the_stacked_loop_agrees_with_the_probe_and_is_not_timed_otherwise(monkeypatch):
    model = language_model("llama")
    rows = probe_causal.compare(model, PROMPTS, 4, 1)
    assert [(row["agreed"], row["decisions"]) for row in rows] == [(84, 84)] * 2

    loop = probe_causal.stacked_loop

    def faulty(*arguments):
        return [Decisions(tokens, dict.fromkeys(winners, tokens)) for tokens, winners in loop(*arguments)]

    monkeypatch.setattr(probe_causal, "stacked_loop", faulty)
    monkeypatch.setattr(probe_causal, "timed", None)
    with pytest.raises(SystemExit, match="agrees with attnkern on only"):
        probe_causal.compare(model, PROMPTS, 4, 1)


@pytest.mark.slow
def test_the_table_of_objectives_has_each_models_own_figures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split in ("train", "val", "test"):
        (tmp_path / f"{split}.de").write_text("der Hund läuft weg .\ndie Katze läuft weg .\n" * 3)
        (tmp_path / f"{split}.en").write_text("the dog runs off .\nthe cat runs off .\n" * 3)
    monkeypatch.setattr(sys, "argv", ["faithful", ".", "--out", ".", "--strengths", "0.5", "--seeds", "0"])
    monkeypatch.setattr(faithful, "MOST_BLEU_LOST", 100)
    faithful.main()
    rows = list(csv.DictReader((tmp_path / "faithful.csv").read_text().splitlines()))
    assert [row["objective"] + row["strength"] for row in rows] == ["none", "faithful0.5", "entropy"]
    for row in rows:
        objective, classes = row["objective"], ("function", "content")
        trained, probed = (
            json.loads(
                (tmp_path / f"runs/faithful/{objective}{row['strength']}-epochs1-seed0{x}/summary.json").read_text()
            )
            for x in ("", "-test")
        )
        assert trained["settings"].get("objective", "none") == objective
        preserved, counted = probed["tokens"]["preserved"]["aggregate"], probed["tokens"]["counted"]
        expected = [*(100 * preserved[name] / counted[name] for name in classes), trained["test"]["bleu"]]
        assert [float(row[name]) for name in (*classes, "bleu")] == pytest.approx(expected, abs=0.051)


def test_the_strength_is_chosen_on_the_validation_set():
    figures = [(0.1, 30, 33.0, 20), (0.2, 25, 32.1, 30), (1.0, 15, 31.9, 40)]
    curve = [dict(zip(("strength", "valid_content", "valid_bleu", "bleu"), row, strict=True)) for row in figures]
    assert faithful.choose({"valid_bleu": 33.0}, curve) == 0.2
