"""Whether a study on another device gave the CPU's results, up to float32 rounding."""

import pytest
import torch

from attnkern.attribution import open_maps


def assert_same_records(found, expected):
    for ours, theirs in zip(found.sentences(), expected.sentences(), strict=True):
        assert (ours["token_ids"], ours["preserved"]) == (theirs["token_ids"], theirs["preserved"])
        assert ours["logprob"] == pytest.approx(theirs["logprob"], abs=2e-4)  # stored to 4 decimals


def assert_same_maps(found, expected, method):
    for ours, theirs in zip(open_maps(found.folder, method), open_maps(expected.folder, method), strict=True):
        assert (ours.target_ids, ours.flags) == (theirs.target_ids, theirs.flags)
        torch.testing.assert_close(ours.map, theirs.map, rtol=0, atol=1e-4 * theirs.map.abs().max().item())


def assert_same_losses(found, expected):
    assert found.summary["epochs"] == [pytest.approx(epoch, rel=1e-4) for epoch in expected.summary["epochs"]]
