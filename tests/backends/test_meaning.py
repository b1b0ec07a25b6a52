"""What each backend must compute, against values worked out without the reference."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close

from attnkern import Compose, Counterfactual, attention, attention_weights, counterfactuals
from tests.cases import COUNTERFACTUALS, MODES, NEED_TOP, Case, evaluate, tensors_of

EXAMPLE = {
    None: 25,
    "uniform": 56 / 3,
    "zero_out_max": 40 / 3,
    "zero_out": 0,
    "last_state": 32,
    "only_max": 32,
    "keep_max_uniform": 24.5,
}


def column(*values):
    return torch.tensor(values, dtype=torch.float32).view(1, 1, -1, 1)


def row(*values):
    return torch.tensor(values).view(1, 1, 1, -1)


def example():
    """The weights are [1, 2, 5] / 8."""
    return column(1), column(1, 2, 5).log(), column(8, 16, 32)


@pytest.mark.parametrize(("kind", "expected"), EXAMPLE.items())
def test_worked_example(backend, kind, expected):
    assert attention(*example(), counterfactual=kind, backend=backend).item() == pytest.approx(expected, rel=1e-6)


def test_worked_example_permuted_both_ways(backend):
    kinds = [Counterfactual("random_permute", seed=seed) for seed in range(6)]
    assert {round(x.item(), 4) for x in counterfactuals(*example(), kinds=kinds, backend=backend)} == {15, 16}


@pytest.mark.parametrize(
    ("op", "on", "weights"),
    [
        ("add", "weights", [17 / 8, 2 / 8, 13 / 8]),
        ("multiply", "weights", [2 / 8, 0, 5 / 8]),
        ("average", "weights", [17 / 16, 2 / 16, 13 / 16]),
        ("replace", "weights", [2, 0, 1]),
        ("add", "scores", [math.e**2, 2, 5 * math.e]),
        ("multiply", "scores", [1, 1, 5]),
        ("average", "scores", [math.e, 2**0.5, (5 * math.e) ** 0.5]),
        ("replace", "scores", [math.e**2, 1, math.e]),
    ],
)
def test_operators(backend, op, on, weights):
    expected = row(*weights).float() / (sum(weights) if on == "scores" else 1)
    query, key, value = example()
    options = {"compose": Compose(row(2.0, 0.0, 1.0), op, on=on), "backend": backend}
    assert_close(attention_weights(query, key, **options), expected)
    assert_close(attention(query, key, value, **options), expected @ value)


@pytest.mark.parametrize("argument", ["attn_mask", "bias"])
@pytest.mark.parametrize(
    ("low", "expected"),
    [(torch.finfo(torch.float32).min, 12), (-torch.inf, 12), (-1e9, 12), (-9000.0, 12), (-8999.0, 56 / 3)],
)
def test_what_forbids_a_key(backend, argument, low, expected):
    got = attention(*example(), **{argument: row(0.0, 0.0, low)}, counterfactual="uniform", backend=backend)
    assert got.item() == pytest.approx(expected)


def test_mask_and_bias_are_judged_apart(backend):
    half = row(0.0, 0.0, -5000.0)
    got = attention(*example(), half, bias=half, counterfactual="uniform", backend=backend)
    assert got.item() == pytest.approx(56 / 3)
    got = attention(*example(), row(0.0, 0.0, -1e4), bias=row(0.0, 0.0, 1e4), counterfactual="uniform", backend=backend)
    assert got.item() == pytest.approx(12)


def test_one_allowed_key(backend):
    outputs = counterfactuals(*example(), row(False, True, False), kinds=COUNTERFACTUALS, backend=backend)
    expected = [0 if kind in ("zero_out_max", "zero_out") else 16 for kind in COUNTERFACTUALS]
    assert [x.item() for x in outputs] == pytest.approx(expected)


@pytest.mark.parametrize("mode", MODES)
def test_a_row_with_no_allowed_key_gives_zeros_and_zero_gradients(backend, mode):
    case = Case(mode, batch=1, heads=1, rows=3, keys=5)
    tensors = {name: x.requires_grad_() for name, x in tensors_of(case, torch.get_default_device()).items()}
    output = evaluate(case, {**tensors, "attn_mask": column(0, -1e9, 0)}, backend)
    grads = dict(zip(tensors, torch.autograd.grad(output.sum(), list(tensors.values())), strict=True))
    assert not output[:, :, 1].any()
    assert all(grad.isfinite().all() for grad in grads.values())
    assert not any(grads[name][:, :, 1].any() for name in ("query", "map") if name in grads)


@pytest.mark.parametrize("on", ["scores", "weights"])
def test_a_forbidden_key_ignores_its_key_and_its_map(backend, on):
    query, key, value = example()
    key[0, 0, 1] = torch.nan
    compose = Compose(row(0.0, torch.nan, 0.0), on=on)
    got = attention(query, key, value, row(True, False, True), compose=compose, backend=backend)
    assert got.item() == pytest.approx((8 + 5 * 32) / 6)


@pytest.mark.parametrize("kind", [None, "random_permute", *NEED_TOP])
@pytest.mark.parametrize("place", [0, 2])
def test_a_nan_score_is_not_hidden(backend, kind, place):
    query, key, value = example()
    key[0, 0, place] = torch.nan
    assert attention(query, key, value, counterfactual=kind, backend=backend).isnan().all()
    assert attention_weights(query, key, counterfactual=kind, backend=backend).isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("factor", [1e4, 1e12])
def test_a_huge_map_or_scale_leaves_only_the_top_key(backend, factor, dtype):
    query, key, value = (x.to(dtype) for x in example())
    for options in ({"scale": 0.7 * factor}, {"compose": Compose(torch.full((1, 1, 3), 0.7 * factor), "multiply")}):
        output = attention(query, key, value.requires_grad_(), **options, backend=backend)
        assert output.item() == 32
        assert torch.autograd.grad(output, value)[0].flatten().tolist() == [0, 0, 1]


@pytest.mark.parametrize(("scale", "weights"), [(-1.0, [1, 1 / 2, 1 / 5]), (0.0, [1, 1, 1])])
def test_a_scale_that_is_not_positive(backend, scale, weights):
    plain, top = counterfactuals(*example(), scale=scale, kinds=[None, "only_max"], backend=backend)
    assert plain.item() == pytest.approx((8 * weights[0] + 16 * weights[1] + 32 * weights[2]) / sum(weights))
    assert top.item() == 8


@pytest.mark.parametrize("argument", ["attn_mask", "bias"])
@pytest.mark.parametrize(("threshold", "expected"), [(-math.inf, 12), (-2e4, 12), (-1e4, 8), (-0.5, 0)])
def test_the_threshold_of_a_mask_can_be_moved(backend, argument, threshold, expected):
    options = {argument: row(-1.0, -1e4, -torch.inf), "mask_threshold": threshold, "backend": backend}
    assert attention(*example(), counterfactual="uniform", **options).item() == pytest.approx(expected)


def test_a_map_of_minus_infinity_leaves_a_key_allowed(backend):
    kinds = [None, "uniform", "only_max", "zero_out_max", "keep_max_uniform"]
    for kept, expected in ((1.0, [16, 56 / 3, 16, 0, 16]), (0.0, [0, 56 / 3, 0, 0, 0])):
        query, key, value = example()
        options = {"compose": Compose(row(0.0, kept, 0.0).log()), "backend": backend}
        outputs = counterfactuals(query, key.requires_grad_(), value, kinds=kinds, **options)
        assert [x.item() for x in outputs] == pytest.approx(expected)
        assert attention(query, key, value, **options).item() == pytest.approx(expected[0])
        assert not torch.autograd.grad(sum(outputs), key)[0].any()


def test_the_map_of_a_head_that_is_not_chosen_is_not_read(backend):
    x, maps = torch.randn(1, 2, 3, 4, requires_grad=True), torch.ones(1, 2, 3, 3)
    maps[:, 1] = torch.nan
    got = attention(x, x, x, compose=Compose(maps, "multiply", [0]), backend=backend)
    assert_close(torch.autograd.grad(got.sum(), x), torch.autograd.grad(sdpa(x, x, x).sum(), x))


def test_scores_beyond_the_range_of_float16(backend):
    x = torch.full((1, 1, 2, 64), 100.0, dtype=torch.float16)
    assert_close(attention(x, x, x, backend=backend), x)


@pytest.mark.parametrize("place", [0, 70, 149])
def test_zero_out_max_when_the_top_leads_by_200(backend, place):
    scores, value = torch.randn(1, 1, 150, 1), torch.randn(1, 1, 150, 4)
    scores[0, 0, place] = 200
    rest = torch.arange(150) != place
    grad = torch.randn(1, 1, 1, 4)
    scores.requires_grad_()
    expected = sdpa(column(1), scores[:, :, rest], value[:, :, rest])
    plain, got = counterfactuals(column(1), scores, value, kinds=[None, "zero_out_max"], backend=backend)
    assert_close(got, expected)
    assert_close(plain[0, 0, 0], value[0, 0, place])
    assert_close(torch.autograd.grad(got, scores, grad), torch.autograd.grad(expected, scores, grad))


@pytest.mark.parametrize("tied", [(0, 1), (3, 11), (7, 8), (5, 21, 133), (70, 149)])
@pytest.mark.parametrize("rows", [1, 7])
def test_the_lowest_index_wins_a_tie(backend, tied, rows):
    # Whole numbers tie in any order of summing. Triton's interpreter sums equal keys in different orders.
    query, key = torch.randint(1, 4, (1, 1, rows, 24)).float(), torch.randint(3, (1, 1, 150, 24)).float()
    key[0, 0, tied] = torch.randint(3, 6, (24,)).float()
    value = torch.arange(150.0).view(1, 1, 150, 1).requires_grad_()
    output = attention(query, key, value, counterfactual="only_max", backend=backend)
    assert output.flatten().tolist() == [tied[0]] * rows
    assert torch.autograd.grad(output.sum(), value)[0].flatten().nonzero().tolist() == [[tied[0]]]


@pytest.mark.parametrize(("align", "expected"), [("top_left", [0, 0.5]), ("bottom_right", [1.5, 2])])
def test_causal_alignment(backend, align, expected):
    inputs = column(0, 0), torch.randn(1, 1, 5, 1), column(*range(5))
    got = attention(*inputs, is_causal=True, causal_align=align, backend=backend)
    assert got.flatten().tolist() == pytest.approx(expected)


def test_a_three_axis_map_is_per_sentence_and_other_heads_stay_plain(backend):
    query, key, maps = torch.randn(3, 3, 4, 8), torch.randn(3, 3, 5, 8), torch.rand(3, 4, 5)
    got = attention_weights(query, key, compose=Compose(maps, "replace", slice(0, None, 2), "weights"), backend=backend)
    assert_close(got[:, 0], maps)
    assert_close(got[:, 2], maps)
    assert_close(got[:, 1], (query[:, 1] @ key[:, 1].mT / 8**0.5).softmax(-1))


def test_a_map_and_a_counterfactual_on_different_heads(backend):
    query, key, value = (x.expand(1, 3, -1, 1) for x in example())
    compose = Compose(row(1.0, 0.0, 0.0), "replace", [2], "weights")
    got = attention(query, key, value, compose=compose, counterfactual=Counterfactual("only_max", [0]), backend=backend)
    assert got.flatten().tolist() == pytest.approx([32, 25, 8])
