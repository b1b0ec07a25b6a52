"""The modules with windows, caps, sinks, group maps, partial counterfactuals and statistics, against plain formulas."""

import pytest
import torch
from torch.testing import assert_close

import attnkern
from attnkern.nn import LuongAttention, MultiheadAttention

B, T, S, E, H = 2, 5, 7, 16, 4
PADDING = torch.arange(S) >= torch.tensor([7, 5])[:, None]
QUERIES = torch.tensor([[False, True, False, True, True]])
KEYS = torch.tensor([[False, True, True, False, True, False, False]])
GROUPS = torch.tensor([[0, 1, 1, 2, 0, 2, 1]])


def edited(scores, sinks):
    """The softmax under `options`, and the weights after its counterfactual."""
    offset = torch.arange(S) - torch.arange(T)[:, None]
    allowed = (offset >= -2) & (offset <= 1) & ~PADDING[:, None, None]
    scores = 1.5 * torch.tanh(scores / 1.5) + KEYS * torch.tensor(3.0).log()
    sink = sinks[:, None, None].expand(*scores.shape[:3], 1)
    p = torch.cat([scores.masked_fill(~allowed, -torch.inf), sink], -1).softmax(-1)[..., :-1]
    flagged = allowed & KEYS
    level = (p * flagged).sum(-1, keepdim=True) / flagged.sum(-1, keepdim=True).clamp(min=1)
    return p, torch.where(flagged & QUERIES.T, level, p)


def options(sinks):
    return {"window": (2, 1), "softcap": 1.5, "sinks": sinks, "compose": attnkern.emphasize(KEYS, 3.0)}


UNIFORM = attnkern.Counterfactual("uniform", queries=QUERIES, keys=KEYS)


def assert_same_with_gradients(found, expected, leaves):
    assert_close(found, expected)
    losses = [sum(x.sin().sum() for x in results) for results in (found, expected)]
    assert_close(*(torch.autograd.grad(loss, leaves) for loss in losses), atol=2e-5, rtol=1e-4)


def assert_describes(stats, p):
    assert_close(stats.entropy, torch.special.entr(p).sum(-1))
    assert_close(stats.mass, p @ torch.nn.functional.one_hot(GROUPS[0]).float())
    assert_close(stats.received, p.sum(-2))


@pytest.mark.parametrize("batch_first", [False, True])
def test_multihead(batch_first):
    module = MultiheadAttention(E, H, bias=False, batch_first=batch_first)
    query, memory, sinks = (torch.randn(*shape, requires_grad=True) for shape in ((B, T, E), (B, S, E), (H,)))
    q, k, v = (
        (x @ weight.T).unflatten(-1, (H, -1)).transpose(1, 2)
        for x, weight in zip((query, memory, memory), module.in_proj_weight.chunk(3), strict=True)
    )
    p, weights = edited(q @ k.mT / 2, sinks)
    output = module.out_proj((weights @ v).transpose(1, 2).flatten(2))

    x, y, output = (z if batch_first else z.transpose(0, 1) for z in (query, memory, output))
    found = module(x, y, y, PADDING, average_attn_weights=False, counterfactual=UNIFORM, **options(sinks))
    assert_same_with_gradients(found, (output, weights), (query, memory, sinks, *module.parameters()))
    names = ["entropy", "mass", "received"]
    assert_describes(module.attention_stats(x, y, PADDING, stats=names, groups=GROUPS, **options(sinks)), p)


def test_luong():
    module = LuongAttention(6, E)
    query, memory, sinks = (torch.randn(*shape, requires_grad=True) for shape in ((B, T, 6), (B, S, E), (1,)))
    p, weights = edited((query @ module.weight @ memory.mT)[:, None], sinks)

    found = module(query, memory, PADDING, True, counterfactual=UNIFORM, **options(sinks))
    assert_same_with_gradients(found, (weights[:, 0] @ memory, weights[:, 0]), (query, memory, sinks, module.weight))
    contexts = module.counterfactuals(query, memory, PADDING, kinds=[None, UNIFORM], **options(sinks))
    assert_close(contexts, (p[:, 0] @ memory, weights[:, 0] @ memory))
    names = ["entropy", "mass", "received"]
    assert_describes(module.attention_stats(query, memory, PADDING, stats=names, groups=GROUPS, **options(sinks)), p)


def test_multihead_statistics_follow_its_masks_and_widths():
    module = MultiheadAttention(E, H, kdim=6, vdim=10, add_bias_kv=True, batch_first=True)
    query, key, value, mask = torch.randn(B, T, E), torch.randn(B, S, 6), torch.randn(B, S, 10), torch.randn(T, S)
    _, weights = module(query, key, value, PADDING, attn_mask=mask, average_attn_weights=False)
    assert_close(module.attention_stats(query, key, PADDING, mask, stats=["received"]).received, weights.sum(-2))


def test_a_window_with_appended_keys_is_refused():
    x = torch.randn(T, B, E)
    with pytest.raises(ValueError, match="a window would forbid the keys that add_bias_kv and add_zero_attn append"):
        MultiheadAttention(E, H, add_zero_attn=True)(x, x, x, window=(1, 1))
