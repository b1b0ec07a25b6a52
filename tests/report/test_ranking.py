import pytest

from attnkern.report import report
from attnkern.report._ranking import neighbours, rankings, sentences
from tests.report.stored import Page, cell, read_csv, sweep_folder, task

SCORES = {"saliency": [29.7, 29.5], "none": [24.0, 25.0], "attention": [31.4, 31.2], "value_zeroing": [31.7, 31.9]}
CELLS = [cell(method, bleu, seed) for method, scores in SCORES.items() for seed, bleu in enumerate(scores)]


def compared(cells, p_values):
    study = task(cells)
    pairs = zip(neighbours(study), p_values, strict=True)
    return study | {"comparisons": [{"cells": list(pair), "bleu_p": p} for pair, p in pairs]}


def test_each_method_is_tested_against_the_next(tmp_path):
    study = compared(CELLS, [0.17, 0.06, 0.001, 0.002])
    assert [entry["cells"] for entry in study["comparisons"][1:3]] == [
        ["value_zeroing.seed1", "attention.seed1"],
        ["attention.seed0", "saliency.seed0"],
    ]
    [sentence] = sentences(study)
    assert sentence == (
        "By BLEU, with multiply at encoder, value_zeroing (31.8†) is not clearly ahead of attention (31.3†; p 0.060 to "
        "0.17), which beats saliency (29.6†; p 0.001 to 0.002), which beats no maps (24.5; p 0.001)."
    )
    texts = Page(report(sweep_folder(tmp_path, study)).read_text("utf-8")).texts
    assert texts.index(sentence) < texts.index("Teacher")
    rows = [(row["method"], row["beats_next"], row["largest_p"]) for row in read_csv(tmp_path / "tables/ranking.csv")]
    assert rows == [
        ("value_zeroing", "False", "0.17"),
        ("attention", "True", "0.002"),
        ("saliency", "True", "0.001"),
        ("none", "", ""),
    ]


@pytest.mark.parametrize(
    ("second", "p_values", "verb"),
    [(31.0, [0.01, 0.04], "beats"), (31.0, [0.01, 0.06], "is not clearly"), (29.0, [0.01, 0.01], "is not clearly")],
)
def test_every_seed_must_be_clearly_ahead(second, p_values, verb):
    cells = [cell("attention", 35.0), cell("attention", second, 1), cell("saliency", 30.0), cell("saliency", 30.0, 1)]
    assert f"†) {verb} " in sentences(compared(cells, p_values))[0]


def test_a_method_under_the_baseline_keeps_its_own_test():
    cells = [cell("none", 25.0), cell("attention", 30.0, p=0.002), cell("deeplift", 24.0, p=0.3)]
    assert sentences(task(cells))[0].endswith(
        "no maps (25.0; p 0.002), which is not clearly ahead of deeplift (24.0†; p 0.30)."
    )


def test_a_missing_test_is_never_taken_for_a_tie(tmp_path):
    assert sentences(task(CELLS))[0].count("is untested against") == 2  # as in a summary of the first release
    assert "adds the missing tests" in report(sweep_folder(tmp_path, task(CELLS))).read_text("utf-8")
    assert "is untested against" in sentences(compared([cell("attention", 30.0), cell("saliency", 29.0, 1)], []))[0]


def test_only_methods_in_one_setting_are_ranked_together():
    others = [cell("attention", 40.0, site="cross"), cell("random", 26.0), cell("deeplift", None)]
    others += [cell(method, bleu, heads="even") for method, bleu in (("attention", 20.0), ("saliency", 28.0))]
    found = {name: [x.setting.method for x in order] for name, order in rankings(task([*others, *CELLS])).items()}
    assert list(found.items()) == [
        ("multiply at encoder", ["value_zeroing", "attention", "saliency", "none"]),
        ("multiply at encoder, heads even", ["saliency", "none", "attention"]),
    ]
