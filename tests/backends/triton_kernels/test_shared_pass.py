"""Several kinds from one pass over the scores."""

import pytest
import torch

import attnkern
from attnkern import Compose, Counterfactual
from attnkern.backends.accuracy import largest, violation
from tests.cases import COUNTERFACTUALS


def assert_like_reference(device, kinds, compose=None, keys=70, backward=False, **options):
    query, key, value, grad = (torch.randn(1, 3, length, 8, device=device) for length in (3, keys, keys, 3))
    map_ = torch.rand(1, 3, keys, device=device)

    def run(backend, dtype):
        torch.manual_seed(1)
        q, k, v, e = (x.detach().to(dtype).requires_grad_(backward) for x in (query, key, value, map_))
        composed = compose and Compose(e, **compose)
        outputs = attnkern.counterfactuals(q, k, v, kinds=kinds, compose=composed, backend=backend, **options)
        grads = [grad.to(dtype).roll(i, -1) for i in range(len(kinds))]
        return *outputs, *(torch.autograd.grad(outputs, (q, k, v, e), grads) if backward else ())

    results = run("triton", torch.float32), run("reference", torch.float32), run("reference", torch.float64)
    for index, (got, ref, ref64) in enumerate(zip(*results, strict=True)):
        assert violation(got, ref, ref64, gradient=index >= len(kinds), terms=largest(value)) is None, index


def test_all_counterfactuals_take_one_launch_and_a_table(device, launches):
    mask = torch.rand(70, device=device) < 0.8
    assert_like_reference(device, COUNTERFACTUALS, attn_mask=mask, dropout_p=0.2)
    assert launches == ["derangement_kernel", "forward_kernel"]


def test_each_kind_keeps_its_own_heads(device, launches):
    kinds = [Counterfactual(kind, heads=[i % 3]) for i, kind in enumerate(COUNTERFACTUALS)]
    assert_like_reference(device, kinds, compose={"op": "multiply", "heads": [0, 1]})
    assert launches.count("forward_kernel") == 2  # the second is for the other heads


@pytest.mark.parametrize("op", ["add", "multiply", "average", "replace"])
def test_a_map_on_the_weights_of_the_other_heads(op, device):
    kinds = [Counterfactual(kind, heads=[0]) for kind in COUNTERFACTUALS]
    assert_like_reference(device, kinds, compose={"op": op, "heads": [2], "on": "weights"}, keys=40)


@pytest.mark.parametrize(("op", "on"), [("multiply", "weights"), ("add", "weights"), ("multiply", "scores")])
def test_backward_reads_the_statistics_of_a_shared_pass(op, on, device):
    kinds = [None, *(Counterfactual(kind, heads=[0]) for kind in COUNTERFACTUALS)]
    assert_like_reference(device, kinds, compose={"op": op, "heads": [2], "on": on}, keys=6, backward=True)


def test_two_derangements_and_more_outputs_than_a_launch_holds(device):
    permutes = [Counterfactual("random_permute", seed=seed) for seed in (1, 2)]
    assert_like_reference(device, [permutes[0], *["only_max", None] * 7, permutes[1]], keys=9)


def test_a_derangement_for_each_row_does_not_slow_the_other_kinds(device, launches):
    assert_like_reference(device, ["random_permute", "uniform", None], keys=5, is_causal=True)
    assert launches == ["forward_kernel", "derangement_kernel", "forward_kernel"]
