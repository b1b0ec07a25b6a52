"""What each release stored must keep opening. make.py says how these files were made."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import attnkern.hf
from attnkern.attribution import attribute, open_maps
from attnkern.probing import probe

METHODS = ["attention", "saliency"]


@pytest.fixture
def expected(release):
    return json.loads((release / "expected.json").read_text())


@pytest.mark.parametrize("method", METHODS)
def test_a_map_store_opens_whole(release, expected, method):
    found = [
        {name: getattr(entry, name) for name in ("line", "source_ids", "target_ids")}
        | {"map": entry.map.tolist(), "flags": list(entry.flags)}
        for entry in open_maps(release / "maps", method)
    ]
    assert found == expected[method]
    assert [entry["line"] for entry in found] == [1, 3, 4, 5]


def test_an_unfinished_store_is_resumed_even_from_a_table(release, expected, tmp_path):
    store = shutil.copytree(release / "maps", tmp_path / "maps")
    for name in ("summary.json", "shard-000001.safetensors"):
        (store / name).unlink()
    kept = store / "shard-000000.safetensors"
    written = kept.stat().st_mtime_ns
    sides = [(release / f"text.{code}").read_text(encoding="utf-8").splitlines() for code in ("de", "en")]
    rows = [("de", "en"), *zip(*sides, strict=True)]
    (tmp_path / "text.tsv").write_text("\n".join(map("\t".join, rows)), encoding="utf-8")

    options = {"method": METHODS, "target_lang": "de", "shard_size": 2, "device": "cpu"}
    attribute(release / "teacher", tmp_path / "text.tsv", out=store, **options)
    assert kept.stat().st_mtime_ns == written
    for method in METHODS:
        for entry, old in zip(open_maps(store, method), expected[method], strict=True):
            torch.testing.assert_close(entry.map, torch.tensor(old["map"]))


def test_an_injected_model_gives_the_same_logits(release, expected):
    first = expected["attention"][0]
    ids = {"input_ids": torch.tensor([first["source_ids"]]), "labels": torch.tensor([first["target_ids"]])}
    logits = attnkern.hf.load(release / "injected")(**ids, attribution=[torch.tensor(first["map"])]).logits
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]))


def test_an_unfinished_probe_is_resumed(tmp_path):
    """tests/probing/test_job.py resumes one of the release before."""
    release = Path(__file__).with_name("16f82dd")
    folder = shutil.copytree(release / "unfinished_probe", tmp_path / "probe")
    before = (folder / "tokens.jsonl").read_bytes()
    lines = (release / "text.en").read_text(encoding="utf-8").splitlines() * 3
    options = {"target_lang": "de", "max_new_tokens": 3, "batch_size": 1, "device": "cpu", "progress": False}
    result = probe(release / "teacher", lines, out=folder, **options)
    assert (folder / "tokens.jsonl").read_bytes().startswith(before)
    assert [x["versions"]["attnkern"] for x in result.summary["environments"]] == ["0.1.0", attnkern.__version__]
    found = [{name: record[name] for name in ("line", "token_ids", "preserved")} for record in result.sentences()]
    assert found == json.loads((release / "expected_probe.json").read_text())
