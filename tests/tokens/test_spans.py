import random

import pytest
import tokenizers
import torch
import transformers as tf

import attnkern
from attnkern._tokens import token_pieces


def spans(tokenizer, text, by, **options):
    """The texts of the spans, each of which must be what its tokens decode to."""
    ids = tokenizer(text, return_tensors="pt").input_ids
    labels, (texts,) = attnkern.span_labels(tokenizer, ids, by, **options)
    assert [tokenizer.decode(ids[labels == label]).strip() for label in range(1, len(texts) + 1)] == texts
    return texts


def test_words_of_a_padded_batch(any_tokenizer):
    texts = ["the dog sees the house.", "a cat"]
    batch = any_tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    labels, words = attnkern.span_labels(any_tokenizer, batch.input_ids)
    assert words == [text.split() for text in texts]
    assert torch.equal(labels == 0, torch.isin(batch.input_ids, torch.tensor(any_tokenizer.all_special_ids)))
    assert any_tokenizer.decode(batch.input_ids[0, labels[0] == 5]).strip() == "house."
    for same in (batch, batch.input_ids.tolist(), batch.input_ids.masked_fill(batch.attention_mask == 0, -100)):
        assert torch.equal(attnkern.span_labels(any_tokenizer, same)[0], labels)


@pytest.mark.parametrize("kind", ["bytes", "slow"])
def test_characters_of_several_tokens(by_kind, kind):
    assert spans(by_kind[kind], "Zoë 😀  日本\nщи", "word") == ["Zoë", "😀", "日", "本", "щи"]


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Lee paid $3.50 in the U.S. on Jan. 5.", ' He said "Stop!"', " It is 42.", " Done"],
        ['"Why?" she asked.', " See No. 5.", " No.", " Well… no."],
        ["Steps:\n\n", "1. Mix it\n", "2. Bake it.\n", "- eat"],
        ["This line was wrapped at a certain width and\nso it goes on.", " Next."],
        ["no capitals here.", " none at all."],
        ["你好。", "好！", "नमस्ते।", " ठीक"],  # noqa: RUF001
    ],
)
def test_sentences(by_kind, sentences):
    assert spans(by_kind["bytes"], "".join(sentences), "sentence") == [sentence.strip() for sentence in sentences]


def test_the_abbreviations_of_another_language(by_kind):
    assert len(spans(by_kind["bytes"], "Am 3. Mai kam Hund bzw. Katze. Gut.", "sentence", language="de")) == 2


def test_lines_and_special_tokens(by_kind):
    tokenizer = by_kind["bytes"]
    assert spans(tokenizer, "<s>user\r\na b. C</s>\n<s>d\n\n e\n", "line") == ["user", "a b. C", "d", "e"]
    assert spans(tokenizer, "dog</s>cat", "word") == ["dog", "cat"]
    assert spans(tokenizer, " \n", "word") == [""]
    assert spans(tokenizer, "", "word") == []


def test_a_token_across_two_spans_goes_to_the_one_that_holds_most_of_it():
    pieces = ["a", "b cde", "f", "gh i", "j", " k l m"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({piece: i for i, piece in enumerate(pieces)}, "a"))
    core.decoder = tokenizers.decoders.Fuse()
    labels, texts = attnkern.span_labels(tf.PreTrainedTokenizerFast(tokenizer_object=core), range(6))
    assert (labels.tolist(), texts) == ([[1, 2, 2, 2, 3, 4]], [["ab", "cdefgh", "ij", "k l m"]])


def test_an_unknown_token_is_part_of_its_word(by_kind):
    assert spans(by_kind["sentencepiece"], "the hoüse cat", "word") == ["the", "ho<unk>se", "cat"]


@pytest.mark.parametrize("by", ["word", "sentence", "line"])
def test_any_ids(any_tokenizer, by):
    rng, special = random.Random(0), {*any_tokenizer.all_special_ids, 4} - {any_tokenizer.unk_token_id}
    ordinary = [token for token in range(len(any_tokenizer)) if token not in special]
    for _ in range(20):
        ids = rng.choices(ordinary, k=rng.randint(1, 150))
        whole = any_tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        assert "".join(token_pieces(any_tokenizer, ids)) == whole
        labels, (texts,) = attnkern.span_labels(any_tokenizer, [*ids, len(any_tokenizer) + 5], by)
        assert labels[0].unique_consecutive().tolist() == [*range(1, len(texts) + 1), 0]
        assert "".join("".join(texts).split()) == "".join(whole.split())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"by": "words"}, ValueError, "choose from word, sentence, line"),
        ({"by": "sentence", "language": "xx"}, ValueError, "unknown language"),
        ({"ids": [[5, 6], [7]]}, ValueError, "padded to one length"),
        ({"ids": "a text"}, ValueError, "must be token ids"),
        ({"ids": torch.ones(2, 3)}, ValueError, "must be integers"),
        ({"tokenizer": "gpt2"}, TypeError, "tokenizer or processor"),
    ],
)
def test_bad_arguments(by_kind, arguments, error, message):
    with pytest.raises(error, match=message):
        attnkern.span_labels(**{"tokenizer": by_kind["bytes"], "ids": [5, 6], **arguments})
