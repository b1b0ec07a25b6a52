import pytest

from attnkern.report import report
from attnkern.report._ranking import neighbours, rankings
from attnkern.report._ranking_forms import answer, chart, sentences
from attnkern.report._student_tables import heads
from attnkern.report._variants import variants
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
    assert texts.index(answer(study)) < texts.index("Teacher") < texts.index(sentence)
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


def order(study):
    return {name: [variant.setting.method for variant in ranking] for name, ranking in rankings(study).items()}


def test_each_setting_is_ranked_with_its_controls_and_the_best_comes_first():
    others = [cell("attention", 40.0, site="cross"), cell("random", 26.0), cell("deeplift", None)]
    others += [cell(method, bleu, heads="even") for method, bleu in (("attention", 20.0), ("saliency", 28.0))]
    assert list(order(task([*CELLS, cell("diagonal", 50.0, op="add"), *others])).items()) == [
        ("multiply at cross", ["attention", "none"]),
        ("multiply at encoder", ["value_zeroing", "attention", "saliency", "random", "none"]),
        ("multiply at encoder, heads even", ["saliency", "none", "attention"]),
        ("add at encoder", ["diagonal", "none"]),
    ]


def seeded(**scores):
    return [cell(method, bleu, seed) for method, row in scores.items() for seed, bleu in enumerate(row)]


def test_a_missing_seed_moves_neither_the_ranking_nor_the_gain(tmp_path):
    """Seed 0 is bad for all, so the method that lacks it has the best mean."""
    study = task(seeded(none=[18.0, 24.5], attention=[21.0, 26.0], saliency=[None, 24.54]))
    assert order(study) == {"multiply at encoder": ["attention", "saliency", "none"]}
    assert "saliency (+1.5 on seed 1), which beats no maps (+0.04 on seed 1; p 0.001)" in sentences(study)[0]
    report(sweep_folder(tmp_path, study))
    assert [row["bleu_gain"] for row in read_csv(tmp_path / "tables/scores.csv")] == ["", "2.25", "0.04"]
    rows = [(row["bleu"], row["lead"], row["lead_seeds"]) for row in read_csv(tmp_path / "tables/ranking.csv")]
    assert rows == [("26.0", "1.46", "1"), ("24.54", "0.04", "1"), ("24.5", "", "0")]


def test_two_methods_are_compared_on_all_the_seeds_that_they_share():
    study = task(seeded(attention=[30.0, 33.0, 33.0], saliency=[31.0, 30.0, 30.0], diagonal=[20.0]))
    assert order(study) == {"multiply at encoder": ["attention", "saliency", "diagonal"]}


def test_with_no_seed_in_common_the_larger_gain_comes_first():
    cells = [*seeded(none=[20.0, 10.0], saliency=[None, 19.0]), cell("attention", 28.0, heads="even")]
    assert list(order(task(cells))) == ["multiply at encoder", "multiply at encoder, heads even"]


def test_leads_in_a_circle_leave_none_behind_the_next():
    study = task(seeded(attention=[2.0, None, 21.0], saliency=[1.0, 12.0], deeplift=[None, 11.0, 22.0]))
    assert sentences(study)[0].count("(+1.0 on seed") == 2


def test_a_seed_that_the_baseline_lacks_has_no_part_in_the_gain():
    cells = [cell("none", 20.0), cell("attention", 22.0), cell("attention", 40.0, 1, p=None)]
    _, both, alone = variants(task([*cells, cell("saliency", 50.0, 2, p=None)]))
    assert (both.scores["bleu"][2:], alone.scores["bleu"][2:]) == ((2.0, 0.001, True), (None, None, False))


def test_heads_are_compared_on_shared_seeds():
    study = task([*seeded(attention=[20.0, 30.0]), cell("attention", 29.0, 1, heads="even")])
    assert heads(study, variants(study)).records[0]["bleu_difference"] == -1


BASE = cell("none", 20.0)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (
            [BASE, cell("attention", 21.0), cell("saliency", 26.0, op="add")],
            "saliency method teaches most: with add at",
        ),
        ([BASE, cell("attention", 26.0)], "its student is 6.0 BLEU above the baseline."),
        ([BASE, cell("attention", 26.0), cell("diagonal", 27.0)], "the control diagonal does as well or better"),
        ([BASE, cell("attention", 20.04, p=0.4)], "No method beats the baseline: the best, attention, with multiply"),
        ([BASE, cell("attention", 20.04, p=0.4)], "is 0.04 BLEU above it, which may be chance."),
        ([BASE, cell("attention", 26.0), cell("saliency", 25.0)], "though untested against that of saliency."),
        ([BASE, cell("attention", 12.0)], "is 8.0 BLEU below it."),
        ([BASE, cell("attention", 23.0, p=0.2), cell("saliency", 22.0)], "saliency, with multiply at encoder, beats"),
        ([cell("attention", 23.0, p=None), cell("saliency", 22.0, p=None)], "is 1.0 BLEU ahead of saliency."),
        ([BASE, cell("random", 23.0)], "No method can be compared yet"),
    ],
)
def test_the_answer(cells, expected):
    assert expected in answer(task(cells))


def test_the_chart_tells_an_untested_step_from_a_significant_one():
    study = task(seeded(none=[20.0], attention=[31.0], saliency=[30.0], diagonal=[25.0]))
    study["comparisons"] = [{"cells": ["saliency.seed0", "attention.seed0"], "bleu_p": 0.3}]
    assert [text.get_text() for text in chart(study, "multiply at encoder").axes[0].texts] == ["n.s.", "?", "*"]
