from html.parser import HTMLParser

from attnkern.probing._summary import summarise
from attnkern.report import _html
from attnkern.report._table import spans
from attnkern.report._text import describe

MARKUP = '"><script>alert(1)</script><img src=x> &amp; {{ 7 * 7 }}'
KINDS = ["random_permute", "uniform", "zero_out_max"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


def stored(text="Haus", count=1):
    sentence = {
        "line": 1, "source": text, "translation": text, "cut": False, "tokens": ["de_DE", text, "</s>"],
        "pieces": ["", text, ""], "words": [0, 1, 2], "classes": ["function", "content", "function"],
        "forced": [True, False, False],
        "preserved": {kind: [True, False, kind == "uniform"] for kind in KINDS},
        "replaced_by": {kind: [None, text, None if kind == "uniform" else "."] for kind in KINDS},
    }  # fmt: skip
    settings = {
        "dtype": "float32", "prefix": text, "source_lang": text, "target_lang": text, "layers": [0], "heads": [0, 1],
        "max_source_tokens": 9, "decoding": {"max_new_tokens": 9}, "unused_penalties": [],
    }  # fmt: skip
    summary = {
        "inputs": {"model": text, "source": text, "function_words": text},
        "settings": settings,
        "environments": [{"backend": "cpu", "device": "cpu", "versions": {"torch": "2"}}],
        **summarise([sentence] * count, [], KINDS),
    }
    return summary, [sentence] * count


def test_users_text_stays_text():
    plain, page = (Page(_html.render(*stored(text))) for text in ("Haus", MARKUP))
    assert [(tag, list(attrs)) for tag, attrs in page.tags] == [(tag, list(attrs)) for tag, attrs in plain.tags]
    assert page.texts.count(MARKUP) == 2  # the source and the token
    assert "</s>" in page.texts


def test_the_page_needs_no_other_file():
    html = _html.render(*stored())
    assert not [tag for tag, attrs in Page(html).tags if tag in ("script", "link") or {"src", "href"} & set(attrs)]
    assert "url(" not in html


def test_tokens_are_marked_by_what_preserved_them():
    tags = Page(_html.render(*stored())).tags
    marked = [attrs["class"] for _, attrs in tags if attrs.get("title", "").startswith(("de_DE", "Haus", "</s>"))]
    assert marked == ["forced", "content", "function uniform aggregate"]


def test_a_large_corpus_gives_a_bounded_page():
    html = _html.render(*stored(count=_html.SENTENCES_SHOWN + 1))
    assert html.count("<article>") == _html.SENTENCES_SHOWN
    assert "These are the first 200 sentences" in html


def test_the_printed_table():
    summary, _ = stored()
    rows = {line.split()[0]: line.split()[1:] for line in describe(summary).splitlines() if line}
    assert rows["aggregate"] == rows["uniform"] == ["100.0", "0.0", "50.0"] * 2
    assert rows["Backend:"][0] == "cpu"
    summary["tokens"]["counted"]["content"] = 0
    assert "100.0         -" in describe(summary)


def test_spans():
    assert spans([0, 1, 2, 5, 7, 8]) == "0-2,5,7-8"
