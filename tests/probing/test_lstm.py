import dataclasses
import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file

from attnkern._core.errors import InputError
from attnkern._fitting import _loop
from attnkern.cli import main
from attnkern.probing import _recurrent, _train, probe, train_lstm
from attnkern.probing._engine import Experiment
from attnkern.probing._lstm.model import LSTMTranslator, Shape
from attnkern.probing._lstm.moses import END, SPECIAL, UNKNOWN, Moses, Vocabulary
from attnkern.probing._lstm.saved import load_lstm
from attnkern.probing._lstm.spacing import CURLY
from tests.damage import as_released, refused, zero_block
from tests.probing.stepwise import assert_record, lstm_steps

WORDS = {"der": "the", "Hund": "dog", "Katze": "cat", "und": "and", "rot": "red", "mit": "with", "Haus": "house"}
ONE = Experiment((0,))


def pairs(count, seed):
    generator = random.Random(seed)
    sentences = [generator.sample(list(WORDS), generator.randint(1, 5)) for _ in range(count)]
    return [" ".join(words) + "." for words in sentences], [
        " ".join(map(WORDS.get, words)) + "." for words in sentences
    ]


TRAIN, TEST = pairs(400, 0), pairs(12, 1)


def train(out, source=TRAIN[0], target=TRAIN[1], **options):
    defaults = {"source_lang": "de", "target_lang": "en", "batch_size": 32, "learning_rate": 0.02, "epochs": 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(_train.SIZES, "small", dataclasses.replace(_train.SIZES["small"], shape=Shape(32, 2, 0.1)))
        return train_lstm(source, target, out=out, progress=False, device="cpu", **{**defaults, **options})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    test = {"test_source": ["", *TEST[0], "der"], "test_target": ["alone", *TEST[1], ""]}
    return train(tmp_path_factory.mktemp("lstm"), [*TRAIN[0], "der " * 51], [*TRAIN[1], "the"], epochs=12, **test)


@pytest.fixture
def run(trained, tmp_path):
    def run(source=TEST[0], model=trained.folder, **options):
        return probe(model, source, out=tmp_path / "run", overwrite=True, progress=False, **options)

    return run


def test_it_learns_and_the_probe_sees_the_translations_that_were_scored(trained, run):
    summary = trained.summary
    assert summary["test"]["bleu"] > 80
    assert f"BLEU {summary['test']['bleu']:.2f}  nrefs:1|case:mixed" in str(trained)
    assert summary["pairs"] == {"train": 380, "valid": 20, "test": 12}
    assert summary["skipped"] == {"train": {"too_long": 1}, "test": {"blank": 2}}
    names = {path.name for path in trained.folder.iterdir() if path.name[0] != "."}
    assert "report.html" in names
    assert names - {"report.html", "tables", "figures"} == {
        "lstm.json",
        "model.safetensors",
        "run.json",
        "summary.json",
        "translations.txt",
    }
    result = run()
    written = (trained.folder / "translations.txt").read_text().splitlines()
    assert written == ["", *(record["translation"] for record in result.sentences()), ""]
    counts = result.summary["tokens"]
    assert counts["preserved"]["zero_out"]["all"] < counts["preserved"]["only_max"]["all"]
    for record in result.sentences():
        assert record["classes"] == [
            "function" if token in ("the", "and", "with", ".", "</s>") else "content" for token in record["tokens"]
        ]


@pytest.mark.parametrize("options", [{}, {"batch_size": 5, "backend": "reference"}, {"max_new_tokens": 3, "seed": 4}])
def test_the_probe_agrees_with_the_plain_loop(trained, run, options):
    weights, names = load_file(trained.folder / "model.safetensors"), load_lstm(trained.folder).target_vocabulary
    experiment = dataclasses.replace(ONE, seed=options.get("seed", 0))
    for record in run([*TEST[0], "Hund", "ein fremdes Wort"], **options).sentences():
        steps = lstm_steps(weights, record["source_ids"], experiment, options.get("max_new_tokens", 256))
        assert_record(record, steps, names.__getitem__)
        assert record["cut"] == (steps.tokens[-1] != END)


def test_a_reference_and_several_permutations(trained, run):
    weights, names = load_file(trained.folder / "model.safetensors"), load_lstm(trained.folder).target_vocabulary
    references = [TEST[1][0], "the unheard-of dog.", TEST[1][3]]
    records = list(run(TEST[0][:3], reference=references, permutations=3).sentences())
    assert records[1]["tokens"] == ["the", "<unk>", "dog", ".", "</s>"]
    assert records[1]["classes"][1] == "content"
    for record in records:
        draws = [
            lstm_steps(weights, record["source_ids"], dataclasses.replace(ONE, seed=seed), 256, record["token_ids"])
            for seed in range(3)
        ]
        assert_record(record, draws[0], names.__getitem__)
        assert record["permutations_preserved"] == sum(d.winners[1] == d.winners[0] for d in draws).tolist()


def test_training_computes_the_model_that_is_probed(trained):
    model, weights = load_lstm(trained.folder), load_file(trained.folder / "model.safetensors")
    source, target = torch.tensor([[5, 6, 7, 4], [8, 4, 0, 0]]), torch.tensor([[6, 4, END, 0], [5, 7, 4, END]])
    states, labels, weight, bias, _ = model(source, target, *((x != 0).sum(1).tolist() for x in (source, target)))
    logits = (states @ weight.T + bias).index_fill(1, torch.tensor(model.banned), -torch.inf)
    sides = [(s[s > 0].tolist(), t[t > 0].tolist()) for s, t in zip(source, target, strict=True)]
    expected = torch.cat([lstm_steps(weights, s, ONE, 9, t).logprobs[0] for s, t in sides])
    torch.testing.assert_close(logits.log_softmax(1)[range(len(labels)), labels], expected, atol=1e-4, rtol=0)


def test_all_counterfactuals_of_a_batch_come_from_one_call(run, monkeypatch):
    original, calls = _recurrent.counterfactuals, []

    def counted(*operands, kinds, **options):
        calls.append(len(kinds))
        return original(*operands, kinds=kinds, **options)

    monkeypatch.setattr(_recurrent, "counterfactuals", counted)
    run(permutations=3)
    assert calls == [9]


def test_the_command_line_takes_the_folder_and_its_languages(trained, tmp_path, capsys):
    (tmp_path / "test.de").write_text("\n".join(["der <pad> </s>", "der Hund und Katze."]))
    options = ["--source", str(tmp_path / "test.de"), "--out", str(tmp_path / "run"), "--max-source-tokens", "4"]
    assert main(["probe", "--model", str(trained.folder), *options, "--truncate", "--permutations", "2"]) == 0
    assert "keep_max_uniform" in capsys.readouterr().out
    literal, cut = map(json.loads, (tmp_path / "run/tokens.jsonl").read_text().splitlines())
    assert literal["source_ids"][1:] == [UNKNOWN] * 3
    assert (cut["source_tokens"], cut["source_cut"]) == (["der", "Hund", "und", "Katze"], 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source_lang": "en"}, "source language is 'de'"),
        ({"target_lang": "fr"}, "target language is 'en'"),
        ({"source": None}, "bundled sentences are English"),
        ({"sweep": "heads"}, "nothing to `sweep`"),
        ({"layers": "1"}, "layers are 0 to 0"),
        ({"tokenizer": "t5"}, "no `tokenizer`"),
    ],
)
def test_options_that_do_not_fit(run, options, message):
    with pytest.raises(InputError, match=message):
        run(**options)


def test_a_damaged_or_newer_folder(trained, run, tmp_path):
    folder = shutil.copytree(trained.folder, tmp_path / "copy")
    config = json.loads((folder / "lstm.json").read_text())
    for change, message in (({"format_version": 2}, "newer"), ({"target_vocabulary": SPECIAL}, "damaged")):
        (folder / "lstm.json").write_text(json.dumps(config | change))
        with pytest.raises(InputError, match=message):
            run(model=folder)
    (folder / "lstm.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(b"half")
    with pytest.raises(InputError, match="damaged"):
        run(model=folder)


def test_training_resumes_exactly(tmp_path, monkeypatch):
    data = {"source": TRAIN[0][:100], "target": TRAIN[1][:100], "checkpoint_steps": 2}
    whole, step, steps = train(tmp_path / "whole", **data), _loop._Trainer.step, []

    def interrupted(self, *rest):
        steps.append(self.state.step)
        if len(steps) == 6:
            raise KeyboardInterrupt
        step(self, *rest)

    monkeypatch.setattr(_loop._Trainer, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "broken", **data)
    with pytest.raises(InputError, match="no finished LSTM"):
        probe(tmp_path / "broken", ["der"])
    assert train(tmp_path / "broken", **data).summary == train(tmp_path / "broken", **data).summary == whole.summary
    assert steps == [0, 1, 2, 3, 4, 5, 4, 5]
    assert (tmp_path / "broken/model.safetensors").read_bytes() == (whole.folder / "model.safetensors").read_bytes()
    with pytest.raises(InputError, match="differs in seed"):
        train(tmp_path / "broken", seed=1, **data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source_lang": None}, "`source_lang`"),
        ({"size": "tiny"}, "`size`"),
        ({"epochs": 0}, "`epochs`"),
        ({"strength": 0.5}, "scales the `objective` faithful"),
        ({"objective": "faithful", "strength": -1}, "`strength` must be"),
        ({"seed": -1}, "`seed`"),
        ({"target": None}, "Give `target`"),
        ({"valid_target": ["a"]}, "`valid_target` needs `valid_source`"),
        ({"source": ["der"], "target": ["the"]}, "too few"),
        ({"source": ["der " * 51], "target": ["the"]}, "1 to 50 tokens"),
    ],
)
def test_bad_training_input_writes_nothing(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path / "model", **{"source": TEST[0], "target": TEST[1], **options})
    assert not (tmp_path / "model").exists()


def test_the_paper_size_is_the_papers():
    size, words = _train.SIZES["paper"], Vocabulary(SPECIAL)
    with torch.device("meta"):
        model = LSTMTranslator(size.shape, words, words, "de", "en")
    assert [(x.input_size, x.hidden_size, x.bidirectional) for x in model.encoder] == [(500, 250, True)] * 2
    assert [(x.input_size, x.hidden_size) for x in model.decoder] == [(500, 500)] * 2
    assert {size.recipe.rate(step, 50_000) for step in (0, 49_999)} == {0.001}
    assert size.recipe.steps(160_000)[1] == 50_000


def test_moses_tokens_and_the_vocabulary():
    text = 'A man\'s "R&D" dog, too.'
    tokens = Moses("en").split(text)
    assert tokens == ["A", "man", "'s", '"', "R", "&", "D", '"', "dog", ",", "too", "."]
    assert Moses("en").join(tokens) == text.replace("&", " & ")
    vocabulary = Vocabulary.of([["b", "a", "c", "c"], ["c", "a", "b", "d"]], most=2, least_count=2)
    assert vocabulary.ids("cabd") == [4, 5, UNKNOWN, UNKNOWN]


def recurrent_calls(monkeypatch):
    """For each call of a recurrent layer, whether autocast is on and what cuDNN would compute in."""
    seen, forward = set(), torch.nn.LSTM.forward

    def watched(*arguments):
        seen.add((torch.is_autocast_enabled("cpu"), torch.backends.cudnn.rnn.fp32_precision))
        assert torch.backends.cudnn.allow_tf32 == (torch.backends.cudnn.rnn.fp32_precision == "tf32")
        return forward(*arguments)

    monkeypatch.setattr(torch.nn.LSTM, "forward", watched)
    return seen


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_recurrent_layers_follow_the_matmul_setting_and_never_autocast(precision, matmul, run, monkeypatch, tmp_path):
    matmul.fp32_precision = precision
    seen = recurrent_calls(monkeypatch)
    train(tmp_path / "mixed", *TEST, epochs=1, precision="bfloat16", test_source=TEST[0], test_target=TEST[1])
    run()
    assert seen == {(False, precision)}
    assert (torch.backends.cudnn.allow_tf32, torch.backends.cudnn.rnn.fp32_precision) == (True, "tf32")


@pytest.mark.gpu
def test_the_gpu_agrees_with_the_cpu(trained, tmp_path):
    on_cpu, on_card = (
        probe(trained.folder, TEST[0], out=tmp_path / device, device=device, progress=False).sentences()
        for device in ("cpu", "cuda")
    )
    for expected, found in zip(on_cpu, on_card, strict=True):
        assert (found["tokens"], found["preserved"]) == (expected["tokens"], expected["preserved"])
        assert found["logprob"] == pytest.approx(expected["logprob"], abs=2e-4)  # stored to 4 decimals


# Model-written. The backquote stands for the curly apostrophe.
@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("fr", "L`eau qu`il boit aujourd`hui est « bonne »…"),
        ("en", "The dogs` bowls don`t “matter”, and it`s \u2018fine`."),
        ("it", "Un po` d`acqua."),
        ("de", "„Wie geht`s?“, fragt Hans` Hund. »Gut.«"),
        ("de", "Wie geht's, und wie war's?"),
        ("de", "Ein 'd' ist kein \u2018t` mehr."),
    ],
)
def test_typographic_marks_come_back_as_they_were_written(language, text):
    text, moses = text.replace("`", CURLY), Moses(language)
    assert moses.join(moses.split(text)) == text


def test_either_apostrophe_gives_the_same_ids_and_an_older_models_tokens_still_join():
    straight, curly = "L'eau n'a rien.", f"L{CURLY}eau n{CURLY}a rien."
    vocabulary = Vocabulary.of([Moses("fr").split(straight)], 9, 1)
    assert vocabulary.ids(Moses("fr").split(curly)) == vocabulary.ids(Moses("fr").split(straight))
    older = Moses("fr", curly_apostrophes=False)
    assert older.split(curly)[:3] == ["L", CURLY, "eau"]
    assert older.join(older.split(curly)) == curly


FRENCH = ["the water", "the man"] * 16, [f"L{CURLY}eau est là.", f"L{CURLY}homme n{CURLY}a rien."] * 16


def test_an_lstm_that_knows_its_curly_text_by_heart_scores_100(tmp_path, run):
    test = {"test_source": FRENCH[0][:2], "test_target": FRENCH[1][:2]}
    result = train(tmp_path / "model", *FRENCH, source_lang="en", target_lang="fr", epochs=20, patience=20, **test)
    assert result.summary["test"]["bleu"] == pytest.approx(100)
    first = next(run(FRENCH[0][:1], result.folder).sentences())
    assert (first["tokens"][0], first["classes"][:2]) == (f"L{CURLY}", ["function", "content"])


def test_an_older_checkpoint_resumes_with_the_tokens_that_it_was_trained_on(tmp_path, monkeypatch):
    options = {"source_lang": "en", "target_lang": "fr"}
    with monkeypatch.context() as patch:
        patch.setattr(_train, "knows_curly_apostrophes", lambda folder: False)
        patch.setattr(_train, "save_lstm", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(tmp_path, *FRENCH, **options)
    as_released(tmp_path)
    model = load_lstm(train(tmp_path, *FRENCH, **options).folder)
    assert [model.target_vocabulary[token] for token in model.target_ids(FRENCH[1][0])[:3]] == ["L", CURLY, "eau"]


def test_a_finished_lstm_must_have_its_weights(tmp_path):
    weights = train(tmp_path, *TEST).folder / "model.safetensors"
    zero_block(weights)
    for use in (lambda: train(tmp_path, *TEST), lambda: load_lstm(tmp_path)):
        with refused(tmp_path, r"model\.safetensors is damaged"):
            use()
    weights.unlink()
    as_released(tmp_path)
    with refused(tmp_path, r"model\.safetensors is missing"):
        train(tmp_path, *TEST)


def test_fine_tuning_for_faithfulness_preserves_less_and_resumes_exactly(trained, run, tmp_path, monkeypatch):
    options = {"init": trained.folder, "source_lang": None, "epochs": 1, "learning_rate": 0.01, "checkpoint_steps": 4}
    control, tuned = (train(tmp_path / name, objective=name, **options) for name in ("none", "faithful"))
    assert control.summary["epochs"][0]["train_loss"] < trained.summary["epochs"][0]["train_loss"] / 4
    counts = (run(TRAIN[0][:60], x.folder).summary["tokens"]["preserved"]["aggregate"]["all"] for x in (control, tuned))
    assert next(counts) > next(counts)

    step = _loop._Trainer.step
    with monkeypatch.context() as patch:
        patch.setattr(_loop._Trainer, "step", lambda self, *rest: step(self, *rest) if self.state.step < 6 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(tmp_path / "resumed", objective="faithful", **options)
    with pytest.raises(InputError, match="differs in objective"):
        train(tmp_path / "resumed", objective="entropy", **options)
    resumed = train(tmp_path / "resumed", objective="faithful", **options)
    weights = (load_file(x.folder / "model.safetensors") for x in (resumed, tuned))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_run_that_states_no_strength_resumes_at_the_papers(tmp_path):
    options = {"source": TRAIN[0][:40], "target": TRAIN[1][:40], "objective": "faithful", "epochs": 1}
    assert train(tmp_path / "usual", **options).summary["settings"]["strength"] == _train.DEFAULT_STRENGTH
    weights = (train(tmp_path / "full", strength=1, **options).folder / "model.safetensors").read_bytes()
    assert weights != (tmp_path / "usual/model.safetensors").read_bytes()
    manifest = json.loads((tmp_path / "full/run.json").read_text())
    del manifest["settings"]["strength"]
    (tmp_path / "old").mkdir()
    (tmp_path / "old/run.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="differs in strength"):
        train(tmp_path / "old", strength=0.5, **options)
    assert (train(tmp_path / "old", **options).folder / "model.safetensors").read_bytes() == weights


def test_a_run_that_was_killed_before_its_report_gets_it(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_train.for_training, "write", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(tmp_path, *TEST, epochs=1)
    assert (train(tmp_path, *TEST, epochs=1).folder / "report.html").exists()


def test_a_start_that_does_not_fit(trained, tmp_path):
    with pytest.raises(InputError, match="the same folder"):
        train(trained.folder, init=trained.folder, overwrite=True)
    with pytest.raises(InputError, match="is 'en', but `target_lang` is 'fr'"):
        train(tmp_path / "out", init=trained.folder, target_lang="fr")
    with pytest.raises(InputError, match="is no folder"):
        train(tmp_path / "out", init=tmp_path / "missing")
