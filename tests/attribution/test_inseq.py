"""Inseq as an engine, and its saved files."""

import copy
import sys

import numpy as np
import pytest
import torch

from attnkern._core.errors import InputError
from attnkern.attribution import METHODS, _inseq, import_inseq, open_maps
from attnkern.cli import main
from attnkern.report import report
from attnkern.student import train
from tests.attribution.teachers import corpus, need_inseq
from tests.probing.translators import translator

need_inseq()
from bench import _inseq as oracle  # noqa: E402


@pytest.mark.parametrize("family", ["trained", "two vocabularies", "t5"])
def test_the_engines_agree(marian, run, family):
    size = len(marian[1])
    model = {
        "trained": marian[0],
        "t5": translator("t5", vocab_size=size),
        "two vocabularies": translator(
            "marian", vocab_size=size, share_encoder_decoder_embeddings=False, tie_word_embeddings=False
        ),
    }[family]
    methods = [method for method in METHODS if method != "gradient_shap"]
    text, options = (["dog <pad> cat"], ["Hund <pad>"]), {"model": model, "steps": 3}
    native, theirs = (run(*text, methods, out=x, engine=x, **options).folder for x in ("native", "inseq"))
    for method in methods:
        one, other = open_maps(theirs, method)[0], open_maps(native, method)[0]
        assert (one.source_ids, one.target_ids) == (other.source_ids, other.target_ids)
        assert ("unconverged" in one.flags) == ("unconverged" in other.flags)
        assert oracle.error(one.map, other.map) < (0.02 if method == "value_zeroing" else oracle.TOLERANCE)


@pytest.mark.parametrize("method", ["occlusion", "sequential_integrated_gradients"])
def test_inseqs_other_methods(run, method):
    found = open_maps(run(["the dog"], ["der Hund"], method, engine="inseq", steps=3).folder)[0]
    assert found.map.shape == (len(found.target_ids), len(found.source_ids))
    assert found.map.any()


@pytest.mark.parametrize("method", ["integrated_gradients", "deeplift"])
def test_layer_methods_default_to_the_embeddings(run, method):
    text = ["the dog"], ["der Hund"]
    layer = open_maps(run(*text, f"layer_{method}", engine="inseq", steps=3).folder)[0]
    native = open_maps(run(*text, method, out="native", steps=3).folder)[0]
    assert oracle.error(layer.map, native.map) < oracle.TOLERANCE


def test_samples_are_seeded_by_pair_and_the_users_generators_are_left_alone(run):
    sources, targets = corpus(2, longest=3)
    numpy_state, torch_state = np.random.get_state()[1].copy(), torch.get_rng_state()
    both = open_maps(run(sources, targets, "gradient_shap", engine="inseq").folder)
    assert (np.random.get_state()[1] == numpy_state).all()
    assert torch.equal(torch.get_rng_state(), torch_state)
    alone = open_maps(run(sources[1:], targets[1:], "gradient_shap", out="alone", engine="inseq").folder)
    assert torch.equal(both[1].map, alone[0].map)


def test_a_crash_leaves_nothing_behind(marian, run, monkeypatch):
    from inseq.attr.feat.ops.value_zeroing import ValueZeroing

    def crash(frame, **options):
        raise KeyboardInterrupt

    model, trace = copy.deepcopy(marian[0]), sys.gettrace()
    hooks = [(len(x._forward_hooks), len(x._forward_pre_hooks)) for x in model.modules()]
    monkeypatch.setattr(ValueZeroing, "get_value_zeroing_hook", staticmethod(lambda name: crash))
    with pytest.raises(KeyboardInterrupt):
        run(*corpus(1), "value_zeroing", engine="inseq", model=model)
    assert [(len(x._forward_hooks), len(x._forward_pre_hooks)) for x in model.modules()] == hooks
    assert model.get_decoder().embed_scale == 32**0.5
    assert sys.gettrace() is trace


def test_the_guard_catches_inseqs_double_scaling(run, monkeypatch):
    load = _inseq._load

    def unmended(*arguments):
        wrapped = load(*arguments)
        wrapped.get_decoder().embed_scale = wrapped.embed_scale
        return wrapped

    monkeypatch.setattr(_inseq, "_load", unmended)
    with pytest.raises(InputError, match="would explain another model"):
        run(*corpus(1), "saliency", engine="inseq")


def test_a_mean_that_a_norm_cancels_is_counted_as_noise(marian, run):
    options = {"method": "layer_gradient_x_activation", "model": translator("t5", vocab_size=len(marian[1]))}
    block = {"engine": "inseq", "inseq_options": {"target_layer": "encoder.block.1.layer.1"}}
    noisy = run(*corpus(1), **options, **block)
    assert noisy.summary["flagged"][options["method"]]["noise"]["rows"] == noisy.summary["rows"]
    assert "rounding noise" in str(noisy)
    assert "noise" not in open_maps(run(*corpus(1), out="l2", reduce="l2", **options, **block).folder)[0].flags
    assert "noise" not in open_maps(run(*corpus(1), out="native", **options).folder)[0].flags


def test_bad_requests_are_named(run, monkeypatch):
    for options, message in [
        ({"method": "magic"}, "Inseq has no method 'magic'"),
        ({"inseq_options": {"n_step": 3}}, "cannot use the option 'n_step'"),
        ({"method": "layer_deeplift", "inseq_options": {"target_layer": "x"}}, "names no module"),
    ]:
        with pytest.raises(InputError, match=message):
            run(*corpus(1), engine="inseq", **options)
    monkeypatch.setitem(sys.modules, "inseq", None)
    with pytest.raises(InputError, match=r"attnkern\[inseq\]"):
        run(*corpus(1), engine="inseq")
    assert len(open_maps(run(*corpus(1), METHODS, steps=2).folder, "deeplift")) == 1


@pytest.fixture
def save(marian, tmp_path):
    def save(name, method, sources, targets, mended=True, precision="float32", scale=1, **options):
        output = oracle.run(oracle.load(*marian, method, mended), sources, targets, **options)
        for sequence in output.sequence_attributions:
            sequence.source_attributions = sequence.source_attributions * scale
        output.save(tmp_path / name, compress=name.endswith(".gz"), scores_precision=precision)
        return tmp_path / name

    return save


@pytest.mark.parametrize("method", ["input_x_gradient", "attention"])
def test_saved_files_give_the_native_store(marian_folder, run, save, tmp_path, monkeypatch, method):
    sources, targets = corpus(3)
    prefixed = ["the big " + source for source in sources]
    files = [save("a.json", method, prefixed[:2], targets[:2]), save("b.json.gz", method, prefixed[2:], targets[2:])]
    monkeypatch.setitem(sys.modules, "inseq", None)
    options = ["--model", str(marian_folder), "--prefix", "the big ", "--out", str(tmp_path / "imported")]
    assert main(["attribute", *options, "--from-inseq", *map(str, files)]) == 0
    imported, native = (
        open_maps(tmp_path / "imported"),
        open_maps(run(sources, targets, method, prefix="the big ").folder),
    )
    assert imported[0].source_tokens == native[0].source_tokens
    assert "b.json.gz; 3 pairs" in report(imported.folder).read_text("utf-8")
    for name in ("source", "target", "model", "tokenizer", "methods", "generated"):
        assert imported.summary["settings"][name] == native.summary["settings"][name]
    for one, other in zip(imported, native, strict=True):
        assert (one.line, one.source_ids, one.target_ids) == (other.line, other.source_ids, other.target_ids)
        assert oracle.error(one.map, other.map) < oracle.TOLERANCE


def test_a_student_trains_and_is_tested_on_imported_maps(marian_folder, save, tmp_path):
    options = {"epochs": 1, "shape": {"width": 8, "feed_forward": 8, "layers": 1}, "progress": False}
    for seed, split in enumerate(("", "test_")):
        options[f"{split}source"], options[f"{split}target"] = texts = corpus(3, seed)
        file = save(f"{seed}.json", "attention", *texts)
        options[f"{split}maps"] = import_inseq(marian_folder, [file], out=tmp_path / str(seed), progress=False).folder
    assert train(marian_folder, **options, out=tmp_path / "student").summary["test"]["pairs"] == 3


def test_scores_in_16_bits_are_imported_unless_they_were_rounded_away(marian_folder, save, tmp_path):
    def bring(precision, sources, targets, method="saliency", **options):
        file = save(f"{method}-{precision}.json", method, sources, targets, precision=precision, **options)
        return import_inseq(marian_folder, file, out=tmp_path / "out", overwrite=True, progress=False).folder

    whole, half = (open_maps(bring(x, *corpus(1), "attention"))[0].map for x in ("float32", "float16"))
    assert (whole - half).abs().max() < 1e-3
    with pytest.raises(InputError, match="precision of 8 bits"):
        bring("float8", *corpus(1), "attention")
    with pytest.raises(InputError, match="precision of 16 bits"):
        bring("float16", *corpus(1), scale=1e-6)


def test_saved_files_that_would_mislead_are_refused(marian_folder, save, tmp_path):
    def bring(*files, **options):
        return import_inseq(marian_folder, files, out=tmp_path / "out", overwrite=True, progress=False, **options)

    checkable = {"step_scores": ["probability"]}
    sound = save("sound.json", "saliency", *corpus(1), **checkable)
    assert bring(sound).summary["pairs"] == 1
    with pytest.raises(InputError, match="would explain another model"):
        bring(save("scaled.json", "saliency", *corpus(1), mended=False, **checkable))
    with pytest.raises(InputError, match="took text for a special token"):
        bring(save("pad.json", "saliency", ["dog <pad> cat"], ["Hund Katze"], **checkable))
    with pytest.raises(InputError, match="Give its `prefix`"):
        bring(sound, prefix="water water ")
    unchecked = save("attention.json", "attention", *corpus(1))
    with pytest.raises(InputError, match=r"explains another model.* target embeddings twice"):
        bring(save("doubled.json", "attention", *corpus(1), mended=False))
    with pytest.raises(InputError, match=r"cannot be checked.* target embeddings twice"):
        bring(save("sampled.json", "gradient_shap", *corpus(1)))
    with pytest.raises(InputError, match="differ in attribution_method"):
        bring(sound, unchecked)
    for content in (b"", b"[]", b"\x1f\x8b\x08", sound.read_bytes()[:-50]):
        (tmp_path / "bad.json").write_bytes(content)
        with pytest.raises(InputError, match=r"bad\.json is (not|damaged)"):
            bring(tmp_path / "bad.json")
