"""`intervene` under activation checkpointing: the gradients are those of a run without it, or the rerun raises."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attnkern

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")  # nested reentrant checkpoints
either_kind = pytest.mark.parametrize("reentrant", [False, True])


@pytest.fixture
def layer():
    torch.manual_seed(0)
    yield attnkern.patch(nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True))
    torch.compiler.reset()


def uniform(layer):
    return attnkern.intervene(layer, "uniform", "encoder")


def checkpointed(function, reentrant):
    return function if reentrant is None else lambda x: checkpoint(function, x, use_reentrant=reentrant)


def source():
    return torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(1)).requires_grad_()


def gradient(function, forward_in=None, backward_in=None):
    x = source()
    with forward_in or contextlib.nullcontext():
        output = function(x)
    with backward_in or contextlib.nullcontext():
        output.sin().sum().backward()
    return x.grad


def on_a_new_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def test_the_counterfactual_changes_the_gradient(layer):
    assert not torch.allclose(gradient(layer), gradient(layer, uniform(layer)), atol=1e-3)


@either_kind
@pytest.mark.parametrize("inner", [False, True])
def test_a_block_around_nested_checkpoints(layer, reentrant, inner):
    once = checkpointed(layer, inner)
    found = gradient(checkpointed(lambda x: once(once(x)), reentrant), uniform(layer))
    assert_close(found, gradient(lambda x: layer(layer(x)), uniform(layer)))


@either_kind
@pytest.mark.parametrize("inner", [None, False, True])
@pytest.mark.parametrize("calls", ["inside", "inside, after", "before, inside", "inside, inside"])
@pytest.mark.parametrize("around", [None, "only_max"])
def test_a_block_inside_a_checkpointed_function(layer, reentrant, inner, calls, around):
    def run(outer, inner):
        def function(x):
            for call in calls.split(", "):
                with uniform(layer) if call == "inside" else contextlib.nullcontext():
                    x = checkpointed(layer, inner)(x)
            return x

        return gradient(checkpointed(function, outer), around and attnkern.intervene(layer, around, "encoder"))

    assert_close(run(reentrant, inner), run(None, None))


@either_kind
def test_a_closed_block_does_not_reach_another_threads_training(layer, reentrant):
    expected, function = gradient(layer), checkpointed(layer, reentrant)
    on_a_new_thread(lambda: gradient(lambda x: function(function(x)), uniform(layer)))
    assert_close(on_a_new_thread(gradient, function), expected)


@either_kind
def test_inference_on_another_thread_does_not_disturb_a_replay(layer, reentrant):
    def function(x):
        with uniform(layer):
            output = checkpointed(layer, reentrant)(x)
        on_a_new_thread(torch.no_grad()(layer), x)
        on_a_new_thread(torch.inference_mode()(layer), x)
        return output

    assert_close(gradient(function), gradient(layer, uniform(layer)))


@either_kind
def test_a_worker_threads_forward_pass_is_replayed(layer, reentrant):
    def function(x):
        return on_a_new_thread(checkpointed(layer, reentrant), x)

    plain, changed = gradient(layer), gradient(layer, uniform(layer))
    with uniform(layer):
        assert_close(gradient(function), changed)
    assert_close(gradient(function, uniform(layer)), changed)
    assert_close(gradient(function), plain)


@pytest.mark.parametrize(
    ("reentrant", "backend"),
    [
        (True, "eager"),
        (True, "aot_eager"),
        (False, "aot_eager"),
        pytest.param(False, "inductor", marks=pytest.mark.slow),
    ],
)
def test_a_compiled_layer_in_a_checkpoint_needs_its_block_open(layer, reentrant, backend):
    function = checkpointed(torch.compile(layer, fullgraph=True, backend=backend), reentrant)
    plain, changed = gradient(layer), gradient(layer, uniform(layer))
    with uniform(layer):
        assert_close(gradient(function), changed)
    assert_close(gradient(function), plain)
    for where in ("forward_in", "backward_in"):
        with pytest.raises(RuntimeError, match="reran compiled attention"):
            gradient(function, **{where: uniform(layer)})


def test_a_checkpoint_in_a_compiled_function_keeps_its_block(layer):
    function = torch.compile(checkpointed(layer, False), fullgraph=True, backend="aot_eager")
    assert_close(gradient(function, uniform(layer)), gradient(layer, uniform(layer)))
    assert_close(gradient(function), gradient(layer))


@either_kind
def test_an_unpatched_layer_is_replayed_after_its_block(layer, reentrant):
    torch.manual_seed(0)
    unpatched = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    assert_close(gradient(checkpointed(unpatched, reentrant), uniform(unpatched)), gradient(layer, uniform(layer)))
    assert_close(gradient(checkpointed(unpatched, reentrant), None, uniform(unpatched)), gradient(layer))
