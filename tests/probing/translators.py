"""Tiny random translators, with each family's real tokenizer class."""

import io
import json
import string

import sentencepiece
import torch
import transformers as tf

from attnkern.corpus.sentences import SAMPLE
from tests.models import EOS, build

SENTENCES = SAMPLE.read_text().splitlines()


def translator(family, **settings):
    """Three decoder layers, no parameter left at its trivial start, and translations of many lengths."""
    t5 = family in ("t5", "mt5")
    shape = {"num_decoder_layers": 3, "initializer_factor": 1.0} if t5 else {"decoder_layers": 3, "init_std": 0.2}
    model = build(family, **{**shape, **settings})
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, weight in (*model.named_parameters(), *model.named_buffers()):
            if "norm" in name or name.endswith("bias"):
                weight += 0.1 * torch.randn(weight.shape, generator=generator)
            if name.endswith((".q.weight", "q_proj.weight")):  # peaked attention
                weight *= 3
            if name.endswith(("out_proj.weight", "fc2.weight")):  # or the layers would drown the tokens
                weight *= 0.4
        # A random model whose output layer is its embedding only repeats its input.
        head = torch.randn(model.lm_head.weight.shape, generator=generator)
        head[EOS] *= 1.5
        model.lm_head.weight = torch.nn.Parameter(head)
    return model


def sources(lengths, vocabulary=48, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [[*torch.randint(3, vocabulary, (n - 1,), generator=generator).tolist(), EOS] for n in lengths]


def _sentencepiece(folder):
    """The paths of a model and of its vocabulary, in which pad, end and start are 0, 1 and 2."""
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES), model_writer=trained, vocab_size=120, pad_id=0, eos_id=1, bos_id=2, unk_id=3,
        num_threads=1, minloglevel=2,
    )  # fmt: skip
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    (folder / "pieces.spm").write_bytes(trained.getvalue())
    return str(folder / "pieces.spm"), {pieces.id_to_piece(index): index for index in range(len(pieces))}


def marian_tokenizer(folder, codes=(), **settings):
    pieces, vocabulary = _sentencepiece(folder)
    vocabulary |= {code: len(vocabulary) + index for index, code in enumerate(codes)}
    (folder / "pieces.json").write_text(json.dumps(vocabulary))
    return tf.MarianTokenizer(pieces, pieces, str(folder / "pieces.json"), **settings)


def multilingual_tokenizer(name, folder):
    if name == "m2m100":
        pieces, vocabulary = _sentencepiece(folder)
        (folder / "pieces.json").write_text(json.dumps(vocabulary))
        return tf.M2M100Tokenizer(str(folder / "pieces.json"), pieces)
    letters = ["<s>", "<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, "."]
    if name == "nllb":
        return tf.NllbTokenizer(vocab={letter: index for index, letter in enumerate(letters)})
    kind = {"mbart25": tf.MBartTokenizer, "mbart50": tf.MBart50Tokenizer}[name]
    return kind(vocab=[(letter, -1.0) for letter in letters])


def save_marian(folder):
    """A folder that `--model` can name."""
    tokenizer = marian_tokenizer(folder)
    model = translator("marian", vocab_size=len(tokenizer), tie_word_embeddings=False)
    model.generation_config.max_length = 9
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return folder / "model"


def fixed_t5():
    """A model and a tokenizer that owe nothing to a random generator, and so have one digest on every machine."""
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    model = build("t5", vocab_size=len(pieces))
    for index, weight in enumerate(model.parameters()):
        steps = torch.arange(weight.numel()) + index
        weight.detach().copy_(((steps * steps * 37 % 1009 - 504) / 1024).view_as(weight))
    return model, tf.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
