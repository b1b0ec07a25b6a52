"""What the probe's page says that its numbers are, and what they mean."""

import shutil
from pathlib import Path

import pytest

from attnkern.probing import open_probe
from attnkern.probing._result import finish
from attnkern.report import report
from attnkern.report._finding import finding
from attnkern.report._probe_figures import drawings
from attnkern.report._probe_tables import SHEETS
from tests.report.stored import Page, probe_folder, read_csv, sentence


def summary_of(folder, kept, count=30, **changes):
    """`Das Haus </s>`: steps 0 and 2 are function words, and step 1 is a content word."""
    return finish(probe_folder(folder, [sentence(line, kept=kept(line)) for line in range(count)], **changes)).summary


@pytest.mark.parametrize(
    ("kept", "answer"),
    [
        (
            lambda line: {"uniform": [0, 2]},
            "not explain most function words, but it may explain most content",
        ),
        (
            lambda line: {"uniform": [1]},
            "may explain most function words, but it does not explain most content",
        ),
        (lambda line: {}, "may explain most words: "),
        (
            lambda line: {"uniform": [0, 1, 2] if line < 17 else []},
            "do not settle whether attention explains most words: ",
        ),
    ],
)
def test_the_answer_says_most_only_where_the_interval_does(kept, answer, tmp_path):
    assert answer in finding(summary_of(tmp_path, kept))[0]


def test_the_answer_goes_by_whole_words_and_gives_both_units(tmp_path):
    record = sentence(
        text="Das Haus boot", kept={"uniform": [2]}, words=[0, 1, 1, 2], pieces=["Das", " Haus", "boot", ""]
    )
    result = finish(probe_folder(tmp_path, [{**record, "line": line} for line in (1, 2)]))
    answer, _, rates = finding(result.summary)
    assert "may explain" in answer
    assert answer.endswith("0.0% of content words.")
    assert "50.0% of content words' tokens" in rates
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert page.texts.index(answer) < page.texts.index("Model")
    assert answer in " ".join(str(result).split())
    assert answer in Page(result._repr_html_()).texts


def test_without_the_aggregate_the_answer_takes_what_there_is(tmp_path):
    summary = summary_of(tmp_path / "one", lambda line: {"uniform": [0, 2]}, kinds=["uniform", "zero_out_max"])
    assert finding(summary)[0].endswith("100.0% of function words and 0.0% of content words.")
    assert "here, uniform (the same weight" in finding(summary)[2]
    summary["words"]["preserved"] = {"only_max": summary["words"]["preserved"]["uniform"]}
    assert [text[:28] for text in finding(summary)] == ["This run does not say: none ", "only_max reads the other way"]
    assert "no finding" in finding(summary_of(tmp_path / "empty", dict, count=0))[0]


def test_two_kinds_read_the_other_way_and_the_papers_zero_out_is_left_out(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("released"), tmp_path / "run")
    page = Page(report(folder).read_text("utf-8"))
    assert finding(open_probe(folder).summary)[-1].startswith("only_max and keep_max_uniform read the other way")
    assert {text for text in page.texts if text.endswith("†")} == {"only_max†", "keep_max_uniform†"}
    papers = {
        row["kind"]: row["paper"] for row in read_csv(folder / "tables/preservation.csv") if row["class"] == "function"
    }
    assert (papers["zero_out"], papers["last_state"]) == ("", "20")
    assert any("zero_out (9 and 0) is another test" in text for text in page.texts)
    summary = open_probe(folder).summary
    chart = drawings(summary, {name: build(summary) for name, build in SHEETS.items()})["preservation_words"]()
    assert len(chart.axes[0].lines[0].get_xdata()) == 2 * 7  # classes, and kinds but for zero_out


@pytest.mark.parametrize(("token", "piece"), [("▁", " "), ("▁", ""), ("Ġ", " "), ("ĊĊ", "\n\n")])
def test_a_bare_space_is_counted_and_is_in_no_list_of_top_tokens(token, piece, tmp_path):
    tokens, pieces = [token, "č", "</s>"], [piece, "č", ""]  # č is also how byte-level BPE spells a return
    record = sentence(text="long word", kept={"uniform": [0, 1]}, tokens=tokens, pieces=pieces, words=[0, 0, 1])
    summary = finish(probe_folder(tmp_path, [record])).summary
    assert summary["tokens"]["preserved"]["uniform"]["content"] == 2
    assert summary["top"]["tokens"]["uniform"]["content"]["count"] == [["č", 1, 1]]
