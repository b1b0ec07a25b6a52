"""A store's tokens, frames, plots and report."""

import dataclasses
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from matplotlib.figure import Figure
from scipy import stats

from attnkern._runs import vocabulary
from attnkern.attribution import attribute, open_maps
from attnkern.cli import main
from attnkern.report import for_store, report
from tests.attribution.teachers import corpus
from tests.report.stored import Page, read_csv

RELEASED = Path(__file__).parents[1] / "released"
METHODS = ["attention", "input_x_gradient", "saliency"]


@pytest.fixture(autouse=True)
def _fresh():
    vocabulary._read.cache_clear()


@pytest.fixture
def make(marian_folder, tmp_path):
    sources, targets = corpus(7)
    sources[1] = ""
    options = {"method": METHODS, "out": tmp_path / "store", "shard_size": 3, "progress": False}
    return lambda **changes: attribute(marian_folder, sources, targets, **options | changes)


def test_a_map_has_its_tokens_without_the_tokenizer(make, marian_folder, monkeypatch):
    tokenizer, entry = (
        transformers.AutoTokenizer.from_pretrained(marian_folder),
        open_maps(make().folder, "saliency")[2],
    )
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", None)
    for same in (entry, pickle.loads(pickle.dumps(entry)), dataclasses.replace(entry, map=-entry.map)):
        assert same.source_tokens == tokenizer.convert_ids_to_tokens(entry.source_ids)
        assert same.target_tokens == tokenizer.convert_ids_to_tokens(entry.target_ids)


def test_a_target_with_a_vocabulary_of_its_own_is_spelled_by_that(tmp_path):
    tokenizer = type("Two", (), {"get_vocab": lambda self: {"house": 0}, "target_encoder": {"Haus": 0}})()
    vocabulary.save_vocabulary(tmp_path, tokenizer)
    stored = vocabulary.StoredVocabulary(tmp_path, vocabulary.tables_digest(vocabulary.vocabularies(tokenizer)), "")
    assert [stored.tokens(side, [0, 1]) for side in ("source", "target")] == [["house", "<id 1>"], ["Haus", "<id 1>"]]


def test_a_changed_vocabulary_is_refused_and_the_same_command_mends_it(make):
    path = make().folder / "vocabulary.json"
    content = json.loads(path.read_bytes())
    path.write_text(json.dumps(content | {"source": {token: one + 1 for token, one in content["source"].items()}}))
    entry = open_maps(path.parent, "attention")[0]
    with pytest.raises(ValueError, match=r"vocabulary\.json is damaged"):
        entry.source_tokens  # noqa: B018
    make()
    assert entry.source_tokens[-1] == "</s>"


def test_a_store_of_the_first_release_takes_its_tokens_from_its_own_tokenizer_only(
    marian_folder, tmp_path, monkeypatch
):
    folder = shutil.copytree(RELEASED / "maps", tmp_path / "maps")
    shutil.copytree(marian_folder, tmp_path / "teacher")  # another one, under the name that the store recorded
    monkeypatch.chdir(tmp_path)
    entry = open_maps(folder, "attention")[0]
    with pytest.raises(ValueError, match="its tokenizer, teacher, is not at hand"):
        entry.source_tokens  # noqa: B018
    assert "Tokens are shown by their ids" in report(folder).read_text("utf-8")
    monkeypatch.chdir(RELEASED)
    tokenizer = transformers.AutoTokenizer.from_pretrained("teacher")
    assert entry.source_tokens == tokenizer.convert_ids_to_tokens(entry.source_ids)


def test_the_frame_has_a_row_for_each_cell(make):
    result = make()
    frame, entry = result.to_pandas(), open_maps(result.folder, "saliency")[3]
    assert len(frame) == len(METHODS) * sum(x.map.numel() for x in open_maps(result.folder, "saliency"))
    rows = frame[(frame.method == "saliency") & (frame.line == entry.line)]
    assert np.array_equal(rows.pivot(index="target_position", columns="source_position", values="score"), entry.map)
    assert rows[rows.target_position == 0].source_token.tolist() == entry.source_tokens
    assert rows[rows.source_position == 0].target_token.tolist() == entry.target_tokens
    assert result.to_pandas(lines=iter([entry.line])).groupby("method").size().tolist() == [len(rows)] * 3
    assert result.to_pandas(lines=[]).empty
    with pytest.raises(ValueError, match="no map for line 2"):
        result.to_pandas(lines=[1, 2])


def test_a_map_is_plotted_with_its_tokens_and_its_signs(make):
    entry = open_maps(make().folder, "attention")[0]
    entry = dataclasses.replace(entry, map=entry.map - 0.3)
    scaled, plain = Figure().subplots(2)
    assert entry.plot(scaled) is scaled
    assert [label.get_text() for label in scaled.get_yticklabels()] == [
        x.lstrip("▁") or "·" for x in entry.target_tokens
    ]
    [mesh], [other] = scaled.collections, entry.plot(plain, scale_rows=False).collections
    torch.testing.assert_close(torch.tensor(mesh.get_array().data), entry.map / entry.map.abs().amax(1, keepdim=True))
    assert mesh.get_clim() == (-1, 1)
    assert np.array_equal(other.get_array(), entry.map)


def test_the_report_gives_the_agreement_and_entropy_of_all_pairs(make, monkeypatch, capsys):
    folder = make().folder
    first, second = (list(open_maps(folder, method)) for method in ("attention", "saliency"))
    monkeypatch.setattr(for_store, "_MOST_CELLS", len(METHODS) * (first[0].map.numel() + first[1].map.numel()))
    assert main(["report", str(folder)]) == 0
    rows = [pair for a, b in zip(first, second, strict=True) for pair in zip(a.map.numpy(), b.map.numpy(), strict=True)]
    row = read_csv(folder / "tables/agreement.csv")[1]
    assert (row["scores"], row["first"], row["second"], int(row["tau_rows"])) == (
        "as stored",
        "attention",
        "saliency",
        len(rows),
    )
    assert float(row["tau"]) == pytest.approx(np.mean([stats.kendalltau(*pair).statistic for pair in rows]), abs=1e-4)
    assert float(row["tau_low"]) < float(row["tau"]) < float(row["tau_high"])
    assert [x["maps"] for x in read_csv(folder / "tables/entropy.csv")] == ["6"] * 3
    texts = Page((folder / "report.html").read_text("utf-8")).texts
    assert "1 line skipped: blank" in texts
    assert any("the page shows the first 2." in text for text in texts)


def test_a_report_does_not_outlive_its_maps(make):
    folder = report(make().folder).parent
    make(method="attention", overwrite=True)
    assert not [*folder.glob("*.html"), *folder.glob("tables/*")]
    assert "Agreement needs two methods" in report(folder).read_text("utf-8")
    assert {path.stem for path in folder.glob("tables/*")} == {"entropy"}
