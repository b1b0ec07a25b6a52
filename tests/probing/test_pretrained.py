import os
from pathlib import Path

import pytest
import transformers as tf

from attnkern.probing import probe
from attnkern.probing._engine import Experiment
from tests.probing.stepwise import step_by_step
from tests.test_docs import run_examples

pytestmark = pytest.mark.pretrained

KINDS = ("uniform", "zero_out_max", "zero_out", "last_state", "only_max", "keep_max_uniform")


def test_the_default_model_translates_and_agrees_with_the_plain_loop(tmp_path):
    [sentence] = probe(source=["The house is small."], out=tmp_path).sentences()
    assert sentence["translation"] == "Das Haus ist klein."
    assert sentence["classes"] == ["function", "content", "function", "content", "function", "function"]
    model = tf.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    tokens, winners = step_by_step(model, sentence["source_ids"], Experiment(tuple(range(6))), 20)
    assert sentence["preserved"] == {k: [a == b for a, b in zip(w, tokens, strict=True)] for k, w in winners.items()}


def test_the_example_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("docs/probe.md")["sentence"]["translation"] == "Das Haus ist klein."


needs_multi30k = pytest.mark.skipif(
    "ATTNKERN_MULTI30K" not in os.environ, reason="set ATTNKERN_MULTI30K to a folder with val.en"
)


def assert_counts(tokens, expected, lines, **options):
    source = Path(os.environ["ATTNKERN_MULTI30K"], "val.en").read_text("utf-8").split("\n")[:lines]
    result = probe(source=source, kinds=KINDS, **options)
    print(result)
    counts = result.summary["tokens"]
    assert counts["counted"]["all"] == tokens
    assert [counts["preserved"][kind]["all"] for kind in KINDS] == pytest.approx(expected, abs=2)  # near-ties


@needs_multi30k
@pytest.mark.parametrize(
    ("layers", "keys", "expected"),
    [
        ("all", "all", (397, 1235, 752, 403, 1836, 1809)),
        ("last", "all", (1811, 1843, 1834, 1768, 1872, 1946)),
        ("all", "sentence", (1070, 1097, 798, 709, 1880, 1930)),
    ],
)
def test_the_counts_of_t5_small_on_multi30k(layers, keys, expected, tmp_path):
    assert_counts(2002, expected, 96, layers=layers, keys=keys, out=tmp_path)


@needs_multi30k
@pytest.mark.parametrize(
    ("keys", "expected"), [("sentence", (89, 85, 51, 39, 183, 191)), ("all", (29, 160, 12, 0, 166, 170))]
)
def test_the_counts_of_smollm2_on_multi30k(keys, expected, tmp_path):
    model, template = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "Repeat the sentence.\nSentence: {source}\nThe sentence was:",
    )
    assert_counts(192, expected, 16, model=model, template=template, max_new_tokens=12, keys=keys, out=tmp_path)
