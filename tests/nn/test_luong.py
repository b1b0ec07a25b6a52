import pytest
import torch
from torch.testing import assert_close

from attnkern import Compose, Counterfactual
from attnkern.nn import LuongAttention

PADDING = torch.arange(6) >= torch.tensor([6, 2, 4])[:, None]


@pytest.mark.parametrize(
    ("query_dim", "memory_dim", "score"), [(500, 500, "general"), (24, 1024, "general"), (1024, 1024, "dot")]
)
@pytest.mark.parametrize("steps", [(), (4,)])
def test_matches_the_formula(query_dim, memory_dim, score, steps):
    module = LuongAttention(query_dim, memory_dim, score)
    query = (torch.randn(3, *steps, query_dim) * 0.1).requires_grad_()
    memory = torch.randn(3, 6, memory_dim, requires_grad=True)

    s, h = query.double().view(3, -1, query_dim), memory.double()
    w = module.weight.double() if score == "general" else torch.eye(query_dim).double()
    weights = (s @ (h @ w.T).mT).masked_fill(PADDING[:, None], -torch.inf).softmax(-1)
    expected = (weights @ h).view(3, *steps, memory_dim).float(), weights.view(3, *steps, 6).float()
    found = module(query, memory, PADDING, need_weights=True)
    assert_close(found, expected)

    leaves, upstream = (query, memory, *module.parameters()), torch.randn_like(found[0]) / memory_dim**0.5
    assert_close(*(torch.autograd.grad(x[0], leaves, upstream) for x in (found, expected)), atol=2e-5, rtol=1e-5)


def test_the_worked_example_from_one_call():
    module = LuongAttention(2, score="dot")
    memory = torch.tensor([[[1.0, 8], [2, 16], [5, 32], [99, 99]]])
    memory[..., 0].log_()
    kinds = [None, "uniform", "zero_out_max", "zero_out", "last_state", "only_max", "keep_max_uniform"]
    contexts = module.counterfactuals(torch.tensor([[1.0, 0]]), memory, torch.arange(4)[None] == 3, kinds=kinds)
    assert_close(torch.cat(contexts)[:, 1], torch.tensor([25, 56 / 3, 40 / 3, 0, 32, 32, 24.5]))


def test_counterfactuals_equal_separate_calls():
    module, query, memory = LuongAttention(8, 12), torch.randn(3, 4, 8), torch.randn(3, 6, 12)
    kinds = [Counterfactual("random_permute", seed=torch.tensor([1, 2, 3])), None, "zero_out_max"]
    compose = Compose(torch.rand(3, 4, 6), "multiply")
    contexts = module.counterfactuals(query, memory, PADDING, kinds=kinds, compose=compose)
    for kind, context in zip(kinds, contexts, strict=True):
        alone, weights = module(query, memory, PADDING, True, compose=compose, counterfactual=kind)
        assert_close(context, alone)
        assert_close(context, weights @ memory)
    assert not torch.allclose(contexts[1], module(query, memory, PADDING)[0])


def test_state_dict():
    assert {name: x.shape for name, x in LuongAttention(3, 5).state_dict().items()} == {"weight": (3, 5)}
    assert not LuongAttention(3, score="dot").state_dict()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LuongAttention(4, score="concat"), "choose from general, dot"),
        (lambda: LuongAttention(4, 8, "dot"), "needs one width"),
        (lambda: LuongAttention(0), "positive"),
        (lambda: LuongAttention(4, 8)(torch.ones(3, 4), torch.ones(3, 6, 4)), r"\[B, S, 8\]"),
        (lambda: LuongAttention(4)(torch.ones(1, 4), torch.ones(3, 6, 4)), r"got \[1, 4\] and \[3, 6, 4\]"),
        (lambda: LuongAttention(4)(torch.ones(3, 4), torch.ones(3, 6, 4), PADDING.T), r"must be \[3, 6\]"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("steps", [(), (3,)])
def test_returned_weights_have_their_gradient(steps):
    attention, memory = LuongAttention(8), torch.randn(2, 5, 8)
    context, weights = attention(torch.randn(2, *steps, 8), memory, need_weights=True)
    by_hand = torch.einsum("b...s,bsd->b...d", weights, memory)
    found, expected = (
        torch.autograd.grad(x.sin().sum(), (weights, attention.weight), retain_graph=True) for x in (context, by_hand)
    )
    assert_close(found, expected)
