"""Inputs that random calls do not reach."""

import pytest
import torch

import attnkern
from attnkern._core import hashing
from attnkern.backends import _buffers, reference, select
from attnkern.backends._triton import card, derangement
from attnkern.backends.accuracy import violation
from tests.cases import NEED_TOP, Case, check, evaluate, tensors_of


def with_gradients(backend, kind, *tensors, **options):
    leaves = [x.detach().requires_grad_() for x in tensors]
    output = attnkern.attention(*leaves, scale=1.0, counterfactual=kind, backend=backend, **options)
    grad = torch.linspace(-1, 2, output.numel(), dtype=torch.float32, device=output.device).view_as(output)
    return output, *torch.autograd.grad(output, leaves, grad.to(output.dtype))


def assert_like_reference(kind, query, key, value):
    got, ref = (with_gradients(backend, kind, query, key, value) for backend in ("triton", "reference"))
    ref64 = with_gradients("reference", kind, query.double(), key.double(), value.double())
    for index, results in enumerate(zip(got, ref, ref64, strict=True)):
        assert violation(*results, gradient=index > 0, terms=1.0) is None, index


@pytest.mark.parametrize("kind", NEED_TOP)
def test_a_top_key_that_leads_by_200_and_is_deposed_in_each_tile(kind, device):
    key = torch.zeros(1, 3, 70, 2, device=device)
    key[..., 1] = torch.randn(70)
    key[0, 0, 69, 0] = 200
    key[0, 1, 0, 0] = 200
    key[0, 2, [3, 40, 66], 0] = torch.tensor([200.0, 400.0, 600.0], device=device)
    assert_like_reference(kind, torch.ones(1, 3, 1, 2, device=device), key, torch.randn(1, 3, 70, 4, device=device))


@pytest.mark.parametrize("kind", NEED_TOP)
def test_backward_agrees_with_forward_on_ties_across_tiles(kind, device):
    key = -torch.rand(1, 1, 70, 2, device=device)
    key[0, 0, [5, 6, 40, 69]] = 1.0
    assert_like_reference(kind, torch.ones(1, 1, 2, 2, device=device), key, torch.randn(1, 1, 70, 4, device=device))


def test_dropout_drops_the_same_weights_as_the_reference(device):
    query, value = torch.zeros(2, 2, 33, 4, device=device), torch.eye(33, device=device).expand(2, 2, 33, 33)
    kept = []
    for backend in ("triton", "reference"):
        torch.manual_seed(3)
        kept.append(attnkern.attention(query, query, value, dropout_p=0.4, backend=backend) != 0)
    assert torch.equal(*kept)
    assert 0.55 < kept[0].float().mean() < 0.65


def test_the_derangement_is_that_of_the_hash(device):
    seeds = torch.tensor([1, -(2**63), 2**40 + 7], device=device)
    mask = torch.rand(3, 1, 1, 130, device=device) < 0.8
    query, key = torch.ones(3, 1, 1, 1, device=device), torch.arange(130.0, device=device).expand(3, 1, 130)[..., None]
    options = {"attn_mask": mask, "scale": 0.01, "backend": "triton"}
    plain = attnkern.attention_weights(query, key, **options)
    moved = attnkern.attention_weights(
        query, key, counterfactual=attnkern.Counterfactual("random_permute", seed=seeds), **options
    )
    torch.testing.assert_close(moved, plain.gather(-1, hashing.derangement(seeds, mask)), rtol=1e-6, atol=0)


def test_a_derangement_for_each_row_is_served_in_bands(device, monkeypatch, launches):
    monkeypatch.setattr(derangement, "_BAND_ENTRIES", 3 * 7)
    check(Case("random_permute", 1, 1, rows=7, keys=7, causal="top_left", bias="TS"), "triton", device)
    assert launches.count("forward_kernel") == 3


@pytest.mark.parametrize("mode", ["zero_out_max", "multiply-weights", "random_permute"])
def test_no_buffer_is_as_large_as_the_scores_and_the_reference_is_not_called(mode, device, monkeypatch):
    sizes, empty = [], _buffers.empty
    monkeypatch.setattr(_buffers, "empty", lambda *args: sizes.append((x := empty(*args)).numel()) or x)
    case = Case(mode, batch=1, heads=2, rows=4, keys=20, width=1, mask="per_head")
    tensors = {name: x.requires_grad_(x.is_floating_point()) for name, x in tensors_of(case, device).items()}
    for step in ("attend", "score", "forbid", "softmax"):
        monkeypatch.delattr(reference, step)
    evaluate(case, tensors, "triton").sum().backward()
    assert 0 < max(sizes) <= 2 * 4 * 20 // 4


def test_offsets_beyond_32_bits(device):
    # On the CPU this only reserves the memory: three rows of it are touched.
    storage = torch.empty(2**31 + 16, dtype=torch.float16, device=device)
    far = storage.as_strided((1, 1, 3, 16), (0, 0, 2**30, 1)).copy_(torch.randn(3, 16))
    near = far.contiguous()
    for got, expected in zip(*(with_gradients("triton", None, x, x, x) for x in (far, near)), strict=True):
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("on", ["scores", "weights"])
def test_what_a_map_holds_at_forbidden_keys_and_other_heads_is_ignored(on, device):
    query, key, value = torch.randn(3, 1, 2, 5, 4, device=device)
    mask = torch.tensor([True, True, False, True, False], device=device)
    clean = torch.rand(1, 2, 5, 5, device=device)
    dirty = clean.masked_fill(~mask, torch.nan)
    dirty[:, 1] = torch.inf
    results = (
        with_gradients(
            "triton", None, query, key, value, attn_mask=mask, compose=attnkern.Compose(e, "multiply", [0], on)
        )
        for e in (dirty, clean)
    )
    assert all(map(torch.equal, *results))


def test_the_logarithm_of_forbidden_weights_leaves_gradients_finite(device):
    query, key = torch.randn(2, 1, 1, 5, 4, device=device)
    gradients = []
    for backend in ("triton", "reference"):
        weights = attnkern.attention_weights(query.requires_grad_(), key, is_causal=True, backend=backend)
        gradients += torch.autograd.grad(weights, query, weights.detach().log())
    torch.testing.assert_close(*gradients)


def test_a_nan_in_a_score_reaches_the_output(device):
    query, key, value = torch.randn(3, 1, 1, 4, 4, device=device)
    key[0, 0, 2, 0] = torch.nan
    kinds = [None, "zero_out_max", "keep_max_uniform", "random_permute"]
    assert all(x.isnan().all() for x in attnkern.counterfactuals(query, key, value, kinds=kinds, backend="triton"))


@pytest.mark.skipif(not card.INTERPRETED, reason="a card computes bfloat16")
def test_an_interpreter_without_the_tests_mends_is_refused_bfloat16(monkeypatch):
    monkeypatch.delattr("triton.runtime.interpreter.computes_bfloat16")
    monkeypatch.setattr(select, "refusal", select.refusal.__wrapped__)
    x = torch.randn(1, 1, 2, 4, dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="interpreter computes bfloat16 wrongly"):
        attnkern.attention(x, x, x, backend="triton")


def test_a_bfloat16_map_and_bias_beside_float32_queries(device):
    query, key, value = torch.randn(3, 1, 1, 5, 4, device=device)
    bias, map_ = torch.randn(2, 1, 1, 5, 5, device=device).bfloat16()
    bias[..., 1] = -1e4
    options = {"bias": bias, "compose": attnkern.Compose(map_, "multiply")}
    got, expected = (attnkern.attention(query, key, value, **options, backend=b) for b in ("triton", "reference"))
    torch.testing.assert_close(got, expected)
