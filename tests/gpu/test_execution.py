"""Repeats for races, CUDA graphs, streams, threads, a second card and torch.compile."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnkern
from attnkern import Compose, Counterfactual
from tests.cases import COUNTERFACTUALS, MODES, Case, evaluate, tensors_of
from tests.gpu.card import BFLOAT16, DEVICE, captured, needs_card, never_rehearsed, randn, size, sized, synchronize

pytestmark = needs_card


def decoding_inputs():
    """Query, key, value, mask and map."""
    mask = torch.arange(40, device=DEVICE) < torch.tensor([40, 23], device=DEVICE).view(2, 1, 1, 1)
    return [randn(2, 2, 1, 64), randn(2, 2, 40, 64), randn(2, 2, 40, 64), mask, randn(2, 1, 40)]


def step(backend, query, key, value, mask, map_, **options):
    """Both head selections and a seed: all that a careless launcher would copy to the card."""
    compose, counterfactual = Compose(map_, "multiply", [0]), Counterfactual("random_permute", [1], seed=3)
    return attnkern.attention(
        query, key, value, mask, compose=compose, counterfactual=counterfactual, backend=backend, **options
    )


@pytest.mark.parametrize("mode", MODES)
def test_repeats_give_the_same_bits(mode, backend):
    """A race shows as a rare difference. These are the kernels of `test_bfloat16_in_every_mode`, on a full card."""
    case = sized(Case(mode, batch=64, rows=150, keys=275, width=64, mask="padding", dtype=BFLOAT16))
    tensors = tensors_of(case, DEVICE)
    leaves = [x.requires_grad_() for x in tensors.values() if x.is_floating_point() and backend == "triton"]

    def run():
        output = evaluate(case, tensors, backend)
        return [output, *(torch.autograd.grad(output, leaves, output.detach()) if leaves else ())]

    first = run()
    for _ in range(size(100, 1)):
        assert all(map(torch.equal, run(), first))


def test_all_counterfactuals_at_once_equal_each_alone(backend):
    query, key, value, mask, _ = decoding_inputs()
    kinds = [None, *COUNTERFACTUALS]
    together = attnkern.counterfactuals(query, key, value, mask, kinds=kinds, backend=backend)
    for kind, output in zip(kinds, together, strict=True):
        alone = attnkern.attention(query, key, value, mask, counterfactual=kind, backend=backend)
        torch.testing.assert_close(output, alone, rtol=0, atol=torch.finfo(BFLOAT16).eps * value.abs().max().item())


@never_rehearsed
def test_a_cuda_graph_follows_its_inputs(backend):
    inputs = decoding_inputs()
    replay = captured(lambda: step(backend, *inputs))
    for _ in range(2):
        for x in inputs:
            x.copy_(torch.randn_like(x) if x.is_floating_point() else torch.rand(x.shape, device=DEVICE) < 0.7)
        assert torch.equal(replay(), step(backend, *inputs))


@never_rehearsed
def test_a_cuda_graph_draws_dropout_anew(backend):
    inputs = decoding_inputs()
    replay = captured(lambda: step(backend, *inputs, dropout_p=0.5))
    first, second = replay(), replay()
    assert first.isfinite().all()
    assert not torch.equal(first, second)


@never_rehearsed
def test_a_cuda_graph_of_the_backward_pass(backend):
    query, *others = decoding_inputs()

    def gradient():
        leaf = query.detach().requires_grad_()
        return torch.autograd.grad(step(backend, leaf, *others), leaf, query)[0]

    replay = captured(gradient)
    query.normal_()
    assert torch.equal(replay(), gradient())


@never_rehearsed
def test_it_runs_on_the_current_stream(backend):
    query, *others = decoding_inputs()
    expected, late = step(backend, query, *others), torch.zeros_like(query)
    synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(backend, late, *others)  # fills this stream's memory pool, since cudaMalloc may wait
        torch.cuda._sleep(10**9)  # cycles; a kernel on any other stream would read `late` before the copy
        got = step(backend, late.copy_(query), *others)
    synchronize()
    assert torch.equal(got, expected)


@never_rehearsed
def test_a_call_never_waits_for_the_card(backend):
    inputs = decoding_inputs()
    expected = step(backend, *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = step(backend, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(got, expected)


def test_a_new_thread(backend):
    inputs = decoding_inputs()
    expected = step(backend, *inputs)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(step, backend, *inputs).result(), expected)


@never_rehearsed
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_a_card_that_is_not_the_current_one(backend):
    inputs = decoding_inputs()
    got = step(backend, *(x.to("cuda:1") for x in inputs))
    torch.testing.assert_close(got.to(DEVICE), step(backend, *inputs))


def test_torch_compile_takes_the_whole_graph(backend):
    inputs = decoding_inputs()
    compiled = torch.compile(step, fullgraph=True, backend=size("inductor", "aot_eager"))
    assert torch.equal(compiled(backend, *inputs), step(backend, *inputs))
