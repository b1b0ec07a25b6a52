"""Compressed files, JSON arrays and Parquet are read. Other formats are refused, with the next step."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import sys
import tarfile
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from attnkern._core.errors import InputError
from attnkern.corpus.text import MAX_LINE
from tests.corpus.reading import ENGLISH, GERMAN, PAIRS, lines, read, read_source

TSV = lines("{en}\t{de}", "en\tde").encode()
RECORDS = [{"id": 1, "translation": {"de": de, "en": en}} for en, de in PAIRS]
COMPRESSIONS = {
    "gzip": (".gz", gzip.compress),
    "bzip2": (".bz2", bz2.compress),
    "xz": (".xz", lzma.compress),
    "zstd": (".zst", lambda content: pa.compress(content, "zstd", asbytes=True)),
}


class Trickle(io.RawIOBase):
    """A pipe that gives one byte at a time."""

    def __init__(self, content):
        self._content = io.BytesIO(content)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self._content.readinto(memoryview(buffer)[:1])


def written(write, records=RECORDS):
    write(pa.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


def zipped(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, TSV)
    return file.getvalue()


def tarred(mode):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        (member := tarfile.TarInfo("a.tsv")).size = len(TSV)
        archive.addfile(member, io.BytesIO(TSV))
    return file.getvalue()


@pytest.mark.parametrize("kind", COMPRESSIONS)
def test_compression(kind):
    ending, compress = COMPRESSIONS[kind]
    assert read(f"a.tsv{ending}", compress(TSV)) == read("unnamed", compress(TSV[:50]) + compress(TSV[50:])) == PAIRS
    assert read(f"a.csv{ending}", compress(lines("{en},{de}").encode("utf-16"))) == PAIRS  # the name tells its commas
    assert read(f"a.json{ending}", compress(json.dumps(RECORDS).encode())) == PAIRS
    long = "".join(f"Line {number}.\n" for number in range(10_000))
    assert read_source(f"a.en{ending}", compress(long.encode())) == long.splitlines()
    for whole in (compress(TSV), compress(long.encode())):
        with pytest.raises(InputError, match=f"cut{ending} is damaged or cut short"):
            read_source(f"cut{ending}", whole[:-12])


@pytest.mark.parametrize(
    "content",
    [*(compress(TSV) for _, compress in COMPRESSIONS.values()), written(pq.write_table), json.dumps(RECORDS).encode()],
    ids=[*COMPRESSIONS, "Parquet", "JSON"],
)
def test_a_slow_pipe(content, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(Trickle(content))))
    assert read("-") == PAIRS
    assert not sys.stdin.closed


@pytest.mark.parametrize("name", ["a.json", "a.txt"])
@pytest.mark.parametrize("indent", [None, 1])
def test_json_arrays(name, indent):
    assert read(name, json.dumps(RECORDS, indent=indent).encode("utf-8-sig")) == PAIRS
    assert read(name, json.dumps(PAIRS, indent=indent)) == PAIRS
    assert read_source(name, json.dumps(ENGLISH, indent=indent)) == ENGLISH


def test_json_with_one_long_line_or_one_string_a_line():
    record = {"en": "One.", "de": "Eins.", "notes": "x" * (MAX_LINE // 2)}
    assert read("a.json", json.dumps([record] * 3)) == [("One.", "Eins.")] * 3
    assert read_source("a.jsonl", '"A caf\\u00e9."\n"A dog."\n') == ["A café.", "A dog."]


@pytest.mark.parametrize("orient", ["columns", "records", "index", "split", "table", "values"])
@pytest.mark.parametrize("index", [None, [7, 3, 10, 0], ["a1", "b2", "c3", "d4"]])
def test_what_pandas_writes(orient, index):
    frame = pd.DataFrame(PAIRS, index, ["en", "de"])
    for name, indent in (("a.json", None), ("a.txt", 2)):
        assert read(name, frame.to_json(orient=orient, indent=indent)) == PAIRS
    assert read("a.json", frame[:1].to_json(orient=orient)) == PAIRS[:1]


def test_a_series_and_columns_with_unknown_names():
    assert read_source("a.json", pd.Series(ENGLISH).to_json()) == ENGLISH
    for orient in ("columns", "index", "split"):
        assert read("a.json#left,right", pd.DataFrame(PAIRS, columns=["left", "right"]).to_json(orient=orient)) == PAIRS


def test_what_datasets_gives():
    columns = pa.Table.from_pylist(RECORDS).to_pydict()  # as `Dataset.to_dict`
    for shape in (columns, {"version": "1.0", "data": RECORDS}, {"en": ENGLISH, "de": GERMAN}):
        assert read("a.json", json.dumps(shape)) == read("a.json", json.dumps(shape, indent=1)) == PAIRS


@pytest.mark.parametrize(
    "record",
    [
        {"en": "One.", "de": "Eins.", "notes": [{"by": "A"}, {"by": "B"}]},
        {"source": {"text": "One."}, "target": {"text": "Eins."}},
        {"translation": {"en": "One.", "de": "Eins."}, "tags": []},
    ],
)
def test_one_record_is_one_row(record):
    assert read("a.jsonl", json.dumps(record)) == [("One.", "Eins.")]


def test_parquet():
    assert read("a.parquet", written(pq.write_table)) == read("a.parquet", None, "a.parquet") == PAIRS
    rows = [{"left": "One.", "right": None}, {"left": "Two.", "right": "Zwei."}] * 1500
    assert read("a.parquet#left,right", written(pq.write_table, rows)) == [("One.", ""), ("Two.", "Zwei.")] * 1500


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", written(pq.write_table)[:-20], "cannot read the Parquet file a.parquet"),
        ("a.parquet", written(pq.write_table, [{"id": 1}]), "holds no sentences"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        ("a.json", json.dumps(RECORDS, indent=1)[:-3], r"line \d\d is not a JSON object or array"),
        ("a.json", json.dumps([*RECORDS, {"translation": {"de": "Eins."}}]), "item 5: 'translation.en' is missing"),
        ("a.json", json.dumps({"train": RECORDS, "test": RECORDS[:1]}), "train, test of a.json differ in length"),
        ("a.zip", zipped("a.tsv"), "not UTF-8 text.* Unpack an archive"),
        ("a.xlsx", zipped("[Content_Types].xml", "xl/workbook.xml"), "export a workbook"),
        ("a.csv", zipped("[Content_Types].xml", "xl/workbook.xml"), "workbook"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(500), "workbook"),
        ("a.tar", tarred("w"), "not UTF-8 text.* Unpack an archive"),
        ("a.tgz", tarred("w:gz"), "not UTF-8 text.* Unpack an archive"),
        ("a.7z", b"7z\xbc\xaf\x27\x1c\0\4", "not UTF-8 text.* Unpack an archive"),
        ("a.arrow", written(pyarrow.feather.write_feather), "not UTF-8 text.* Unpack an archive"),
        ("a.pkl", pickle.dumps(PAIRS), "not UTF-8 text.* Unpack an archive"),
        ("a.txt", "{\\rtf1\\ansi A dog.}", "RTF"),
        ("a.sgm", lines('<seg id="{n}">{en}</seg>', '<srcset setid="x">\n<doc docid="y">'), "is SGML"),
        ("a.txt", lines("<seg id={n}> {en} </seg>"), "is SGML"),
        ("a.en", lines("{en}", "<url>talks/1</url>"), "is SGML"),
        ("a.tmx", lines("<seg>{en}</seg>", '<?xml version="1.0"?>\n<tmx version="1.4">').encode("utf-16"), "is TMX"),
        ("a.xml.gz", gzip.compress(lines("<seg>{en}</seg>", '<?xml version="1.0"?>').encode()), "is XML"),
        ("a.xml", lines(' <s n="{n}">{en}</s>', '<dataset id="x">'), "is XML"),
        ("a.xml", "<corpus><s>A dog.</s></corpus>", "is XML"),
        ("a.xml", lines("<s>{en}</s>", "<!-- A note -->"), "is XML"),
        ("a.csv", lines("{en}", "```csv\ntext") + "```\n", "a Markdown code block"),
        ("a.srt", lines("1\n00:00:01,000 --> 00:00:02,000\n{en}\n"), "SRT"),
        ("a.po", lines('# A note\nmsgid "{en}"\nmsgstr "{de}"\n'), "PO, RTF"),
        ("a.txt", lines("{en} ||| {de}"), r"joined by \|\|\|"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_what_is_not_read_is_named(name, content, message):
    for reader, given in ((read, name), (read_source, name), (read, f"{name}#1,2")):
        if not (given.endswith("#1,2") and "missing" in message):
            with pytest.raises(InputError, match=message):
                reader(given, content)


def test_markup_can_be_taken_as_text():
    assert read_source("text:a.sgm", lines("<seg>{en}</seg>")) == [f"<seg>{text}</seg>" for text in ENGLISH]
