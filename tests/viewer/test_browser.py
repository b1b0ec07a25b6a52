"""The viewer in Chromium and in Firefox."""

# ruff: noqa: F811

import csv
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from attnkern.viewing import view
from tests.browsers import boxes, browser, expect, opacities, page  # noqa: F401
from tests.report.stored import AWKWARD
from tests.viewer.texts import ARABIC, TARGET, TEXT, Held, model_for, single_bytes, words

WORDS = TEXT.split()


def written(folder, family, text, tokenizer, settings=None, **options):
    model = model_for(family, tokenizer, **(settings or {}))
    return view(model, text, folder / "view.html", tokenizer=tokenizer, **options)


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return written(tmp_path_factory.mktemp("short"), "llama", TEXT, words(), top_k=3, knockout="bridge")


def picked(page):
    return page.locator(".strip [aria-selected=true]")


def expect_listed(page, weights):
    order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
    expect(page.locator("#partners span:nth-child(2)")).to_have_text(
        [re.compile(rf"^token {at:,}\b(?!,\d)") for at in order]
    )
    shares = [float(text.rstrip("%")) for text in page.locator("#partners span:first-child").all_inner_texts()]
    assert shares == pytest.approx(100 * weights[order], abs=0.051)


def download(page, name):
    with page.expect_download() as found:
        page.get_by_role("button", name=name).click()
    return found.value.path().read_text("utf-8-sig")


def test_a_token_shows_where_it_looks_and_who_looks_at_it_in_each_run(page, short):
    held = Held(short)
    page.goto(short.path.as_uri())
    page.locator("#head-1-2").click()
    page.locator("#text-12").click()
    expect_listed(page, row := held.head(1, 2)[0][12])
    expect(page.locator("#summary")).to_contain_text(f"leaves out {100 - 100 * row.sum():.1f}%")
    assert page.locator("#text span[style*=background]").all_inner_texts() == [WORDS[at] for at in row.nonzero()[0]]
    page.locator("#weights").select_option("norm")
    expect_listed(page, held.head(1, 2, version="plain-norm")[0][12])
    page.locator("#run").select_option("edited")
    page.locator("#look").select_option("to")
    page.locator("#text-1").click()
    expect_listed(page, column := held.head(1, 2, version="edited-norm")[0][:, 1])
    assert set(column.nonzero()[0]) <= {1, 16}  # the word that was knocked out

    page.keyboard.press("ArrowRight")
    expect(picked(page)).to_have_text("was")
    page.get_by_role("button", name="Copy a link").click()
    expect(page.locator("#link")).not_to_contain_text("Copy a link")
    page.reload()
    expect_listed(page, held.head(1, 2, version="edited-norm")[0][:, 2])
    page.evaluate("history.back()")
    expect(picked(page)).to_have_text("bridge")


def test_the_heads_stand_in_the_order_that_is_chosen(page, short):
    def expect_order(values):
        names = [f"{index // 4}.{index % 4}" for index in np.argsort(values, kind="stable")]
        expect(page.locator("#heads [role=option] span:nth-child(2)")).to_have_text(names)

    held = Held(short)
    figures, heads = held.data["sites"][0]["versions"]["plain-raw"], [held.head(*divmod(at, 4)) for at in range(8)]
    page.goto(short.path.as_uri())
    for order, sign in (("entropy", 1), ("first", -1), ("distance", -1), ("change", -1)):
        page.locator("#order").select_option(order)
        expect_order(sign * np.array(figures[order]))
    page.locator("#order").select_option("span")
    page.locator("#text-7").click()
    expect(page.locator(".in-span")).to_have_text(WORDS[6:11])
    expect_order([-np.array([1, 5, 5, 7]) @ sentences[:, 2] for _, sentences in heads])
    page.locator("#text-3").click(modifiers=["Shift"])
    expect_order([-top[:, 3:8].sum() for top, _ in heads])
    expect(page.locator("#about-order")).to_contain_text("only the top keys")
    assert [row["head"] for row in csv.DictReader(download(page, "heads.csv").splitlines())] == list("01230123")


def test_a_cell_leads_to_its_text_and_the_map_comes_as_a_figure_and_as_data(page, short):
    _, sentences = Held(short).head(0, 1)
    page.goto(f"{short.path.as_uri()}#head=0.1&level=sentences")
    canvas = page.locator("#map canvas")
    assert np.square(opacities(canvas)) == pytest.approx(
        np.minimum(sentences / sentences[1:].max(), 1).ravel(), abs=0.01
    )
    canvas.click(position={"x": 2.5 * 22, "y": 3.5 * 13})
    expect(page.locator("#cell > *")).to_have_text(
        [" ".join(WORDS[11:]), f"gives {sentences[3, 2]:.1%} to", " ".join(WORDS[6:11])]
    )
    expect(page.locator(".in-span")).to_have_text(WORDS[6:11])
    names, *rows = csv.reader(download(page, "map.csv").splitlines())
    assert (names[3], np.array([row[1:] for row in rows], float).tolist()) == (
        " ".join(WORDS[6:11]),
        sentences.tolist(),
    )
    texts = [text.text for text in ElementTree.fromstring(download(page, "map.svg")).findall("{*}text")]
    assert {"Engineers found cracks i", "Layer 0, head 1: share of the row's weight"} <= set(texts)


def test_cross_attention_has_both_texts_and_arabic_runs_right_to_left(page, tmp_path):
    found = written(tmp_path, "marian", TARGET, words(ARABIC, ends=True), target=ARABIC)
    weights, _ = Held(found).head(0, 0)
    page.goto(f"{found.path.as_uri()}#head=0.0&token=1")
    expect_listed(page, weights[1])
    places = [box["x"] for box in boxes(page.locator("#text span"))]
    assert places == sorted(places, reverse=True)
    page.keyboard.press("ArrowLeft")
    expect(picked(page)).to_have_text("مغلق")
    page.locator("#source-1").click()
    expect_listed(page, weights[:, 1])
    page.locator("#site").select_option("encoder")
    expect(page.locator(".strip:visible")).to_have_text([f"{TARGET} </s>"])


def test_text_stays_text_in_a_notebook_and_in_its_files(page, tmp_path):
    text = " ".join(["a", *AWKWARD, "é\x07"])
    found = written(tmp_path, "gpt2", text, single_bytes())
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{found._repr_html_()}", "utf-8")
    page.goto((tmp_path / "notebook.html").as_uri())
    frame = page.frame_locator("iframe")
    expect(frame.locator("#text")).to_contain_text(" ".join(AWKWARD))
    frame.locator("#text-0").click()
    expect(frame.locator("#summary")).to_contain_text("a (token 0) gives 100.0%")
    expect(frame.locator("main :is(script, img)")).to_have_count(0)
    page.goto(found.path.as_uri())
    assert ("'=" in (names := next(csv.reader(download(page, "map.csv").splitlines()))), "=" in names) == (True, False)
    assert "<" in [text.text for text in ElementTree.fromstring(download(page, "map.svg")).findall("{*}text")]


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    folder, text = tmp_path_factory.mktemp("long"), " ".join([TEXT] * 120 + [TARGET])
    return written(folder, "gpt2", text, words(), {"n_positions": 4096}, max_megabytes=1, heads={0: [0]})


@pytest.mark.parametrize("width", [1280, 390])
def test_a_link_into_a_long_text_shows_its_token_and_leads_to_far_keys(width, page, long):
    weights, _ = Held(long).head(0, 0)
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(f"{long.path.as_uri()}#head=0.0&token=2000")
    for token in (2000, 1500):  # in a new tab, and in one that is open
        page.evaluate(f"location.hash = 'head=0.0&token={token}'")
        expect_listed(page, weights[token])
        expect(page.locator(f"#text-{token}")).to_be_in_viewport()
    assert page.locator("#text span").count() < 2000
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    farthest = weights[1500].nonzero()[0][0]
    page.locator("#partners button", has_text=f"{1500 - farthest:,} back").click()
    expect(page.locator(f"#text-{farthest}.shown")).to_be_in_viewport()
    page.locator("#search").fill("fähren")
    expect(picked(page)).to_have_text("Fähren")
    expect(picked(page)).to_be_in_viewport()

    expect(page.locator("#omitted")).to_contain_text(f"holds {8 - long.omitted} of the 8 heads")
    expect(page.locator("#heads .omitted")).to_have_count(long.omitted)
    page.locator("#heads .omitted").last.click()
    expect(page.locator("#absent")).to_contain_text(re.compile(r"run attnkern view with --heads \d\.\d"))
