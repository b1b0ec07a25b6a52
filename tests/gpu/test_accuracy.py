"""The accuracy rule on a card, above all where the interpreter is blind: bfloat16, TF32 and long sequences."""

from dataclasses import replace

import pytest
import torch

import attnkern
from tests.cases import MODES, Case, check, random_case
from tests.gpu.card import BFLOAT16, DEVICE, needs_card, randn, size, sized

pytestmark = needs_card

DTYPES = (BFLOAT16, torch.float16, torch.float32)


@pytest.mark.parametrize("mode", MODES)
def test_bfloat16_in_every_mode(mode, backend):
    case = Case(mode, rows=150, keys=275, width=64, mask="padding", dtype=BFLOAT16)
    check(sized(case), backend, DEVICE, backward=backend == "triton")


@pytest.mark.parametrize("seed", range(size(2 * len(MODES), 4)))
def test_random_calls_on_triton(seed):
    check(sized(random_case(seed, longest=200, dtypes=DTYPES)), "triton", DEVICE)


@pytest.mark.parametrize("seed", range(size(20 * len(MODES), 4)))
def test_random_calls_on_cuda(seed):
    case = random_case(seed, longest=600, widths=(1, 8, 20, 31, 64, 80, 128, 500, 1024), dtypes=DTYPES)
    check(sized(replace(case, rows=1 + (case.rows - 1) % 4)), "cuda", DEVICE, backward=False)


@pytest.mark.parametrize("mode", [None, "multiply-scores", "random_permute", "zero_out_max"])
def test_decoding_with_a_long_cache(mode, backend):
    case = Case(mode, heads=4, key_heads=2, rows=1, keys=9001, width=128, mask="left_padding", dtype=BFLOAT16)
    check(sized(replace(case, causal="bottom_right")), backend, DEVICE, backward=False)


@pytest.mark.parametrize(("width", "keys"), [(64, 2101), (128, 2104)])
def test_long_causal_sequences(width, keys):
    case = Case("multiply-scores", batch=1, rows=2100, keys=keys, width=width, causal="top_left", dtype=BFLOAT16)
    check(sized(case), "triton", DEVICE)


@pytest.mark.parametrize("limit", [{"causal": "top_left"}, {"mask": "padding"}], ids=["causal", "padding"])
@pytest.mark.parametrize("width", [16, 32])
def test_narrow_heads_with_gradients(width, limit):
    """A `tiny` student's heads are 32 wide, and other kernels have crashed at that width with Triton 3.6 on sm_90."""
    case = Case("multiply-scores", rows=70, keys=70, width=width, layout="transposed", dtype=BFLOAT16, **limit)
    check(sized(case), "triton", DEVICE)


@pytest.mark.parametrize(("width", "dtype"), [(500, BFLOAT16), (500, torch.float32), (1024, torch.float16)])
def test_one_wide_head_with_gradients(width, dtype, backend):
    case = Case("zero_out_max", batch=5, heads=1, rows=1, keys=50, width=width, mask="padding", dtype=dtype)
    check(sized(case), backend, DEVICE)


@pytest.mark.parametrize("width", [8, 31, 80, 96])
def test_widths_that_are_no_power_of_two(width, backend):
    check(sized(Case(width=width, dtype=BFLOAT16)), backend, DEVICE, backward=False)


def test_tf32_meets_the_rule(matmul):
    matmul.fp32_precision = "tf32"
    check(sized(Case("multiply-scores", rows=128, keys=128, width=64)), "triton", DEVICE)


def test_tf32_is_used_only_when_torch_allows_it(backend, matmul):
    inputs = randn(3, 2, 2, size(128, 5), 64, dtype=torch.float32)
    exact = attnkern.attention(*inputs.double(), backend="reference")
    errors = {}
    for precision in ("ieee", "tf32"):
        matmul.fp32_precision = precision
        errors[precision] = (attnkern.attention(*inputs, backend=backend) - exact).abs().max().item()
    assert errors["ieee"] < 1e-5
    assert (errors["tf32"] > 1e-5) == (backend == "triton")


def test_autocast_with_mixed_dtypes(backend):
    query, key = randn(2, 2, 2, 9, 64, dtype=torch.float32)
    value = randn(2, 2, 9, 64)
    with torch.autocast(DEVICE, dtype=BFLOAT16):
        got = attnkern.attention(query, key, value, backend=backend)
    assert got.dtype == BFLOAT16
    assert torch.equal(got, attnkern.attention(query.to(BFLOAT16), key.to(BFLOAT16), value, backend=backend))
