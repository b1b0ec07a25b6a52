"""A probe's and a sweep's results as arrays and data frames."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from attnkern.probing import open_probe
from attnkern.student import open_sweep
from tests.report.stored import KINDS, cell, probe_folder, sentence, sweep_folder, task

RELEASED = Path(__file__).with_name("released")


def test_the_frame_of_a_probe_gives_the_tables_counts(tmp_path):
    records = [
        sentence(1, kept={"uniform": [0, 2], "zero_out_max": [1]}, forced=[False, False, True]),
        sentence(4, "NA Baum", kept={"random_permute": [0, 1]}, predicted=[None, "▁Haus", None]),
    ]
    result = open_probe(probe_folder(tmp_path, records, reference="digest"))
    frame = result.to_pandas()
    assert len(frame) == 6 * (len(KINDS) + 1)
    counts = frame[frame.counted].groupby(["kind", "word_class"]).preserved.sum()
    expected = result.summary["tokens"]["preserved"]
    assert counts.to_dict() == {(kind, x): expected[kind][x] for kind in expected for x in ("function", "content")}
    row = frame.set_index(["line", "position", "kind"]).loc[4, 1, "uniform"]
    assert row.tolist() == ["▁Baum", 1, "content", False, False, "▁uniform!", -0.5, -2.0]


def test_attention_comes_as_an_array_for_each_kind(tmp_path):
    result = open_probe(probe_folder(tmp_path, [sentence(2, source="a b c")]))
    assert result.attention(2).dtype == np.float32
    assert np.array_equal(result.attention(2), np.eye(3, 4))
    assert np.abs(result.attention(next(result.sentences()), "random_permute") - np.eye(3, 4, 1) / 2).max() < 0.004
    with pytest.raises(ValueError, match="one of random_permute, uniform, zero_out_max, not 'aggregate'"):
        result.attention(2, "aggregate")


def test_a_probe_of_the_first_release_has_a_frame_and_no_attention():
    before = sorted(RELEASED.iterdir())
    result = open_probe(RELEASED)
    frame = result.to_pandas()
    assert (
        frame[frame.counted & (frame.kind == "uniform")].preserved.sum()
        == result.summary["tokens"]["preserved"]["uniform"]["all"]
    )
    assert frame.logprob.isna().all()
    with pytest.raises(ValueError, match="no attention was stored with line 1"):
        result.attention(1)
    assert sorted(RELEASED.iterdir()) == before


def test_the_frame_of_a_sweep_has_every_cell(tmp_path):
    cells = [cell("none", 20.0), cell("attention", 30.0, site="cross"), cell("saliency", None)]
    frame = open_sweep(sweep_folder(tmp_path, task(cells), task(cells[:1], "fr-en"))).to_pandas()
    assert frame[["task", "method", "status", "uses_reference"]].to_numpy().tolist() == [
        ["en-de", "none", "done", "no"], ["en-de", "attention", "done", "yes"],
        ["en-de", "saliency", "pending", "yes"], ["fr-en", "none", "done", "no"],
    ]  # fmt: skip
    assert (frame.bleu.mean(), frame.site[1]) == (pytest.approx(70 / 3), "cross")


def test_each_opener_names_what_the_folder_holds_instead(tmp_path):
    with pytest.raises(ValueError, match="holds a run of `attnkern probe`"):
        open_sweep(RELEASED)
    with pytest.raises(ValueError, match="holds a run of `attnkern attribute`"):
        open_probe(RELEASED.parents[1] / "released/maps")
    (shutil.copytree(RELEASED, tmp_path / "run") / "summary.json").unlink()
    with pytest.raises(ValueError, match="is not finished"):
        open_probe(tmp_path / "run")


def test_only_the_frames_need_pandas(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    result = open_probe(probe_folder(tmp_path, [sentence()]))
    assert result.attention(1).shape == (3, 3)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'attnkern\[pandas\]'"):
        result.to_pandas()
