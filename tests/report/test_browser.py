"""The reports in Chromium and in Firefox."""

# ruff: noqa: F811

import base64
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from attnkern.attribution import attribute, open_maps
from attnkern.report import report
from tests.browsers import boxes, browser, expect, opacities, page  # noqa: F401
from tests.report.stored import AWKWARD, cell, probe_folder, searched, sentence, sweep_folder, task
from tests.report.test_probe import swept
from tests.report.test_training import student

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture
def visit(page):
    def visit(folder, address=""):
        page.goto(report(folder).as_uri() + address)
        return page

    return visit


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
    expect(page.locator("#top caption:visible")).to_have_text(["The whole words that zero_out_max preserved most"])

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


def test_the_first_chart_counts_words_as_the_headline_does_and_follows_the_menu(visit, tmp_path, figures):
    record = sentence(text="Das Haus boot ,", kept={"uniform": [2, 3, 4]}, words=[0, 1, 1, 2, 3])
    page = visit(probe_folder(tmp_path, [record]))
    expect(page.locator(".finding p").first).to_contain_text("66.7% of function words and 0.0% of content words")
    expect(page.locator(".finding")).to_contain_text("67% of the function words. Without them, the figure is 0.0%")
    main = page.locator("#preserved .choices .main:visible td")
    for unit, content in (("whole words", "0.0"), ("tokens", "50.0")):
        expect(main.nth(1)).to_have_text(content)
        picture = page.locator("#preserved img:visible").get_attribute("src").partition(",")[2]
        assert f"% of {unit} preserved" in base64.b64decode(picture).decode()
        page.locator("#preserved").get_by_label("Count").select_option("tokens")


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
    expect(page.locator("mark, .found")).to_have_text(["Tür", "Tür"])  # in the list and in the sentence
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
    [name], [header] = boxes(page.locator("#original .rows .picked")), boxes(page.locator("#original .columns"))
    assert frame["left"] <= name["left"]
    assert frame["top"] <= header["top"] < header["bottom"] <= name["top"] < name["bottom"] <= frame["bottom"]
    assert min(box["left"] for box in boxes(page.locator("th[scope=row]:visible"))) >= 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_page_that_was_sent_alone_gives_its_files(visit, tmp_path, figures):
    page = visit(probe_folder(tmp_path, [sentence()]))
    written = (tmp_path / "figures/preservation_words.pdf").read_bytes()
    shutil.rmtree(tmp_path / "figures")
    with page.expect_download() as download:
        page.get_by_role("link", name="preservation_words.pdf").click()
    assert (download.value.suggested_filename, download.value.path().read_bytes()) == (
        "preservation_words.pdf",
        written,
    )


def test_a_stores_maps_stand_side_by_side_with_their_values(visit, tmp_path, monkeypatch):
    monkeypatch.chdir(RELEASED)  # where its tokenizer is
    entry = open_maps("maps", "saliency")[1]
    page = visit(shutil.copytree(RELEASED / "maps", tmp_path / "maps"), f"#line={entry.line}")
    expect(page.locator(".panels .name")).to_have_text(["attention", "saliency"])
    expect(page.locator(".columns").last.locator("span")).to_have_text([x.lstrip("▁") for x in entry.source_tokens])
    left, right = boxes(page.locator("canvas"))
    assert (left["top"], left["right"] < right["left"]) == (right["top"], True)
    opacity = np.reshape(opacities(page.locator("canvas").last), entry.map.shape)
    assert opacity**2 == pytest.approx((entry.map / entry.map.amax(1, keepdim=True)).numpy(), abs=0.01)


# Model-written, and as long as a long line of news.
NEWS = (
    "The regional transport authority said on Tuesday that the bridge , which was closed after engineers found cracks "
    "in two of its piers , would not reopen before the spring , and that the ferries brought in to carry commuters "
    "across the estuary would run until midnight on weekdays , despite complaints from people who live near the quay ."
)


def long_probe(folder):
    return probe_folder(folder, [sentence(line, NEWS, source=NEWS) for line in range(1, 14)])


def long_store(folder):
    options = {"method": ["attention", "value_zeroing"], "target_lang": "de", "prefix": "", "progress": False}
    return attribute(RELEASED / "teacher", [NEWS], [NEWS], out=folder, **options).folder


def expect_in_view(page, selector, count):
    expect(page.locator(selector)).to_have_count(count)
    for one in page.locator(selector).all():
        expect(one).to_be_in_viewport(ratio=0.7)


@pytest.mark.parametrize("width", [1280, 390])
def test_a_link_shows_its_token_in_maps_that_stand_side_by_side_and_scroll_together(width, page, visit, tmp_path):
    page.set_viewport_size({"width": width, "height": 800})
    visit(long_probe(tmp_path), "#line=2&token=50")
    for token in (50, 3):  # in a new tab, and in one that is open
        page.evaluate(f"location.hash = 'line=2&token={token}'")
        expect(page.locator("#original .picked")).to_have_text([NEWS.split()[token]] * 2)
        expect_in_view(page, "#target [aria-selected=true], .picked", 5)
        page.evaluate("scrollTo(0, 0)")
    left, right = boxes(page.locator(".map"))
    assert (left["top"], left["right"] < right["left"] < right["right"] <= width) == (right["top"], True)
    expect(page.locator("#scale .ticks span")).to_have_text(["0", "0.25", "1.00"])
    page.locator("#counterfactual .map").evaluate("map => map.scrollTo(70, 90)")
    expect(page.locator("#original .map")).to_have_js_property("scrollLeft", 70)
    expect(page.locator("#original .map")).to_have_js_property("scrollTop", 90)

    page.locator("#line-1").click()
    expect(page.locator("#about")).to_have_text("Line 1")
    expect_in_view(page, "#target [aria-selected=true], .picked", 5)


@pytest.mark.parametrize("width", [1280, 390])
def test_a_stores_long_maps_stay_in_view_together(width, page, visit, tmp_path):
    page.set_viewport_size({"width": width, "height": 800})
    visit(long_store(tmp_path), "#line=1&token=50")
    expect_in_view(page, "#target [aria-selected=true], .picked, #scale", 6)
    left, right = boxes(page.locator(".map"))
    assert left["top"] == right["top"]
    page.keyboard.press("ArrowRight")
    expect(page).to_have_url(re.compile("token=51$"))
    page.locator(".map").first.evaluate("map => map.scrollTo(40, 0)")
    expect(page.locator(".map").last).to_have_js_property("scrollLeft", 40)


def test_the_arrow_keys_work_after_a_search_after_show_all_and_after_the_link(visit, tmp_path):
    records = [sentence(line, text, kept={"uniform": [1]}) for line, text in enumerate(["a Haus b", "c Haus d"], 1)]
    page = visit(probe_folder(tmp_path, records))
    for key, token in (("ArrowRight", "Haus"), ("ArrowDown", "c")):
        page.get_by_role("link", name="Sentences").click()
        page.keyboard.press(key)
        expect(picked(page)).to_have_text(token)

    page.locator("#search").fill("haus")
    expect_open(page, 1, "Haus", "#line=1&token=1&kind=aggregate&search=haus")
    page.keyboard.press("ArrowDown")
    expect(page.locator("#about")).to_have_text("Line 2")
    for key, token in (("ArrowRight", "d"), ("ArrowLeft", "Haus")):
        page.keyboard.press(key)
        expect(picked(page)).to_have_text(token)

    page.locator("#top").get_by_role("link", name="Haus", exact=True).click()
    page.get_by_role("button", name="Show all").click()
    for key, token in (("ArrowRight", "Haus"), ("ArrowDown", "c")):
        expect(page).to_have_url(re.compile("kind=aggregate$"))
        page.keyboard.press(key)
        expect(picked(page)).to_have_text(token)


def test_the_weights_that_a_search_found_stand_beside_the_original_ones(visit, tmp_path):
    page = visit(probe_folder(tmp_path, [searched(sentence(), removed=[], found=[0])], search=20, forbid=1))
    expect(page.locator("#counterfactual figcaption")).to_contain_text(re.compile("search gives Das.*after 7 steps"))
    assert (weights(page, "original"), weights(page, "counterfactual")) == ([1, 0, 0], [0, 0.36, 0.64])
    expect(page.locator(".finding")).to_contain_text("moved the bound from 0.0% to 50.0% of function words")


def test_a_layer_sweep_names_its_layer_and_has_intervals(visit, tmp_path):
    page = visit(probe_folder(tmp_path, swept([None]), sweep="layers"))
    expect(page.locator("#sweep .finding")).to_contain_text("Attention matters most in layer 1")
    expect(page.locator("#sweep td:visible").last).to_have_text("33.3 [33.3, 33.3]")


def test_a_sweep_opens_on_its_best_setting_and_its_figure_follows_the_menu(visit, tmp_path, figures):
    cells = [cell("none", 18.0), cell("none", 24.5, 1), cell("saliency", 24.54, 1, p=0.4), cell("attention", 21.0)]
    cells += [cell("attention", 26.0, 1), cell("diagonal", 19.0), cell("attention", 29.0, 1, op="add")]
    page = visit(sweep_folder(tmp_path, task(cells)))
    expect(page.locator(".finding")).to_contain_text("with add at encoder, its student is 4.5 BLEU above the baseline")
    ranking = page.locator(".choices", has=page.get_by_role("combobox", name="Setting"))
    for setting in ("add at encoder", "multiply at encoder"):
        page.get_by_role("combobox", name="Setting").select_option(setting)
        picture = base64.b64decode(ranking.locator("img:visible").get_attribute("src").partition(",")[2]).decode()
        assert f"BLEU, with {setting}" in picture
    expect(ranking.locator("th[scope=row]:visible")).to_have_text(
        ["attention", "diagonal (control)", "saliency", "no maps"]
    )
    expect(ranking.locator("tr:visible", has_text="saliency").locator("td")).to_have_text(
        ["", "24.5†", "+0.04", "no (p 0.40)"]
    )
    assert "<!-- ? -->" in picture


def test_a_students_page_opens_with_how_far_it_is_from_the_baseline(visit, tmp_path):
    page = visit(student(tmp_path, baseline={"folder": "baseline", "bleu": 95.0}))
    expect(page.locator(".finding p").first).to_contain_text("91.0 BLEU worse than the baseline")
    expect(page.locator(".finding")).to_contain_text("Training stopped at its limit of 2 epochs")
