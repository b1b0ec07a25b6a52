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
    monkeypatch.setattr(sys, "argv", ["faithful", ".", "--out", "."])
    faithful.main()
    header, *rows = csv.reader((tmp_path / "faithful.csv").read_text().splitlines())
    assert header == ["objective", "function", "content", "bleu"]
    assert [row[0] for row in rows] == ["none", "faithful", "entropy"]
    for objective, *figures in rows:
        trained, probed = (
            json.loads((tmp_path / f"runs/faithful/{objective}-epochs1-seed0{part}/summary.json").read_text())
            for part in ("", "-probe")
        )
        assert trained["settings"].get("objective", "none") == objective
        preserved, counted = probed["tokens"]["preserved"]["aggregate"], probed["tokens"]["counted"]
        expected = [*(100 * preserved[name] / counted[name] for name in header[1:3]), trained["test"]["bleu"]]
        assert list(map(float, figures)) == pytest.approx(expected, abs=0.051)
