"""Flags for targets, pairs, split words, repeated words and images, and never for a text that was not tokenized."""

import pytest
import torch
import transformers as tf

import attnkern

SOURCE, TARGET = "The dog sees the house.", "Der Hund sieht das Haus!"


def flagged(tokenizer, ids, flags):
    return [tokenizer.decode(row[chosen]).strip().lower() for row, chosen in zip(ids, flags, strict=True)]


def test_a_target(any_tokenizer):
    targets = [TARGET, "sieht"]
    batch = any_tokenizer([SOURCE, "a dog"], text_target=targets, padding=True, return_tensors="pt")
    batch["labels"][batch.labels == any_tokenizer.pad_token_id] = -100
    flags = attnkern.token_flags(batch, targets, "sieht", tokenizer=any_tokenizer)
    assert flagged(any_tokenizer, batch.labels, flags) == ["sieht"] * 2
    assert torch.equal(attnkern.token_flags(batch.labels, targets, "sieht", tokenizer=any_tokenizer), flags)
    flags = attnkern.token_flags(batch, [SOURCE, "a dog"], "dog", tokenizer=any_tokenizer)
    assert flagged(any_tokenizer, batch.input_ids, flags) == ["dog"] * 2
    with pytest.raises((TypeError, ValueError), match=r"For a target.*pass tokenizer="):
        attnkern.token_flags(batch, targets, "sieht")


@pytest.mark.parametrize("other", ["The cat sees the house.", " " + SOURCE, "A dog sees the house, she said."])
def test_another_text_is_refused(fast, other):
    with pytest.raises(ValueError, match="not made from text 0"):
        attnkern.token_flags(fast(SOURCE), other, "sees")
    if other.strip() != SOURCE:
        with pytest.raises(ValueError, match="not made from text 0"):
            attnkern.token_flags(fast(SOURCE), other, "sees", tokenizer=fast)


def test_another_text_in_a_script_that_is_spelled_in_bytes(by_kind):
    with pytest.raises(ValueError, match="not made from text 0"):
        attnkern.token_flags(by_kind["bytes"]("日本 語"), "中国 語", "語")


def test_a_batch_that_has_grown_since(fast):
    batch = fast(SOURCE, return_tensors="pt")
    batch["input_ids"] = torch.cat([fast("a cat", return_tensors="pt").input_ids, batch.input_ids], 1)
    del batch["attention_mask"]
    with pytest.raises(ValueError, match="out of date"):
        attnkern.token_flags(batch, SOURCE, "dog")
    assert flagged(fast, batch.input_ids, attnkern.token_flags(batch, SOURCE, "dog", tokenizer=fast)) == ["dog"]


def test_sentence_pairs(fast):
    firsts, seconds = [SOURCE, "a dog"], ["a cat and a dog", "the dog said"]
    batch = fast(firsts, seconds, padding=True, return_tensors="pt", return_token_type_ids=True)
    for side, texts in enumerate((firsts, seconds)):
        flags = attnkern.token_flags(batch, texts, "dog")
        assert flagged(fast, batch.input_ids, flags) == ["dog"] * 2
        assert (batch.token_type_ids[flags] == side).all()
        both = list(zip(firsts, seconds, strict=True))
        assert torch.equal(attnkern.token_flags(batch, both, "dog", occurrence=side), flags)
    one = fast(SOURCE, TARGET, return_tensors="pt")
    assert flagged(fast, one.input_ids, attnkern.token_flags(one, (SOURCE, TARGET), "Hund")) == ["hund"]


def test_split_words(fast):
    words = ["The", "dog", "sees", "the", "house", "."]
    batch = fast(words, is_split_into_words=True)
    expected = [[0 if word is None else word + 1 for word in batch.word_ids()]]
    for text in (words, [words], " ".join(words)):
        assert attnkern.token_labels(batch, text, words).tolist() == expected


def test_words_that_repeat_or_lie_inside_others(any_tokenizer):
    text = "a cat and a hat, she said at the house"
    batch = any_tokenizer(text, return_tensors="pt")
    options = {} if any_tokenizer.is_fast else {"tokenizer": any_tokenizer}
    labels = attnkern.token_labels(batch, text, text.split(), **options)
    assert [flagged(any_tokenizer, batch.input_ids, labels == n)[0] for n in range(1, 11)] == text.split()
    passage = attnkern.token_labels(batch, text, ["a", "hat", "she"], **options)
    assert torch.equal(passage == 1, labels == 4)
    with pytest.raises(ValueError, match="'a' occurs 7 times"):
        attnkern.token_labels(batch, text, ["a", "she", "house"], **options)


def test_a_word_found_by_decoding_has_the_tokens_of_its_span(by_kind):
    tokenizer, text = by_kind["sentencepiece"], "we said Hund, und the eat"
    batch = tokenizer(text)
    assert "▁" in batch.tokens()
    found = attnkern.token_labels(batch.input_ids, text, text.split(), tokenizer=tokenizer)
    assert torch.equal(found, attnkern.span_labels(tokenizer, batch)[0])


@pytest.mark.parametrize("with_offsets", [True, False])
@pytest.mark.parametrize("word", ["cafe\u0301", "the\u0301\u0308", "cat\u200d"])
def test_a_word_that_ends_in_a_mark(fast, word, with_offsets):
    for text in (f"we met {word}", f"we met {word} we"):
        batch = fast(text)
        given = (batch, None) if with_offsets else (batch.input_ids, fast)
        flags = attnkern.token_flags(given[0], text, word, tokenizer=given[1])[0].tolist()
        start = len(fast("we met").input_ids) - 1
        end = len(fast(f"we met {word}").input_ids) - 1
        assert not any(flags[:start] + flags[end:])
        assert all(flags[start + 1 : end if word[-1] != "\u200d" else start + 1])
        assert any(flags)


@pytest.mark.parametrize("side", ["left", "right"])
def test_ids_that_were_truncated(by_kind, side, monkeypatch):
    tokenizer = by_kind["bytes"]
    monkeypatch.setattr(tokenizer, "truncation_side", side)
    ids = tokenizer(SOURCE, truncation=True, max_length=6, return_tensors="pt").input_ids
    assert flagged(tokenizer, ids, attnkern.token_flags(ids, SOURCE, "sees", tokenizer=tokenizer)) == ["sees"]
    with pytest.raises(ValueError, match="truncated"):
        attnkern.token_flags(ids, SOURCE, "dog sees the house", tokenizer=tokenizer)


def test_unknown_tokens_without_offsets(by_kind):
    tokenizer, text = by_kind["wordpiece"], "the zzz qq dog 日本語zq."
    ids = tokenizer(text).input_ids
    assert attnkern.token_labels(ids, text, ["qq", "dog"], tokenizer=tokenizer)[0, :6].tolist() == [0, 0, 0, 1, 2, 0]
    with pytest.raises(ValueError, match="cannot be told apart"):
        attnkern.token_flags(ids, text, "本", tokenizer=tokenizer)


def test_a_processors_batch_with_images(by_kind):
    image = pytest.importorskip("PIL.Image").new("RGB", (16, 16))
    tokenizer = by_kind["bytes"]
    images = tf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    processor = tf.LlavaProcessor(images, tokenizer, patch_size=8, vision_feature_select_strategy="full")
    texts = ["<s>user\n<image> the dog <image> a cat</s>", "a cat<image>\n<image>"]
    batch = processor(images=[image] * 4, text=texts, padding=True, return_tensors="pt")
    with pytest.raises(TypeError, match="processor's batch"):
        attnkern.token_flags(batch, texts, "cat")
    assert (
        flagged(tokenizer, batch.input_ids, attnkern.token_flags(batch, texts, "cat", tokenizer=processor))
        == ["cat"] * 2
    )
    is_image = batch.input_ids == 4
    for which in (0, 1):
        flags = attnkern.token_flags(batch, texts, "<image>", occurrence=which, tokenizer=processor)
        assert torch.equal(flags, is_image & ((is_image.cumsum(1) - 1) // 4 == which))
