import math
import subprocess
import sys
import warnings

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close

from attnkern import Compose, Counterfactual, attention, attention_weights, counterfactuals
from attnkern.backends import select
from tests.cases import COUNTERFACTUALS


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("query", "key", "value", "mask", "options"),
    [
        ((), (), (), (5, 7), {}),
        ((3,), (3,), (3,), (3, 1, 7), {"scale": 2}),
        ((3,), (1,), (1,), None, {"is_causal": True}),
        ((1,), (3,), (3,), (3, 5, 7), {}),
        ((4,), (2,), (2,), (4, 5, 7), {"enable_gqa": True}),
        ((2, 3), (2, 3), (2, 3), (3, 5, 7), {}),
        ((2, 3), (2, 1), (2, 1), (1, 7), {}),
        ((2, 3), (1, 3), (3,), (2, 1, 1, 7), {}),
        ((2, 1), (2, 3), (2, 1), None, {}),
        ((2, 3), (), (), None, {}),
        ((2, 6), (2, 2), (2, 2), (2, 6, 5, 7), {"enable_gqa": True}),
        ((2, 6), (2, 2), (2, 3), None, {"enable_gqa": True}),
        ((2, 3, 4), (2, 3, 4), (2, 3, 4), (2, 1, 1, 5, 7), {}),
        ((2, 3, 4), (1, 3, 2), (1, 3, 2), (5, 7), {"enable_gqa": True}),
    ],
)
def test_stands_in_for_sdpa(backend, query, key, value, mask, options):
    shapes = [(*query, 5, 8), (*key, 7, 8), (*value, 7, 4), *([mask] if mask else [])]
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    got, expected = attention(*tensors, **options, backend=backend), sdpa(*tensors, **options)
    assert_close(got, expected)
    grad = torch.randn_like(got)
    assert_close(torch.autograd.grad(got, tensors, grad), torch.autograd.grad(expected, tensors, grad))


def test_the_leading_axis_of_three_is_the_batch():
    x, maps = torch.randn(2, 5, 8), torch.rand(2, 5, 5)
    assert_close(attention_weights(x, x, compose=Compose(maps, "replace", on="weights")), maps)


@pytest.mark.parametrize("empty", range(5))
def test_empty_tensors(empty):
    batch, heads, rows, keys, width = (0 if axis == empty else 2 for axis in range(5))
    query = torch.ones(batch, heads, rows, width, requires_grad=True)
    key, value = torch.ones(batch, heads, keys, width), torch.ones(batch, heads, keys, 3)
    plain, *others = counterfactuals(query, key, value, kinds=[None, *COUNTERFACTUALS], backend="cpu")
    assert_close(plain, torch.full((batch, heads, rows, 3), float(keys > 0)))
    assert all(other.shape == plain.shape for other in others)
    assert not torch.autograd.grad(plain.sum(), query)[0].any()


X = torch.zeros(2, 4, 3, 8)
MAP = torch.zeros(2, 3, 3)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": X.numpy()}, TypeError, "query must be a tensor"),
        ({"value": None}, TypeError, "value must be a tensor"),
        ({"key": X.long()}, TypeError, "key must be float16"),
        ({"key": X.half()}, TypeError, "one dtype"),
        ({"key": X.to_sparse()}, TypeError, "dense"),
        ({"key": X.to("meta")}, ValueError, "key is on meta"),
        ({"query": X[0, 0, 0]}, ValueError, "length axis"),
        ({"key": X[..., :7]}, ValueError, "one width; got 8 and 7"),
        ({"value": X[:, :, :2]}, ValueError, "one length; got 3 and 2"),
        ({"key": X[:, :2], "value": X[:, :2]}, ValueError, "enable_gqa=True"),
        ({"key": X[:, :3], "value": X[:, :3], "enable_gqa": True}, ValueError, "must divide"),
        ({"key": X[:, :0], "value": X[:, :0], "enable_gqa": True}, ValueError, "must divide"),
        ({"key": torch.zeros(3, 4, 3, 8)}, ValueError, "do not broadcast"),
        ({"attn_mask": torch.ones(3, 3, dtype=torch.long)}, TypeError, "attn_mask must be bool"),
        ({"attn_mask": torch.ones(2, 3)}, ValueError, r"attn_mask is \[2, 3\]"),
        ({"attn_mask": torch.ones(1, 2, 4, 3, 3)}, ValueError, "does not broadcast"),
        ({"bias": torch.ones(4, 3, 3)}, ValueError, "bias must be 4-D"),
        ({"bias": torch.ones(1, 4, 3, 4)}, ValueError, "does not broadcast"),
        ({"bias": torch.ones(1, 4, 3, 3).bool()}, TypeError, "bias must be float16"),
        ({"dropout_p": 1.5}, ValueError, "between 0 and 1"),
        ({"dropout_p": float("nan")}, ValueError, "between 0 and 1"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"scale": torch.ones((), requires_grad=True)}, TypeError, "scale takes no gradient"),
        ({"is_causal": "bottom_right"}, TypeError, "is_causal must be"),
        ({"causal_align": "none"}, ValueError, "top_left, bottom_right"),
        ({"backend": "gpu"}, ValueError, "unknown backend 'gpu'"),
        ({"counterfactual": "plain"}, ValueError, "unknown counterfactual"),
        ({"counterfactual": ["uniform"]}, TypeError, "a name or"),
        ({"counterfactual": Counterfactual("uniform", [4])}, ValueError, "out of range"),
        ({"counterfactual": Counterfactual("uniform", [-5])}, ValueError, "out of range"),
        ({"counterfactual": Counterfactual("uniform", slice(2, 9))}, ValueError, "out of range"),
        ({"counterfactual": Counterfactual("uniform", slice(2, 2))}, ValueError, "selects none"),
        ({"counterfactual": Counterfactual("random_permute", seed=torch.arange(3))}, ValueError, "batch of 2"),
        ({"compose": MAP}, TypeError, "attnkern.Compose"),
        ({"compose": Compose(torch.zeros(4, 3, 3))}, ValueError, r"read as \[B, T, S\]"),
        ({"compose": Compose(MAP.to("meta"))}, ValueError, "map is on meta"),
        ({"compose": Compose(MAP, heads=[1], on="weights"), "counterfactual": "uniform"}, ValueError, r"heads \[1\]"),
    ],
)
def test_bad_calls(change, error, message):
    with pytest.raises(error, match=message):
        attention(**{"query": X, "key": X, "value": X, **change})


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Compose(MAP, "times"), ValueError, "add, multiply, average, replace"),
        (lambda: Compose(MAP, on="logits"), ValueError, "scores, weights"),
        (lambda: Compose(MAP[0]), ValueError, r"not \[3, 3\]"),
        (lambda: Compose(MAP.long()), TypeError, "floating-point"),
        (lambda: Compose(MAP, heads=[]), ValueError, "empty"),
        (lambda: Compose(MAP, heads=1), TypeError, "sequence of head indices"),
        (lambda: Compose(MAP, heads=[True, False]), TypeError, "integer head indices"),
        (lambda: Compose(MAP, heads=torch.tensor([True])), TypeError, "integer head indices"),
        (lambda: Counterfactual("shuffle"), ValueError, "unknown counterfactual 'shuffle'"),
        (lambda: Counterfactual("uniform", seed=2**63), ValueError, "64 signed bits"),
        (lambda: Counterfactual("uniform", seed=torch.ones(2)), TypeError, "int64"),
        (lambda: counterfactuals(X, X, X, kinds="uniform"), TypeError, "must be a list"),
        (lambda: counterfactuals(X, X, X, kinds=[]), ValueError, "empty"),
    ],
)
def test_bad_interventions(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_named_backend_says_why_it_cannot_serve():
    with pytest.raises(RuntimeError, match=r"cpu backend cannot serve this call: .*float64"):
        attention(*[X.double()] * 3, backend="cpu")


def test_auto_warns_once_when_it_falls_back(monkeypatch):
    monkeypatch.setattr(select, "_warned", set())
    with pytest.warns(UserWarning, match="reference.*float64") as caught:
        attention(*[X.double()] * 3)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        attention(*[X.double()] * 3)
        attention(X, X, X)


def test_using_the_kernels_loads_no_heavy_library():
    script = "import sys, torch, attnkern; attnkern.attention(*torch.ones(3, 1, 1)); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"transformers", "triton", "inseq", "matplotlib"} & set(loaded)


@pytest.mark.parametrize(("rows", "keys"), [(5, 5), (3, 7)])
@pytest.mark.parametrize("name", ["causal_upper_left", "causal_lower_right"])
def test_a_causal_bias_means_what_it_does_in_sdpa(name, rows, keys):
    from torch.nn.attention import bias

    query, key, value = torch.randn(1, 2, rows, 8), *torch.randn(2, 1, 2, keys, 8)
    mask = getattr(bias, name)(rows, keys)
    expected = sdpa(query, key, value, mask)
    for backend in ("cpu", "reference", "cpu"):
        assert_close(attention(query, key, value, mask, backend=backend), expected)
        assert_close(attention_weights(query, key, mask, backend=backend) @ value, expected)
    for options, words in [
        ({"attn_mask": getattr(bias, name)(rows, keys + 1)}, "for lengths"),
        ({"attn_mask": mask, "is_causal": True}, "leave is_causal out"),
        ({"bias": mask}, "holds no numbers"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            attention(query, key, value, **options)


@pytest.mark.parametrize("threshold", [0, 1.0, math.nan])
def test_a_threshold_must_be_negative(threshold):
    with pytest.raises(ValueError, match="mask_threshold must be negative"):
        attention(*torch.ones(3, 1, 1, 1, 1), mask_threshold=threshold)
