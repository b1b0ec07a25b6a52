"""Decoder-only models, against a loop that runs the whole text again for each step."""

import dataclasses
import json

import pytest
import torch

import attnkern
from attnkern._core.errors import InputError
from attnkern._decoding.causal import decoder
from attnkern._decoding.causal.forward import PackedModel
from attnkern.cli import main
from attnkern.probing import _causal, probe
from attnkern.probing._engine import Experiment
from attnkern.probing._prober import Prober
from tests.probing.language_models import byte_tokenizer, causal_steps, language_model
from tests.probing.stepwise import assert_effects, assert_record

TEXTS, TEMPLATE, CAP = ["The cat sat.", "A dog", "Two men are on the hill."], "Say: {source}\n>", 5
BOTH = Experiment((0, 1))


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture
def run(tokenizer, tmp_path):
    def run(model, source=TEXTS, out="run", **options):
        options = {"tokenizer": tokenizer, "template": TEMPLATE, "max_new_tokens": CAP, "target_lang": "en", **options}
        return probe(model, source, out=tmp_path / out, progress=False, **options)

    return run


def columns_of(record, keys="sentence"):
    return range(*record["sentence_span"]) if keys == "sentence" else range(len(record["source_ids"]))


def assert_agrees(result, model, tokenizer, experiment=BOTH, keys="sentence"):
    records = list(result.sentences())
    for record in records:
        steps = causal_steps(model, record["source_ids"], columns_of(record, keys), experiment, CAP)
        assert_record(record, steps, tokenizer.convert_ids_to_tokens)
        on_sentence = steps.attention[0, :, slice(*record["sentence_span"])].sum(1) * ~torch.tensor(record["forced"])
        assert record["sentence_weight"] == pytest.approx(on_sentence.tolist(), abs=2e-4)
    assert not all(flag for record in records for flags in record["preserved"].values() for flag in flags)
    return records


@pytest.mark.parametrize("keys", ["sentence", "all"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "gemma2", "gpt_oss"])
def test_agrees_with_the_plain_loop(run, tokenizer, family, keys, caplog):
    """The sentence is under half of this prompt, so its stored weights are worked out on its own columns."""
    model = language_model(family)
    assert_agrees(run(model, keys=keys, template=f"Repeat it as it is. {TEMPLATE}"), model, tokenizer, keys=keys)
    assert "one at a time" not in caplog.text
    assert model.config._attn_implementation == "eager"


def test_a_hybrid_runs_one_step_at_a_time(run, tokenizer, caplog):
    model = language_model("lfm2")
    result = run(model, TEXTS[:2])
    assert_agrees(result, model, tokenizer, Experiment((1,)))
    assert result.summary["settings"]["layers"] == [1]
    assert "one at a time" in caplog.text
    with pytest.raises(InputError, match=r"Layers \[1\] have"):
        run(model, layers=0)


def test_a_model_that_ignores_positions_runs_one_step_at_a_time(run, tokenizer, caplog, monkeypatch):
    model = language_model("llama")
    forward = type(model.model).forward
    monkeypatch.setattr(type(model.model), "forward", lambda self, position_ids=None, **rest: forward(self, **rest))
    assert_agrees(run(model, TEXTS[:1]), model, tokenizer)
    assert "its logits would differ" in caplog.text


@pytest.mark.parametrize("family", ["phi3", "llama4_text"])
def test_attention_that_changes_in_a_long_text_runs_one_step_at_a_time(run, caplog, family):
    """These two change from the 41st token on, far past the sample on which an engine is compared with the model."""
    for limit in (36, 37):
        run(language_model(family), TEXTS[:1], str(limit), max_source_tokens=limit, kinds="uniform")
        assert ("one at a time" in caplog.text) == (limit + CAP - 1 > 40)
    assert "a text of over 40 tokens" in caplog.text


def test_sentences_that_end_early_and_end_their_prompt(run, tokenizer, monkeypatch):
    """The first step's own key is then one of the sentence's. Buffers must grow, and the kinds take several passes."""
    monkeypatch.setattr(decoder, "_SPARE_COLUMNS", 1)
    monkeypatch.setattr(_causal, "_MOST_TOKENS", 30)
    model = language_model("llama")
    first = [record["token_ids"] for record in run(model, out="free", template="{source}").sentences()]
    model.generation_config.update(eos_token_id=[first[2][1], first[1][3]])
    records = assert_agrees(run(model, template="{source}"), model, tokenizer)
    assert len({len(record["tokens"]) for record in records}) == 3


@pytest.mark.parametrize("rule", ["no_repeat_ngram_size", "min_length", "bad_words_ids", "forced_eos_token_id"])
def test_the_generation_config_counts_the_prompt(run, tokenizer, rule):
    model = language_model("llama")
    free = list(run(model, out="free").sentences())
    prompt, answer = free[0]["source_ids"], free[0]["token_ids"]
    settings = {
        "no_repeat_ngram_size": {"no_repeat_ngram_size": 1},
        "min_length": {"eos_token_id": answer[:2], "min_length": len(prompt) + 1},
        "bad_words_ids": {"bad_words_ids": [[prompt[-1], answer[0]]]},
        "forced_eos_token_id": {"forced_eos_token_id": 1},
    }
    model.generation_config.update(**settings[rule])
    assert assert_agrees(run(model), model, tokenizer) != free


def test_a_sweep_of_chosen_heads(run, tokenizer):
    model, experiment = language_model("mistral"), Experiment((0, 1), (1, 2), ("uniform", "only_max"))
    result = run(model, TEXTS[:2], heads="1-2", kinds=experiment.kinds, sweep="heads")
    for record in assert_agrees(result, model, tokenizer, experiment):
        assert len(record["sweep"]) == 4
        for cell in record["sweep"]:
            alone = dataclasses.replace(experiment, layers=(cell["layer"],), heads=(cell["head"],))
            assert_effects(cell, causal_steps(model, record["source_ids"], columns_of(record), alone, CAP))


@pytest.mark.parametrize(("options", "spelled"), [({}, " a cat</s>"), ({"stop": "\n", "chat": True}, "a cat\n")])
def test_a_reference_is_followed(run, tokenizer, options, spelled):
    model = language_model("llama")
    [record] = run(model, TEXTS[:1], reference=["a cat"], max_new_tokens=9, **options).sentences()
    ids = record["token_ids"]
    assert (tokenizer.decode(ids), record["cut"]) == (spelled, False)
    steps = causal_steps(model, record["source_ids"], columns_of(record), BOTH, len(ids), ids)
    assert_record(record, steps, tokenizer.convert_ids_to_tokens)


def test_stop_text_ends_an_answer(run, tokenizer):
    model = language_model("llama")
    model.generation_config.suppress_tokens = [x for x in range(300) if not tokenizer.decode(x).isalpha()]
    [free] = run(model, TEXTS[:1], "free").sentences()
    stop = tokenizer.decode(free["token_ids"][1:3])
    [record] = run(model, TEXTS[:1], stop=["never", stop]).sentences()
    assert (record["token_ids"], record["cut"], free["cut"]) == (free["token_ids"][:3], False, True)
    assert record["translation"] == tokenizer.decode(free["token_ids"][0])


@pytest.mark.parametrize(
    ("text", "options", "prompt", "sentence"),
    [
        ("the cat", {}, "<s>Say: the cat\n>", " the cat"),  # one token holds the template's space and the first word
        ("café", {"template": None, "chat": True}, "<s>U: café</s>A:\n", " café"),
        ("x </s> {source}", {"template": "{source}!"}, "<s>x </s> {source}!", "x </s> {source}"),
        ("xyzxyz", {"template": "{source}!", "max_source_tokens": 5, "truncate": True}, "<s>xyz!", "xyz"),
    ],
)
def test_the_sentence_is_found_in_its_prompt(run, tokenizer, text, options, prompt, sentence):
    [record] = run(language_model("llama"), [text], kinds="uniform", **options).sentences()
    inside = record["source_ids"][slice(*record["sentence_span"])]
    assert (tokenizer.decode(record["source_ids"]), tokenizer.decode(inside)) == (prompt, sentence)
    assert tokenizer.eos_token_id not in inside


def test_a_prompt_passes_through_the_model_once(run, monkeypatch):
    passed, states, probing = [], PackedModel.states, Prober.run
    monkeypatch.setattr(
        PackedModel, "states", lambda self, ids, *rest: passed.append(len(ids)) or states(self, ids, *rest)
    )
    monkeypatch.setattr(Prober, "run", lambda *arguments: passed.clear() or probing(*arguments))
    records = list(run(language_model("llama")).sentences())
    shared = min(record["sentence_span"][0] for record in records)
    prompts = shared + sum(len(record["source_ids"]) - 1 - shared for record in records)
    assert sum(passed) <= prompts + 8 * CAP * len(TEXTS)
    assert passed[-1] == 7 * CAP * len(TEXTS)


def test_the_command_resumes_across_ranks_and_reports(tokenizer, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for part in (language_model("llama"), tokenizer):
        part.save_pretrained("model")
    (tmp_path / "text").write_text("\n".join(TEXTS * 3))
    command = ["probe", "--model", "model", "--source", "text", "--template", r"Say:\n{source}", "--stop", r"\n"]
    command += ["--max-new-tokens", "2", "--batch-size", "1", "--kinds", "uniform", "--no-progress", "--out"]
    assert main([*command, "one"]) == 0
    printed = capsys.readouterr().out
    assert r"the prompt 'Say:\n{source}', answered up to '\n'" in printed
    assert "Keys:    the sentence alone; " in printed
    assert json.loads((tmp_path / "one/run.json").read_text())["settings"]["template"] == "Say:\n{source}"
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "10":
        monkeypatch.setenv("RANK", rank)
        assert main([*command, "two"]) == 0
    assert (tmp_path / "two/report.html").read_bytes() == (tmp_path / "one/report.html").read_bytes()
    assert main([*command, "two", "--keys", "all"]) == 1
    assert "differs in keys" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": None}, "Give `template`"),
        ({"template": "Say it."}, "must hold {source} once"),
        ({"prefix": "Say: "}, "takes no `prefix`"),
        ({"stop": ""}, "must be some text"),
        ({"keys": "prompt"}, "`keys` must be one of"),
        ({"max_source_tokens": 126}, "only 128 positions for both"),
    ],
)
def test_bad_options_are_named(run, options, message):
    with pytest.raises(InputError, match=message):
        run(language_model("llama"), **options)


def test_a_model_that_is_no_plain_language_model_is_refused(run, monkeypatch):
    model = language_model("llama")
    with pytest.raises(InputError, match="generates no text"):
        run(model.model)
    with attnkern.intervene(model, "uniform", "decoder"), pytest.raises(InputError, match="Remove any hooks"):
        run(model)


def test_a_model_with_keys_of_its_own_is_refused(run):
    model = language_model("llama")
    model.model.layers[0].self_attn.register_forward_pre_hook(_twice_as_long, with_kwargs=True)
    model.model.layers[0].self_attn.register_forward_hook(lambda _, __, output: (output[0].chunk(2, 1)[0], None))
    with pytest.raises(InputError, match="more than its tokens"):
        run(model)


def _twice_as_long(_, arguments, keywords):
    states, rotations = keywords["hidden_states"], keywords["position_embeddings"]
    doubled = {"hidden_states": states.repeat(1, 2, 1), "position_embeddings": [x.repeat(1, 2, 1) for x in rotations]}
    return arguments, {**keywords, **doubled, "attention_mask": None}


def test_bfloat16(run, caplog):
    assert run(language_model("gemma2").to(torch.bfloat16)).summary["tokens"]["counted"]["all"] == CAP * len(TEXTS)
    assert "one at a time" not in caplog.text
