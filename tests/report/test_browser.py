"""The pages in Chromium and in Firefox. ATTNKERN_REQUIRE_BROWSER=1 makes the absence of either a failure."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from attnkern.attribution import open_maps
from attnkern.report import report
from tests.report.stored import AWKWARD, cell, probe_folder, sentence, sweep_folder, task

REQUIRED = os.environ.get("ATTNKERN_REQUIRE_BROWSER") == "1"
if REQUIRED:
    from playwright import sync_api
else:
    sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
expect.set_options(timeout=60_000)  # for a busy machine

# Each browser's names on PATH, and how to launch it. That channel drives an unmodified Firefox, by WebDriver BiDi.
BROWSERS = {
    "chromium": (("chromium", "chromium-browser", "google-chrome"), {"args": ["--disable-gpu", "--disable-quic"]}),
    "firefox": (("firefox", "firefox-esr"), {"channel": "moz-firefox"}),
}


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request):
    names, options = BROWSERS[request.param]
    if (program := next(filter(None, map(shutil.which, names)), None)) is None:
        (pytest.fail if REQUIRED else pytest.skip)(f"needs {request.param} on PATH")
    with sync_api.sync_playwright() as playwright:
        browser = getattr(playwright, request.param).launch(executable_path=program, **options)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a folder's report. The test fails if the page asks for another file, or logs an error."""
    page, asked, faults = browser.new_page(offline=True), [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))

    def visit(folder, address=""):
        page.goto(report(folder).as_uri() + address)
        return page

    yield visit
    page.close()
    assert ([url for url in asked if not url.startswith("data:") and "/report.html" not in url], faults) == ([], [])


def picked(page):
    return page.locator("#target [aria-selected=true]")


def weights(page, side):
    titles = page.locator(f"#{side} .weights span").evaluate_all("bars => bars.map(bar => bar.title)")
    return [round(float(title.rpartition(" ")[2]), 2) for title in titles]


def test_picking_a_token_shows_both_attentions_and_what_each_gives(visit, tmp_path):
    page = visit(probe_folder(tmp_path, [sentence(kept={"uniform": [0]}), sentence(2, "Ein Baum")]))
    expect(page.locator("#target .kept")).to_have_text(["Das"])
    expect(page.locator("#counterfactual .name")).to_have_text("uniform")  # the part of the aggregate that kept it
    expect(page.locator(".gives")).to_have_text(["Das", "Das"])

    page.locator("#kinds label", has_text="zero_out_max").click()
    page.locator("#target").get_by_text("Haus").click()
    expect(page.locator(".gives")).to_have_text(["Haus", "zero_out_max!"])
    expect(page.locator(".panels small")).to_contain_text(
        ["probability of Haus 0.61", "not preserved; probability of Haus 0.08, from 0.61"]
    )
    assert (weights(page, "original"), weights(page, "counterfactual")) == ([0, 1, 0], [0, 0.25, 0])
    left, right = (canvas.bounding_box() for canvas in page.locator("canvas").all())
    assert left["y"] == right["y"]
    assert left["x"] + left["width"] < right["x"]
    assert len(set(page.locator("canvas").evaluate_all("maps => maps.map(map => map.toDataURL())"))) == 2

    page.locator("#top").get_by_label("Counterfactual").select_option("zero_out_max")
    expect(page.locator("#top caption:visible")).to_have_text(["The tokens that zero_out_max preserved most"])

    page.locator("#search").focus()  # and from here by keyboard alone
    for key in ("Tab", "Tab", "ArrowDown"):
        page.keyboard.press(key)
    expect(picked(page)).to_have_text("Ein")
    for key in ("Tab", "Tab", "Tab", "End", "ArrowLeft", "Tab", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.locator(".gives")).to_have_text(["Baum", "uniform!"])
    assert weights(page, "counterfactual") == [0.33, 0, 0]


def test_arabic_runs_right_to_left_and_markup_stays_text(visit, tmp_path):
    awkward = " ".join(AWKWARD)
    records = [sentence(1, "Google بيت صغير جميل"), sentence(2, awkward, source=awkward)]
    page = visit(probe_folder(tmp_path, records, target_lang="ar"))
    expect(picked(page)).to_have_text("Google")
    places = [token.bounding_box()["x"] for token in page.locator("#target span").all()]
    assert places == sorted(places, reverse=True)
    page.locator("#target").press("ArrowLeft")
    expect(picked(page)).to_have_text("بيت")

    page.locator("#search").fill("</SCRIPT>")
    expect(page.locator("#target span")).to_have_text([*AWKWARD, "</s>"])
    expect(page.locator("#original .weights span")).to_have_text([*AWKWARD, "</s>"])
    expect(page.locator("#source")).to_have_text(awkward)
    expect(page.locator("main :is(script, img)")).to_have_count(0)


def test_ten_thousand_sentences_are_all_in_reach_of_a_small_document(visit, tmp_path, monkeypatch):
    first = sentence()
    # The tables are beside the point here, and counting is most of the work.
    summary = json.loads(report(probe_folder(tmp_path, [first])).with_name("summary.json").read_bytes())
    monkeypatch.setattr("attnkern.report.for_probe.read", lambda folder, manifest: summary)
    records = (sentence(line, "Die Tür") if line == 7777 else {**first, "line": line} for line in range(1, 10_001))
    page = visit(probe_folder(tmp_path, records))
    expect(page.locator("#count")).to_have_text("1–12 of 10,000")
    assert page.locator("*").count() < 2500
    page.locator("#list").press("End")
    expect(page.locator("#about")).to_have_text("Line 10000")
    page.locator("#search").fill("tur")
    expect(page.locator("#about")).to_have_text("Line 7777")
    expect(page.locator("#target")).to_have_text("Die Tür </s>")
    page.locator("#search").fill("nowhere")
    expect(page.locator("#sentence")).to_be_hidden()
    page.locator("#line").fill("5000")
    expect(page.locator("#about")).to_have_text("Line 5000")
    page.locator("#next").click()
    expect(page.locator("#about")).to_have_text("Line 5005")


def test_a_run_of_the_first_release_has_its_tokens_and_no_weights(visit, tmp_path):
    page = visit(shutil.copytree(Path(__file__).with_name("released"), tmp_path / "run"))
    expect(page.locator("#no-attention")).to_be_visible()
    expect(page.locator("#original .gives")).to_have_text("Das")


def test_the_student_page_switches_its_metric_and_shows_its_violins(visit, tmp_path, figures):
    study = task([cell("none", 20.0), cell("attention", 30.0)], entropy={"attention": [1.0, 2.0, 2.5]})
    page = visit(sweep_folder(tmp_path, study))
    scores = page.locator(".choices", has=page.get_by_label("Metric")).locator("td:visible")
    expect(scores).to_have_text(["20.0", "30.0† +10.0*"])
    page.get_by_label("Metric").select_option("chrF")
    expect(scores).to_have_text(["40.0", "60.0† +20.0*"])
    assert page.locator("img").evaluate_all("all => all.map(picture => picture.naturalWidth > 0)") == [True, True]


def expect_open(page, line, token, address):
    expect(page.locator("#about")).to_have_text(f"Line {line}")
    expect(picked(page)).to_have_text(token)
    assert page.evaluate("location.hash") == address


def test_the_legend_follows_the_count_menu(visit, tmp_path):
    page = visit(probe_folder(tmp_path, [sentence(1), sentence(2)]))
    legend, main = page.locator("#preserved .keys:visible .content"), page.locator("#preserved .main:visible")
    expect(legend).to_have_text("tokens of content words")
    page.locator("#preserved").get_by_label("Count").select_option("whole words")
    expect(legend).to_have_text("whole content words")
    expect(main).to_contain_text(["aggregate", "aggregate"])  # in the chart and in the table
    expect(main.first).to_have_css("font-weight", "700")


def test_the_address_holds_sentence_token_and_kind_through_reload_and_back(visit, tmp_path):
    page = visit(probe_folder(tmp_path, [sentence(1), sentence(2, "Ein sehr alter Baum")]))
    page.locator("#line-2").click()
    expect_open(page, 2, "Ein", "#line=2&token=0&kind=aggregate")
    page.locator("#kinds label", has_text="uniform").click()
    for _ in range(3):  # which Back undoes at once
        page.keyboard.press("ArrowRight")
    page.get_by_role("link", name="Top tokens").click()
    page.reload()
    expect_open(page, 2, "Baum", "#line=2&token=3&kind=uniform")
    expect(page.locator("#kinds :checked")).to_have_value("uniform")
    page.evaluate("history.back()")
    expect_open(page, 2, "Ein", "#line=2&token=0&kind=uniform")
    page.evaluate("history.go(-2)")
    expect_open(page, 1, "Das", "")
    expect(page.locator("#kinds :checked")).to_have_value("aggregate")


def test_an_address_that_makes_no_sense_opens_what_it_can(visit, tmp_path):
    page = visit(probe_folder(tmp_path, [sentence(1), sentence(2)]), "#line=2&token=99&kind=%22%5D&search=nowhere")
    expect(page.locator("#about")).to_have_text("Line 2")
    expect(picked(page)).to_have_text("</s>")


def test_the_arrow_keys_step_through_tokens_after_any_click(visit, tmp_path):
    page = visit(probe_folder(tmp_path, [sentence(text="a b c d e f g")]))
    places = ["#line-1", "#token-1", "#kinds label:nth-child(2)", "#source", "#original .weights", "#next"]
    for place, token in zip(places, "bcdefg", strict=True):
        page.locator(place).click(force=True)
        expect(page).to_have_url(re.compile("#line=1&"))  # a click on the list opens the sentence a moment later
        page.keyboard.press("ArrowRight")
        expect(picked(page)).to_have_text(token)
    expect(page.locator("#kinds :checked")).to_have_value("uniform")
    page.locator("#original canvas").click(position={"x": 5, "y": 2.5 * 13})
    page.keyboard.press("ArrowLeft")
    expect(picked(page)).to_have_text("b")


def test_search_marks_and_picks_the_word_on_either_side(visit, tmp_path):
    page = visit(probe_folder(tmp_path, [sentence(1), sentence(2, "Haustür und Tür", source="front door and gate")]))
    page.locator("#search").fill("tur")
    expect_open(page, 2, "Tür", "#line=2&token=2&kind=aggregate&search=tur")  # the whole word, before a part of one
    expect(page.locator("mark")).to_have_text(["Tür", "Tür"])  # in the list and in the sentence
    page.locator("#search").fill("door")
    expect(page.locator("#source mark")).to_have_text("door")
    expect(picked(page)).to_have_text("und")  # which gives it most weight


def test_a_top_token_leads_to_its_sentences(visit, tmp_path):
    texts = {1: "Die Haustür", 2: "Haus und Hof", 3: "Ein altes Haus", 4: "Das Dach"}
    records = [sentence(line, text, kept={"uniform": [2] * (line == 3)}) for line, text in texts.items()]
    page = visit(probe_folder(tmp_path, records))
    for unit, text in (("tokens", "▁Haus"), ("whole words", "Haus")):
        page.locator("#top select").last.select_option(unit)
        page.locator("#top").get_by_role("link", name=text, exact=True).click()
        expect(page.locator("#narrowed bdi")).to_have_text(text)
        expect(page.locator("#list span:first-child")).to_have_text(["2", "3"])
        expect(page.locator("#about")).to_have_text("Line 3")  # the first in which it was preserved
        expect(picked(page)).to_have_text("Haus")
        expect(page.locator("#target")).to_be_in_viewport()
    page.reload()
    expect(page.locator("#count")).to_have_text("1–2 of 2")
    page.get_by_role("button", name="Show all").click()
    expect(page.locator("#count")).to_have_text("1–4 of 4")


def test_a_line_that_is_not_there_says_so(visit, tmp_path):
    folder = probe_folder(tmp_path, [sentence(1), sentence(3)], skipped=[2])
    page = visit(folder, "#line=9")
    expect(page.locator("#absent")).to_have_text("There is no line 9. The input has lines 1 to 3.")
    expect(page.locator("#sentence")).to_be_hidden()
    page.locator("#line").fill("2")
    expect(page.locator("#absent")).to_contain_text("Line 2 is not on this page")
    for key in ("Backspace", "3"):
        page.keyboard.press(key)
    expect(page.locator("#about")).to_have_text("Line 3")
    expect(page.locator("#absent")).to_be_hidden()


def boxes(locator):
    return locator.evaluate_all("all => all.map(one => one.getBoundingClientRect().toJSON())")


@pytest.mark.parametrize("width", [1280, 390])
def test_a_long_sentence_keeps_its_labels_and_a_table_its_row_names(width, visit, tmp_path):
    words = [f"word{number}" for number in range(60)]
    page = visit(probe_folder(tmp_path, [sentence(line, " ".join(words), source=" ".join(words)) for line in (1, 2)]))
    page.set_viewport_size({"width": width, "height": 800})
    page.locator("#token-55").click()
    expect(page.locator("#original .rows .picked")).to_have_text("word55")
    page.evaluate("document.querySelectorAll('.map, .wide').forEach(part => { part.scrollLeft = 9999; })")
    [frame], [cells] = boxes(page.locator("#original .map")), boxes(page.locator("#original canvas"))
    for side, start, size in (("rows", "top", "height"), ("columns", "left", "width")):
        labels = page.locator(f"#original .{side} span")
        expect(labels).to_have_text([*words, "</s>"])
        pitch = cells[size] / 61
        assert pitch >= 11  # the type's size
        assert [int((box[start] + box[size] / 2 - cells[start]) / pitch) for box in boxes(labels)] == list(range(61))
    [name], [header] = boxes(page.locator("#original .picked")), boxes(page.locator("#original .columns"))
    assert frame["left"] <= name["left"]
    assert frame["top"] <= header["top"] < header["bottom"] <= name["top"] < name["bottom"] <= frame["bottom"]
    assert min(box["left"] for box in boxes(page.locator("th[scope=row]:visible"))) >= 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_page_that_was_sent_alone_gives_its_files(visit, tmp_path, figures):
    page = visit(probe_folder(tmp_path, [sentence()]))
    written = (tmp_path / "figures/preservation_tokens.pdf").read_bytes()
    shutil.rmtree(tmp_path / "figures")
    with page.expect_download() as download:
        page.get_by_role("link", name="preservation_tokens.pdf").click()
    assert (download.value.suggested_filename, download.value.path().read_bytes()) == (
        "preservation_tokens.pdf",
        written,
    )


def test_a_stores_maps_stand_side_by_side_with_their_values(visit, tmp_path, monkeypatch):
    released = Path(__file__).parents[1] / "released"
    monkeypatch.chdir(released)  # where its tokenizer is
    entry = open_maps("maps", "saliency")[1]
    page = visit(shutil.copytree(released / "maps", tmp_path / "maps"), f"#line={entry.line}")
    expect(page.locator(".panels .name")).to_have_text(["attention", "saliency"])
    expect(page.locator(".columns").last.locator("span")).to_have_text([x.lstrip("▁") for x in entry.source_tokens])
    left, right = boxes(page.locator("canvas"))
    assert (left["top"], left["right"] < right["left"]) == (right["top"], True)
    read = "map => Array.from(map.getContext('2d').getImageData(0, 0, map.width, map.height).data)"
    opacity = np.reshape(page.locator("canvas").last.evaluate(read)[3::4], entry.map.shape) / 255
    assert opacity == pytest.approx(
        0.03 + 0.97 * (entry.map / entry.map.amax(1, keepdim=True)).numpy() ** 0.7, abs=0.02
    )
