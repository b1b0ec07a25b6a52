"""The pages in Chromium. ATTNKERN_REQUIRE_BROWSER=1 makes its absence a failure."""

import json
import os
import shutil
from pathlib import Path

import pytest

from attnkern.report import report
from tests.report.stored import AWKWARD, cell, probe_folder, sentence, sweep_folder, task

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
if os.environ.get("ATTNKERN_REQUIRE_BROWSER") == "1":
    from playwright import sync_api

    assert CHROMIUM, "there is no chromium on PATH"
else:
    sync_api = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
expect = sync_api.expect
expect.set_options(timeout=60_000)  # for a busy machine


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a folder's report. The test fails if the page asks for another file, or logs an error."""
    page, asked, faults = browser.new_page(offline=True), [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))

    def visit(folder):
        page.goto(report(folder).as_uri())
        return page

    yield visit
    page.close()
    assert (len(asked), faults) == (1, [])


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
    expect(page.locator(".panels small")).to_contain_text(["probability 0.61", "not preserved; log-probability −2.00"])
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


def test_the_student_page_switches_its_metric_and_shows_its_violins(visit, tmp_path):
    study = task([cell("none", 20.0), cell("attention", 30.0)], entropy={"attention": [1.0, 2.0, 2.5]})
    page = visit(sweep_folder(tmp_path, study))
    expect(page.locator(".choices td:visible")).to_have_text(["20.0", "30.0† +10.0*"])
    page.get_by_label("Metric").select_option("chrF")
    expect(page.locator(".choices td:visible")).to_have_text(["40.0", "60.0† +20.0*"])
    assert page.locator("img").evaluate("picture => picture.naturalWidth") > 0
