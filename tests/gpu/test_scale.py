"""Offsets beyond 32 bits, and grids beyond 65,535."""

import pytest
import torch

import attnkern
from attnkern import Compose, Counterfactual
from tests.gpu.card import BFLOAT16, DEVICE, REHEARSAL, needs_card, randn, size

pytestmark = needs_card


def output_and_gradients(backend, inputs, grad, **options):
    """`inputs` are query, key, value and map. The cuda backend's gradients are triton's, so they are left out."""
    inputs = [x.detach().requires_grad_(backend == "triton") for x in inputs]
    output = attnkern.attention(*inputs[:3], compose=Compose(inputs[3], "multiply"), backend=backend, **options)
    return [output.detach(), *(torch.autograd.grad(output, inputs, grad) if backend == "triton" else ())]


def assert_equal_to_the_last_place(got, expected):
    """Another layout may get another kernel, whose sums round differently."""
    for x, y in zip(got, expected, strict=True):
        torch.testing.assert_close(x, y, rtol=0, atol=torch.finfo(y.dtype).eps * y.abs().max().item())


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_stride_of_2_to_the_24_equals_a_contiguous_copy(axis, backend):
    count, stride = size(144, 16), size(2**24, 2**12)  # the last offset is above 2**31
    if not REHEARSAL and torch.cuda.mem_get_info()[0] < 3 * count * stride:
        pytest.skip("needs 7 GiB of free memory")
    shape, strides = [1, 1, 1], [0, 0, 0]
    shape[axis], strides[axis] = count, stride
    keys = count if axis == 2 else 2
    storage = torch.empty(count * stride, dtype=BFLOAT16, device=DEVICE)
    query = storage.as_strided((*shape, 64), (*strides, 1))
    key, value = (
        storage.as_strided((*shape[:2], keys, 64), (*strides[:2], strides[2] or 64, 1), at) for at in (256, 512)
    )
    map_ = storage.as_strided((*shape, keys), (*strides, 1), 768)
    views = [x.copy_(randn(*x.shape)) for x in (query, key, value, map_)]

    grad = randn(*query.shape)
    got = output_and_gradients(backend, views, grad)
    expected = output_and_gradients(backend, [x.contiguous() for x in views], grad)
    assert_equal_to_the_last_place(got, expected)

    del storage, query, key, value, map_, views
    torch.cuda.empty_cache()  # other workers share the card


@pytest.mark.parametrize("kind", [None, "random_permute"])
def test_batch_times_heads_above_65535_equals_two_halves(kind, backend):
    batch, heads = size(8193, 3), size(8, 2)
    inputs = [randn(batch, heads, 2, 16), randn(batch, heads, 5, 16), randn(batch, heads, 5, 16), randn(batch, 2, 5)]
    grad, seeds = randn(batch, heads, 2, 16), torch.arange(batch, device=DEVICE)

    def run(part):
        counterfactual = kind and Counterfactual(kind, seed=seeds[part])
        return output_and_gradients(backend, [x[part] for x in inputs], grad[part], counterfactual=counterfactual)

    halves = run(slice(batch // 2)), run(slice(batch // 2, None))
    assert_equal_to_the_last_place(run(slice(None)), [torch.cat(parts) for parts in zip(*halves, strict=True)])
