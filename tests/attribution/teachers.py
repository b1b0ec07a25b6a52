"""Small teachers, and parallel text for them. The sentences are made from a model-written word list."""

import functools
import importlib
import io
import json
import os
import random

import pytest
import sentencepiece
import torch
import transformers as tf

from tests.models import build

WORDS = {
    "dog": "Hund", "cat": "Katze", "man": "Mann", "child": "Kind", "sees": "sieht", "finds": "findet", "the": "der",
    "big": "groß", "small": "klein", "red": "rot", "house": "Haus", "and": "und", "near": "bei", "water": "Wasser",
}  # fmt: skip


def need_inseq():
    """Where ATTNKERN_REQUIRE_INSEQ is set, as in CI, a missing Inseq is a failure."""
    return (importlib.import_module if os.environ.get("ATTNKERN_REQUIRE_INSEQ") else pytest.importorskip)("inseq")


def corpus(count, seed=0, shortest=2, longest=7):
    """Sources, and their word-for-word translations."""
    generator = random.Random(seed)
    sentences = [generator.choices(list(WORDS), k=generator.randint(shortest, longest)) for _ in range(count)]
    return [" ".join(words) for words in sentences], [" ".join(map(WORDS.get, words)) for words in sentences]


def marian_tokenizer(folder, codes=()):
    """As in Opus-MT, each language has its own pieces, and the two share one table."""
    vocabulary = {"<pad>": 0, "</s>": 1, "<s>": 2, "<unk>": 3}
    for name, sentences in zip(("source", "target"), corpus(200), strict=True):
        trained = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*sentences, "<p/>"]), model_writer=trained, vocab_size=48, hard_vocab_limit=False,
            character_coverage=1.0, num_threads=1, minloglevel=2,
        )  # fmt: skip
        (folder / f"{name}.spm").write_bytes(trained.getvalue())
        pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
        for piece in [*map(pieces.id_to_piece, range(len(pieces))), *codes]:
            vocabulary.setdefault(piece, len(vocabulary))
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    return tf.MarianTokenizer(*(str(folder / name) for name in ("source.spm", "target.spm", "vocab.json")))


def two_vocabularies(folder):
    """Padding comes last in each, and the source's padding id is the target's `▁Hund`."""
    shared = marian_tokenizer(folder)
    names = ["</s>", "<unk>", *(name for name in shared.get_vocab() if not name.startswith("<"))]
    (word,) = shared.spm_target.encode("Hund", out_type=str)
    tables = {"vocab": [*names, "<pad>"], "target": [*(x if x != word else "unused" for x in names), word, "<pad>"]}
    for name, table in tables.items():
        (folder / f"{name}.json").write_text(json.dumps({piece: index for index, piece in enumerate(table)}))
    files = (str(folder / name) for name in ("source.spm", "target.spm", "vocab.json", "target.json"))
    tokenizer = tf.MarianTokenizer(*files, separate_vocabs=True)
    size, pad = len(tables["target"]), len(tables["target"]) - 1
    model = build(
        "marian", vocab_size=size, share_encoder_decoder_embeddings=False, pad_token_id=pad, eos_token_id=0,
        decoder_start_token_id=pad,
    )  # fmt: skip
    return model, tokenizer


@functools.cache
def trained_marian(base):
    """The folder, the model and the tokenizer. Like Opus-MT it scales embeddings, uses swish and starts from pad."""
    folder = base / "marian"
    folder.mkdir()
    tokenizer = marian_tokenizer(folder)
    model = build(
        "marian", vocab_size=len(tokenizer), scale_embedding=True, activation_function="swish", init_std=0.1,
        decoder_start_token_id=0, max_position_embeddings=130,
    ).train()  # fmt: skip
    batches = []
    for seed in range(25):
        sources, targets = corpus(24, seed=100 + seed)
        batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
        batches.append({**batch, "labels": batch["labels"].masked_fill(batch["labels"] == 0, -100)})
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for batch in batches * 8:
        model(**batch).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.eval().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, model, tokenizer
