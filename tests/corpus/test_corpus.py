import gzip
import io
import os
import sys
import unicodedata

import pytest

from attnkern._core.errors import InputError
from attnkern.corpus.sentences import open_corpus
from attnkern.corpus.text import MAX_LINE

CLEAN = "Ein Café.\n\nZwei Bäume.\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "text.de").write_bytes(content)
        with open_corpus(tmp_path / "text.de") as corpus:
            return list(corpus), corpus.digest

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.encode("utf-32-le"),
        gzip.compress(CLEAN.encode("utf-16"), mtime=0),
        gzip.compress(CLEAN[:5].encode(), mtime=0) + gzip.compress(CLEAN[5:].encode(), mtime=0),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.rstrip().encode(),
        " Ein Café.\t\n \xa0\n\ufeffZwei Bäume. \n".encode(),
        unicodedata.normalize("NFD", CLEAN).encode(),
    ],
)
def test_a_messy_file_reads_as_the_clean_one(read, content):
    assert read(content) == read(CLEAN.encode())
    assert read(content)[0] == [(1, "Ein Café."), (2, ""), (3, "Zwei Bäume.")]


@pytest.mark.parametrize("mark", "\u2028\u2029\x85\x0b\x0c\x1c\t\r")
def test_only_a_real_line_end_splits(read, mark):
    assert read(f"a{mark}b\nc\n".encode())[0] == [(1, f"a{mark}b"), (2, "c")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fine\n" * 50_000 + "Café\n".encode("latin-1"), "text.de, line 50001 is not UTF-8"),
        ("一只狗。\n猫\n".encode("utf-16-le"), "line 1 is not UTF-.* Save it as UTF-8"),
        (b"a \0b\n", "line 1 is not UTF-8"),
        ("a\nb".encode("utf-16")[:-1], "line 2 is not UTF-16"),
        (gzip.compress(CLEAN.encode())[:-9], "text.de is damaged or cut short"),
        (gzip.compress(CLEAN.encode())[:-8] + bytes(8), "damaged or cut short"),
        (b"a\n" + b"b" * (MAX_LINE + 1) + b"\n", "line 2 is longer than"),
        (b"", "no sentences"),
        (b"\n \n", "no sentences"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named_with_its_line(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_line_at_the_limit_stays_one_line(read):
    assert [len(line.text) for line in read(b"b" * MAX_LINE + b"\r\nc")[0]] == [MAX_LINE, 1]


@pytest.mark.parametrize("name", ["missing", "."])
def test_what_cannot_be_opened(tmp_path, name):
    with pytest.raises(InputError, match="cannot read"), open_corpus(tmp_path / name):
        pass


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs /dev/fd")
def test_a_pipe_and_a_generator_can_be_walked_twice():
    output, feed = os.pipe()
    os.write(feed, b"a\nb\n")
    os.close(feed)
    for source in (f"/dev/fd/{output}", (text for text in ["a\n", "b"])):
        with open_corpus(source) as corpus:
            assert list(corpus) == list(corpus) == [(1, "a"), (2, "b")]
    os.close(output)


def test_the_digest_is_the_one_that_stores_hold(read):
    assert read(CLEAN.encode())[1] == "4ac36ea7964b3c6e8383cd633ed362b8d41d9d683ca0c070639eb44fc11085b7"


def test_an_endless_line_in_a_gzip_is_refused_unread(monkeypatch):
    packed = io.BytesIO(gzip.compress(b"fine\n") + gzip.compress(b"b" * MAX_LINE) * 5000)  # 5 GB of one line
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(packed))
    with pytest.raises(InputError, match="stdin, line 2 is longer than"), open_corpus("-"):
        pass
    assert packed.tell() < len(packed.getvalue()) / 5


@pytest.mark.parametrize("name", ["-", "stdin", "a#b", "hf:x", "csv:y"])
def test_a_file_keeps_its_name_whatever_that_holds(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text("a\tb\n")
    for source in (name, tmp_path / name):
        with open_corpus(source) as corpus:
            assert (corpus.name, list(corpus)) == (str(source), [(1, "a\tb")])


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.csv", ["Hello, world.", "Sorry, English", '"No," he said.']),
        ("a.csv", ["Hello.", "I speak Dutch, English, German"]),
        ("a.csv", ["It costs 1,000.", "One.", "Two; three."]),
        ("a.tsv", ["One.", "Two\tthree.", "Four."]),
        ("a.jsonl", ["One.", "Two."]),
    ],
)
def test_plain_text_stays_plain_text(name, lines, tmp_path):
    (tmp_path / name).write_text("\n".join(lines))
    with open_corpus(tmp_path / name, language="en") as corpus:
        assert [line.text for line in corpus] == lines
