import gzip
import os
import unicodedata

import pytest

from attnkern._errors import InputError
from attnkern.corpus._corpus import open_corpus
from attnkern.corpus._text import MAX_LINE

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
        CLEAN.encode("utf-32"),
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
        (CLEAN.encode("utf-16-le"), "line 1 is not UTF-8"),
        ("a\nb".encode("utf-16")[:-1], "line 2 is not UTF-16"),
        (gzip.compress(CLEAN.encode()), "line 1 is not UTF-8"),
        (b"a\n" + b"b" * (MAX_LINE + 1) + b"\n", "line 2 is longer than"),
        (b"", "no sentences"),
        (b"\n \n", "no sentences"),
    ],
    ids=range(7),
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
