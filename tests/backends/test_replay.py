"""A repeated one-query call skips its checks, so it must never be mistaken for another."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from attnkern import Compose, Counterfactual, attention, counterfactuals, functional
from attnkern.backends import _replay
from tests.cases import MODES, evaluate, random_case, tensors_of


@pytest.fixture(autouse=True)
def _no_plans(monkeypatch):
    monkeypatch.setattr(_replay, "plans", {})


def inputs():
    return {"query": torch.randn(2, 4, 1, 8), "key": torch.randn(2, 4, 6, 8), "value": torch.randn(2, 4, 6, 8)}


@pytest.mark.parametrize("mode", range(len(MODES)), ids=map(str, MODES))
def test_a_replay_on_new_tensors_equals_the_usual_route(mode, monkeypatch):
    for draw in range(4):
        case = random_case(mode + 3 * draw * len(MODES), rows=1, dropout_p=0.0)
        case = replace(case, seed=3 * case.seed)  # which makes the counterfactual's seed an int
        first, second = tensors_of(case), tensors_of(replace(case, seed=case.seed + 6))
        expected = evaluate(case, second, "cpu")
        _replay.plans.clear()
        evaluate(case, first, "cpu")
        with monkeypatch.context() as patched:
            patched.setattr(functional, "run", None)
            assert torch.equal(evaluate(case, second, "cpu"), expected)


def test_calls_that_differ_in_one_thing_are_kept_apart():
    x, term = inputs(), torch.rand(2, 1, 1, 6)
    changes = [
        {},
        *({"scale": scale} for scale in (0.0, 1, 2.0)),
        *({"is_causal": True, "causal_align": align} for align in ("top_left", "bottom_right")),
        *({"attn_mask": mask} for mask in (term, term > 0.5, term.half(), term[:1])),
        {"bias": term},
        {"key": x["key"].mT.contiguous().mT},
        {"key": x["key"][:, :, :5], "value": x["value"][:, :, :5]},
        {"value": torch.randn(2, 4, 6, 16)[..., 1::2]},
        {"value": torch.randn(2, 4, 6, 8, dtype=torch.complex64).conj().imag},
        *({"counterfactual": kind} for kind in ("uniform", "only_max")),
        *({"counterfactual": Counterfactual("uniform", heads)} for heads in ([0], [1], slice(2), slice(2, None))),
        *({"counterfactual": Counterfactual("random_permute", seed=seed)} for seed in (0, 1, torch.tensor([2, 3]))),
        *({"compose": Compose(term, op, on=on)} for op in ("add", "multiply") for on in ("scores", "weights")),
        {"compose": Compose(term, heads=[3])},
    ]
    for change in changes * 2:
        assert_close(attention(**x | change), attention(**x | change, backend="reference"))
    for kinds in [[None, "uniform"], ["uniform", None], [None]] * 2:
        assert_close(counterfactuals(**x, kinds=kinds), counterfactuals(**x, kinds=kinds, backend="reference"))


def test_what_surrounds_a_call_still_counts():
    x, scale = inputs(), torch.tensor(1.0)
    plain = attention(**x)
    assert len(_replay.plans) == 1
    with torch.autocast("cpu", torch.bfloat16):
        assert attention(**x).dtype == torch.bfloat16
    assert not torch.equal(attention(**x, dropout_p=0.5), attention(**x, dropout_p=0.5))
    assert not torch.equal(attention(**x, scale=scale), attention(**x, scale=scale.mul_(2)))
    assert_close(torch.vmap(lambda query: attention(**x | {"query": query}))(x["query"][None])[0], plain)
    with pytest.raises(TypeError, match="Compose"):
        attention(**x, compose=torch.ones(2, 1, 6))
    x["key"].requires_grad_()
    assert attention(**x).requires_grad
