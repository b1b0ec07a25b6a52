import base64

import pytest

from attnkern.report import report
from attnkern.report._cautions import cautions
from attnkern.report._entropy import entropy, entropy_tests, holm
from attnkern.report._student_tables import CAVEAT, REFERENCE, heads, paper, scores
from attnkern.report._variants import variants
from attnkern.report.for_sweep import describe, fragment
from tests.report.stored import AWKWARD, Page, cell, read_csv, sweep_folder, sweep_summary, task

CELLS = [
    cell("diagonal", 23.0, p=0.3),
    *(cell("none", bleu, seed) for seed, bleu in enumerate([21.0, 22.0, 23.0])),
    *(cell("attention", bleu, seed) for seed, bleu in enumerate([29.0, 31.0])),
    cell("attention", 12.0, site="cross"),
    cell("attention", 28.5, heads="even"),
    cell("attention", 25.0, rows="target"),
    cell("attention", 24.0, on="weights"),
    cell("attention", 26.0, layers="0"),
    cell("attention", 27.0, normalise="sum"),
    cell("generated", 22.5, p=0.04),
    cell("saliency", None, status="failed", error="the loss is not finite"),
    cell("attention", None, seed=2),
]
ENTROPY = {"saliency": [2.0, 3.0, 4.0, 5.0, 6.0, 7.0], "attention": [1.9, 2.8, 3.7, 4.6, 5.5, 6.4]}


def cells_of(table):
    return [[f"{entry.text} {entry.detail}".strip() for entry in row] for row in table.rows]


def test_only_seeds_are_averaged():
    tables = scores(task(CELLS), variants(task(CELLS))).tables
    bleu = {table.title.partition(", with ")[2]: table for table in tables if table.choice["Metric"] == "BLEU"}
    assert list(bleu) == ["", "heads even", "rows target", "on weights", "layers 0", "normalise sum"]
    assert [(column.group, column.label) for column in bleu[""].columns[1:]] == [
        ("encoder", "multiply"),
        ("cross", "multiply"),
    ]
    assert cells_of(bleu[""]) == [
        ["no maps", "22.0 ± 1.0", "22.0 ± 1.0"],
        ["attention", "30.0 ± 1.4† +8.5*", "12.0† −9.0*"],
        ["diagonal (control)", "23.0‡ +2.0", ""],
        ["generated (control)", "22.5 +1.5*", ""],
    ]
    assert cells_of(bleu["rows target"])[1] == ["attention", "25.0† +4.0*"]


@pytest.mark.parametrize(
    ("seeds", "significant"),
    [
        ([(25.0, 0.01), (26.0, 0.04)], True),
        ([(25.0, 0.01), (26.0, 0.06)], False),
        ([(30.0, 0.01), (18.0, 0.01)], False),  # the seeds disagree
        ([(20.5, 0.01)], True),  # better than the baseline with its seed, though not than their mean
        ([(25.0, None)], False),
    ],
)
def test_a_star_needs_every_seed(seeds, significant):
    cells = [cell("none", 20.0), cell("none", 22.0, 1)]
    cells += [cell("attention", bleu, seed, p) for seed, (bleu, p) in enumerate(seeds)]
    assert variants(task(cells))[1].scores["bleu"].significant is significant


def test_cautions_are_given_only_where_they_apply():
    sound = task([cell("none", 20.0, cut=0, precision="float32"), cell("attention", 21.0), cell("random", None)])
    assert cautions(sound | {"flagged": {"attention": {"rows": 9, "flags": {}}}}) == []
    doubtful = task([cell("none", 20.0, cut=3, precision="bfloat16+float32"), cell("saliency", 21.0, cut=7)])
    assert cautions(doubtful | {"flagged": {"saliency": {"rows": 1200, "flags": {"noise": 5, "cut": 2}}}}) == [
        "Of the 1,200 rows of the saliency maps, some are flagged: 5 noise, 2 cut.",
        "Up to 7 of a student's 100 translations hit the length cap.",
        "The students were not trained alike: some in bfloat16 and some in float32.",
    ]


def test_heads_and_the_paper_meet_only_their_like():
    found = variants(task(CELLS))
    [half] = heads(task(CELLS), found).records
    assert (half["heads"], half["bleu_all_heads"], half["bleu"], half["bleu_difference"]) == ("even", 29, 28.5, -0.5)
    rows, by_operator = map(cells_of, paper(task(CELLS), found).tables)
    assert rows[1][1:] == ["30.0 ± 1.4† +8.5*", "35.08† +12.2", "49.31† +20.5", "51.53† +34.7"]
    assert [row[1] for row in by_operator if row[1]] == ["22.0 ± 1.0", "30.0 ± 1.4† +8.5*", "12.0† −9.0*"]
    assert [all(row[2:]) for row in rows] == [True] * 9  # the baseline and all eight methods


def test_wilcoxon_tests_are_paired_and_corrected():
    """Six differences of one sign have the exact two-sided p = 2 / 2**6, however much the samples overlap."""
    bits = {name: [*values, 1.0] for name, values in ENTROPY.items()} | {"copy": [*ENTROPY["saliency"], None]}
    lowest = entropy(task([], entropy=bits), "").records[0]
    assert (lowest["method"], lowest["maps"], lowest["mean"]) == ("attention", 6, pytest.approx(4.15))
    tests = {(row["lower"], row["higher"]): row for row in entropy_tests(task([], entropy=bits), "").records}
    assert [tests["attention", "saliency"][name] for name in ("p", "p_holm")] == pytest.approx([1 / 32, 3 / 32])
    assert tests["attention", "saliency"]["median_difference"] == pytest.approx(0.35)
    assert tests["saliency", "copy"]["p_holm"] == 1
    assert holm([0.04, 0.01, 0.03, 0.005]) == pytest.approx([0.06, 0.03, 0.06, 0.02])


def test_every_form_says_what_the_reference_gave(tmp_path, figures):
    study = task(CELLS, entropy={**ENTROPY, "flat": [1.0] * 6})
    page = Page(report(sweep_folder(tmp_path, study, task([cell("none", 9.0)], "fr-en"))).read_text("utf-8"))
    results = read_csv(tmp_path / "results.csv")
    assert [row["task"] for row in results] == ["en-de"] * 13 + ["fr-en"]
    wanted = ["method", "op", "site", "heads", "rows", "seed", "bleu", "chrf", "uses_reference"]
    assert ",".join(results[0][name] for name in wanted) == "diagonal,multiply,encoder,all,source,0,23.0,46.0,length"
    assert ",".join(results[1][name] for name in wanted) == "none,,,,,0,21.0,42.0,no"

    files = [tmp_path / "results.csv", *tmp_path.glob("tables/*")]
    assert len(files) == 15
    assert all(CAVEAT in path.read_text("utf-8") for path in files)
    for name in ("results", "tables/ranking", "tables/scores", "tables/paper", "tables/heads"):
        assert all(REFERENCE[row["uses_reference"]] in row["note"] for row in read_csv(tmp_path / f"{name}.csv"))
    forms = [(tmp_path / f"tables/{name}.tex").read_text() for name in ("ranking", "scores", "paper", "heads")]
    forms += ["".join(page.texts), describe(sweep_summary(study)), fragment(sweep_summary(study))]
    for text in (" ".join(form.split()) for form in forms):
        assert CAVEAT in text
        assert REFERENCE["yes"] in text
    assert {"the loss is not finite", "failed", "pending"} <= set(page.texts)
    assert "saliency.seed0: the loss is not finite" in describe(sweep_summary(study))
    ranking, *_, violins = (
        base64.b64decode(attrs["src"].partition(",")[2]) for tag, attrs in page.tags if tag == "img"
    )
    assert "<!-- † The test maps were made from the reference. -->" in ranking.decode()
    assert b"<!-- saliency -->" in violins


@pytest.mark.parametrize("cells", [[cell("none", None)], [cell("attention", 30.0, p=None)]])
def test_a_sweep_with_no_baseline_yet(cells, tmp_path):
    report(sweep_folder(tmp_path, task(CELLS)))
    assert "no baseline is finished" in report(sweep_folder(tmp_path, task(cells))).read_text("utf-8")
    assert len(read_csv(tmp_path / "results.csv")) == (cells[0]["status"] == "done")
    assert not (tmp_path / "tables/heads.csv").exists()  # the earlier report's
    assert CAVEAT in describe(sweep_summary(task(cells)))
    assert CAVEAT in fragment(sweep_summary(task(cells)))


def test_users_text_stays_text(tmp_path):
    def written(text):
        cells = [*CELLS, cell("random", None, status="failed", error=text, name=text)]
        return Page(report(sweep_folder(tmp_path, task(cells, text), title=text)).read_text("utf-8"))

    text = "=" + " ".join(AWKWARD)
    assert written("plain").structure == written(text).structure
    assert {row["task"] for row in read_csv(tmp_path / "results.csv")} == {f"'{text}"}
    assert not [path for path in tmp_path.glob("tables/*.tex") if "\\input" in path.read_text("utf-8")]
