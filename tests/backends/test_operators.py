"""The fused backends inside the rest of PyTorch."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import attnkern
from attnkern import Compose, Counterfactual, attention
from attnkern._core.call import KINDS, OPS, Call
from attnkern.backends import _operators
from attnkern.backends import plan as _plan


def inputs(rows=5, keys=6):
    """Query, key, value, a bias shared by the batch, and a map shared by the heads."""
    shapes = (2, 2, rows, 8), (2, 2, keys, 8), (2, 2, keys, 8), (1, 2, 1, keys), (2, rows, keys)
    return tuple(torch.randn(shape, requires_grad=True) for shape in shapes)


def layer(backend, **options):
    def run(query, key, value, bias, maps):
        changes = {"compose": Compose(maps, "multiply"), "counterfactual": Counterfactual("random_permute", [1], 4)}
        return attention(query, key, value, bias=bias, backend=backend, **changes, **options)

    return run


def with_gradients(run, tensors):
    output = run(*tensors)
    return output, torch.autograd.grad(output.sin().sum(), tensors)


def test_opcheck(fused):
    query, key, value, bias, maps = inputs()
    query = query.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
    seeds = torch.tensor([[1, 2], [3, 4]])
    kinds = [KINDS.index("zero_out_max"), KINDS.index("random_permute")]
    call = Call(
        query, key, value, None, bias, maps.detach()[:, None].requires_grad_(), seeds, seeds[0].clone(), *[None] * 4,
        0.3, 0.0, -9000.0, 0.2, 0, -1, -1, OPS.index("multiply"), False, [1, 0], kinds, [1, 1, 0, 1],
    )  # fmt: skip
    call = call if fused == "cpu" else call.only(0)  # Triton's interpreter is slow
    torch.library.opcheck(_operators.attention, (*call, fused))
    one = [x.detach() if isinstance(x, torch.Tensor) else x for x in call.only(0)]
    output, stats = _operators.attention(*one, fused)
    needs = [True, True, False, False, True, True]
    torch.library.opcheck(_operators.attention_backward, (torch.randn_like(output), output, stats, needs, *one, fused))


@pytest.mark.parametrize(
    ("backend", "dynamic"), [("reference", True), ("cpu", False), ("cpu", True), ("triton", True)], indirect=["backend"]
)
def test_compiles_to_one_graph(backend, dynamic):
    torch.compiler.reset()
    run = layer(backend, is_causal=backend != "triton", causal_align="bottom_right")
    compiled = torch.compile(run, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    tensors = inputs()
    assert_close(with_gradients(compiled, tensors), with_gradients(run, tensors))
    if dynamic:
        tensors = inputs(7, 11)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_close(with_gradients(compiled, tensors), with_gradients(run, tensors))


def test_inductor_keeps_strides_and_dropout_right():
    def run(x, value):
        x = x.transpose(1, 2)
        return attnkern.counterfactuals(x, x, value, dropout_p=0.5, kinds=[None, "uniform"])

    x, value = torch.randn(2, 6, 3, 8), torch.eye(6).expand(2, 3, 6, 6).clone().requires_grad_()
    plain, uniform = torch.compile(run, fullgraph=True)(x, value)
    assert uniform.unique().tolist() == pytest.approx([0, 2 / 6])
    assert_close(plain, attnkern.attention_weights(x.transpose(1, 2), x.transpose(1, 2)) * uniform * 6)
    assert_close(torch.autograd.grad(uniform.sum(), value)[0][..., 0], uniform.sum(2))


def test_autocast_unites_mixed_dtypes():
    query, key, value, _, _ = inputs()
    with torch.autocast("cpu", torch.bfloat16):
        for backend in ("cpu", "reference"):
            output = attention(query, key, value.bfloat16(), backend=backend)
            assert output.dtype == torch.bfloat16
            assert torch.autograd.grad(output.sum(), query)[0].dtype == torch.float32
            with torch.autocast("cpu", enabled=False):
                assert_close(output, attention(query.bfloat16(), key.bfloat16(), value.bfloat16(), backend=backend))


@pytest.mark.parametrize("wanted", [(0, 1, 2, 4), (1, 3)], ids=["per sentence", "summed over the batch"])
@pytest.mark.parametrize(
    ("fused", "way"),
    [("cpu", "vmap"), ("cpu", "is_grads_batched"), ("cpu", "vjp"), ("triton", "vmap")],
    indirect=["fused"],
)
def test_vmap_over_the_backward_pass(fused, way, wanted):
    tensors = [x.detach().requires_grad_(place in wanted) for place, x in enumerate(inputs())]
    leaves, grads = [tensors[place] for place in wanted], torch.randn(3, 2, 2, 5, 8)

    def run(*leaves, backend=fused):
        torch.manual_seed(2)
        given = dict(zip(wanted, leaves, strict=True))
        return layer(backend, dropout_p=0.3)(*(given.get(place, x) for place, x in enumerate(tensors)))

    if way == "vjp":
        got = torch.vmap(torch.func.vjp(run, *leaves)[1])(grads)
    elif way == "vmap":
        output = run(*leaves)
        got = torch.vmap(lambda grad: torch.autograd.grad(output, leaves, grad, retain_graph=True))(grads)
    else:
        got = torch.autograd.grad(run(*leaves), leaves, grads, is_grads_batched=True)
    expected = zip(*(torch.autograd.grad(run(*leaves, backend="reference"), leaves, g) for g in grads), strict=True)
    assert_close(got, tuple(map(torch.stack, expected)))


def test_batched_and_partial_gradients_of_several_outputs():
    query, key, value, _, _ = inputs()
    grads = torch.randn(2, 3, 2, 2, 5, 8)

    def gradients(backend):
        outputs = attnkern.counterfactuals(query, key, value, kinds=[None, "zero_out_max"], backend=backend)
        batched = torch.autograd.grad(outputs, key, tuple(grads), is_grads_batched=True, retain_graph=True)
        mapped = torch.vmap(lambda *g: torch.autograd.grad(outputs, key, g, retain_graph=True))(*grads)
        return batched, mapped, torch.autograd.grad(outputs[1], key, grads[0, 0])

    assert_close(gradients("cpu"), gradients("reference"))


def test_per_example_gradients(fused):
    _, *shared = inputs()
    queries = torch.randn(2, 3, 2, 5, 8)

    def gradients(backend):
        loss = torch.func.grad_and_value(lambda *tensors: layer(backend)(*tensors).sin().sum(), argnums=(0, 1, 3, 4))
        return torch.vmap(loss, in_dims=(1, None, None, None, None))(queries, *shared)

    assert_close(gradients(fused), gradients("reference"))


def test_vmap_over_a_bias_that_the_batch_shares_does_not_spread_it(monkeypatch):
    query, key, value, _, maps = (x.detach() for x in inputs())
    biases, seen, forward = torch.randn(3, 1, 2, 5, 6), [], _plan.Plan.forward

    def watched(plan, call, keep_stats):
        seen.append(call.bias.shape)
        return forward(plan, call, keep_stats)

    monkeypatch.setattr(_plan.Plan, "forward", watched)

    def run(backend, biases):
        loss = torch.func.grad_and_value(lambda key, bias: layer(backend)(query, key, value, bias, maps).sin().sum())
        return torch.vmap(loss, in_dims=(None, 0))(key, biases)

    assert_close(run("cpu", biases), run("reference", biases))
    assert set(seen) == {(1, 2, 5, 6)}
    assert run("cpu", biases[:0])[0].shape == (0, *key.shape)


def test_a_compiled_function_transform():
    query, *others = (x.detach() for x in inputs())
    gradient = torch.func.grad(lambda query: layer("cpu")(query, *others).sin().sum())
    for run, x in ((gradient, query), (torch.vmap(gradient), torch.stack([query, -query]))):
        assert_close(torch.compile(run, backend="aot_eager", fullgraph=True)(x), run(x))


def test_a_second_derivative_raises(fused):
    query, key, value, _, _ = inputs()

    def loss(query):
        return attention(query, key, value, backend=fused).square().sum()

    (grad,) = torch.autograd.grad(loss(query), query, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.func.grad(lambda query: torch.func.grad(loss)(query).sum())(query)


def test_a_tangent_is_never_dropped(fused):
    x = torch.randn(1, 1, 3, 8)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        attention(forward_ad.make_dual(x, x), x, x, backend=fused)


def test_deterministic_mode(fused):
    tensors = inputs()
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (with_gradients(layer(fused), tensors) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(first, second, rtol=0, atol=0)


def test_a_lazily_negated_view_is_read_with_its_sign(fused):
    x = torch.randn(1, 2, 3, 8, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    assert_close(attention(x, x, x, backend=fused), attention(*[x.resolve_neg()] * 3, backend="reference"))


def test_an_output_may_be_changed_in_place_and_follows_the_querys_layout(fused):
    x = torch.randn(2, 5, 3, 8, requires_grad=True).transpose(1, 2)
    assert attention(x, x, x, backend=fused).mul_(2).transpose(1, 2).is_contiguous()
    assert attention(x.contiguous(), x, x, backend=fused).is_contiguous()
