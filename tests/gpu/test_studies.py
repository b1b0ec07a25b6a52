"""The studies on a card against the CPU, with a built model, lists of sentences, and no text library."""

import subprocess
import warnings
from pathlib import Path

import pytest
import torch

from attnkern.attribution import METHODS, attribute
from attnkern.probing import probe
from attnkern.student import train
from tests.absent import hide_libraries, python_without_libraries
from tests.attribution.teachers import corpus, marian_tokenizer
from tests.gpu.card import DEVICE, needs_card, never_rehearsed, size
from tests.probing.translators import translator
from tests.same_results import assert_same_losses, assert_same_maps, assert_same_records

pytestmark = [*needs_card, pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")]

CARD = {"device": DEVICE, "progress": False}
HOST = {"device": "cpu", "progress": False}
# No dropout, since a card draws other masks than a CPU.
STUDENT = {"shape": {"width": 32, "heads": 2, "feed_forward": 32, "layers": 1, "dropout": 0}, "batch_size": 4}


@pytest.fixture(autouse=True)
def _no_text_libraries(monkeypatch):
    hide_libraries(monkeypatch)


@pytest.fixture
def teacher(tmp_path):
    tokenizer = marian_tokenizer(tmp_path)
    shape = {"encoder_layers": 1, "decoder_layers": 2, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    model = translator("marian", vocab_size=len(tokenizer), tie_word_embeddings=False, **shape)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "teacher")
    return tmp_path / "teacher"


def sentences(pairs):
    return corpus(pairs, longest=size(5, 2))


def test_every_study_imports():
    studies = "import attnkern.attribution, attnkern.cli, attnkern.probing, attnkern.report, attnkern.student"
    subprocess.run(python_without_libraries(studies), cwd=Path(__file__).parents[2], check=True)


def test_the_probe_on_triton(teacher, tmp_path):
    source, _ = sentences(size(8, 2))
    options = {"target_lang": "de", "max_new_tokens": size(8, 2), "layers": size(None, "last")}
    found = probe(teacher, source, out=tmp_path / "card", backend="triton", **options, **CARD)
    assert found.summary["environments"][0]["backend"] == "triton"
    assert_same_records(found, probe(teacher, source, out=tmp_path / "host", **options, **HOST))


def test_attribution_on_triton(teacher, tmp_path):
    texts = sentences(size(4, 1))
    options = {"method": METHODS, "steps": 2, "samples": 1, "exact_softmax": True}
    found = attribute(teacher, *texts, out=tmp_path / "card", backend="triton", **options, **CARD)
    expected = attribute(teacher, *texts, out=tmp_path / "host", **options, **HOST)
    for method in METHODS:
        assert_same_maps(found, expected, method)


@pytest.mark.parametrize("site", ["encoder", "cross"])
def test_a_student_trains_and_translates(teacher, tmp_path, site):
    source, target = texts = sentences(12)
    maps = attribute(teacher, *texts, method="attention", out=tmp_path / "maps", **HOST).folder
    options = {"maps": maps, "site": site, "epochs": 2, **STUDENT}
    expected = train(teacher, *texts, out=tmp_path / "host", **options, **HOST)
    assert_same_losses(train(teacher, *texts, out=tmp_path / "card", precision="float32", **options, **CARD), expected)

    options |= {"test_source": source, "test_target": target, "test_maps": maps}
    mixed = train(teacher, *texts, out=tmp_path / "mixed", precision="bfloat16", **options, **CARD).summary
    rounding = 2 * torch.finfo(torch.bfloat16).eps
    assert mixed["epochs"] == [pytest.approx(epoch, rel=rounding) for epoch in expected.summary["epochs"]]
    assert mixed["test"]["pairs"] == 12


@never_rehearsed
def test_a_decoding_step_waits_once_by_torchs_own_count(teacher, tmp_path):
    """Without a card, tests/stand_in counts the waits of every study."""

    def waits(words, out):
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                probe(teacher, ["dog"], reference=["Hund " * words], target_lang="de", out=tmp_path / out, **CARD)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing CUDA operation" in str(warning.message) for warning in caught)

    waits(8, "warm-up")
    assert waits(8, "long") - waits(3, "short") == 5
