"""A plan's own autograd function skips the dispatcher, so it has to notice whatever needs one."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from attnkern import attention
from attnkern.backends import _operators


@pytest.fixture(params=[5, 1], ids=["five queries", "one query"])
def x(request):
    """Query, key and value of a call that has been made before."""
    leaves = [torch.randn(2, 3, length, 8, requires_grad=True) for length in (request.param, 5, 5)]
    for _ in range(2):
        output = attention(*leaves, backend="cpu")
        torch.autograd.grad(output, leaves, torch.ones_like(output))
    return leaves


def both(x, differentiate):
    return [differentiate(attention(*x, backend=name)) for name in ("cpu", "reference")]


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(operator)
        return operator(*args, **kwargs or {})


def test_plain_training_takes_no_operator(x, monkeypatch):
    for name in ("attention", "differentiate"):
        monkeypatch.setattr(_operators, name, None)
    assert_close(*both(x, lambda output: torch.autograd.grad(output.sin().sum(), x)))


def test_a_dispatch_mode_sees_a_backward_pass_that_began_without_it(x):
    seen = Seen()

    def differentiate(output):
        with seen:
            return torch.autograd.grad(output.sin().sum(), x)

    assert_close(*both(x, differentiate))
    assert _operators.attention_backward in seen.operators


def test_compiled_autograd_traces_a_backward_pass_that_began_without_it(x):
    torch.compiler.reset()
    graphs = []
    expected = torch.autograd.grad(attention(*x, backend="reference").sum(), x)
    loss = attention(*x, backend="cpu").sum()
    compiler = torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    with torch._dynamo.compiled_autograd._enable(compiler):
        loss.backward()
    assert_close([leaf.grad for leaf in x], expected)
    assert "attention_backward" in graphs[0].print_readable(print_output=False)


@pytest.mark.parametrize(
    "lazy",
    [torch._efficientzerotensor, lambda shape: torch.ones(shape, dtype=torch.complex64).mul(1j).conj().imag],
    ids=["zero", "negated"],
)
def test_a_gradient_that_is_not_what_its_memory_holds(x, lazy):
    got, expected = both(x, lambda output: torch.autograd.grad(output, x, lazy(output.shape)))
    assert_close(got, expected)


def test_saved_tensors_may_come_back_in_another_layout(x):
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().numpy().copy("F"), torch.from_numpy):
        got = torch.autograd.grad(attention(*x, backend="cpu").sin().sum(), x)
    assert_close(got, torch.autograd.grad(attention(*x, backend="reference").sin().sum(), x))


def test_batched_gradients(x):
    grads = torch.randn(3, *x[0].shape)

    def differentiate(output):
        mapped = torch.vmap(lambda grad: torch.autograd.grad(output, x, grad, retain_graph=True))(grads)
        return mapped, torch.autograd.grad(output, x, grads, is_grads_batched=True)

    assert_close(*both(x, differentiate))


def test_a_second_derivative_raises(x):
    grad, *_ = torch.autograd.grad(attention(*x, backend="cpu"), x, torch.ones_like(x[0]), create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()


def test_an_input_that_was_changed_in_place_raises(x):
    output = attention(*x, backend="cpu")
    x[1].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        output.sum().backward()


def test_a_tensor_that_has_outlived_a_function_transform(x):
    kept = []
    torch.func.grad(lambda key: kept.append(key * 2) or key.sum())(x[1].detach())
    assert_close(*both([x[0], kept[0], x[2]], lambda output: torch.autograd.grad(output.sum(), x[0])))
