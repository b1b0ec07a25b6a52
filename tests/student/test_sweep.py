import csv
import itertools
import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
from sacrebleu.metrics import CHRF

from attnkern._runs import metrics
from attnkern._runs.ranks import claiming
from attnkern.attribution import METHODS
from attnkern.cli import main
from attnkern.corpus.pairs import open_pairs
from attnkern.student import _job, _sweep, sweep
from attnkern.student._study import read_study
from tests.attribution.teachers import corpus

OPS, SITES = ["add", "multiply", "average", "replace"], ["encoder", "cross"]

HEAD = """
[shape]
width = 8
feed_forward = 8
layers = 1
[training]
epochs = 1
batch_size = 4
[attribution]
steps = 2
samples = 2
[[task]]
teacher = "TEACHER"
source_lang = "en"
target_lang = "de"
train = { source = "pairs.tsv", take = 8 }
valid = { source = "pairs.tsv", skip = 8, take = 2 }
test = { source = "pairs.tsv", skip = 10 }
"""


@pytest.fixture
def study(teacher, tmp_path):
    def write(*grids, head=HEAD):
        rows = [("en", "de"), *zip(*corpus(13, longest=2), strict=True)]
        (tmp_path / "pairs.tsv").write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")
        tables = ("[[grid]]\n" + "".join(f"{key} = {json.dumps(x)}\n" for key, x in grid.items()) for grid in grids)
        path = tmp_path / "study.toml"
        path.write_text(head.replace("TEACHER", str(teacher)) + "".join(tables))
        return path

    return write


@pytest.fixture
def trained(monkeypatch):
    """The names of the cells that training was started for."""
    names, fit = [], _job.fit
    monkeypatch.setattr(
        _job, "fit", lambda *args, **kwargs: (names.append(kwargs["folder"].name), fit(*args, **kwargs))[1]
    )
    return names


def statuses(result):
    return {cell["name"]: cell["status"] for cell in result.summary["tasks"][0]["cells"]}


@pytest.mark.slow
def test_all_methods_operators_and_sites_end_to_end(study, tmp_path, capsys):
    """A method only decides the maps, so one method can stand for all under the other operators and sites."""
    methods = [*METHODS, "diagonal", "random", "generated"]
    path = study({"method": methods}, {"method": "saliency", "op": OPS, "site": SITES})
    out = tmp_path / "out"
    assert main(["sweep", str(path), f"--out={out}", "--no-progress"]) == 0
    with (out / "results.csv").open(encoding="utf-8-sig") as file:
        rows = {(row["method"], row["op"], row["site"]): row for row in csv.DictReader(file)}
    cells = {*itertools.product(METHODS, ["multiply"], ["encoder"]), *itertools.product(["saliency"], OPS, SITES)}
    assert len(rows) == len(cells) + 4  # the controls and the baseline
    assert {rows[cell]["uses_reference"] for cell in cells} == {"yes"}
    assert [rows[name, "multiply", "encoder"]["uses_reference"] for name in ("diagonal", "generated")] == [
        "length",
        "no",
    ]
    assert "value_zeroing" in (out / "report.html").read_text(encoding="utf-8")
    assert "value_zeroing" in capsys.readouterr().out

    (task,) = json.loads((out / "summary.json").read_text())["tasks"]
    assert {method: len(bits) for method, bits in task["entropy"].items()} == dict.fromkeys(METHODS, 8)
    assert all(0 < cell["chrf_p"] <= 1 for cell in task["cells"] if cell["method"] != "none")
    students = {path.parent.name: path.read_bytes() for path in out.glob("en-de/students/*/model.safetensors")}
    del students["generated.multiply.encoder.seed-0"]  # this teacher's translations are the references
    assert len(set(students.values())) == len(rows) - 1
    assert "input_x_gradient+layer_gradient_x_activation+saliency" in {x.name for x in out.glob("en-de/maps/test/*")}


def test_a_sweep_survives_a_failure_resumes_and_grows(study, tmp_path, monkeypatch, trained):
    def run(*methods, **options):
        trained.clear()
        return sweep(study({"method": methods}), out=tmp_path / "out", progress=False, **options)

    with monkeypatch.context() as patch:
        patch.setattr("attnkern.student._maps._diagonal", lambda example: 1 / 0)
        first = run("diagonal", "attention")
    assert first.failed == {"en-de/diagonal.multiply.encoder.seed-0": "ZeroDivisionError: division by zero"}
    assert list(statuses(first).values()) == ["done", "failed", "done"]

    shard = next(tmp_path.glob("out/en-de/maps/train/attention/shard*"))
    written = shard.stat().st_mtime_ns
    second = run("diagonal", "attention", "value_zeroing", "random", only=["*/d*", "*/a*", "*/v*"])
    assert trained == ["diagonal.multiply.encoder.seed-0", "value_zeroing.multiply.encoder.seed-0"]
    assert list(statuses(second).values()) == ["done"] * 4 + ["pending"]
    assert shard.stat().st_mtime_ns == written
    assert "<table" in second._repr_html_()


def test_students_trained_in_another_way_never_meet_in_one_table(study, tmp_path, trained):
    options = {"out": tmp_path / "out", "progress": False}
    sweep(study({"method": "none"}), **options)
    longer = HEAD.replace("epochs = 1", "epochs = 2")
    with pytest.raises(ValueError, match="differs in recipe"):
        sweep(study({"method": "none"}, head=longer), **options)
    with pytest.raises(ValueError, match="discards every student"):
        sweep(study({"method": "random"}), only="*/random*", overwrite=True, **options)
    changed = study({"method": "none"}, head=longer)
    assert sweep(changed, overwrite=True, **options).summary["tasks"][0]["cells"][0]["epochs"] == 2
    beams = sweep(study({"method": "none"}, head="beams = 2" + longer), **options)
    assert beams.summary["tasks"][0]["decoding"] == "beam 2"
    assert len(trained) == 2


def test_tasks_that_run_apart_must_still_be_trained_alike(study, tmp_path):
    head = HEAD + HEAD[HEAD.index("[[task]]") :].replace("[[task]]", '[[task]]\nname = "other"')
    sweep(study({"method": "none"}, head=head), only="en-de/*", out=tmp_path / "out", progress=False)
    changed = study({"method": "none"}, head=head.replace("epochs = 1", "epochs = 2"))
    with pytest.raises(ValueError, match="differs in recipe"):
        sweep(changed, only="other/*", out=tmp_path / "out", progress=False)


def test_the_report_tells_of_doubtful_maps_and_unlike_students(study, tmp_path):
    out, path = tmp_path / "out", study({"method": "integrated_gradients"})
    sweep(path, out=out, only="*/none*", precision="bfloat16", progress=False)
    result = sweep(path, out=out, progress=False)
    stores = [json.loads(file.read_text()) for file in out.glob("en-de/maps/*/*/summary.json")]
    unconverged = sum(store["flagged"]["integrated_gradients"]["unconverged"]["rows"] for store in stores)
    assert unconverged > 0
    for text in (
        str(result),
        result._repr_html_(),
        *((out / x).read_text() for x in ("report.html", "tables/scores.tex")),
    ):
        assert f"Of the {sum(store['rows'] for store in stores)} rows" in text
        assert f"{unconverged} unconverged" in text
        assert "some in bfloat16 and some in float32" in text
    for cell in result.summary["tasks"][0]["cells"]:
        student = json.loads((out / "en-de/students" / cell["name"] / "summary.json").read_text())
        assert cell["cut"] == student["test"]["cut"]


def test_an_interrupted_sweep_keeps_its_entropies(study, tmp_path, monkeypatch):
    options = {"out": tmp_path / "out", "progress": False}
    before = sweep(study({"method": "attention"}), **options).summary["tasks"][0]["entropy"]
    monkeypatch.setattr("attnkern.student._maps._random", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        sweep(study({"method": ["attention", "diagonal", "random"]}), **options)
    (task,) = json.loads((tmp_path / "out/summary.json").read_text())["tasks"]
    assert [cell["status"] for cell in task["cells"]] == ["done", "done", "done", "pending"]
    assert task["entropy"] == before != {}


def test_maps_of_other_text_give_no_student_and_no_entropy(study, tmp_path):
    options = {"out": tmp_path / "out", "progress": False}
    assert sweep(study({"method": "attention"}), **options).summary["tasks"][0]["entropy"]
    result = sweep(study({"method": "attention"}, head=HEAD.replace("take = 8", "take = 7")), overwrite=True, **options)
    assert result.summary["tasks"][0]["entropy"] == {}
    assert [error.endswith("Delete it.") for error in result.failed.values()] == [True]


def test_a_student_is_tested_only_against_its_own_seed_and_lost_translations_return(study, tmp_path, trained):
    path, out = study({"method": "random", "seed": [0, 1]}), tmp_path / "out"
    result = sweep(path, only=["*/none.seed-0", "*/random*"], out=out, progress=False)
    assert [cell["bleu_p"] is None for cell in result.summary["tasks"][0]["cells"][1::2]] == [False, True]
    shutil.rmtree(out / "en-de/students/none.seed-0/translations")
    assert sweep(path, only="*/none.seed-0", out=out, progress=False).summary == result.summary
    assert len(trained) == 3


def test_a_rank_passes_over_a_claimed_cell_and_comes_back_to_it(study, tmp_path, monkeypatch, trained):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    other = claiming(tmp_path / "out/en-de/students/none.seed-0", wait=False)
    other.__enter__()
    monkeypatch.setattr(_sweep, "record", lambda *args, record=_sweep.record, **options: (
        other.__exit__(None, None, None), record(*args, **options)
    )[1])  # fmt: skip
    result = sweep(study({"method": "attention"}), out=tmp_path / "out", progress=False)
    assert trained == ["attention.multiply.encoder.seed-0", "none.seed-0"]
    assert set(statuses(result).values()) == {"done"}


def test_a_task_that_cannot_be_opened_does_not_stop_the_next(study, tmp_path, capsys):
    short = HEAD.replace("[[task]]", '[[task]]\nname = "short"').replace("take = 8", "take = 80")
    path = study({"method": "none"}, head=short + HEAD[HEAD.index("[[task]]") :])
    assert main(["sweep", str(path), f"--out={tmp_path / 'out'}", "--no-progress"]) == 1
    assert "has 13 lines, and the study needs 80" in capsys.readouterr().err
    tasks = json.loads((tmp_path / "out/summary.json").read_text())["tasks"]
    assert [task["cells"][0]["status"] for task in tasks] == ["failed", "done"]


@pytest.mark.parametrize(
    ("grid", "old", "new", "cause"),
    [
        ({"method": "lime"}, "", "", "`method` must be one of"),
        ({"method": "attention", "operator": "add"}, "", "", r"\[\[grid\]\] has no key 'operator'"),
        ({"method": "attention", "heads": [0, 2]}, "", "", 'indices as text such as "0,2"'),
        ({"method": "attention", "op": []}, "", "", "at least one choice"),
        ({"op": "add"}, "", "", "needs method"),
        ({"method": "none"}, "epochs = 1", 'epochs = "1"', r"epochs in \[training\] must be int"),
        ({"method": "none"}, "batch_size = 4", "batch_size = 0", "`batch_size` must be a whole number"),
        ({"method": "none"}, "[[task]]", '[[task]]\nname = "../up"', "cannot name a task's folder"),
        ({"method": "none"}, "[shape]", "[shape", "line 2"),
    ],
)
def test_a_bad_study_is_refused_before_any_work(study, tmp_path, grid, old, new, cause):
    with pytest.raises(ValueError, match=f"study.toml: .*{cause}"):
        sweep(study(grid, head=HEAD.replace(old, new)), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_one_cell_has_one_name_however_it_is_written(study):
    grid = {"method": "attention", "site": "cross", "rows": ["source", "target"], "heads": ["even", "2,0"], "seed": 3}
    names = [cell.name for cell in read_study(study(grid)).cells]
    assert names == ["none.seed-3", "attention.multiply.cross.heads-even.seed-3"]


def test_the_bundled_studies():
    paper, sample = read_study(Path("paper")), read_study(Path("sample"))
    assert [task.teacher for task in paper.tasks] == [f"Helsinki-NLP/opus-mt-{x}-en" for x in ("de", "fr", "ar")]
    assert len(paper.cells) == 8 * 4 * 2 * 2 + 3 + 1
    with open_pairs(sample.tasks[0].texts["test"].source, languages=("en", "de"), need_target=True) as pairs:
        assert len({pair.source for pair in pairs}) == 600


def test_neighbours_in_the_ranking_are_tested_on_their_translations(study, tmp_path, monkeypatch):
    """Toy students score alike, so each is given a translation of a known quality."""
    references = corpus(13, longest=2)[1][10:]
    right = {"attention": 3, "value_zeroing": 2, "saliency": 1, "none": 0}
    outputs = iter([[*references[:count], *["x"] * (3 - count)] for count in (0, 1, 3, 2)])
    monkeypatch.setattr("attnkern.student.Student._translate", lambda *arguments: (next(outputs), 0))
    monkeypatch.setattr(
        metrics, "_metrics", lambda references: dict.fromkeys(("bleu", "chrf"), CHRF())
    )  # for short lines
    path = study({"method": ["saliency", "attention", "value_zeroing"]})
    result = sweep(path, out=tmp_path / "out", log_with="tensorboard", progress=False)
    comparisons = result.summary["tasks"][0]["comparisons"]
    pairs = [[name.split(".")[0] for name in entry["cells"]] for entry in comparisons]
    assert pairs == [["attention", "value_zeroing"], ["value_zeroing", "saliency"]]
    for entry, pair in zip(comparisons, pairs, strict=True):
        higher, lower = ([*references[: right[name]], *["x"] * (3 - right[name])] for name in pair)
        assert entry["bleu_p"] == metrics.paired_bootstrap(higher, lower, references)["bleu_p"]
    assert "untested" not in str(result)
    assert len(list(result.folder.glob("en-de/students/*/tensorboard/events.*"))) == 4
