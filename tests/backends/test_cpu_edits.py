"""Windows, caps, sinks, groups, flags and statistics on the `cpu` backend, under the accuracy rule."""

import pytest
import torch

from attnkern._core.stats import STATS
from tests.cases import MODES, Case, check, random_edit, random_reading

DTYPES = (torch.float32, torch.float32, torch.float32, torch.float16, torch.bfloat16)
pytestmark = pytest.mark.usefixtures("_each_instruction_set")


@pytest.mark.parametrize("draw_case", [random_edit, random_reading])
@pytest.mark.parametrize("mode", range(len(MODES)), ids=map(str, MODES))
def test_random_calls(draw_case, mode):
    for draw in range(10):
        check(draw_case(mode + draw * len(MODES), longest=200 if draw % 5 == 0 else 40, dtypes=DTYPES), "cpu")


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("mode", ["multiply-scores", "keep_max_uniform", "random_permute", "replace-weights"])
def test_a_window_that_slides_over_many_panels(mode, layout):
    shape = {"batch": 1, "heads": 4, "key_heads": 2, "rows": 300, "keys": 411, "layout": layout}
    check(Case(mode, **shape, causal="bottom_right", window=(70, None), table=(5, 7), stats=STATS), "cpu")
    check(Case(mode, **shape, mask="left_padding", window=(3, 9), packed=True, needs=("value",)), "cpu")


def test_the_widest_heads():
    check(Case(width=512, window=(4, 1), softcap=5.0, sinks=True, stats=STATS), "cpu")
