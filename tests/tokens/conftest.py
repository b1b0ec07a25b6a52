import pytest
import tokenizers
import transformers as tf
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = ["The dog sees the house. A cat and a hat, she said.", "Der Hund sieht das Haus!", "we met at the cafe user"]
SPECIAL = ["<pad>", "</s>", "<unk>", "<s>", "<image>"]


def _trained(model, trainer, **parts):
    core = tokenizers.Tokenizer(model)
    for name, part in parts.items():
        setattr(core, name, part)
    core.train_from_iterator(CORPUS, trainer)
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 3), ("</s>", 1)]
    )
    names = dict(zip(("pad_token", "eos_token", "unk_token", "bos_token"), SPECIAL, strict=False))
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, **names)


def _build(kind):
    options = {"special_tokens": SPECIAL, "show_progress": False}
    if kind == "bytes":
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
        return _trained(
            models.BPE(), trainer, pre_tokenizer=pre_tokenizers.ByteLevel(False), decoder=decoders.ByteLevel()
        )
    if kind == "wordpiece":
        parts = {"normalizer": normalizers.BertNormalizer(), "pre_tokenizer": pre_tokenizers.BertPreTokenizer()}
        model = models.WordPiece(unk_token="<unk>")
        return _trained(model, trainers.WordPieceTrainer(**options), decoder=decoders.WordPiece(), **parts)
    if kind == "sentencepiece":
        parts = {"normalizer": normalizers.NFKC(), "pre_tokenizer": pre_tokenizers.Metaspace()}
        model = models.BPE(unk_token="<unk>", fuse_unk=True)
        return _trained(model, trainers.BpeTrainer(vocab_size=60, **options), decoder=decoders.Metaspace(), **parts)
    return tf.ByT5Tokenizer()


@pytest.fixture(scope="session")
def by_kind():
    """Small tokenizers that work as GPT-2's, BERT's and T5's do, and one in Python, which has no offsets."""
    return {kind: _build(kind) for kind in ("bytes", "wordpiece", "sentencepiece", "slow")}


@pytest.fixture(params=["bytes", "wordpiece", "sentencepiece", "slow"])
def any_tokenizer(request, by_kind):
    return by_kind[request.param]


@pytest.fixture(params=["bytes", "wordpiece", "sentencepiece"])
def fast(request, by_kind):
    return by_kind[request.param]
