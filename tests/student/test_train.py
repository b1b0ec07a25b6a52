import json
import os
import signal
import subprocess
import sys

import pytest
import sacrebleu
import torch
import transformers
from safetensors.torch import load_file

import attnkern.hf
from attnkern.attribution import attribute, open_maps
from attnkern.cli import main
from attnkern.student import _job, open_student, train
from tests.attribution.teachers import corpus, marian_tokenizer, two_vocabularies
from tests.probing.translators import multilingual_tokenizer, translator


def lines(path):
    return path.read_text(encoding="utf-8").splitlines()


def weights(folder):
    return load_file(folder / "model.safetensors")


def arguments(toy, out):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in toy.items() if name != "shape"]
    return [
        "train",
        *flags,
        *(f"--shape={name}={x}" for name, x in toy["shape"].items()),
        f"--out={out}",
        "--no-progress",
    ]


def python(*words):
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True, timeout=600)


def test_a_student_learns_and_its_folder_gives_its_scores_again(run, toy, tmp_path):
    sources, targets = corpus(300, seed=5)
    sources[0] += " <p/>"  # so that the two vocabularies differ in size
    maps = attribute(toy["teacher"], sources, targets, method="attention", out=tmp_path / "maps", progress=False).folder
    shape = {"width": 32, "feed_forward": 64, "layers": 1, "dropout": 0}
    options = {"op": "add", "site": "cross", "epochs": 7, "batch_size": 16, "learning_rate": 0.01, "shape": shape}
    result = run(source=sources, target=targets, maps=maps, heads="even", **options)
    test, folder = result.summary["test"], result.folder
    assert test["bleu"] > 30
    assert (test["pairs"], test["skipped"], test["uses_reference"]) == (6, {"blank": 1}, "yes")
    assert "made from the references" in str(result)

    written, sentences, references = (
        lines(x) for x in (folder / test["translations"], toy["test_source"], toy["test_target"])
    )
    assert written[2] == ""
    del written[2], sentences[2], references[2]
    assert test["bleu"] == sacrebleu.corpus_bleu(written, [references]).score
    assert test["chrf"] == sacrebleu.corpus_chrf(written, [references]).score

    student, stored = open_student(folder), [entry.map for entry in open_maps(toy["test_maps"])]
    assert student.translate(sentences, stored) == written
    assert student.translate(sentences, [map_.flip(1) for map_ in stored]) != written
    beams = student.translate(sentences, stored, beams=3)
    assert beams == [student.translate([x], [map_], beams=3)[0] for x, map_ in zip(sentences, stored, strict=True)]
    assert sacrebleu.corpus_bleu(beams, [references]).score > 30
    with pytest.raises(ValueError, match="trained with maps"):
        student.translate(sentences)
    with pytest.raises(ValueError, match="map of sentence 1"):
        student.translate(sentences[:1], [stored[0][:, 1:]])

    model = attnkern.hf.load(folder)
    (injection,) = model.config.attnkern_injection["injections"]
    assert (injection["op"], injection["site"], list(injection["heads"])) == ("add", "cross", [0, 2])
    assert (
        model.config.decoder_vocab_size
        < model.config.vocab_size
        < len(transformers.AutoTokenizer.from_pretrained(toy["teacher"]))
    )


@pytest.mark.parametrize(
    ("name", "family"), [("mbart25", "mbart"), ("mbart50", "mbart"), ("m2m100", "m2m_100"), ("nllb", "m2m_100")]
)
def test_a_student_keeps_a_multilingual_teachers_languages(name, family, tmp_path):
    tokenizer = multilingual_tokenizer(name, tmp_path)
    special = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    teacher = translator(family, vocab_size=400, decoder_start_token_id=tokenizer.eos_token_id, **special)
    texts = ["Un chien.", "Un chat."], ["ein Hund.", "eine Katze."]
    options = {"tokenizer": tokenizer, "source_lang": "fr", "target_lang": "de", "progress": False}
    entry, _ = open_maps(attribute(teacher, *texts, method="attention", out=tmp_path / "maps", **options).folder)
    options |= {"epochs": 1, "shape": {"width": 8, "feed_forward": 8, "layers": 1}, "out": tmp_path / "student"}
    student = open_student(train(teacher, *texts, **options).folder)

    record, seen = json.loads((tmp_path / "student/student.json").read_text()), []

    def generate_the_reference(input_ids, **_):
        seen.extend(record["source_ids"][token] for token in input_ids[0])
        return torch.tensor([[0, *map(record["target_ids"].index, entry.target_ids)]])

    student.model.generate = generate_the_reference
    assert student.translate(texts[0][:1]) == ["ein Hund."]
    assert seen == entry.source_ids
    with pytest.raises(ValueError, match="differs in source_lang"):
        train(teacher, *texts, **options | {"source_lang": "en"})


@pytest.mark.parametrize("trim", [True, False])
def test_a_target_word_with_the_sources_padding_id_is_a_word(trim, tmp_path):
    teacher, tokenizer = two_vocabularies(tmp_path)
    texts, options = (["dog", "dog"] * 8, ["Hund", "Hund"] * 8), {"tokenizer": tokenizer, "progress": False}
    entry, *_ = open_maps(attribute(teacher, *texts, method="attention", out=tmp_path / "maps", **options).folder)
    assert entry.target_ids == [tokenizer.pad_token_id, tokenizer.eos_token_id]
    shape = {"width": 16, "feed_forward": 8, "layers": 1, "trim_vocabulary": trim}
    options |= {"epochs": 8, "batch_size": 2, "learning_rate": 0.02, "shape": shape, "out": tmp_path / "student"}
    assert open_student(train(teacher, *texts, **options).folder).translate(["dog"]) == ["Hund"]


def test_every_option_reaches_the_weights(run):
    variants = [{}, {"rows": "target"}, {"on": "weights"}, {"normalise": "none"}, {"heads": [1]}, {"seed": 1}]
    variants += [{"method": name} for name in ("none", "diagonal", "random")] + [{"precision": "bfloat16"}]
    untested = dict.fromkeys(("test_source", "test_target", "test_maps"))
    results = [run(str(index), epochs=1, **untested, **variant) for index, variant in enumerate(variants)]
    losses = [result.summary["epochs"][0]["valid_loss"] for result in results]
    assert len({(result.folder / "model.safetensors").read_bytes() for result in results}) == len(variants)
    assert losses[-1] == pytest.approx(losses[0], rel=0.01)


def test_an_untrimmed_baseline_is_an_ordinary_model(run, toy):
    unguided = dict.fromkeys(("maps", "valid_maps", "test_maps", "valid_source", "valid_target"))
    result = run(**unguided, shape={**toy["shape"], "trim_vocabulary": False})
    assert result.summary["pairs"] == {"train": 38, "valid": 3, "test": 6}
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(result.folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.folder)
    tokens = model.generate(**tokenizer(lines(toy["test_source"])[0], return_tensors="pt"))[0]
    expected = lines(result.folder / result.summary["test"]["translations"])[0]
    assert tokenizer.decode(tokens, skip_special_tokens=True).split() == expected.split()


def test_a_trained_student_takes_another_test_and_a_baseline_without_training_again(run, monkeypatch):
    baseline, greedy = run("baseline", method="none"), run()
    monkeypatch.setattr(_job, "fit", None)
    assert run().summary == greedy.summary
    paired = run(baseline=baseline.folder)
    assert 0 < paired.summary["test"]["baseline"]["chrf_p"] <= 1
    assert "against" in str(paired)
    with pytest.raises(ValueError, match="not scored on these test pairs with beam 2"):
        run(beams=2, baseline=baseline.folder)
    assert run(beams=2).summary["test"]["decoding"] == "beam 2"
    assert (greedy.folder / greedy.summary["test"]["translations"]).exists()
    with pytest.raises(ValueError, match="different run: it differs in injection"):
        run(op="add")


def test_overwrite_leaves_nothing_of_the_old_student(run, toy):
    folder = run(shape={**toy["shape"], "trim_vocabulary": False}, beams=2).folder
    (folder / "notes.txt").write_text("mine")
    run(overwrite=True)
    fresh = run("fresh").folder
    names = [{str(path.relative_to(root)) for path in root.rglob("*")} for root in (folder, fresh)]
    assert names[0] == names[1] | {"notes.txt"}


def test_generated_maps_need_no_reference(run, toy, tmp_path):
    with pytest.raises(ValueError, match="not the generated control"):
        run(method="generated")
    options = {"method": "attention", "generate": True, "max_new_tokens": 9, "progress": False}
    stores = {
        f"{split}maps": attribute(
            toy["teacher"], toy[f"{split}source"], out=tmp_path / f"{split}maps", **options
        ).folder
        for split in ("", "valid_", "test_")
    }
    assert run(method="generated", **stores).summary["test"]["uses_reference"] == "no"


def test_the_baseline_takes_the_pairs_that_a_store_kept(run, toy, tmp_path):
    texts = toy["source"], toy["target"]
    made = attribute(toy["teacher"], *texts, method="attention", max_tokens=5, out=tmp_path / "maps", progress=False)
    guided, baseline = (run(method, maps=made.folder, method=method).summary for method in ("attention", "none"))
    assert guided["pairs"]["train"] == baseline["pairs"]["train"] == made.summary["pairs"] < 41


def test_a_student_follows_a_store_that_truncated(run, toy, tmp_path):
    options = {"method": "attention", "truncate": True, "max_length": 6, "progress": False}
    maps = attribute(toy["teacher"], toy["source"], toy["target"], out=tmp_path / "maps", **options).folder
    result = run(maps=maps, **{name: None for name in toy if name.startswith(("valid", "test"))})
    assert (
        sum(result.summary["truncated"].values())
        == sum("truncated" in x.flags or "cut" in x.flags for x in open_maps(maps))
        > 0
    )
    assert "Truncated in train" in str(result)


def test_maps_that_do_not_belong_are_refused_before_training(run, toy, tmp_path):
    def store(name, split="test_", **options):
        texts, options = (toy[f"{split}source"], toy[f"{split}target"]), {"method": "attention", **options}
        return attribute(toy["teacher"], *texts, out=tmp_path / name, progress=False, **options).folder

    reordered = lines(toy["target"])[::-1]
    other = marian_tokenizer(tmp_path, codes=["extra"])
    for options, cause in [
        ({"test_maps": toy["valid_maps"]}, "made for another source"),
        ({"target": reordered}, "made for another target"),
        ({"tokenizer": other}, "made with the tokenizer of"),
        ({"test_maps": store("l2", reduce="l2")}, "differ in reduce"),
        ({"test_maps": store("saliency", method="saliency")}, "differ in method"),
        ({"method": "saliency"}, "has no 'saliency' maps"),
        ({"test_maps": None}, "needs `test_maps`"),
        ({"test_source": None}, "`test_target` needs `test_source`"),
    ]:
        with pytest.raises(ValueError, match=cause):
            run(**options)
    assert not (tmp_path / "student").exists()


def test_a_map_with_other_tokens_is_refused_by_its_line(run, monkeypatch, tmp_path):
    monkeypatch.setattr("attnkern._decoding.seq2seq.sides.Side.wrap", lambda self, words: words)
    with pytest.raises(ValueError, match=r"map for line 1 in .* has other tokens"):
        run()
    assert not (tmp_path / "student").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"op": "divide"}, "`op` must be one of"),
        ({"size": "huge"}, "`size` must be one of"),
        ({"heads": "4"}, "heads are 0 to 3"),
        ({"shape": {"depth": 2}}, "no 'depth'"),
        ({"shape": {"width": 30}}, "among 4 heads"),
        ({"learning_rate": float("nan")}, "`learning_rate`"),
        ({"seed": -1}, "seed"),
        ({"beams": 0}, "`beams`"),
    ],
)
def test_bad_options_are_named(run, options, cause):
    with pytest.raises(ValueError, match=cause):
        run(**options)


def test_the_command_refuses_what_does_not_apply(toy, tmp_path, capsys):
    assert main([*arguments(toy, tmp_path), "--arch=lstm"]) == 1
    assert main(["train", f"--source={toy['source']}", f"--out={tmp_path}"]) == 1
    assert [line.split()[1:4] for line in capsys.readouterr().err.splitlines()] == [
        ["--teacher", "does", "not"],
        ["give", "--teacher,", "whose"],
    ]


def test_a_damaged_or_newer_student_is_named(run, tmp_path):
    record = run().folder / "student.json"
    record.write_text(json.dumps({**json.loads(record.read_text()), "format_version": 99}))
    with pytest.raises(ValueError, match="newer attnkern"):
        open_student(record.parent)
    record.write_text("{")
    with pytest.raises(ValueError, match="damaged"):
        open_student(record.parent)
    with pytest.raises(ValueError, match="no finished student"):
        open_student(tmp_path)


@pytest.mark.slow
def test_two_ranks_match_one_process(run, toy, tmp_path):
    """With dropout. 41 pairs leave a last batch of one, so a rank idles; `replace` leaves weights without gradient."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    done = python(
        *launcher, "-m", "--", "attnkern", *arguments(toy, tmp_path / "ranks"), "--op=replace", "--device=cpu"
    )
    assert done.returncode == 0, done.stderr
    alone, ranks = run(op="replace", device="cpu"), json.loads((tmp_path / "ranks/summary.json").read_text())
    assert ranks["environments"][0]["ranks"] == 2
    assert ranks["epochs"] == [pytest.approx(epoch, rel=1e-5) for epoch in alone.summary["epochs"]]
    assert ranks["test"] == alone.summary["test"]
    # A key's bias moves every score alike, so its gradient is rounding noise, which Adam scales up.
    found, expected = (
        {name: x for name, x in weights(folder).items() if not name.endswith("k_proj.bias")}
        for folder in (tmp_path / "ranks", alone.folder)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_result(run, toy, tmp_path):
    script = (
        "import os, sys; from attnkern.cli import main; from attnkern._fitting._loop import _Trainer as T\n"
        "step = T.step\n"
        "T.step = lambda self, *rest: os.kill(os.getpid(), 9) if self.state.step == 9 else step(self, *rest)\n"
        "main(sys.argv[1:])"
    )
    killed = python("-c", script, *arguments(toy, tmp_path / "killed"), "--checkpoint-steps=4", "--device=cpu")
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert (tmp_path / "killed/checkpoint.safetensors").exists()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        resumed, clean = run("killed", device="cpu"), run("clean", device="cpu")
    finally:
        torch.set_num_threads(threads)
    assert resumed.summary == clean.summary
    torch.testing.assert_close(weights(resumed.folder), weights(clean.folder), rtol=0, atol=0)
