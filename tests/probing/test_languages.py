import pytest
import transformers as tf

from attnkern._core.errors import InputError
from attnkern._decoding.seq2seq.languages import choose_prefix
from attnkern.probing import probe
from attnkern.probing._engine import Experiment
from tests.probing.stepwise import step_by_step
from tests.probing.translators import marian_tokenizer, multilingual_tokenizer, translator


@pytest.mark.parametrize(
    ("name", "family", "french", "german", "setting"),
    [
        ("m2m100", "m2m_100", "__fr__", "__de__", "forced_bos_token_id"),
        ("nllb", "m2m_100", "fra_Latn", "deu_Latn", "forced_bos_token_id"),
        ("mbart50", "mbart", "fr_XX", "de_DE", "forced_bos_token_id"),
        ("mbart25", "mbart", "fr_XX", "de_DE", "decoder_start_token_id"),
    ],
)
def test_language_tokens(name, family, french, german, setting, tmp_path):
    tokenizer = multilingual_tokenizer(name, tmp_path)
    french, german = tokenizer.convert_tokens_to_ids([french, german])
    assert tokenizer.unk_token_id not in (french, german)
    model, before = translator(family, vocab_size=300), tokenizer.src_lang
    options = {"tokenizer": tokenizer, "source_lang": "fr", "max_new_tokens": 6, "out": tmp_path / "run"}
    result = probe(model, ["Un chat."], target_lang="de", **options)

    [sentence] = result.sentences()
    assert french in sentence["source_ids"]
    assert tokenizer.src_lang == before
    tokens, winners = step_by_step(model, sentence["source_ids"], Experiment((0, 1, 2)), 6, **{setting: german})
    assert sentence["token_ids"] == tokens
    assert sentence["preserved"] == {k: [a == b for a, b in zip(w, tokens, strict=True)] for k, w in winners.items()}
    forced = setting == "forced_bos_token_id"
    assert (tokens[0] == german, sentence["forced"][0], result.summary["forced_tokens"]) == (forced, forced, forced)
    assert result.summary["tokens"]["counted"]["all"] == len(tokens) - forced

    with pytest.raises(InputError, match=r"`source_lang` xx does not name .* nearest"):
        probe(model, ["Un chat."], target_lang="de", **{**options, "source_lang": "xx"})


def test_t5_supplies_its_own_prefix():
    config = tf.T5Config(task_specific_params={"translation_en_to_de": {"prefix": "into German: "}})
    assert choose_prefix(config, None, None, "en", "de") == "into German: "
    assert choose_prefix(config, None, "", "en", "de") == ""
    with pytest.raises(InputError, match="`prefix`"):
        choose_prefix(config, None, None, "en", "ar")


def test_marian_targets(tmp_path):
    config = tf.MarianConfig()
    assert choose_prefix(config, marian_tokenizer(tmp_path, [">>deu<<", ">>nld<<"]), None, "en", "de") == ">>deu<< "
    tokenizer = marian_tokenizer(tmp_path, [">>fr<<"], target_lang="de")
    assert choose_prefix(config, tokenizer, None, "en", "de") == ""
    with pytest.raises(InputError, match="translates into 'de'"):
        choose_prefix(config, tokenizer, None, "en", "fr")
