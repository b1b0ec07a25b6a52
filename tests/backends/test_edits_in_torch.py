"""Groups, flags, sinks and statistics under PyTorch's compiler and transforms, and in bounded memory."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnkern
from attnkern import Compose, Counterfactual, GroupMap, attention_stats
from attnkern._core.stats import NAMES
from attnkern.backends import _reading, reference


def inputs(rows=5, keys=6):
    """Query, key, value, table and sinks, then labels of the queries and of the keys."""
    shapes = (2, 4, rows, 8), (2, 2, keys, 8), (2, 2, keys, 8), (3, 3), (4,)
    labels = [torch.arange(2 * length).view(2, length) % 3 for length in (rows, keys)]
    return *(torch.randn(shape, requires_grad=True) for shape in shapes), *labels


def layer(backend, kind="zero_out_max", **options):
    def run(query, key, value, table, sinks, queries, keys):
        found = attention_stats(
            query, key, stats=NAMES, value=value, groups=keys, at=queries - 1, enable_gqa=True, window=(3, 1),
            top_k=2, query_groups=queries, num_query_groups=3, key_weights=sinks[None, :, None].exp() * keys[:, None],
            softcap=4.0, sinks=sinks, compose=Compose(GroupMap(table, queries, keys), "multiply"), backend=backend,
            counterfactual=kind and Counterfactual(kind, [1, 2], 0, queries > 0, keys > 0), **options,
        )  # fmt: skip
        return tuple(found)

    return run


def loss(results):
    return sum(x.sin().sum() for x in results if x.is_floating_point())


def with_gradients(run, tensors):
    results = run(*tensors)
    return results, torch.autograd.grad(loss(results), tensors[:5])


@pytest.mark.parametrize(("dynamic", "options"), [(False, {"kind": None}), (True, {"num_groups": 3})])
def test_compiles_to_one_graph_that_still_checks_labels(dynamic, options):
    torch.compiler.reset()
    compiled = torch.compile(layer("cpu", **options), fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for tensors in (inputs(), inputs(7, 11))[: 1 + dynamic]:
        assert_close(with_gradients(compiled, tensors), with_gradients(layer("reference", **options), tensors))
    with pytest.raises(ValueError, match="holds 3"):
        compiled(*tensors[:5], tensors[5] + 1, tensors[6])


def test_the_well_known_edits_can_be_made_in_compiled_code():
    def run(x, flags):
        edits = attnkern.knockout(flags, flags), attnkern.emphasize(flags, 2.0)
        return [attnkern.attention(x, x, x, compose=edit) for edit in edits]

    arguments = torch.randn(1, 2, 4, 8), torch.tensor([[True, False, False, True]])
    assert_close(torch.compile(run, fullgraph=True, backend="aot_eager")(*arguments), run(*arguments))


def test_opcheck(monkeypatch):
    calls, read = [], _reading._read
    monkeypatch.setattr(_reading, "_read", lambda *args: calls.append(args) or read(*args))
    layer("cpu", None)(*inputs())
    leaves = [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in calls[0]]
    torch.library.opcheck(read, tuple(leaves))


@pytest.mark.parametrize("kind", [None, "keep_max_uniform", "frozen"])
def test_vmap_of_gradients_with_labels_of_their_own(kind):
    draws = [(*inputs()[:5], torch.randint(3, (2, 5)), torch.randint(3, (2, 6))) for _ in range(3)]
    stacked = [torch.stack(parts).detach() for parts in zip(*draws, strict=True)]
    gradient = torch.func.grad(lambda *x: loss(layer("cpu", kind, num_groups=3)(*x)), argnums=(0, 1, 2, 3, 4))
    expected = [with_gradients(layer("reference", kind, num_groups=3), draw)[1] for draw in draws]
    assert_close(torch.vmap(gradient)(*stacked), [torch.stack(parts) for parts in zip(*expected, strict=True)])


def test_batched_gradients_of_a_statistic():
    tensors, grads = inputs(), torch.randn(3, 2, 4, 5)
    leaves = tensors[0], tensors[3]
    found = [layer(backend)(*tensors)[1] for backend in ("cpu", "reference")]
    assert_close(*(torch.autograd.grad(x, leaves, grads, is_grads_batched=True) for x in found))


def test_autocast_leaves_the_statistics_in_float32():
    tensors = inputs()
    with torch.autocast("cpu", torch.bfloat16):
        results, gradients = with_gradients(layer("cpu"), tensors)
    assert_close(results, layer("cpu")(*(x.bfloat16() for x in tensors[:3]), *tensors[3:]), rtol=0, atol=0)
    assert [x.dtype for x in (results[1], results[7], gradients[0])] == [torch.float32, torch.bfloat16, torch.float32]


def test_the_reference_has_the_right_derivatives():
    tensors = inputs(3, 4)

    def run(*leaves):
        lse, entropy, _, top_weight, mass, weight_at, _, output, _, _, pooled = layer("reference")(
            *leaves, *tensors[5:]
        )
        return lse, entropy, top_weight, mass, weight_at, output, pooled

    assert torch.autograd.gradcheck(run, [x.double() for x in tensors[:5]], fast_mode=True)


def test_no_tensor_has_an_entry_for_each_query_and_key(monkeypatch):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            sizes.extend(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))
            return result

    tensors = inputs(300, 310)
    monkeypatch.setattr(reference, "forbid", None)
    with Watch():
        with_gradients(layer("cpu", "random_permute", dropout_p=0.1), tensors)
    assert max(sizes) < 300 * 310 / 2
