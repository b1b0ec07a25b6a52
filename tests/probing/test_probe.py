import csv
import gc
import json
import shutil
import tracemalloc

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from attnkern._core.errors import InputError
from attnkern._decoding.loading import load_model
from attnkern.probing import probe
from attnkern.probing._engine import PAPER_KINDS
from attnkern.probing._prober import Prober
from tests.models import SEQ2SEQ, build
from tests.probing.translators import SENTENCES, save_marian


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_marian(tmp_path_factory.mktemp("marian"))


@pytest.fixture
def run(folder, tmp_path):
    def run(source=SENTENCES[:4], out="run", model=folder, **options):
        return probe(model, source, out=tmp_path / out, **{"target_lang": "en", "progress": False, **options})

    return run


def test_the_stored_files(run, tmp_path):
    path = tmp_path / "source.txt"
    lines = [SENTENCES[0], "", "word " * 200, "A <pad> cat\u2028sat.", " ", SENTENCES[1]]
    path.write_text("\r\n".join(lines), encoding="utf-8-sig")
    result = run(path)

    records = [json.loads(line) for line in (result.folder / "tokens.jsonl").read_text("utf-8").splitlines()]
    assert records == list(result.sentences())
    assert [(record["line"], record["source"]) for record in records] == [(n, lines[n - 1]) for n in (1, 4, 6)]
    for record in records:
        assert tuple(record["preserved"]) == PAPER_KINDS
        columns = [record[name] for name in ("token_ids", "tokens", "pieces", "words", "classes", "forced")]
        assert len({len(column) for column in (*columns, *record["preserved"].values())}) == 1

    summary = json.loads((result.folder / "summary.json").read_text())
    assert summary == result.summary
    assert summary["format_version"] == 1
    cut = [record["line"] for record in records if record["token_ids"][-1] != 1]
    assert summary["first_lines"] == {"cut": cut, "blank": [2, 5], "too_long": [3]}
    assert summary["environments"][0]["backend"] == ("triton" if torch.cuda.is_available() else "cpu")
    assert "1 sentence skipped for having over 128 tokens: line 3" in str(result)
    assert "cut at 8 tokens" in str(result)


def test_some_kinds_give_their_own_rows_and_no_aggregate(run):
    whole, part = (run(out=name, kinds=name).summary["tokens"]["preserved"] for name in ("all", "only_max,uniform"))
    assert part == {kind: whole[kind] for kind in ("uniform", "only_max")}


def test_a_language_with_no_word_list_gets_the_overall_rates(run, tmp_path):
    result, listed = run(target_lang="ro"), run(out="listed")
    rates = {kind: counts["all"] for kind, counts in listed.summary["tokens"]["preserved"].items()}
    assert result.summary["tokens"]["preserved"] == {
        k: {"function": 0, "content": 0, "all": n} for k, n in rates.items()
    }
    for text in (str(result), (result.folder / "report.html").read_text("utf-8")):
        assert "Give --function-words FILE" in text
    with (result.folder / "tables/preservation.csv").open(encoding="utf-8-sig") as file:
        assert {row["class"] for row in csv.DictReader(file)} == {"all"}

    (tmp_path / "words").write_text("# Romanian\nși\n")
    supplied = run(out="supplied", target_lang="ro", function_words=tmp_path / "words")
    assert supplied.summary["tokens"]["counted"]["content"] > 0
    assert "--function-words" not in str(supplied)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_an_interrupted_run_resumes_to_the_same_files(run, tmp_path, monkeypatch, batch_size):
    lines = ["", *SENTENCES[:10], ""]
    expected = run(lines, "whole", batch_size=1)
    original, seen = Prober.run, []

    def interrupted(self, window, *rest):
        seen.append(window[0].number)
        if len(seen) == 2:
            raise KeyboardInterrupt
        return original(self, window, *rest)

    monkeypatch.setattr(Prober, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(lines, batch_size=1)
    with (tmp_path / "run/tokens.jsonl").open("a") as file:
        file.write('{"line":9}\n{"line":10,"sou')  # as a kill in the middle of a write leaves it
    run(lines, batch_size=batch_size)
    result = run(lines)
    assert seen == [1, 9, 9]
    if batch_size == 1:
        for name in ("tokens.jsonl", "skipped.jsonl", "summary.json", "report.html"):
            assert (result.folder / name).read_bytes() == (expected.folder / name).read_bytes()
    rounded = dict.fromkeys(["logprob", "logprob_change", "attention"])  # their last digit depends on the batch
    assert [record | rounded for record in result.sentences()] == [record | rounded for record in expected.sentences()]


@pytest.fixture(scope="module")
def finished(folder, tmp_path_factory):
    return probe(folder, SENTENCES[:4], out=tmp_path_factory.mktemp("run"), target_lang="en", progress=False).folder


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"source": SENTENCES[1:5]}, "source"),
        ({"layers": "last"}, "layers"),
        ({"heads": [0]}, "heads"),
        ({"seed": 1}, "seed"),
        ({"permutations": 2}, "permutations"),
        ({"sweep": "layers"}, "sweep"),
        ({"reference": SENTENCES[:4], "truncate": True}, "truncate, reference"),
        ({"prefix": "a "}, "prefix"),
        ({"keys": "sentence"}, "keys"),
        ({"max_new_tokens": 3}, "decoding"),
        ({"target_lang": "fr"}, "target_lang, function_words"),
    ],
)
def test_a_different_run_is_not_overwritten_unasked(run, finished, tmp_path, change, named):
    path = shutil.copytree(finished, tmp_path / "run") / "tokens.jsonl"
    before = path.read_bytes()
    with pytest.raises(InputError, match=f"differs in {named}\\."):
        run(**change)
    assert path.read_bytes() == before
    run(**change, overwrite=True)
    assert path.read_bytes() != before


def test_a_loaded_model_is_left_as_it_was_and_known_by_its_weights(run, folder):
    model = tf.AutoModelForSeq2SeqLM.from_pretrained(folder, dropout=0.5).train()
    expected = list(run(out="named").sentences())
    with torch.autocast("cpu"):
        assert list(run(model=model).sentences()) == expected
    assert all(module.training for module in model.modules())
    model.model.decoder.layers[1].fc1.weight.data[3, 3] += 1
    with pytest.raises(InputError, match="differs in model"):
        run(model=model)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_corpus(run, folder):
    model, tokenizer = tf.AutoModelForSeq2SeqLM.from_pretrained(folder), tf.AutoTokenizer.from_pretrained(folder)
    options = {"model": model, "tokenizer": tokenizer, "max_new_tokens": 1, "layers": "last", "batch_size": 16}
    options["kinds"] = "uniform"

    def peak(count):
        gc.collect()
        tracemalloc.start()
        try:
            run(("The cat." for _ in range(count)), str(count), **options)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    run(["The cat."], **options)  # the first run imports and caches
    assert peak(1024) < 1.3 * peak(256)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_lang": None}, "`target_lang`"),
        ({"source": None, "source_lang": "de"}, "bundled sentences are English"),
        ({"prefix": "\udce9"}, "`prefix`"),
        ({"batch_size": 0}, "`batch_size`"),
        ({"stop": "."}, "`stop` is for decoder-only models"),
        ({"kinds": "aggregate"}, "`kinds`"),
        ({"permutations": 0}, "`permutations`"),
        ({"permutations": 2, "kinds": "uniform"}, "needs random_permute"),
        ({"sweep": "both"}, "`sweep`"),
        ({"source": None, "reference": ["A cat."]}, "`reference` needs `source`"),
        ({"reference": ["A cat."]}, "no partner"),
        ({"heads": "4"}, "heads are 0 to 3"),
        ({"device": "abacus"}, "device 'abacus'"),
        ({"device": "cpu", "backend": "cuda"}, "cuda backend"),
        ({"max_source_tokens": 129}, "128 positions"),
    ],
)
def test_bad_settings_write_nothing(run, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        run(**options)
    assert not (tmp_path / "run").exists()


def test_a_corpus_with_nothing_that_fits_is_a_failure(run):
    with pytest.raises(InputError, match="no sentence fits in 2 tokens"):
        run(max_source_tokens=2)


@pytest.mark.parametrize("family", SEQ2SEQ)
def test_tied_weights_are_not_missing_and_half_precision_is_widened(family, tmp_path):
    build(family).bfloat16().save_pretrained(tmp_path)
    assert load_model(str(tmp_path), torch.device("cpu"), "float32").dtype == torch.float32


def test_bad_models(run, folder, tmp_path):
    for family in ("gpt2", "t5", "bart"):
        build(family).save_pretrained(tmp_path / family)
        with pytest.raises(InputError, match="tokenizer"):
            run(model=tmp_path / family)
    tf.PegasusConfig().save_pretrained(tmp_path / "other")
    with pytest.raises(InputError, match="'pegasus' model"):
        run(model=tmp_path / "other")
    with pytest.raises(InputError, match="but the model has only 48"):
        run(model=tmp_path / "t5", tokenizer=folder)

    tf.BartForSequenceClassification(build("bart").config).save_pretrained(tmp_path / "classifier")
    with pytest.raises(InputError, match="is a BartForSequenceClassification"):
        run(model=tmp_path / "classifier")

    path = shutil.copytree(folder, tmp_path / "damaged") / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(path).items() if "layers.2.fc1" not in name}, path)
    with pytest.raises(InputError, match="lacks 2 of its weights"):
        run(model=path.parent)
    path.write_bytes(b"half a download")
    with pytest.raises(InputError, match="cannot load the model"):
        run(model=path.parent)
