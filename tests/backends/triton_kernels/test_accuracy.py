"""The accuracy rule, for outputs and gradients, over random calls and over each path through the kernels."""

from dataclasses import replace

import pytest
import torch

import attnkern
from attnkern.backends import plan
from attnkern.backends._triton import spec
from attnkern.backends.accuracy import violation
from tests.cases import DIFFERENTIABLE, MODES, Case, check, few_heads, random_case

HALVES = (torch.float16, torch.bfloat16)


@pytest.mark.parametrize("seed", range(len(MODES)))
@pytest.mark.usefixtures("small_tiles")
def test_random_calls(seed, device):
    """In half precision. The next test has every mode in float32."""
    check(few_heads(random_case(seed, longest=40, widths=(1, 8, 16, 31, 64, 80), dtypes=HALVES)), "triton", device)


@pytest.mark.parametrize("mode", MODES)
def test_several_tiles_of_keys_on_some_heads(mode, device):
    case = Case(mode, batch=1, key_heads=1, rows=5, keys=40, mask="holes", chosen=(1,), dropout_p=0.3)
    check(case, "triton", device)


def test_several_sentences_and_groups_of_heads(device):
    check(Case("multiply-scores", 3, 4, 2, rows=3, keys=5, mask="rows", bias="HTS", chosen=(0, 3)), "triton", device)


@pytest.mark.parametrize(
    ("mode", "causal", "rows", "keys", "dtype"),
    [("multiply-scores", "top_left", 140, 136, HALVES[0]), ("keep_max_uniform", "bottom_right", 130, 70, HALVES[1])],
)
def test_the_tiles_of_long_sentences(mode, causal, rows, keys, dtype, device):
    check(Case(mode, batch=1, heads=1, rows=rows, keys=keys, causal=causal, dtype=dtype), "triton", device)


def test_mixed_tiles_of_a_wide_table_take_two_steps_backward(device):
    case = Case(
        "add-scores", 1, 1, rows=130, keys=128, width=128, table=(3, 3), dtype=HALVES[0], needs=("key", "value")
    )
    check(case, "triton", device)


@pytest.mark.parametrize(
    ("mode", "width", "value_width", "dtype"),
    [
        ("multiply-scores", 500, 500, HALVES[-1]),
        ("zero_out_max", 1024, 1024, HALVES[-1]),
        ("keep_max_uniform", 130, 8, torch.float32),
        ("add-weights", 8, 130, torch.float32),
        ("random_permute", 300, 40, HALVES[-1]),
        (None, 128, 128, HALVES[-1]),
    ],
)
def test_wide_heads(mode, width, value_width, dtype, device):
    case = Case(mode, 1, 1, rows=2, keys=9, width=width, value_width=value_width, mask="padding", dtype=dtype)
    check(case, "triton", device)


@pytest.mark.parametrize("mode", MODES)
def test_the_weights_themselves(mode, device):
    check(Case(mode, batch=1, rows=3, keys=9, mask="float", chosen=(0,), weights=True), "triton", device)


@pytest.mark.parametrize("axes", ["BHTS", "HTS", "BS", "BHT", "H"])
def test_gradients_are_summed_over_broadcast_axes(axes, device):
    rows, keys = (3 if "T" in axes else 33), (4 if "S" in axes and axes != "BHTS" else 34)  # two tiles to sum over
    check(Case("multiply-scores", rows=rows, keys=keys, bias=axes, map=axes, needs=("bias", "map")), "triton", device)


@pytest.mark.parametrize("name", DIFFERENTIABLE[:6])
def test_each_gradient_alone(name, device):
    case = Case("average-scores", batch=1, heads=1, mask="float", bias="HTS", needs=(name,), dtype=HALVES[-1])
    check(case, "triton", device)


@pytest.mark.parametrize("mask", [None, "per_head"])
def test_a_derangement_for_each_row(mask, device):
    case = Case("random_permute", 1, 2, 1, rows=4, keys=11, mask=mask, causal="bottom_right", dropout_p=0.3)
    check(replace(case, also="multiply", bias="BS", seed=2), "triton", device)


def test_many_heads(device):
    case = Case("zero_out", batch=1, heads=33, rows=1, keys=2, chosen=(0, 30, 31, 32))
    check(case, "triton", device, backward=False)


@pytest.mark.parametrize("width", [64, 200])
def test_tf32_rounds_its_factors(width, device, matmul):
    """Factors that are cut short shrink every product, which breaks the rule."""
    matmul.fp32_precision = "tf32"
    check(Case("multiply-scores", batch=1, heads=1, rows=40, keys=70, width=width), "triton", device)


def test_tf32_keeps_a_nan_with_every_bit_set(device, matmul):
    """A card makes this one, and rounding it as an integer would carry it over into zero."""
    matmul.fp32_precision = "tf32"
    query, key, value = torch.randn(3, 1, 1, 4, 16, device=device)
    value.view(torch.int32)[0, 0, 1, 2] = 0x7FFFFFFF
    output = attnkern.attention(query, key, value, backend="triton")
    assert output[0, 0].isnan().tolist() == [[column == 2 for column in range(16)]] * 4


def test_six_bfloat16_products_keep_the_rule_where_three_tf32_ones_break_it(device, monkeypatch):
    """Those keep 22 of a factor's 24 bits. These keys differ in the last bit, and float32 has their scores exactly."""
    query = torch.ones(1, 1, 1, 1, device=device)
    key, value = torch.tensor([[2**23 + 4095.0, 2**23 + 4094.0], [1.0, -1.0]], device=device).view(2, 1, 1, 2, 1)

    def output(backend, dtype=torch.float32):
        return attnkern.attention(*(x.to(dtype) for x in (query, key, value)), scale=2.0**-13, backend=backend)

    references = output("reference"), output("reference", torch.float64)
    assert violation(output("triton"), *references, terms=1.0) is None
    plan.forget()
    monkeypatch.setattr(spec, "_arithmetic", lambda dtype: "tf32x3")
    assert "the error is" in violation(output("triton"), *references, terms=1.0)
