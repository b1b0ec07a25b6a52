"""What is stored for a Transformer, under each option, against the plain loop."""

import dataclasses
import json

import pytest
import transformers as tf

from attnkern.probing import probe
from attnkern.probing._engine import Experiment
from tests.attribution.teachers import two_vocabularies
from tests.probing.stepwise import assert_effects, assert_record, transformer_steps
from tests.probing.translators import SENTENCES, marian_tokenizer, multilingual_tokenizer, translator

ALL, CAP = Experiment((0, 1, 2)), 6
TEXTS = ["The cat sat.", SENTENCES[0], "A dog"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return marian_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def run(tokenizer, tmp_path):
    def run(model, source=TEXTS, **options):
        options = {"tokenizer": tokenizer, "target_lang": "en", "max_new_tokens": CAP, **options}
        return probe(model, source, out=tmp_path / "run", overwrite=True, progress=False, **options)

    return run


@pytest.mark.parametrize("family", ["t5", "marian"])
@pytest.mark.parametrize(("layers", "heads"), [((0, 1, 2), None), ((0, 2), (1, 2)), ((1,), (3,))])
def test_log_probabilities_and_applied_weights(run, tokenizer, family, layers, heads):
    model = translator(family, vocab_size=120)
    model.generation_config.update(forced_bos_token_id=7, suppress_tokens=list(range(60, 90)), no_repeat_ngram_size=1)
    for record in run(model, layers=layers, heads=heads).sentences():
        steps = transformer_steps(model, record["source_ids"], Experiment(layers, heads), CAP)
        assert_record(record, steps, tokenizer.convert_ids_to_tokens)
        assert record["source_tokens"] == [*tokenizer.tokenize(record["source"]), "</s>"]
        assert not {"predicted", "permutations_preserved", "sweep", "source_cut"} & set(record)


@pytest.mark.parametrize(
    ("family", "options", "cells"),
    [
        ("t5", {"sweep": "layers"}, [(0, None), (1, None), (2, None)]),
        ("marian", {"sweep": "layers", "layers": "1-2", "heads": (0, 3)}, [(1, None), (2, None)]),
        ("marian", {"sweep": "heads", "layers": "0,2", "heads": (1, 3)}, [(0, 1), (0, 3), (2, 1), (2, 3)]),
    ],
)
def test_a_sweep_changes_each_cell_alone(run, family, options, cells):
    model = translator(family, vocab_size=120)
    records = list(run(model, TEXTS[:2], **options).sentences())
    for record in records:
        sweep = record.pop("sweep")
        assert [(cell["layer"], cell["head"]) for cell in sweep] == cells
        for cell, (layer, head) in zip(sweep, cells, strict=True):
            alone = Experiment((layer,), options.get("heads") if head is None else (head,))
            assert_effects(cell, transformer_steps(model, record["source_ids"], alone, CAP))
    assert records == list(run(model, TEXTS[:2], **{**options, "sweep": None}).sentences())


def test_several_permutations_are_those_of_the_next_seeds(run, tokenizer):
    model, count = translator("marian", vocab_size=120), 12  # more than one pass holds, with the other kinds
    [record] = run(model, TEXTS[:1], permutations=count, seed=3, layers="last").sentences()
    first = Experiment((2,), seed=3)
    assert_record(record, transformer_steps(model, record["source_ids"], first, CAP), tokenizer.convert_ids_to_tokens)
    draws = [dataclasses.replace(first, kinds=("random_permute",), seed=3 + draw) for draw in range(count)]
    winners = [transformer_steps(model, record["source_ids"], draw, CAP).winners for draw in draws]
    assert record["permutations_preserved"] == sum(changed == own for own, changed in winners).tolist()
    assert any(0 < preserved < count for preserved in record["permutations_preserved"])


def test_a_forced_reference(run, tokenizer):
    model, references = translator("t5", vocab_size=120), ["A dog ran.", "No", "It is <pad>"]
    model.generation_config.suppress_tokens = tokenizer("A dog")["input_ids"][-2:-1]
    records = list(run(model, reference=references, max_new_tokens=20).sentences())
    assert [record["translation"] for record in records[:2]] == references[:2]
    assert records[0]["token_ids"] == tokenizer(text_target=references[0])["input_ids"]
    assert None in records[0]["logprob"]  # a banned token
    assert tokenizer.pad_token_id not in records[2]["token_ids"]
    for record in records:
        steps = transformer_steps(model, record["source_ids"], ALL, 20, reference=record["token_ids"])
        assert_record(record, steps, tokenizer.convert_ids_to_tokens)
        assert any(record["predicted"])
        assert not record["cut"]


@pytest.mark.parametrize(
    ("name", "family", "start"),
    [("m2m100", "m2m_100", ["__de__"]), ("nllb", "m2m_100", ["deu_Latn"]), ("mbart25", "mbart", [])],
)
def test_a_reference_is_laid_out_as_the_model_would_generate_it(run, tmp_path, name, family, start):
    tokenizer = multilingual_tokenizer(name, tmp_path)
    options = {"tokenizer": tokenizer, "target_lang": "de", "max_new_tokens": 20}
    [record] = run(translator(family, vocab_size=300), ["A cat."], reference=["a hat"], **options).sentences()
    assert record["tokens"][:-1] == [*start, *tokenizer.tokenize("a hat")]
    assert record["token_ids"][-1] == 1
    assert sum(record["forced"]) == len(start)


def test_long_and_blank_references(run, tmp_path):
    model, table = translator("marian", vocab_size=120), tmp_path / "pairs.tsv"
    table.write_text(f"source\ttarget\nA cat.\t{SENTENCES[0] * 2}\nA dog.\t\nA hat.\ta\n")
    result = run(model, table, reference=table)
    assert [record["line"] for record in result.sentences()] == [3]
    assert (result.summary["first_lines"]["too_long"], result.summary["first_lines"]["blank"]) == ([1], [2])
    records = list(run(model, table, reference=table, truncate=True).sentences())
    assert [(record["line"], record["cut"]) for record in records] == [(1, True), (3, False)]
    assert len(records[0]["tokens"]) == CAP
    assert all("predicted" not in record for record in run(model, table).sentences())


@pytest.mark.parametrize("prefix", ["", "say: ", "say:"])
@pytest.mark.parametrize("kind", ["marian", "t5"])
def test_text_that_spells_a_special_token_stays_text(run, tokenizer, kind, prefix):
    if kind == "t5":
        pieces = ["<pad>", "</s>", "<unk>", "▁", *"<>/:.abcdefghijklmnopqrstuvwxyz_0", ":a"]
        tokenizer = tf.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=1)
    texts = ["a <pad> b </s> c", "a cat"]
    literal, plain = run(translator("t5", vocab_size=120), texts, tokenizer=tokenizer, prefix=prefix).sentences()
    assert [token for token in literal["source_tokens"] if token in ("<pad>", "</s>")] == ["</s>"]
    assert literal["source_tokens"][-1] == "</s>"
    assert "pad" in "".join(literal["source_tokens"])
    assert plain["source_ids"] == tokenizer(prefix + texts[1])["input_ids"]


def test_a_long_source_is_cut_on_request(run, tokenizer):
    model, texts = translator("marian", vocab_size=120), [SENTENCES[0] * 3, "a"]
    whole = tokenizer("say: " + texts[0])["input_ids"]
    options = {"prefix": "say: ", "max_source_tokens": 12}
    assert [record["line"] for record in run(model, texts, **options).sentences()] == [2]
    cut, short = run(model, texts, truncate=True, **options).sentences()
    assert (cut["source_ids"], cut["source_cut"]) == ([*whole[:11], whole[-1]], len(whole))
    assert_record(cut, transformer_steps(model, cut["source_ids"], ALL, CAP), tokenizer.convert_ids_to_tokens)
    assert "source_cut" not in short
    with pytest.raises(ValueError, match="no sentence fits"):  # the prefix leaves no room for a word
        run(model, texts, truncate=True, prefix="say: ", max_source_tokens=len(tokenizer("say:")["input_ids"]))


def test_a_target_word_with_the_sources_padding_id_is_a_word(run, tmp_path):
    model, tokenizer = two_vocabularies(tmp_path)
    model.final_logits_bias[0, tokenizer.pad_token_id] = 100
    [record] = run(model, ["dog"], tokenizer=tokenizer, max_new_tokens=2).sentences()
    assert (record["translation"], record["classes"]) == ("Hund Hund", ["content", "content"])


def test_source_tokens_are_named_by_the_source_vocabulary(run, tokenizer, tmp_path):
    other = {name: index if index < 4 else 123 - index for name, index in tokenizer.get_vocab().items()}
    (tmp_path / "target.json").write_text(json.dumps(other))
    separate = marian_tokenizer(tmp_path, target_vocab_file=str(tmp_path / "target.json"), separate_vocabs=True)
    [record] = run(translator("marian", vocab_size=120), TEXTS[:1], tokenizer=separate).sentences()
    assert record["source_tokens"] == [*tokenizer.tokenize(TEXTS[0]), "</s>"]
    assert [other[name] for name in record["tokens"]] == record["token_ids"]


@pytest.mark.parametrize("family", ["t5", "marian"])
def test_the_sentence_alone(run, tokenizer, family):
    model, outside = translator(family, vocab_size=120), []
    result = run(model, prefix="a cat ", keys="sentence", heads="1-3")
    for record in result.sentences():
        columns = range(len(tokenizer.tokenize("a cat")), len(record["source_ids"]) - 1)
        assert record["sentence_span"] == [columns.start, columns.stop]
        steps = transformer_steps(model, record["source_ids"], Experiment((0, 1, 2), (1, 2, 3)), CAP, columns=columns)
        assert_record(record, steps, tokenizer.convert_ids_to_tokens)
        outside += (1 - steps.attention[0, :, columns].sum(1)).tolist()
    share = sum(outside) / len(outside)
    assert result.summary["outside_sentence"] == {"counted": len(outside), "weight": pytest.approx(share, abs=2e-4)}
    whole = run(model, prefix="a cat ", heads="1-3")
    assert "keys" not in whole.summary["settings"]
    assert f"the whole input; {100 * share:.1f}% of the weight lay outside the sentence" in str(whole)


def test_a_language_without_a_word_list_gets_the_overall_rates(run):
    model = translator("marian", vocab_size=120)
    split, result = run(model).summary, run(model, target_lang="ro")
    for unit in ("tokens", "words"):
        assert result.summary[unit]["counted"]["function"] == result.summary[unit]["counted"]["content"] == 0
    overall = ({kind: x["all"] for kind, x in one["tokens"]["preserved"].items()} for one in (split, result.summary))
    assert next(overall) == next(overall)
    assert result.summary["top"]["tokens"]["only_max"]["all"]["count"]
    page = (result.folder / "report.html").read_text(encoding="utf-8")
    assert all("--function-words FILE" in text for text in (str(result), page))
    assert "% of words." in page
    assert "function," not in (result.folder / "tables/preservation.csv").read_text(encoding="utf-8")
