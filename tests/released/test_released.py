"""What attnkern 0.1.0 stored must keep opening. make.py says how these files were made."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import attnkern.hf
from attnkern.attribution import attribute, open_maps

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "expected.json").read_text())
METHODS = ["attention", "saliency"]


@pytest.mark.parametrize("method", METHODS)
def test_a_map_store_opens_whole(method):
    found = [
        {name: getattr(entry, name) for name in ("line", "source_ids", "target_ids")}
        | {"map": entry.map.tolist(), "flags": list(entry.flags)}
        for entry in open_maps(HERE / "maps", method)
    ]
    assert found == EXPECTED[method]
    assert [entry["line"] for entry in found] == [1, 3, 4, 5]


def test_an_unfinished_store_is_resumed_even_from_a_table(tmp_path):
    store = shutil.copytree(HERE / "maps", tmp_path / "maps")
    for name in ("summary.json", "shard-000001.safetensors"):
        (store / name).unlink()
    kept = store / "shard-000000.safetensors"
    written = kept.stat().st_mtime_ns
    sides = [(HERE / f"text.{code}").read_text(encoding="utf-8").splitlines() for code in ("de", "en")]
    rows = [("de", "en"), *zip(*sides, strict=True)]
    (tmp_path / "text.tsv").write_text("\n".join(map("\t".join, rows)), encoding="utf-8")

    attribute(
        HERE / "teacher", tmp_path / "text.tsv", method=METHODS, target_lang="de", shard_size=2, out=store, device="cpu"
    )
    assert kept.stat().st_mtime_ns == written
    for method in METHODS:
        for entry, old in zip(open_maps(store, method), EXPECTED[method], strict=True):
            torch.testing.assert_close(entry.map, torch.tensor(old["map"]))


def test_an_injected_model_gives_the_same_logits():
    first = EXPECTED["attention"][0]
    ids = {"input_ids": torch.tensor([first["source_ids"]]), "labels": torch.tensor([first["target_ids"]])}
    logits = attnkern.hf.load(HERE / "injected")(**ids, attribution=[torch.tensor(first["map"])]).logits
    torch.testing.assert_close(logits, torch.tensor(EXPECTED["logits"]))
