import csv
import gzip
import io
import json
import sys
import unicodedata
from pathlib import Path

import pytest

from attnkern._core.errors import InputError
from attnkern.corpus.address import anchor
from attnkern.corpus.pairs import open_pairs
from attnkern.corpus.sentences import open_corpus
from attnkern.corpus.text import MAX_LINE
from tests.corpus.reading import read, read_source

ROWS = [("A café.", "Ein Café."), ("", "Leer."), ("=SUM(A1) <pad>", "<script>Bäume")]
AWKWARD = [('"No," he said; twice.', 'Er sagte "nein"'), ("a\tb", "c\u2028d\x0ce\rf"), ('"Open', 'shut"')]
ONE = [("One.", "Eins.")]


def table(header, separator, rows=ROWS):
    return "".join(separator.join(row) + "\n" for row in [header, *rows])


def records(shape, rows=ROWS):
    return "".join(json.dumps(shape(*row), ensure_ascii=False) + "\n" for row in rows)


def pipe(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))


FORMS = {
    "a.tsv": table(["source", "target"], "\t"),
    "a.csv": table(["en", "de"], ","),
    "semicolons.csv": table(["SOURCE", "Target"], ";"),
    "spaces.csv": table([" Source text ", " Target"], ",", [(f" {a} ", f' "{b}" ') for a, b in ROWS]),
    "title.csv": "My corpus, version 2\n\n" + table(["English", "German"], ","),
    "title-of-languages.csv": "English, German\n" + table(["en", "de"], ";"),
    "spreadsheet.csv": "sep=;\nSentences;;\n;;\n" + table(["src", "tgt", ""], ";", [(*row, "") for row in ROWS]),
    "title.tsv": '"A title\n' + table(["Source text", "Reference"], "\t"),
    "no-header.tsv": table(ROWS[0], "\t", ROWS[1:]),
    "no-header.csv": table(ROWS[0], ",", ROWS[1:]),
    "tabs.txt": table(["en", "de"], "\t"),
    "UPPER.TSV": table(["id", "Deutsch", "fr", "Englisch"], "\t", [("7", b, "x", a) for a, b in ROWS]),
    "a.jsonl": records(lambda a, b: {"id": 1, "source": a or None, "target": b}),
    "translation.jsonl": records(lambda a, b: {"source": "web", "translation": {"de": b, "en": a}}),
    "flores.json": records(lambda a, b: {"sentence_deu_Latn": b, "sentence_eng_Latn": a, "en_id": "x"}),
}
MESSES = {
    "clean": str.encode,
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16, decomposed": lambda text: unicodedata.normalize("NFD", text).encode("utf-16"),
    "gzip, no last newline": lambda text: gzip.compress(text[:-1].encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_corpus(name):
    with open_pairs(*zip(*ROWS, strict=True)) as clean:
        digests = clean.source.digest, clean.target.digest
    for mess, encode in MESSES.items():
        file = f"{name}.gz" if "gzip" in mess else name
        assert read(file, encode(FORMS[name])) == ROWS, mess
        with open_pairs(Path(file), languages=("en_XX", "deu_Latn"), need_target=True) as pairs:
            assert (pairs.source.digest, pairs.target.digest) == digests
        with open_corpus(file, language="en", into="de") as corpus:
            assert corpus.digest == digests[0]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
@pytest.mark.parametrize("rows", [AWKWARD, AWKWARD[:1], [("two\r\nlines", "x"), *ONE]], ids=range(3))
def test_what_a_csv_writer_wrote(name, separator, quoting, rows):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("en", "de"), *rows])
    assert read(name, text.getvalue()) == [(a.replace("\r\n", " "), b) for a, b in rows]


@pytest.mark.parametrize(
    "rows", [[AWKWARD[0], AWKWARD[2]], [('"I go.', "Ich gehe."), ('Now."', "Jetzt.")], [('"Yes."', '"Ja."'), *ONE]]
)
def test_quotes_in_a_pasted_tsv_are_text(rows):
    assert read("a.tsv", table(["en", "de"], "\t", rows)) == rows


@pytest.mark.parametrize("header", [[], ["text"]])
@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.tsv", "\t")])
@pytest.mark.parametrize("last", ['The sign says "Welcome".', "One, two.", "A\tB.", "Two\nlines.", '"Yes."', ""])
def test_one_column_is_unquoted_wherever_its_first_quote_comes(name, separator, header, last):
    sentences, text = [*(f"A dog runs for the {n}th time." for n in range(60)), last], io.StringIO()
    csv.writer(text, delimiter=separator).writerows([x] for x in [*header, *sentences])
    assert read_source(name, text.getvalue()) == [x.replace("\n", " ") for x in sentences]


@pytest.mark.parametrize("header", [[], ["text"]])
def test_a_late_stray_quote_shows_that_one_column_was_never_quoted(header):
    sentences = ['"Yes."', '"I go.', 'Now."', *["A dog runs."] * 60, '"No," he said.']
    assert read_source("a.tsv", "\n".join([*header, *sentences])) == sentences


def test_json_keeps_odd_characters_in_their_row():
    assert read("a.jsonl", records(lambda a, b: {"en": a, "de": b}, AWKWARD)) == AWKWARD


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.tsv", "en\tde\n\n\t\nOne.\tEins.\n"), ("a.jsonl", '\n{}\n{"en": "One.", "de": "Eins."}\n')],
)
def test_a_blank_row_keeps_its_number(name, content):
    assert read(name, content) == [("", ""), ("", ""), *ONE]


def test_a_first_row_with_no_translation_is_still_a_row():
    assert read("a.tsv", "Alone.\t\nOne.\tEins.\nOne.\tEins.\n") == [("Alone.", ""), *ONE, *ONE]


@pytest.mark.parametrize("first", [("No", "Nein"), ("Yes.", "Ja.")])
def test_a_row_that_resembles_a_header_is_kept(first):
    rows = [first, ("English", "Englisch"), *ONE, ("Source", "Text")]
    assert read("a.tsv#1,2", table(rows[0], "\t", rows[1:])) == rows


@pytest.mark.parametrize(
    ("source", "target", "content"),
    [
        ("a.csv#Left,RIGHT", None, "A title\nright,left\nEins.,One.\n"),
        ("a.csv#left", "a.csv#right", "right,left\nEins.,One.\n"),
        ("a.csv#left", None, "de,left\nEins.,One.\n"),
        ("a.csv", "a.csv", "de,en\nEins.,One.\n"),
        ("a.txt#3,1", None, "Eins.\t7\tOne.\n"),
        ("a.csv#2,1", None, "de,en\nEins.,One.\n"),
        ("csv:a.dat", None, "One.,Eins.\n"),
        ("a.jsonl#x,pair.y", None, '{"pair": {"y": "Eins.", "x": "One."}}'),
        ("a.csv", None, "en,en-GB,translation\nOne.,One!,Eins.\n"),
        ("a.csv", ["Eins."], 'Text\n"One."\n'),
        (["One."], "b.tsv", None),
        ("a.csv#en,de", None, "Project,Sentences for the study\nAuthor,Lab\nen,de\nOne.,Eins.\n"),
    ],
)
def test_choosing_columns(source, target, content):
    Path("b.tsv").write_text("source\ttarget\nOther.\tEins.\n")
    assert read(source, content, target) == ONE


def test_one_column_keeps_its_commas():
    assert read("a.csv", "A title\nsentence\nOne, two.\n", need_target=False) == [("One, two.", None)]


def test_one_column_from_a_spreadsheet_loses_its_quoting():
    found = read("a.csv", '"Hello, world."\nA dog.\n"He said ""hi""."\n"Two\nlines."\n', need_target=False)
    assert [source for source, _ in found] == ["Hello, world.", "A dog.", 'He said "hi".', "Two lines."]


def test_rows_that_resemble_headers_or_labels_are_not_lost():
    assert read("a.tsv", "en\tde\nTo\tZu\nDog\tHund\n") == [("To", "Zu"), ("Dog", "Hund")]
    assert read("a.csv", "source,target,notes\ndog,Hund,ok\n") == [("dog", "Hund")]
    assert read("a.tsv", "A dog.\nText\nA cat.\n", ["x", "y", "z"]) == [("A dog.", "x"), ("Text", "y"), ("A cat.", "z")]


def test_a_plain_file_may_be_its_own_target_and_text_forces_plain():
    assert read("a.txt", "en\tde\n", ["x"]) == [("en\tde", "x")]
    assert read("b.txt", "en\tde\nOne.\n", "b.txt") == [("en\tde", "en\tde"), ("One.", "One.")]
    assert read("c.csv", "One.\nTwo.\n", "c.csv") == [("One.", "One."), ("Two.", "Two.")]
    assert read("text:a.tsv", "en\tde\n", need_target=False) == [("en\tde", None)]


def test_without_a_target_language_the_order_must_agree():
    assert read("a.tsv", "en\tde\nOne.\tEins.\n", languages=("en", None)) == ONE
    with pytest.raises(InputError, match="`target_lang`"):
        read("a.tsv", "de\ten\nEins.\tOne.\n", languages=("en", None))


def test_a_target_that_is_not_needed():
    assert read("a.tsv", "en\tde\nOne.\tEins.\n", need_target=False) == ONE
    assert read("a.tsv", "en\tfr\nOne.\tUn.\n", need_target=False) == [("One.", None)]


def test_indonesian_is_not_the_row_number():
    assert read("a.csv", "en,id\nOne.,Satu.\n", languages=("en", "id")) == [("One.", "Satu.")]
    with pytest.raises(InputError, match="cannot find the target"):
        read("a.csv", "id,source,target\n1,One.,Satu.\n", languages=("en", "id"))


@pytest.mark.parametrize(
    ("source", "content", "message"),
    [
        (
            "a.csv",
            "Title\nen,target,reference\na,b,c\n",
            r"a.csv, line 2: .* 2 'target', 3 'reference'.*#SOURCE,TARGET",
        ),
        ("a.csv", "en,en,de\na,b,c\n", "line 1: the source .* could be any"),
        ("a.jsonl", '{"source": "web", "text": "One.", "de": "Eins."}', "could be any of the columns 1 'source', 2"),
        ("a.csv", "foo,bar\nOne.,Eins.\n", "line 1: cannot find the source .* 1 'foo', 2 'bar'"),
        ("a.tsv", "fr\tes\nUn.\tUno.\n", "cannot find the source .*`source_lang`"),
        ("a.csv", "Source (German),Target (English)\nEins.,One.\n", "cannot find the source"),
        ("a.tsv", "One.\tEins.\tUn.\n", "cannot find the source"),
        ("a.tsv", "1\tOne.\n2\tTwo.\n", "cannot find the source"),
        ("a.tsv", "doc-1\tA dog runs.\ndoc-2\tA cat sleeps.\n", "cannot find the source"),
        ("a.csv", "content,source,de\nA dog runs.,wiki,Ein Hund.\n", "cannot find the source"),
        ("a.jsonl", '{"sentence1": "A dog.", "source": "wiki", "de": "Ein Hund."}', "cannot find the source"),
        ("a.csv", "Project,Sentences for the study\nAuthor,Lab\nen,de\nOne.,Eins.\n", "line 3 looks like a header"),
        ("a.csv", "en,de,notes\nHello, my friend.,Hallo.,\n", "line 2 has 4 cells"),
        ("a.tsv", "en\tde\tnotes\nName:\tJohn.\tName: John.\t\n", "line 2 has 4 cells"),
        ("a.csv#en,fr", "en,de\na,b\n", "cannot find 'fr'"),
        ("a.csv#0,1", "en,de\na,b\n", "cannot find '0'"),
        ("a.csv#a,b,c", "", "must end in"),
        ("text:a.txt#1", "a", "no columns"),
        ("a.txt", "One.\nTwo.\n", "Give `target`"),
        ("a.csv", "en,de\na,b\nOne, two,Eins\n", "line 3 has 3 cells, but line 1 has 2.* in quotes"),
        ("a.tsv", "en\tde\na\tb\na\ttab\tb\n", "line 3 has 3 cells"),
        ("a.tsv", "en\tde\t\na\ttab\tb\n", "line 2 has 3 cells"),
        ("a.tsv", "en\tde\nbroken\nline\tb\n", "line 2 has 1 cell,"),
        ("a.csv", 'en,de\na,b\n"open,b\nc,d\n', "line 3 opens a quote"),
        ("a.csv", 'en,de\n"open' + "a,b" * 400_000 + "\n", "line 2 is longer than"),
        ("a.csv", 'en,de\n"open' + ("b" * 1000 + "\n") * (MAX_LINE // 1000) + '",b\n', "line 2 opens a quote"),
        ("a.csv", 'en,de\n"No" he said,b\n', "line 2 has text after a closing quote"),
        ("a.csv", "en,de\n", "holds no sentences"),
        ("a.csv", "en,de\na,\n", "no sentences on its target side"),
        ("a.jsonl", '{"en": "a", "de": "b"}\n{"en": "a",\n', "line 2 is not a JSON object"),
        ("a.jsonl", '{"a":' * 100_000, "line 1 is not a JSON object"),
        ("a.jsonl", '{"en": "a", "de": "b"}\n{"en": "a"}', "line 2: 'de' is missing"),
        ("a.jsonl", '{"en": "a", "de": "b"}\n{"en": "a", "de": ["b"]}', "line 2: 'de' is not a string"),
        ("a.jsonl", '{"en": "a\\ud800", "de": "b"}', "item 1: 'en' holds a NUL or a lone surrogate"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_table_is_named_with_its_line_and_remedy(source, content, message):
    with pytest.raises(InputError, match=message):
        read(source, content)


@pytest.mark.parametrize(
    ("source", "target", "form"),
    [
        ("-", None, "a.tsv"), ("-", "-", "translation.jsonl"), ("-", None, "no-header.tsv"),
        ("csv:-", None, "no-header.csv"), ("stdin#en", "stdin#de", "a.csv"),
    ],
)  # fmt: skip
def test_a_table_on_standard_input(source, target, form, monkeypatch):
    pipe(monkeypatch, FORMS[form])
    assert read(source, target=target) == ROWS
    assert not sys.stdin.closed


def test_text_on_standard_input(monkeypatch):
    pipe(monkeypatch, "Sorry, English\na\tb\n")
    assert read("-", target=["x", "y"]) == [("Sorry, English", "x"), ("a\tb", "y")]
    pipe(monkeypatch, "One.\n")
    with pytest.raises(InputError, match="only one side"):
        read("-", target="-")
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(InputError, match="nothing is piped in"):
        read("-")


def test_inputs_that_a_file_names_start_from_its_folder(tmp_path):
    study = tmp_path / "study"
    (study / "saved").mkdir(parents=True)
    (study / "a#1.txt").touch()
    for given in ("-", "jsonl:-#en", "hf:wmt/wmt14:de-en:test", "sacrebleu:wmt14", str(tmp_path / "a.tsv#1")):
        assert anchor(given, study) == given
    for kind, rest in [("", "a#1.txt"), ("", "b.tsv#en,de"), ("csv:", "c"), ("hf:", "saved:test")]:
        assert anchor(kind + rest, study) == f"{kind}{study / rest}"
