import pytest
import transformers as tf
from tokenizers import pre_tokenizers

from attnkern._core.errors import InputError
from attnkern.probing._words import FunctionWords, Labeller


def label(pieces, language="de"):
    """The class initials and word indices of these sentencepiece tokens."""
    names = list(dict.fromkeys(["<pad>", "</s>", "<unk>", *pieces]))
    tokenizer = tf.T5Tokenizer(vocab=[(name, -1.0) for name in names], extra_ids=0)
    labels = Labeller(tokenizer, FunctionWords(language), ()).label([names.index(piece) for piece in pieces])
    return "".join(name[0] for name in labels.classes), "".join(map(str, labels.words))


@pytest.mark.parametrize(
    ("language", "pieces", "classes", "words"),
    [
        ("de", "▁Die ▁in sel ▁ihre n . </s>", "fccffff", "0112234"),  # "in" begins a content word
        ("de", "▁ der ▁ öffnet ▁ , ▁", "ffccfff", "0011223"),
        ("de", "▁T - Shirt ▁- ▁3 , 5 ▁DASS ▁daß", "cccfcccff", "000122234"),
        ("de", "▁Haus <unk> ▁und <pad> ▁Hof", "ccffc", "01234"),
        ("de", '▁" Haus ".', "fcf", "012"),
        ("en", "▁dog ' s ▁don ' t ▁o ' clock", "cfffffccc", "011222333"),
        ("fr", "▁l \u2019 eau ▁qu ' il ▁aujourd ' hui ▁a - t - il", "ffcfffcccfffff", "00122344455555"),
        ("ar", "▁فِي ▁ال بيت ، ▁و في", "fccfff", "011233"),
    ],
)
def test_a_subword_takes_the_class_of_its_word(language, pieces, classes, words):
    assert label(pieces.split(), language) == (classes, words)


def test_bytes_of_one_character_and_ids_beyond_the_vocabulary():
    names = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tf.BartTokenizer(vocab={name: index for index, name in enumerate(names)}, merges=[])
    ids = [*tokenizer("Öl für")["input_ids"], 999]
    labeller = Labeller(tokenizer, FunctionWords("de"), ())
    labels = labeller.label(ids)
    assert labels.pieces == ["", "", "Ö", "l", " ", "f", "", "ü", "r", "", " <id 999> "]
    assert labels.words == [0, 1, 1, 1, 2, 2, 2, 2, 2, 3, 4]
    assert "".join(name[0] for name in labels.classes) == "fcccffffffc"


@pytest.mark.parametrize("code", ["DE", "de-CH", "de_DE", "deu_Latn"])
def test_every_name_of_a_language_finds_its_list(code):
    assert FunctionWords(code).digest == FunctionWords("de").digest != FunctionWords("en").digest


@pytest.mark.parametrize("code", ["ro", "", "german", "../en"])
def test_an_unknown_language_never_gets_another_list(code):
    assert FunctionWords(code).digest is None


def test_a_list_of_ones_own_replaces_the_bundled_one(tmp_path):
    path = tmp_path / "ro.txt"
    path.write_text("# casa\r\nȘi\r\n\r\nde\r\n", encoding="utf-8-sig")
    assert [name for _, name in FunctionWords("en", path).split("și casa the")] == ["function", "content", "content"]
    path.write_text("# nothing\n")
    with pytest.raises(InputError, match="no words"):
        FunctionWords("en", path)


def test_a_list_may_be_escaped_for_moses(tmp_path):
    (tmp_path / "words.txt").write_text("&apos;s\n")
    assert list(FunctionWords("xx", tmp_path / "words.txt").split("dog's")) == [(3, "content"), (5, "function")]
