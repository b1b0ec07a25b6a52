"""A sample of the walk through transformers' text families. `python -m tools.families` takes them all."""

import pytest
import torch

import attnkern
from attnkern._models.hf import attention as _attention
from attnkern._models.hf import passes
from attnkern._models.hf import sites as _sites
from tools import families, family_checks, toy_models

SAMPLE = {
    "albert": ("matches", "encoder (shared)"),
    "deepseek_v3": ("matches", "decoder"),
    "deepseek_v32": ("refused", "it needs sparse attention"),
    "doge": ("matches", "decoder"),
    "gemma2": ("matches", "decoder"),
    "gemma3_text": ("matches", "decoder"),
    "jamba": ("matches", "decoder (some layers)"),
    "mpt": ("refused", "it computes attention itself, without transformers' AttentionInterface"),
    "paligemma": ("matches", "decoder"),
    "pix2struct": ("matches", "encoder, decoder, cross"),
    "stablelm": ("matches", "decoder"),
    "t5gemma2": ("matches", "encoder (by part), decoder (merged)"),
}


@pytest.mark.parametrize("family", SAMPLE)
def test_a_family_matches_eager_or_is_refused(family):
    assert family_checks.check(toy_models.build(family)) == SAMPLE[family]


def test_falcon_which_gathers_its_weights_itself():
    model = toy_models.build("falcon")
    served = any(map(_sites.uses_interface, model.modules()))  # older versions compute its attention themselves
    assert family_checks.check(model)[0] == ("matches" if served else "refused")


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (_attention, "attention", lambda *args, **options: attnkern.attention(*args, **{**options, "scale": 1.0})),
        (_attention, "on_the_path", lambda output, weights, value: (output, weights)),
        (_attention.masks, "keep_apart", lambda mask, *others: mask),
        (_sites, "_site", lambda line: "encoder"),
        (attnkern._models.sites, "resolve_indices", lambda *_: [0]),
        (passes.Locator, "_virtual_tokens", lambda self: (1, 1)),
    ],
    ids=["scale", "gradient", "packing", "site", "layer", "position"],
)
def test_the_walk_finds_a_planted_fault(owner, name, fault, monkeypatch):
    monkeypatch.setattr(owner, name, fault)
    assert families.row("qwen2")[0] == "FAULT"


def test_a_large_toy_is_never_allocated(monkeypatch):
    monkeypatch.setattr(toy_models, "MOST_ELEMENTS", 1000)
    monkeypatch.setattr(torch, "manual_seed", pytest.fail)  # the first step of building it
    assert families.row("bloom") == ("not run", "its toy is too large")


def test_the_published_table_agrees_with_the_sample():
    rows = families.PAGE.read_text().splitlines()
    for family, (verdict, detail) in SAMPLE.items():
        assert any(row.startswith(f"| {verdict} | {detail} |") and f"`{family}`" in row for row in rows), family
    assert not any(row.startswith("| FAULT") for row in rows)
