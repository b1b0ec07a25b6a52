"""Files that could pass for something else. Each gives its sentences, or a refusal whose remedy gives them."""

import pytest

from attnkern._core.errors import InputError
from tests.corpus.reading import ENGLISH, GERMAN, PAIRS, lines, read, read_source, write

TAGGED = "source_lang,target_lang,source_text,target_text"
JSON_TAGGED = '{{"srcLang": "%s", "src": "{en}", "tgt": "{de}"}}'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", lines("en,de,{en},{de}", TAGGED)),
        ("a.csv", lines("English,German,{en},{de}", TAGGED)),
        ("a.csv", lines('"en-GB";"{en}";"de-CH";"{de}"', "Source language;Source;Target language;Target")),
        ("a.csv", lines("en,de,{en},{de}", f"# Exported today\n# By the lab\n{TAGGED}")),
        ("a.tsv", lines('"{en}"\t"{de}"')),
        ("a.csv", lines('{en}, "{de}" ', "en, de")),
        ("a.tsv", lines("{n}\teng_Latn\tdeu_Latn\t{en}\t{de}", "id\tfrom\tinto\tsrc\ttgt")),
        ("a.tsv", lines("en-de\t{en}\t{de}", "lp\tsrc\tref")),
        ("a.tsv", lines("fr\t{en}\t{de}", "source_lang\ten\tde")),  # the language that it was first written in
        ("a.jsonl", lines(JSON_TAGGED % "en")),
        ("a.tsv#3,4", lines("eng\tdeu\t{en}\t{de}")),
        ("a.tsv#3,6", lines("{n}\teng\t{en}\t{n}\tdeu\t{de}")),
        ("a.csv", lines("{en},{de},no", "English,German,Is the translation correct?")),
        ("a.txt", lines("{en}\t{de}", "en\tde")),
        ("a.txt", lines("{de},{en}", "German,English")),
        ("a.dat", lines("{n};{en};{de}", "id;source;target")),
        ("a.txt", lines('{{"en": "{en}", "de": "{de}"}}')),
        ("a.csv#0,1", lines("{n},{en},{de}", ",0,1")),
        ("a.tsv", "en\tde\n" + "en\tde\n".join(f"{en}\t{de}\n" for en, de in PAIRS)),  # joined with cat
        ("a.tsv#en,de", "en\tde\n" + "en\tde\n".join(f"{en}\t{de}\n" for en, de in PAIRS)),
        ("news.en-de.tsv", lines("{en}\t{de}")),
        ("my-new-en_de.tsv", lines("{en}\t{de}")),
        ("my-new-list.tsv", lines("{en}\t{de}")),
        ("news.de-en.tsv", lines("{de}\t{en}", "de\ten")),
    ],
)
def test_both_sides_are_found(name, content):
    assert read(name, content) == read(name, need_target=False) == PAIRS
    assert read_source(name) == ENGLISH


def test_a_column_of_one_language_code_is_no_source():
    assert read_source("a.tsv#2", lines("en\t{en}")) == ENGLISH
    with pytest.raises(InputError, match="Column 1 holds numbers or labels"):
        read_source("a.tsv")


def test_no_row_is_lost_where_the_language_columns_vary():
    content = "eng\tdeu\tdog\tHund\nfra\tdeu\tchat\tKatze\neng\tspa\towl\tbúho\n"
    assert read("a.tsv#3,4", content) == [("dog", "Hund"), ("chat", "Katze"), ("owl", "búho")]


@pytest.mark.parametrize(
    ("name", "content", "message", "remedy"),
    [
        ("a.tsv", lines("eng\tdeu\t{en}\t{de}"), "1 'eng', 2 'deu'.* No header names", "#3,4"),
        ("a.csv", lines("en,de,{en},{de}", "source,target,left,right"), "Column 1 holds numbers or labels", "#3,4"),
        ("a.csv", lines("en,de,{en},{de}", "lang1,lang2,left,right"), "No header names", "#left,right"),
        ("a.csv", lines("de,en,{de},{en}", TAGGED), "line 2: 'source_lang' says that the source is in de", "#4,3"),
        ("a.tsv", lines("de-en\t{de}\t{en}", "lp\tsrc\tref"), "line 2: 'lp' says that the source is in de", "#3,2"),
        ("a.jsonl", lines(JSON_TAGGED % "French"), "line 1: 'srcLang' says that the source is in fr", "#src,tgt"),
        *(
            (name, lines("{de}\t{en}"), f"the name {name} says that the source is in de", "#2,1")
            for name in ("news.de-en.tsv", "deu_eng.tsv", "de2en.tsv", "a.deen.tsv", "German-to-English.tsv")
        ),
        ("de_DE-en_US.csv", lines("{de},{en}", "source,target"), "says that the source is in de", "#2,1"),
        ("fr-en.tsv", lines("{en}\t{de}"), "says that the source is in fr", "#1,2"),
        ("a.tsv#1,2", lines("{en}\t{de}", "left\tright"), "starts with 'left,right', which could be a header", None),
        ("a.csv#1,2", lines("{en},{de}", "0,1"), "starts with '0,1'", None),
        ("a.tsv", lines("{en}\t{de}").replace("\n", "\nEnglish\tGerman\n", 1), "line 2 looks like a header", None),
    ],
)
def test_an_unclear_table_is_refused_until_its_columns_are_named(name, content, message, remedy):
    for reader in (read, read_source) if "#" not in name else (read,):
        with pytest.raises(InputError, match=message):
            reader(name, content)
    if remedy:
        assert read(name + remedy) == PAIRS


def test_a_table_that_changes_its_language_midway():
    with pytest.raises(InputError, match="line 6: 'target_lang' says that the target is in fr"):
        read("a.csv", lines("en,de,{en},{de}", TAGGED) + "en,fr,A dog.,Un chien.\n")
    with pytest.raises(InputError, match="line 6: 'lang' says that the source is in de"):
        read_source("b.csv", lines("en,{en}", "lang,text") + "de,Ein Hund.\n")


def test_two_names_do_not_give_one_column():
    with pytest.raises(InputError, match="cannot find '2'"):
        read("a.jsonl#1,2", lines('{{"0": "{en}", "1": "{de}"}}'))
    assert read("a.jsonl#0,1") == PAIRS


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("a.txt", "{en}\t{de}", "a tab, comma or semicolon between texts"),
        ("a.txt", "{en}\t{de}\tCC-BY", "a tab"),
        ("a.en", "{n}\t{en}", "a tab"),
        ("a.txt", "{en};{de}", "semicolon"),
        ("a.txt", '"{en}","{de}"', "comma"),
        ("a.tsv", "{en},{de}", "comma"),
        ("a.txt", "dog {n} runs;Hund {n} rennt", "semicolon"),
        *((name, "{en} ||| {de}", r"joined by \|\|\|") for name in ("a.en-de", "a.txt", "a.csv", "a.tsv")),
        *(("a.txt", f"{{en}}{joint}{{de}}", r"joined by \| or") for joint in ("|", " | ", " => ")),
    ],
)
def test_two_sides_on_a_line_are_not_one_sentence(name, row, message):
    with pytest.raises(InputError, match=f"most lines of {name} hold .*{message}.* text:{name}"):
        read_source(name, lines(row))
    assert read_source(f"text:{name}") == lines(row).splitlines()


def test_the_first_column_of_a_text_file_can_be_named():
    assert read_source("a.txt#1", lines("{en}\t{de}")) == read_source("b.txt#1", lines("{en};{de}")) == ENGLISH


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_the_header_of_a_single_column_is_no_sentence(name):
    for header in ("0", '"0"', "text", "English"):
        assert read_source(name, lines("{en}", header)) == ENGLISH
    for header in ("content", "sentence1", "Column 1", "Satz"):
        with pytest.raises(InputError, match=f"starts with '{header}', which could be a header or a sentence"):
            read_source(name, lines("{en}", header))
        assert read_source(f"{name}#{header}") == ENGLISH
        assert read_source(f"text:{name}") == read_source("a.txt", lines("{en}", header)) == [header, *ENGLISH]


def test_a_header_under_several_titles():
    assert read_source("a.csv", lines("{en}", "Sentences for the pilot study\nExported by the lab\ntext")) == ENGLISH


@pytest.mark.parametrize("header", ["en", "source", "0"])
def test_a_header_on_top_of_plain_text(header):
    with pytest.raises(InputError, match=f"a.txt starts with '{header}'. Give a.txt#1 if that is a header"):
        read_source("a.txt", lines("{en}", header))
    assert read_source("a.txt#1") == ENGLISH


def test_words_that_are_language_codes_stay_rows():
    rows = [("to", "zu"), ("is", "ist"), ("English", "Englisch"), ("dog", "Hund"), ("so", "so")]
    assert read("a.csv", "English,German,notes\n" + "".join(f"{en},{de},no\n" for en, de in rows)) == rows


def test_a_single_column_loses_a_spreadsheets_quotes():
    assert read_source("a.csv", lines('"{en}"')) == ENGLISH
    assert read_source("a.tsv", 'A dog.\n"He said ""hi""."\n') == ["A dog.", 'He said "hi".']


def test_plain_files_that_were_swapped():
    write("news.en", lines("{en}"))
    with pytest.raises(InputError, match=r"the name news\.de says that the source is in de.* text:news\.de"):
        read("news.de", lines("{de}"), "news.en")
    with pytest.raises(InputError, match="says that the source is in de"):
        read_source("news.deu.txt", lines("{de}"))
    assert read("news.en", None, "news.de") == PAIRS
    assert read_source("text:news.de") == GERMAN
    write("reference.en-de", lines("{de}"))
    assert read("news.en", None, "reference.en-de") == PAIRS
    # With no target language, the source's is only a default.
    assert read("news.de", None, "news.en", ("en", None)) == [pair[::-1] for pair in PAIRS]


@pytest.mark.parametrize(
    "text",
    [
        ["[Music]", "[Applause] Thank you."],
        ['["Stop," she said.]', "He did."],
        ["{name} has left.", "{0} files were copied."],
        ["<unk>", "<b>Save</b> your work.", "<i>Now.</i>"],
        ["<b><i>Save</i></b> your work.", "Press <b>OK</b>"],
        ["PAR1 is a receptor.", "BZh is no word."],
        ["Acme Inc., a bakery, grew."],
        ["Yes, please.", "No, thanks.", "Well, maybe."],
        ["It costs 1,000 euros.", "It weighs 2,500 tonnes."],
        ["He &apos;s here .", "She &apos;s not ."],
        ["你好,世界。", "是的,谢谢。"],
        ["Home | News", "A dog\truns.", "A cat sleeps."],
    ],
    ids=lambda text: text[0],
)
def test_sentences_that_only_resemble_a_format(text):
    assert read_source("a.txt", "\n".join(text)) == text
