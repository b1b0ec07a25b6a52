"""Windows, caps, sinks, groups, flags and statistics on the `cpu` backend, under the accuracy rule."""

import pytest
import torch

from attnkern._core.stats import NAMES
from tests.cases import MODES, STATS, Case, check, decoding_case, random_edit, random_ranking, random_reading

DTYPES = (torch.float32, torch.float32, torch.float32, torch.float16, torch.bfloat16)
pytestmark = pytest.mark.usefixtures("_each_instruction_set")


@pytest.mark.parametrize("draw_case", [random_edit, random_reading, random_ranking])
@pytest.mark.parametrize("mode", range(len(MODES)), ids=map(str, MODES))
def test_random_calls(draw_case, mode):
    for draw in range(5 if draw_case is random_ranking else 10):
        check(draw_case(mode + draw * len(MODES), longest=200 if draw % 5 == 0 else 40, dtypes=DTYPES), "cpu")


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("mode", ["multiply-scores", "keep_max_uniform", "random_permute", "replace-weights"])
def test_a_window_that_slides_over_many_panels(mode, layout):
    shape = {"batch": 1, "heads": 4, "key_heads": 2, "rows": 300, "keys": 411, "layout": layout}
    check(Case(mode, **shape, causal="bottom_right", window=(70, None), table=(5, 7), stats=NAMES), "cpu")
    check(Case(mode, **shape, mask="left_padding", window=(3, 9), packed=True, needs=("value",)), "cpu")


def test_frozen_weights():
    for seed in range(30):
        check((random_edit, random_reading)[seed % 3 == 0](seed, longest=40, dtypes=DTYPES, mode="frozen"), "cpu")


def test_statistics_of_a_few_queries_against_a_long_cache(set_threads):
    for seed in range(16):
        set_threads(1 + seed % 3)
        check(random_ranking(seed, decoding_case, widths=(8, 31), weights=seed % 4 == 1, dropout_p=0.0), "cpu")


@pytest.mark.parametrize(("query_groups", "groups"), [(1, 2), (2, 40), (1000, 1000)])
def test_pooling_many_rows_and_many_groups(query_groups, groups):
    shape = {
        "batch": 1,
        "heads": 1,
        "rows": 700,
        "keys": 1100,
        "width": 8,
        "causal": "bottom_right",
        "sinks": groups == 40,
    }
    check(
        Case(**shape, stats=("pooled",), query_groups=query_groups, groups=groups, key_weights="H", seed=groups), "cpu"
    )


@pytest.mark.parametrize("needs", [("sinks",), ("key_weights",)])
def test_a_gradient_that_only_pooling_gives(needs):
    check(Case(stats=("pooled",), weights=True, sinks=True, key_weights="", needs=needs), "cpu")


def test_the_widest_heads():
    check(Case(width=512, window=(4, 1), softcap=5.0, sinks=True, stats=STATS), "cpu")
