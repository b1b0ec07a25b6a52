"""By default a position bias forbids no key, however low it falls, and a mask forbids its keys at any length."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close

from attnkern import attention, attention_weights

KEYS = 24_000  # so the steepest head passes through -10,000 exactly
DEPTHS = [-1e4, -5e4, -1e9, "min", -math.inf]


def alibi(dtype=torch.float32):
    return (torch.tensor([0.5, 2**-0.25, 2**-8])[:, None, None] * torch.arange(1.0 - KEYS, 1))[None].to(dtype)


def kept():
    """Padding on both sides, and thousands of holes."""
    return (torch.rand(1, 1, 1, KEYS) < 0.7) & (torch.arange(KEYS) >= 50) & (torch.arange(KEYS) < KEYS - 9)


def as_mask(allowed, depth, dtype=torch.float32):
    depth = torch.finfo(dtype).min if depth == "min" else depth
    return torch.zeros(allowed.shape).masked_fill(~allowed, depth).to(dtype)


def allowed_under(backend="cpu", rows=1, keys=KEYS, **terms):
    """The keys that `uniform` gives weight to, in a first call and a repeated one."""
    query, key = torch.zeros(1, 3, rows, 4), torch.zeros(1, 3, keys, 4)
    first, second = (
        attention_weights(query, key, counterfactual="uniform", backend=backend, **terms) > 0 for _ in range(2)
    )
    assert torch.equal(first, second)
    return first


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("argument", ["attn_mask", "bias"])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_alibi_forbids_no_key(backend, argument, dtype):
    assert allowed_under(backend, **{argument: alibi(dtype)}).all()


@pytest.mark.parametrize("argument", ["attn_mask", "bias"])
@pytest.mark.parametrize("causal_in_term", [False, True])
def test_the_first_queries_under_alibi_have_sdpas_value(argument, causal_in_term):
    query, key, causal = torch.randn(1, 3, 4, 8), torch.randn(1, 3, KEYS, 8), torch.ones(4, KEYS).tril().bool()
    dense = alibi().masked_fill(~causal, torch.finfo(torch.float32).min)
    found = attention(query, key, key, **{argument: dense if causal_in_term else alibi()}, is_causal=not causal_in_term)
    exact = sdpa(query.double(), key.double(), key.double(), dense.double())
    assert_close(found, exact.float(), rtol=0, atol=3e-3)  # float32 keeps a score near 2e4 to 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("depth", DEPTHS)
def test_a_mask_forbids_its_keys_alone_beside_alibi_and_added_to_it(depth, dtype):
    allowed = kept()
    mask = as_mask(allowed, depth, dtype)
    for terms in ({"attn_mask": mask}, {"attn_mask": mask, "bias": alibi()}, {"attn_mask": mask + alibi(dtype)}):
        assert (allowed_under(**terms) == allowed).all()
    if depth not in DEPTHS[:2]:
        assert (allowed_under(bias=mask + alibi(dtype)) == allowed).all()


@pytest.mark.parametrize("depth", DEPTHS)
def test_up_to_8192_keys_a_bias_masks_as_a_mask_does(depth):
    allowed = kept()[..., :8192]
    assert (allowed_under(keys=8192, bias=as_mask(allowed, depth) + alibi()[..., -8192:]) == allowed).all()


def test_two_masks_that_overlap_and_a_row_with_no_key():
    first, second = kept().repeat(1, 1, 200, 1), torch.rand(200, KEYS) < 0.9
    mask = as_mask(first, -1e4) + as_mask(second, -1e4)
    assert (allowed_under(rows=200, attn_mask=mask + alibi()[:, :1]) == first & second).all()
    mask[:, :, 7] = -1e4
    assert not allowed_under(rows=200, attn_mask=mask)[:, :, 7].any()


def test_a_repeat_reads_each_mask_anew():
    allowed = kept()
    for mask in (as_mask(allowed, "min"), as_mask(allowed, -1e4), as_mask(allowed, -1e4) + alibi()[:, :1]):
        assert (allowed_under(attn_mask=mask[0, 0]) == allowed).all()


def test_a_long_mask_keeps_its_gradient():
    query, key, allowed = torch.randn(1, 3, 2, 8), torch.randn(1, 3, KEYS, 8), kept()
    term = (alibi() + as_mask(allowed, -1e4)).requires_grad_()
    found = attention(query, key, key, term)
    expected = attention(query, key, key, allowed, bias=term, mask_threshold=-math.inf)
    assert_close(*(torch.autograd.grad(x.sum(), term) for x in (found, expected)))


@pytest.mark.parametrize("how", ["compile", "export", "vmap"])
def test_traced_code_has_the_same_meaning(how):
    class Mean(torch.nn.Module):
        def forward(self, value, mask):
            return attention(value[:, :, :1], value, value, mask, counterfactual="uniform")

    allowed, value = kept(), torch.randn(1, 3, KEYS, 4)
    short = value[:, :, :99].contiguous(), as_mask(allowed[..., :99], -1e4).repeat(1, 3, 1, 1)
    if how == "export":
        keys = torch.export.Dim("keys", min=2)
        run = torch.export.export(Mean(), short, dynamic_shapes=({2: keys}, {3: keys})).module()
    elif how == "compile":
        run = torch.compile(Mean(), fullgraph=True, dynamic=True, backend="aot_eager")
    else:
        run = lambda *inputs: torch.vmap(Mean())(*(x[None] for x in inputs))[0]  # noqa: E731
    for x, mask in (short, (value, alibi() + as_mask(allowed, -1e4))):
        assert_close(run(x, mask), x[:, :, allowed.flatten()[: x.shape[2]]].mean(2, keepdim=True))
