"""The CUDA kernel's own source, run on the host through the backend's own argument packing."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import attnkern
from attnkern import Compose, Counterfactual
from tests.cases import COUNTERFACTUALS, LAYOUTS, MODES, STATS, Case, check, random_case, random_edit, random_reading
from tests.same_bits import MODES as EDITS
from tests.same_bits import check_same_bits, partial_edit

pytestmark = pytest.mark.usefixtures("on_host")

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
WIDTHS = (1, 8, 20, 31, 64, 80, 96, 256, 500)


def few_queries(seed, draw_case=random_case, **options):
    case = draw_case(seed, widths=WIDTHS, dtypes=DTYPES, **options)
    return replace(case, rows=1 + (case.rows - 1) % 4)


def assert_matches_reference(call, *args, **kwargs):
    results = []
    for backend in ("cuda", "reference"):
        torch.manual_seed(1)
        results.append(call(*args, **kwargs, backend=backend))
    assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("seed", range(12 * len(MODES)))
def test_random_calls_meet_the_accuracy_rule(seed):
    check(few_queries(seed, longest=(70, 70, 300)[seed % 3]), "cuda", backward=False)


@pytest.mark.parametrize("seed", range(1000, 1000 + 6 * len(MODES)))
def test_rows_of_many_tiles_in_blocks_of_many_rows(seed, monkeypatch):
    monkeypatch.setenv("LANES_TILE", "16")
    monkeypatch.setenv("LANES_BLOCKS", "2")
    check(few_queries(seed), "cuda", backward=False)


@pytest.mark.parametrize("draw_case", [random_edit, random_reading])
@pytest.mark.parametrize("seed", range(4 * len(MODES)))
def test_random_edits_and_statistics(draw_case, seed, monkeypatch):
    if seed % 3 == 0:
        monkeypatch.setenv("LANES_TILE", "16")
        monkeypatch.setenv("LANES_BLOCKS", "2")
    check(few_queries(seed, draw_case), "cuda", backward=False)


@pytest.mark.parametrize("seed", range(2 * len(EDITS)))
def test_statistics_and_edits_leave_other_bits_alone(seed, monkeypatch):
    if seed % 3 == 0:
        monkeypatch.setenv("LANES_TILE", "16")
    case = partial_edit(seed, names=STATS, longest=40, widths=(8, 20), dtypes=DTYPES)
    check_same_bits(replace(case, rows=1 + (case.rows - 1) % 3), "cuda")


def test_a_derangement_on_one_head_does_not_shorten_the_tiles_of_the_others():
    check_same_bits(Case("random_permute", 1, 3, rows=1, keys=2500, width=8, chosen=(1,), stats=("lse",)), "cuda")


@pytest.mark.parametrize("mode", [None, "multiply-weights", *COUNTERFACTUALS])
def test_a_row_longer_than_shared_memory(mode):
    check(Case(mode, batch=1, heads=1, rows=1, keys=9001, width=8, mask="holes"), "cuda", backward=False)


@pytest.mark.parametrize("tile", ["16", "4096"])
@pytest.mark.parametrize("mask", [None, "left_padding", "rows", "per_head", "float"])
def test_the_derangement_is_the_references_under_any_mask(mask, tile, monkeypatch):
    monkeypatch.setenv("LANES_TILE", tile)
    case = Case("random_permute", rows=3, keys=150, mask=mask, causal="bottom_right", weights=True, seed=1)
    check(case, "cuda", backward=False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [500, 1023, 1024])
def test_wide_heads(width, layout, dtype):
    case = Case("random_permute", heads=1, rows=1, keys=21, width=width, layout=layout, dtype=dtype, mask="padding")
    check(case, "cuda", backward=False)


def test_the_largest_request_for_shared_memory_fits():
    check(Case("random_permute", batch=1, heads=1, rows=1, keys=2100, width=1024), "cuda", backward=False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shift", [1, 2, 4])
@pytest.mark.parametrize("axis", ["start", 0, 1, 2])
def test_a_wide_load_is_never_misaligned(axis, shift, dtype):
    strides = [(640, 320, 64, 1)[place] + shift * (place == axis) for place in range(4)]
    key = torch.randn(2000).to(dtype).as_strided((2, 2, 5, 64), strides, shift * (axis == "start"))
    query = torch.randn(2, 2, 1, 64).to(dtype)
    got = attnkern.attention(query, key, key, backend="cuda")
    assert_close(got, attnkern.attention(query, key.contiguous(), key.contiguous(), backend="cuda"))


def worked_example(mask=None, **options):
    query, key = torch.ones(1, 1, 1, 1), torch.tensor([1.0, 2, 5]).log().view(1, 1, 3, 1)
    value = torch.tensor([8.0, 16, 32]).view(1, 1, 3, 1)
    return attnkern.attention(query, key, value, mask, scale=1.0, backend="cuda", **options).item()


def test_the_worked_example():
    assert worked_example() == pytest.approx(25)
    assert round(worked_example(counterfactual="random_permute"), 4) in (15, 16)
    for kind, expected in zip(COUNTERFACTUALS[1:], (56 / 3, 40 / 3, 0, 32, 32, 24.5), strict=True):
        assert worked_example(counterfactual=kind) == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_a_mask_of_the_lowest_float_forbids(dtype):
    mask = torch.tensor([0, 0, torch.finfo(dtype).min], dtype=dtype)
    assert worked_example(mask, counterfactual="uniform") == 12


def test_a_double_mask_is_compared_before_it_is_rounded():
    mask = torch.tensor([0, -9000, -9000 + 1e-9], dtype=torch.float64)
    assert worked_example(mask, counterfactual="uniform") == 20


@pytest.mark.parametrize("kind", [None, *COUNTERFACTUALS])
def test_a_row_with_no_allowed_key_gives_zeros(kind):
    assert worked_example(torch.zeros(3, dtype=torch.bool), counterfactual=kind) == 0


def test_causal_alignment_with_a_cache():
    query, key, value = torch.zeros(1, 1, 2, 1), torch.randn(1, 1, 5, 1), torch.arange(5.0).view(1, 1, 5, 1)
    got = attnkern.attention(query, key, value, is_causal=True, causal_align="bottom_right", backend="cuda")
    assert got.flatten().tolist() == pytest.approx([1.5, 2])


@pytest.mark.parametrize("tile", ["16", "4096"])
@pytest.mark.parametrize("top", [0, 40, 199])
def test_a_top_score_that_leads_by_200(top, tile, monkeypatch):
    monkeypatch.setenv("LANES_TILE", tile)
    key = torch.randn(1, 1, 200, 1)
    key[0, 0, top] = 200
    inputs = torch.ones(1, 1, 1, 1), key, torch.randn(1, 1, 200, 8)
    assert_matches_reference(attnkern.counterfactuals, *inputs, kinds=[None, *COUNTERFACTUALS])


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_lowest_index_wins_a_tie(dtype):
    query = torch.randn(1, 1, 1, 96).to(dtype)
    key = torch.randn(1, 1, 300, 96).to(dtype)
    key[0, 0, [37, 38, 70, 165, 293]] = 3 * query[0, 0]
    weights = attnkern.attention_weights(query, key, counterfactual="only_max", backend="cuda")
    assert weights.flatten().nonzero().tolist() == [[37]]


@pytest.mark.parametrize("special", [-math.inf, math.nan])
def test_scores_that_are_not_finite_act_as_in_the_reference(special):
    query, key, value = torch.randn(3, 1, 1, 6, 8)
    extra = torch.zeros(1, 6, 6).masked_fill(torch.eye(6, dtype=torch.bool), special)
    kinds = [None, "uniform", "only_max", "zero_out_max", "keep_max_uniform"]
    assert_matches_reference(attnkern.counterfactuals, query, key, value, compose=Compose(extra), kinds=kinds)


def test_forbidden_keys_are_never_read():
    query, key, value = torch.randn(3, 1, 2, 5, 8)
    expected = attnkern.attention(query, key[:, :, :3], value[:, :, :3], backend="reference")
    key[:, :, 3:] = value[:, :, 3:] = math.nan
    assert_close(attnkern.attention(query, key, value, torch.arange(5) < 3, backend="cuda"), expected)


def test_more_outputs_than_one_launch_takes():
    query, key, value = torch.randn(2, 3, 2, 8), *torch.randn(2, 2, 3, 11, 8)
    kinds = [None, *COUNTERFACTUALS, *(Counterfactual("random_permute", [seed % 3], seed) for seed in range(10))]
    options = {"dropout_p": 0.25, "compose": Compose(torch.rand(2, 2, 11), "multiply", [1]), "kinds": kinds}
    assert_matches_reference(attnkern.counterfactuals, query, key, value, **options)


def test_more_heads_than_one_launch_takes():
    for mode in ("zero_out_max", "add-weights"):
        case = Case(mode, batch=2, heads=132, key_heads=44, rows=1, chosen=(0, 127, 128, 131), dropout_p=0.3)
        check(replace(case, bias="BHTS"), "cuda", backward=False)


def test_dropout_of_everything_gives_zeros():
    assert worked_example(dropout_p=1.0) == 0


def test_offsets_beyond_32_bits(tmp_path):
    """The file is sparse, so the 8 GiB between the rows takes no memory."""
    stride, keys = 2**27, 34
    storage = torch.from_file(str(tmp_path / "rows"), shared=True, size=stride * keys, dtype=torch.float16)
    key = storage.as_strided((1, 1, keys, 64), (0, 0, stride, 1)).copy_(torch.randn(keys, 64))
    bias = storage.as_strided((1, 1, 1, keys), (0, 0, 0, stride), 64).copy_(torch.randn(keys))
    for layout in (lambda x: x, lambda x: x.transpose(0, 2)):
        inputs = layout(key)[:, :, -1:], layout(key), layout(key)
        term = bias if inputs[1].shape[2] == keys else bias.transpose(0, 3)
        got = attnkern.attention(*inputs, bias=term, backend="cuda")
        expected = attnkern.attention(*(x.contiguous() for x in inputs), bias=term.contiguous(), backend="cuda")
        assert torch.equal(got, expected)


def test_a_failed_launch_raises(monkeypatch):
    monkeypatch.setenv("LANES_BLOCKS", "0")
    with pytest.raises(RuntimeError, match="could not launch the attention kernel: invalid configuration"):
        worked_example()


def test_sizes_beyond_the_kernel_raise():
    x = torch.zeros(1, 1, 1, 1025)
    with pytest.raises(RuntimeError, match="widths up to 1024"):
        attnkern.attention(x, x, x, backend="cuda")
    key = x[..., :1].expand(1, 1, 2**30 + 1, 1)
    with pytest.raises(ValueError, match="up to 1073741824 keys"):
        attnkern.attention(x[..., :1], key, key, backend="cuda")
