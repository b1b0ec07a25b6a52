import itertools

import numpy as np
import pytest
from scipy import stats

from attnkern.report import _agreement, _store_tables
from attnkern.report._agreement import agreement


@pytest.mark.parametrize("levels", [3, 10**6])
def test_tau_is_scipys_with_ties_and_without(levels, monkeypatch):
    maps = np.random.default_rng(0).integers(-levels, levels, (3, 7, 9)).astype(np.float32) * 1e-30
    maps[1, 2] = 0  # a constant row has no order
    sums, counts = whole = agreement(maps)
    for first, second in itertools.combinations(range(3), 2):
        taus = [
            stats.kendalltau(*rows).statistic
            for rows in zip(maps[first], maps[second], strict=True)
            if all(map(np.ptp, rows))
        ]
        assert (sums[0, first, second], counts[0, first, second]) == (pytest.approx(sum(taus)), len(taus))
    assert counts[0, 0].tolist() == [7, 6, 7]
    monkeypatch.setattr(_agreement, "_MOST_SIGNS", 100)
    assert agreement(maps) == pytest.approx(whole)


@pytest.mark.parametrize(
    ("other", "overlap"),
    [([4, 5, 6, 1, 2, 3], 1), ([1, 2, 3, 4, 5, 6], 0), ([6, 1, 5, 4, 2, 3], 2 / 3), ([0, 0, 0, 0, 0, 1], 2 / 5)],
)
def test_the_overlap_is_the_share_of_the_top_three_and_ties_share_their_places(other, overlap):
    sums, counts = agreement(np.array([[[6, 5, 4, 3, 2, 1]], [other]], np.float32))
    assert (sums[1:, 0, 1].tolist(), counts[1, 0, 1]) == (pytest.approx([overlap, 0.5]), 1)


def test_a_source_of_three_tokens_has_no_overlap_to_measure():
    assert agreement(np.array([[[1, 2, 3]], [[3, 2, 1]]], np.float32))[1, :, 0, 1].tolist() == [1, 0, 0]


def test_the_finding_says_whether_attention_agrees_with_the_gradients():
    order = np.arange(1.0, 6)
    maps = np.array([[order], [-order], [order[[1, 0, 3, 2, 4]]], [order]])
    sums = np.stack([agreement(maps), agreement(np.abs(maps))], axis=1)
    methods = ["attention", "deeplift", "saliency", "value_zeroing"]
    records = _store_tables.records(methods, sums, np.full((*sums.shape[1:], 2), np.nan))
    assert _store_tables.finding(records) == [
        "Attention agrees well with saliency (0.60) and does not agree with deeplift (−1.00).",
        _store_tables._TAU,
        "On the gradients' absolute values, the figure is 0.60 to 1.00.",
        "attention and value_zeroing agree most (1.00), and attention and deeplift least (−1.00).",
    ]
