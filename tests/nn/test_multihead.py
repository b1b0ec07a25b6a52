import copy
import inspect
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import attnkern
from attnkern import Compose, Counterfactual
from attnkern.nn import MultiheadAttention

B, T, S, E, H = 3, 5, 7, 16, 4
PADDING = torch.arange(S) >= torch.tensor([7, 2, 4])[:, None]


def pair(**settings):
    theirs, ours = nn.MultiheadAttention(E, H, **settings), MultiheadAttention(E, H, **settings)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.3)
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def inputs(module, batched=True):
    def draw(length, width):
        shape = (length,) if not batched else (B, length) if module.batch_first else (length, B)
        return torch.randn(*shape, width, requires_grad=True)

    return draw(T, E), draw(S, module.kdim), draw(S, module.vdim)


def assert_same(theirs, ours, tensors, **keywords):
    """Outputs, weights and all gradients."""
    results = []
    for module in (theirs, ours):
        output, weights = module(*tensors, **keywords)
        loss = output.sin().sum() + (0 if weights is None else weights.square().sum())
        masks = [x for x in keywords.values() if isinstance(x, torch.Tensor) and x.requires_grad]
        results.append((output, weights, torch.autograd.grad(loss, [*tensors, *masks, *module.parameters()])))
    assert_close(results[1], results[0], atol=2e-5, rtol=1e-4)


def test_signatures_are_torchs():
    for name, extra in (("__init__", []), ("forward", ["compose", "counterfactual", "window", "softcap", "sinks"])):
        theirs, ours = (
            [(p.name, p.default) for p in inspect.signature(getattr(kind, name)).parameters.values()]
            for kind in (nn.MultiheadAttention, MultiheadAttention)
        )
        assert ours == theirs + [(x, None) for x in extra]


@pytest.mark.parametrize("layout", ["batch_first", "length_first", "unbatched"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"bias": False},
        {"kdim": 6, "vdim": 10},
        {"add_bias_kv": True},
        {"add_zero_attn": True},
        {"add_bias_kv": True, "add_zero_attn": True, "kdim": 6, "bias": False},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Support for mismatched")
def test_every_constructor_option_and_mask_matches_torch(settings, layout):
    theirs, ours = pair(batch_first=layout == "batch_first", **settings)
    batched = layout != "unbatched"
    padding, stack = (PADDING, B * H) if batched else (PADDING[2], H)
    paddings = [None, padding, torch.randn(padding.shape).masked_fill(padding, -torch.inf).requires_grad_()]
    pairs = [None, torch.ones(T, S).triu(1).bool(), torch.randn(stack, T, S, requires_grad=True)]
    for index, (key_padding_mask, attn_mask) in enumerate(itertools.product(paddings, pairs)):
        weights = {"need_weights": index % 4 != 0, "average_attn_weights": index % 2 == 0}
        assert_same(
            theirs, ours, inputs(ours, batched), key_padding_mask=key_padding_mask, attn_mask=attn_mask, **weights
        )


@pytest.mark.parametrize("bias", [False, True])
def test_shared_inputs(bias):
    theirs, ours = pair(bias=bias)
    x, memory, _ = inputs(ours)
    assert_same(theirs, ours, (x, x, x))
    assert_same(theirs, ours, (x, memory, memory), key_padding_mask=PADDING.T.contiguous().T)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("padding", [None, torch.zeros(B, S).masked_fill(PADDING, -torch.inf)])
@pytest.mark.parametrize("settings", [{}, {"add_zero_attn": True}], ids=str)
def test_the_causal_hint_is_taken_where_torch_takes_it(need_weights, padding, settings):
    theirs, ours = pair(**settings)
    sloped = torch.randn(T, S) + torch.full((T, S), -torch.inf).triu(1)
    keywords = {"key_padding_mask": padding, "need_weights": need_weights, "is_causal": True}
    assert_same(theirs, ours, inputs(ours), attn_mask=sloped, **keywords)


@pytest.mark.parametrize("settings", [{}, {"add_bias_kv": True}, {"add_zero_attn": True}], ids=str)
def test_is_causal_needs_no_mask(settings):
    theirs, ours = pair(**settings)
    tensors = inputs(ours)
    assert_close(ours(*tensors, PADDING, is_causal=True), theirs(*tensors, PADDING, True, torch.ones(T, S).triu(1) > 0))


def test_state_dict_and_initialisation_are_torchs():
    states = []
    for kind in (nn.MultiheadAttention, MultiheadAttention):
        torch.manual_seed(1)
        states.append(kind(E, H, add_bias_kv=True, kdim=6, dtype=torch.float64).state_dict())
    assert_close(states[1], states[0], atol=0, rtol=0)


@pytest.mark.parametrize("counterfactual", [None, "uniform", "zero_out_max", "random_permute"])
def test_a_fully_masked_sentence_attends_to_nothing(counterfactual):
    _, ours = pair(batch_first=True)
    padding, tensors = PADDING.clone(), inputs(ours)
    padding[1] = True
    output, weights = ours(*tensors, padding, counterfactual=counterfactual)
    assert_close(output[1], ours.out_proj.bias.expand(T, E))
    assert not weights[1].any()
    assert all(x.isfinite().all() for x in torch.autograd.grad(output.sum(), tensors, materialize_grads=True))


@pytest.mark.parametrize("batch_first", [False, True])
def test_compose_and_counterfactual(batch_first):
    theirs, ours = pair(batch_first=batch_first)
    tensors, map_ = inputs(ours), torch.randn(B, T, S)
    assert_close(ours(*tensors, compose=Compose(map_)), theirs(*tensors, attn_mask=map_.repeat_interleave(H, 0)))

    keywords = {"key_padding_mask": PADDING, "average_attn_weights": False}
    output, weights = ours(*tensors, **keywords, counterfactual=Counterfactual("uniform", heads=[0]))
    expected = theirs(*tensors, **keywords)[1].detach()
    expected[:, 0] = (~PADDING / (~PADDING).sum(1, keepdim=True))[:, None]
    assert_close(weights, expected)
    assert_close(output, ours(*tensors, compose=Compose(expected, "replace", on="weights"))[0])


def test_dropout_follows_the_seed_and_the_mode():
    theirs, ours = pair(dropout=0.5)
    tensors = inputs(ours)
    outputs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outputs.append(ours(*tensors)[0])
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])
    assert_close(ours.eval()(*tensors), theirs.eval()(*tensors))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors():
    theirs, ours = (module.eval() for module in pair(batch_first=True))
    x = torch.nested.nested_tensor([torch.randn(2, E), torch.randn(5, E)])
    with torch.no_grad():
        assert_close(ours(x, x, x)[0].unbind(), theirs(x, x, x, need_weights=False)[0].unbind())


def test_autocast_and_deepcopy():
    theirs, ours = pair(add_bias_kv=True)
    tensors = inputs(ours)
    with torch.autocast("cpu", torch.bfloat16):
        output, _ = copy.deepcopy(ours)(*tensors, PADDING, compose=Compose(torch.zeros(B, T, S + 1)))
        rounded = theirs(*tensors, PADDING)[0]
    exact = theirs(*tensors, PADDING)[0]
    assert output.dtype == torch.bfloat16
    assert (output - exact).abs().max() <= 2 * (rounded - exact).abs().max()
    assert torch.autograd.grad(output.sum(), tensors[0])[0].dtype == torch.float32


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": torch.ones(T, E)}, ValueError, "all be 3-D"),
        ({"key": torch.ones(S, B, 8)}, ValueError, "16, 16 and 16 wide"),
        ({"value": torch.ones(T, B, E)}, ValueError, "as many values as keys"),
        ({"query": torch.ones(T, 1, E)}, ValueError, "batch_first=False"),
        ({"key_padding_mask": PADDING.T}, ValueError, r"must be \[3, 7\]"),
        ({"key_padding_mask": PADDING.long()}, TypeError, "True forbids"),
        ({"attn_mask": torch.ones(B, T, S)}, ValueError, r"\[5, 7\] or \[12, 5, 7\]"),
        ({"counterfactual": "flat"}, ValueError, "unknown counterfactual"),
    ],
)
def test_bad_input(change, error, message):
    module = attnkern.nn.MultiheadAttention(E, H)
    with pytest.raises(error, match=message):
        module(**{**dict(zip(("query", "key", "value"), inputs(module), strict=True)), **change})
