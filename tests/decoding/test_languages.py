"""Finding a language among a model's own codes, and starting the target with it."""

import json
import string

import pytest
import torch
import transformers as tf

from attnkern._core.errors import InputError
from attnkern._decoding.rules import Rules
from attnkern._decoding.seq2seq.languages import choose_prefix, set_languages
from attnkern.attribution import attribute, open_maps
from attnkern.probing import probe, train_lstm
from tests.probing.translators import marian_tokenizer, multilingual_tokenizer, translator


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    return {name: multilingual_tokenizer(name, folder) for name in ("nllb", "mbart50", "m2m100")}


def target_token(tokenizer, code):
    rules = set_languages(tf.M2M100Config(), tokenizer, Rules(2, (2,), 9), "en", code)
    return tokenizer.convert_ids_to_tokens(rules.forced_first)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("nllb", {"es": "spa_Latn", "pt-BR": "por_Latn", "ja": "jpn_Jpan", "dut": "nld_Latn", "ar_AR": "arb_Arab"}),
        ("nllb", {"fa": "pes_Arab", "sw": "swh_Latn", "tl": "tgl_Latn", "zh-TW": "zho_Hant", "zh_CN": "zho_Hans"}),
        ("mbart50", {"es": "es_XX", "spa_Latn": "es_XX", "rus": "ru_RU", "zho_Hans": "zh_CN"}),
        ("m2m100", {"spa_Latn": "__es__", "ces": "__cs__", "tgl": "__tl__", "zh-Hant": "__zh__", "iw": "__he__"}),
    ],
)
def test_any_standard_code_finds_the_models_own(tokenizers, name, tokens):
    assert {code: target_token(tokenizers[name], code) for code in tokens} == tokens


@pytest.mark.parametrize(
    ("name", "code", "nearest"),
    [
        ("nllb", "zh", "zho_Hans, zho_Hant"),
        ("nllb", "no", "nno_Latn, nob_Latn"),
        ("nllb", "sr-Latn", "srp_Cyrl"),
        ("mbart50", "zho_Hant", "zh_CN"),
    ],
)
def test_another_script_or_variety_is_not_guessed(tokenizers, name, code, nearest):
    with pytest.raises(InputError, match=f"`target_lang` {code} does not name one .* nearest are {nearest}\\."):
        target_token(tokenizers[name], code)


@pytest.mark.parametrize(
    ("name", "token", "code"),
    [
        ("nllb", "gsw_Latn", "gsw"),
        ("nllb", "swabian", "swabian"),
        ("mbart50", "gsw_CH", "gsw"),
        ("mbart25", "gsw_CH", "gsw_CH"),
        ("m2m100", "__gsw__", "gsw"),
    ],
)
def test_a_language_that_was_added(name, token, code, tmp_path):
    tokenizer = multilingual_tokenizer(name, tmp_path)
    if name == "m2m100":  # as its published files do
        tokenizer.add_tokens(list(tokenizer.lang_token_to_id), special_tokens=True)
    tokenizer.add_tokens([token], special_tokens=True)
    added, family = tokenizer.convert_tokens_to_ids(token), "mbart" if "mbart" in name else "m2m_100"
    options = {"tokenizer": tokenizer, "method": "attention", "progress": False}
    model = translator(family, vocab_size=added + 1)
    attribute(model, ["ab"], ["cd"], source_lang="en", target_lang=code, out=tmp_path / "into", **options)
    attribute(model, ["ab"], ["cd"], source_lang=code, target_lang="de", out=tmp_path / "from", **options)
    into, out_of = open_maps(tmp_path / "into")[0], open_maps(tmp_path / "from")[0]
    assert [added in ids for ids in (into.source_ids, into.target_ids)] == [False, True]
    assert [added in ids for ids in (out_of.source_ids, out_of.target_ids)] == [True, False]
    with pytest.raises(InputError, match="resize_token_embeddings"):
        attribute(translator(family, vocab_size=added), ["a"], ["c"], target_lang=code, out=tmp_path / "x", **options)


def test_a_variety_does_not_stand_in_for_its_language(tmp_path):
    tokenizer = multilingual_tokenizer("mbart50", tmp_path)
    tokenizer.add_tokens(["de_formal"], special_tokens=True)
    assert [target_token(tokenizer, code) for code in ("de", "de_formal")] == ["de_DE", "de_formal"]
    marian = marian_tokenizer(tmp_path, [">>por<<", ">>pt_br<<"])
    assert choose_prefix(tf.MarianConfig(), marian, None, "en", "pt-BR") == ">>pt_br<< "
    with pytest.raises(InputError, match="nearest are por, pt_br"):
        choose_prefix(tf.MarianConfig(), marian, None, "en", "pt")


def test_a_legacy_nllb_tokenizer_starts_the_target_with_its_language(tmp_path):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *string.ascii_letters]
    tokenizer = tf.NllbTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, legacy_behaviour=True)
    model = translator("m2m_100", vocab_size=len(tokenizer))
    maps = []
    for code in ("deu_Latn", "fra_Latn"):
        options = {"tokenizer": tokenizer, "target_lang": code, "progress": False}
        attribute(model, ["ab"], ["cd"], method="attention", out=tmp_path / code, **options)
        maps.append(found := open_maps(tmp_path / code)[0])
        assert tokenizer.convert_ids_to_tokens(list(found.source_ids)) == ["▁", "a", "b", "</s>", "eng_Latn"]
        assert tokenizer.convert_ids_to_tokens(list(found.target_ids)) == [code, "▁", "c", "d", "</s>"]
    assert not torch.allclose(maps[0].map, maps[1].map)
    [sentence] = probe(model, ["ab"], reference=["cd"], out=tmp_path / "probe", **options).sentences()
    assert tokenizer.convert_ids_to_tokens(sentence["token_ids"][:-1]) == ["fra_Latn", "▁", "c", "d"]

    # A store whose targets lack the token must not be resumed with it.
    manifest = json.loads((path := tmp_path / "fra_Latn/run.json").read_text())
    del manifest["settings"]["target_language_first"]
    path.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="`overwrite`"):
        attribute(model, ["ab"], ["cd"], method="attention", out=tmp_path / "fra_Latn", **options)


def test_prefixes_take_any_code(tmp_path):
    t5 = tf.T5Config(task_specific_params={"translation_en_to_ro": {"prefix": "into Romanian: "}})
    assert choose_prefix(t5, None, None, "eng_Latn", "ron") == "into Romanian: "
    config = tf.MarianConfig()
    romance = marian_tokenizer(tmp_path, [">>spa<<", ">>ita<<"], target_lang="roa")
    assert choose_prefix(config, romance, None, "en", "es") == ">>spa<< "
    assert choose_prefix(config, marian_tokenizer(tmp_path, target_lang="no"), None, "en", "nb") == ""
    spanish = marian_tokenizer(tmp_path, target_lang="spa")
    assert choose_prefix(config, spanish, None, "en", "es") == ""
    with pytest.raises(InputError, match="translates into 'spa', but `target_lang` is 'de'"):
        choose_prefix(config, spanish, None, "en", "de")


def test_an_lstm_takes_two_letter_codes_but_resumes_under_a_stored_one(tmp_path, monkeypatch):
    def languages(folder):
        text, options = ["a b", "b a"] * 4, {"epochs": 1, "device": "cpu", "progress": False}
        result = train_lstm(text, text, source_lang="spa_Latn", target_lang="eng", out=tmp_path / folder, **options)
        return list(result.summary["settings"]["languages"])

    assert languages("new") == ["es", "en"]
    with monkeypatch.context() as released:
        released.setattr("attnkern.probing._train.moses_codes", lambda *given: ("spa", "en"))
        languages("old")
    assert languages("old") == ["spa", "en"]
