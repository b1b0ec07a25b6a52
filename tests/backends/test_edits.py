"""What windows, caps, sinks, groups, flags and statistics mean, against values worked out apart from the reference."""

import math

import pytest
import torch
from torch.testing import assert_close

import attnkern
from attnkern import Compose, Counterfactual, GroupMap, attention, attention_stats, attention_weights
from attnkern._core.call import OPS
from tests.cases import STATS

ROW_STATS = ["lse", "entropy", "top_key", "top_weight"]


def example():
    """The weights are [8, 1, 2, 5] / 16."""
    return torch.ones(1, 1, 1, 1), column(8, 1, 2, 5).log(), column(0, 8, 16, 32)


def column(*values):
    return torch.tensor(values, dtype=torch.float32).view(1, 1, -1, 1)


def flags(*values):
    return torch.tensor([values], dtype=torch.bool)


def test_the_worked_example_on_some_keys(backend):
    expected = {"uniform": 28 / 3, "zero_out_max": 20 / 3, "zero_out": 0, "last_state": 16, "only_max": 16}
    expected["keep_max_uniform"] = 12.25
    keys = flags(0, 1, 1, 1)
    kinds = [None, *(Counterfactual(kind, keys=keys) for kind in (*expected, "random_permute"))]
    *outputs, permuted = (x.item() for x in attnkern.counterfactuals(*example(), kinds=kinds, backend=backend))
    assert outputs == pytest.approx([12.5, *expected.values()])
    assert round(permuted, 4) in (7.5, 8)


def test_outputs_may_have_other_flags(backend):
    kinds = [
        Counterfactual("zero_out", keys=flags(0, 0, 0, 1)),
        Counterfactual("zero_out", keys=flags(0, 1, 0, 0)),
        Counterfactual("zero_out", queries=flags(0)),
        Counterfactual("uniform", queries=flags(1)),
    ]
    outputs = attnkern.counterfactuals(*example(), kinds=kinds, backend=backend)
    assert [x.item() for x in outputs] == pytest.approx([2.5, 12, 12.5, 14])


@pytest.mark.parametrize(("kind", "expected"), [("uniform", [1 / 3] * 3), ("zero_out_max", [1 / 3, 2 / 3, 0])])
def test_flagged_keys_with_a_tiny_share_stay_exact(backend, kind, expected):
    query, key, _ = example()
    key[0, 0, 0] = math.log(8e30)
    changed = Counterfactual(kind, keys=flags(0, 1, 1, 1))
    weights = attention_weights(query, key, counterfactual=changed, backend=backend)
    assert (weights[0, 0, 0, 1:] * 1e30).tolist() == pytest.approx(expected, rel=2e-5)


def test_a_sink_takes_its_share_from_every_kind_and_is_never_the_top_key(backend):
    sinks = torch.tensor([48.0]).log()
    outputs = attnkern.counterfactuals(
        *example(), kinds=[None, "uniform", "zero_out_max"], sinks=sinks, backend=backend
    )
    assert [x.item() for x in outputs] == pytest.approx([12.5 / 4, 14 / 4, 25 / 4])
    added = Compose(torch.ones(1, 1, 4), "add", on="weights")
    assert attention(*example(), compose=added, sinks=sinks, backend=backend).item() == pytest.approx(56 + 12.5 / 4)


@pytest.mark.parametrize("sink", [0, 48])
def test_the_statistics_of_the_example(backend, sink):
    query, key, value = example()
    options = {"groups": torch.tensor([[2, 0, 2, 0]]), "at": torch.tensor([[3]]), "counterfactual": "uniform"}
    sinks = torch.tensor([float(sink)]).log() if sink else None
    found = attention_stats(query, key, stats=STATS, value=value, sinks=sinks, backend=backend, **options)
    p = [x / (16 + sink) for x in (8, 1, 2, 5)]
    expected = attnkern.AttentionStats(
        lse=[math.log(16 + sink)], entropy=[-sum(x * math.log(x) for x in p)], top_key=[0], top_weight=p[:1],
        mass=[p[1] + p[3], 0, p[0] + p[2]], weight_at=p[3:], received=p, output=[14 * sum(p)],
    )  # fmt: skip
    for name, x, wanted in zip(found._fields, found, expected, strict=True):
        assert x is wanted or x.flatten().tolist() == pytest.approx(wanted), name


@pytest.mark.parametrize("sink", [0, 48])
def test_top_keys_and_pooled_weights_of_the_example(backend, sink):
    """The second query may not see key 0, and key 1 counts six times."""
    _, key, _ = example()
    options = {"top_k": 5, "groups": labels(1, 0, 1, 0), "query_groups": labels(2, 0, 2), "backend": backend}
    options |= {"stats": ["top_keys", "top_weights", "mass", "pooled"], "key_weights": torch.tensor([[[1.0, 6, 1, 1]]])}
    mask, sinks = torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1], [0, 0, 0, 1]]).bool(), torch.tensor([float(sink)]).log()
    found = attention_stats(torch.ones(1, 1, 3, 1), key, mask, sinks=sinks if sink else None, **options)
    totals = torch.tensor([[16.0], [8], [5]]) + sink
    mass = torch.tensor([[11, 10], [11, 2], [5, 0]]) / totals
    assert found.top_keys[0, 0].tolist() == [[0, 1, 3, 2, -1], [1, 3, 2, -1, -1], [3, -1, -1, -1, -1]]
    assert_close(found.top_weights[0, 0], torch.tensor([[8, 6, 5, 2, 0], [6, 5, 2, 0, 0], [5, 0, 0, 0, 0]]) / totals)
    assert_close(found.mass[0, 0], mass)
    assert_close(found.pooled[0, 0], torch.stack([mass[1], torch.zeros(2), mass[0] + mass[2]]))


def test_the_order_of_top_keys(backend):
    def top_keys(scores, **options):
        query, key = torch.ones(1, 1, 1, 1), scores.view(1, 1, -1, 1)
        found = attention_stats(query, key, stats=["top_keys"], top_k=3, backend=backend, **options)
        return found.top_keys.flatten().tolist()

    assert top_keys(torch.zeros(700)) == [0, 1, 2]
    assert top_keys(torch.arange(700.0) * 200) == [699, 698, 697]  # although all weights but one round to 0
    assert top_keys((torch.arange(700) % 64 == 9).float()) == [9, 73, 137]
    assert top_keys(torch.zeros(4), key_weights=torch.tensor([[[0.0, 1, 0, 2]]])) == [3, 1, -1]
    assert top_keys(torch.tensor([0, torch.nan, 1])) == [-1, -1, -1]


@pytest.mark.parametrize("groups", [2, 40])
def test_a_nan_shows_in_its_own_row_and_group_of_queries(backend, groups):
    query, key = torch.randn(2, 1, 1, 9, 4)
    query[0, 0, 4] = torch.nan
    options = {"groups": torch.arange(9)[None] % 2, "num_groups": groups, "query_groups": torch.arange(9)[None] // 3}
    found = attention_stats(query, key, stats=["pooled", "top_weights"], top_k=2, backend=backend, **options)
    assert found.pooled[0, 0].isnan().tolist() == [[group == 1] * groups for group in range(3)]
    assert found.top_weights[0, 0].isnan().tolist() == [[row == 4] * 2 for row in range(9)]


@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("named", ["", "heads", "queries", "keys", "heads queries keys"])
def test_frozen_weights_are_constants_for_the_gradient(backend, named, sinks):
    leaves = query, key, value, sink = [torch.randn(shape, requires_grad=True) for shape in [(1, 2, 3, 4)] * 3 + [(2,)]]
    chosen = {"heads": [1], "queries": flags(0, 1, 1), "keys": flags(1, 0, 1)}
    chosen = {name: x for name, x in chosen.items() if name in named}
    found = attention(
        query,
        key,
        value,
        counterfactual=Counterfactual("frozen", **chosen),
        sinks=sink if sinks else None,
        backend=backend,
    )
    logits = torch.cat([query @ key.mT / 2, (sink - 1e4 * (not sinks)).view(1, 2, 1, 1).expand(1, 2, 3, 1)], -1)
    p, still = logits.softmax(-1)[..., :3], torch.ones(2, 3, 3, dtype=torch.bool)
    still[0] = "heads" not in named
    still[:, 0] &= "queries" not in named
    still[..., 1] &= "keys" not in named
    expected = torch.where(still, p.detach(), p) @ value
    assert_close(*([x, torch.autograd.grad(x.sin().sum(), leaves[: 3 + sinks])] for x in (found, expected)))


@pytest.mark.parametrize("sink", [None, 1.5])
def test_a_row_with_no_allowed_key(backend, sink):
    query, key, value = (x.requires_grad_() for x in example())
    options = {"groups": flags(0, 1, 0, 1), "at": torch.tensor([[1]]), "sinks": sink and torch.tensor([sink])}
    found = attention_stats(query, key, flags(0, 0, 0, 0), stats=STATS, value=value, backend=backend, **options)
    assert (found.lse.item(), found.top_key.item()) == (sink or -math.inf, -1)
    zeros = [found.entropy, found.top_weight, found.mass, found.weight_at, found.output]
    assert not any(x.any() for x in (*zeros, found.received))
    assert not any(x.any() for x in torch.autograd.grad(sum(x.sum() for x in (*zeros, found.lse)), (query, key, value)))


def test_a_nan_score_shows_in_every_statistic(backend):
    query, key, _ = example()
    key[0, 0, 2] = torch.nan
    found = attention_stats(query, key, stats=ROW_STATS, backend=backend)
    assert all(x.isnan().all() for x in (found.lse, found.entropy, found.top_weight))
    assert found.top_key.item() == -1


@pytest.mark.parametrize(
    ("window", "options", "expected"),
    [
        ((1, 1), {}, ["11000", "11100", "01110"]),
        ((1, 1), {"causal_align": "bottom_right"}, ["01110", "00111", "00011"]),
        ((1, 3), {"causal_align": "bottom_right", "is_causal": True}, ["01100", "00110", "00011"]),
        ((0, None), {}, ["11111", "01111", "00111"]),
        ([None, 2], {}, ["11100", "11110", "11111"]),
        ((2**40, 2**40), {}, ["11111"] * 3),
    ],
)
def test_the_keys_in_a_window(backend, window, options, expected):
    weights = attention_weights(torch.zeros(3, 1), torch.zeros(5, 1), window=window, **options, backend=backend)
    assert ["".join(str(int(x > 0)) for x in row) for row in weights.tolist()] == expected


@pytest.mark.parametrize("rows", [1, 9])
def test_keys_outside_the_window_are_not_read(fused, rows):
    query, key, value = torch.randn(1, 2, rows, 8), torch.randn(1, 2, 150, 8), torch.randn(1, 2, 150, 8)
    options = {"window": (6, 0), "causal_align": "bottom_right", "backend": fused}
    expected = attention(query, key, value, **options)
    key[:, :, : 144 - rows] = value[:, :, : 144 - rows] = torch.nan
    assert_close(attention(query, key, value, **options), expected)


def test_the_cap_comes_before_the_bias_and_spares_the_sink(backend):
    query, key, _ = example()
    bias = torch.tensor([0.0, 9, 0, 0]).view(1, 1, 1, 4)
    found = attention_weights(query, key, bias=bias, softcap=0.5, sinks=torch.tensor([9.0]), backend=backend)
    logits = [0.5 * math.tanh(2 * math.log(x)) + shift for x, shift in ((8, 0), (1, 9), (2, 0), (5, 0))]
    assert_close(found.flatten(), torch.tensor([*logits, 9]).softmax(0)[:4])


@pytest.mark.parametrize("on", ["scores", "weights"])
@pytest.mark.parametrize("op", OPS)
def test_a_group_map_is_its_dense_map(op, on):
    query, key, value = torch.randn(3, 2, 3, 9, 8)
    table, queries, keys = torch.randn(4, 2, requires_grad=True), torch.randint(4, (2, 9)), torch.rand(1, 9) < 0.5
    results = []
    for map_ in (GroupMap(table, queries, keys), table[queries[:, :, None], keys.long()[:, None]]):
        output = attention(query, key, value, is_causal=True, compose=Compose(map_, op, [0, 2], on))
        results.append((output, torch.autograd.grad(output.sin().sum(), table)))
    assert_close(*results)


def test_knockout_and_emphasis(backend):
    def output(edit):
        return attention(*example(), compose=edit, backend=backend).item()

    assert output(attnkern.knockout(flags(1), flags(1, 0, 0, 0))) == pytest.approx(25)
    assert output(attnkern.knockout(None, flags(1, 0, 0, 0))) == pytest.approx(25)
    assert output(attnkern.knockout(flags(0), flags(1, 0, 0, 0))) == pytest.approx(12.5)
    assert output(attnkern.knockout(flags(1), None)) == 0
    assert output(attnkern.emphasize(flags(1, 0, 0, 0), 3)) == pytest.approx(200 / 32)
    assert output(attnkern.emphasize(flags(1, 0, 0, 0), 0)) == pytest.approx(25)


def test_the_factor_of_an_emphasis_takes_a_gradient():
    factor = torch.tensor(3.0, requires_grad=True)
    attention(*example(), compose=attnkern.emphasize(flags(1, 0, 0, 0), factor)).backward()
    assert factor.grad.item() == pytest.approx(-200 * 8 / 32**2)


def test_statistics_follow_the_inputs_rank_and_precision():
    query, key = torch.randn(2, 3, 5, 8), torch.randn(2, 3, 7, 8)
    found = attention_stats(query[0].half(), key[0].half(), stats=["entropy", "received"])
    assert [(x.shape, x.dtype) for x in found if x is not None] == [((3, 5), torch.float32), ((3, 7), torch.float32)]
    assert attention_stats(query.double(), key.double(), stats=["lse"], backend="reference").lse.dtype == torch.float64


@pytest.mark.parametrize(("rows", "keys"), [(0, 4), (3, 0)])
def test_empty_inputs(rows, keys):
    query, key = torch.randn(2, 2, rows, 8), torch.randn(2, 2, keys, 8)
    groups, at = torch.zeros(1, keys, dtype=torch.int64), torch.full((1, rows), -1)
    options = {
        "counterfactual": Counterfactual("only_max", keys=groups == 0),
        "compose": attnkern.knockout(at < 0, None),
    }
    found = attention_stats(query, key, stats=STATS, value=key, groups=groups, at=at, sinks=torch.ones(2), **options)
    assert (found.mass.shape, found.received.shape, found.output.shape) == ((2, 2, rows, 1), (2, 2, keys), query.shape)
    assert (found.lse == 1).all()
    assert (found.top_key == -1).all()


def labels(*values):
    return torch.tensor([values])


POOLED = {"stats": ["pooled"], "groups": labels(0, 1, 0, 1), "query_groups": labels(0)}


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (lambda: {"window": 3}, TypeError, r"\(left, right\)"),
        (lambda: {"window": (-1, 0)}, ValueError, "None for no limit"),
        (lambda: {"window": (1.5, 0)}, TypeError, "integers or None"),
        (lambda: {"softcap": 0}, ValueError, "None for no cap"),
        (lambda: {"softcap": math.nan}, ValueError, "positive"),
        (lambda: {"sinks": torch.zeros(2)}, ValueError, r"sinks must be \[1\]"),
        (lambda: {"sinks": [0.0]}, TypeError, "sinks must be a tensor"),
        (lambda: {"stats": ["entrpy"]}, ValueError, "unknown statistic"),
        (lambda: {"stats": []}, ValueError, "empty"),
        (lambda: {"stats": ["mass"]}, ValueError, "needs groups="),
        (lambda: {"at": labels(0)}, ValueError, "needs 'weight_at'"),
        (lambda: {"stats": ["mass"], "groups": labels(0, -1, 0, 1)}, ValueError, "holds -1"),
        (lambda: {"stats": ["mass"], "groups": labels(0, 2, 0, 0), "num_groups": 2}, ValueError, "holds 2"),
        (lambda: {"stats": ["mass"], "groups": labels(0, 1)}, ValueError, r"must be \[1, 4\]"),
        (lambda: {"stats": ["mass"], "groups": torch.zeros(1, 4)}, TypeError, "integer or bool"),
        (lambda: {"stats": ["top_keys"]}, ValueError, "needs top_k="),
        (lambda: {"top_k": 2}, ValueError, "needs 'top_keys' or 'top_weights'"),
        (lambda: {"stats": ["top_keys"], "top_k": 33}, ValueError, "from 1 to 32"),
        (lambda: {"stats": ["top_keys"], "top_k": 0}, ValueError, "from 1 to 32"),
        (lambda: {"stats": ["top_keys"], "top_k": 2.0}, TypeError, "top_k must be an integer"),
        (lambda: {"stats": ["pooled"], "groups": labels(0, 1, 0, 1)}, ValueError, "needs query_groups="),
        (lambda: {"stats": ["pooled"], "query_groups": labels(0)}, ValueError, "needs groups="),
        (lambda: POOLED | {"query_groups": labels(0, 1)}, ValueError, r"query_groups must be \[1, 1\]"),
        (lambda: POOLED | {"query_groups": labels(3), "num_query_groups": 3}, ValueError, "holds 3"),
        (lambda: POOLED | {"key_weights": torch.ones(1, 4)}, ValueError, r"here \[1, 1, 4\], not \[1, 4\]"),
        (lambda: POOLED | {"key_weights": -torch.ones(1, 1, 4)}, ValueError, "0 or more, but holds -1"),
        (lambda: POOLED | {"key_weights": torch.full((1, 1, 4), torch.nan)}, ValueError, "holds nan"),
        (lambda: POOLED | {"key_weights": "norm"}, TypeError, "key_weights must be a tensor"),
        (lambda: {"key_weights": torch.ones(1, 1, 4)}, ValueError, "key_weights= needs 'top_keys' or"),
        (lambda: {"stats": ["weight_at"], "at": labels(4)}, ValueError, "holds 4"),
        (lambda: {"stats": ["weight_at"], "at": labels(-2)}, ValueError, "holds -2"),
        (lambda: {"compose": Compose(GroupMap(torch.ones(1, 2), None, labels(0, 2, 0, 0)))}, ValueError, "holds 2"),
        (lambda: {"compose": Compose(GroupMap(torch.ones(2, 2), labels(2**32)))}, ValueError, "holds 4294967296"),
        (lambda: {"compose": Compose(GroupMap(torch.ones(1, 2), None, labels(1)))}, ValueError, r"\[1, 4\]"),
        (lambda: {"compose": Compose(GroupMap(torch.ones(1, 2, 1, 1)))}, ValueError, "does not broadcast"),
        (lambda: GroupMap(torch.ones(2, 2, 2)), ValueError, "table must be"),
        (lambda: GroupMap(torch.ones(2, 2), torch.tensor([0])), ValueError, r"\[B or 1, T\]"),
        (lambda: Counterfactual("uniform", keys=labels(0, 1)), TypeError, "bool"),
        (lambda: {"counterfactual": Counterfactual("uniform", queries=flags(1, 1))}, ValueError, "queries must be"),
        (lambda: attnkern.knockout(labels(0), None), TypeError, "bool"),
        (lambda: attnkern.emphasize(flags(1), -1), ValueError, "0 or more"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        attention_stats(*example()[:2], **{"stats": ["lse"], **options()})


def test_labels_are_checked_again_after_a_change():
    keys = labels(0, 1, 0, 1)
    edit = Compose(GroupMap(torch.ones(1, 2), None, keys))
    attention(*example(), compose=edit)
    keys[0, 0] = 7
    with pytest.raises(ValueError, match="holds 7"):
        attention(*example(), compose=edit)
