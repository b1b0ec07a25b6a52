"""Nothing is downloaded: each data set is built here, where its library looks for it."""

import socket
import sys
import urllib.error
import urllib.request

import pytest
import sacrebleu

from attnkern._core.errors import InputError
from attnkern.corpus.pairs import open_pairs
from attnkern.corpus.sentences import open_corpus

ROWS = [("One.", "Eins."), ("", "Leer."), ("A\u2028café.", "Ein Café.")]


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("a connection was tried")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


def read(source, languages=("en", "de")):
    with open_pairs(source, languages=languages, need_target=True) as pairs:
        return [pair[1:] for pair in pairs]


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    return datasets


def translations(datasets, rows):
    features = datasets.Features({"id": datasets.Value("int32"), "translation": datasets.Translation(["de", "en"])})
    return datasets.Dataset.from_list([{"id": 1, "translation": {"en": a, "de": b}} for a, b in rows], features)


def test_a_data_set_laid_out_as_on_the_hub(datasets, tmp_path):
    (tmp_path / "corpus").mkdir()
    configs = "".join(
        f"- config_name: {name}\n  data_files:\n  - {{split: test, path: {name}.parquet}}\n" for name in "ab"
    )
    (tmp_path / "corpus/README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    translations(datasets, ROWS[:1]).to_parquet("corpus/a.parquet")
    translations(datasets, ROWS).to_parquet("corpus/b.parquet")
    assert read("hf:corpus:b:test") == ROWS
    assert read("hf:corpus:b:test[1:3]#de,en") == [row[::-1] for row in ROWS[1:]]
    for source in ("hf:corpus:test", "hf:corpus:b:train", "hf:nobody/nothing:test", "hf:a:b:c:d"):
        with pytest.raises(InputError, match="hf:NAME:CONFIG:SPLIT"):
            read(source)
    with pytest.raises(InputError, match=r"row 1: cannot find the target \(fr\)"):
        read("hf:corpus:b:test", ("en", "fr"))


def test_a_saved_data_set(datasets):
    splits = datasets.DatasetDict(train=translations(datasets, ROWS[:1]), test=translations(datasets, ROWS))
    splits.save_to_disk("saved")
    assert read("hf:saved:test") == read("hf:saved/test") == ROWS
    with pytest.raises(InputError, match="has the splits train, test"):
        read("hf:saved")
    with pytest.raises(InputError, match="no 'train' in it"):
        read("hf:saved/test:train")


def test_a_saved_data_set_with_a_format(datasets):
    data = translations(datasets, ROWS)
    data.set_format("numpy", columns=["id"])
    data.save_to_disk("saved")
    assert read("hf:saved") == ROWS


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match="pip install datasets"):
        read("hf:wmt/wmt14:de-en:test")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """sacrebleu reads `SACREBLEU` once, on import, so this moves the test set's folder itself."""
    test_set = sacrebleu.DATASETS["multi30k/2016"]
    monkeypatch.setattr(test_set, "_outdir", str(tmp_path))
    monkeypatch.setattr(test_set, "_rawdir", str(tmp_path / "raw"))
    for field, lines in zip(("src", "ref"), zip(*ROWS, strict=True), strict=True):
        (tmp_path / f"multi30k_2016.en-de.{field}").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return tmp_path


def test_a_test_set(folder):
    assert read("sacrebleu:multi30k/2016") == read("sacrebleu:multi30k/2016:en-de", ("en", None)) == ROWS
    assert read("sacrebleu:multi30k/2016:en-de#de,en", ("de", "en")) == [row[::-1] for row in ROWS]
    with open_corpus("sacrebleu:multi30k/2016", language="eng_Latn", into="de") as corpus:
        assert [line.text for line in corpus] == [source for source, _ in ROWS]


@pytest.mark.parametrize(
    ("source", "languages", "message"),
    [
        ("sacrebleu:multi30k2016", ("en", "de"), "nearest are multi30k/2016"),
        ("sacrebleu:multi30k/2016", ("en", None), "has the pairs en-fr, en-de, en-cs"),
        ("sacrebleu:multi30k/2016:en-de", ("de", "en"), "cannot find the source"),
    ],
)
def test_a_test_set_that_is_not_there(folder, source, languages, message):
    with pytest.raises(InputError, match=message):
        read(source, languages)


def test_a_test_set_that_is_cut_short_or_out_of_reach(folder, monkeypatch):
    (folder / "multi30k_2016.en-de.ref").write_text("Eins.\n")
    with pytest.raises(InputError, match="line 2 is in only one of"):
        read("sacrebleu:multi30k/2016")

    def unreachable(url):
        raise urllib.error.URLError("Network is unreachable")

    monkeypatch.setattr(urllib.request, "urlopen", unreachable)
    with pytest.raises(InputError, match=r"unreachable.* Check the network"):
        read("sacrebleu:multi30k/2016:en-fr")
