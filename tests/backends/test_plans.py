"""A repeated call skips its checks and reuses a launch plan, so it must never be mistaken for another."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from attnkern import Compose, Counterfactual, GroupMap, attention, attention_stats, counterfactuals, functional
from attnkern.backends import plan
from tests.cases import DIFFERENTIABLE, LAYOUTS, MODES, Case, check, evaluate, random_case, random_ranking, tensors_of


def inputs():
    return {"query": torch.randn(2, 4, 1, 8), "key": torch.randn(2, 4, 6, 8), "value": torch.randn(2, 4, 6, 8)}


@pytest.fixture
def checked(monkeypatch):
    """The backend of each call that went through the checks."""
    backends, check = [], functional.check
    monkeypatch.setattr(functional, "check", lambda *args: backends.append(args[-4]) or check(*args))
    return backends


@pytest.mark.parametrize("mode", range(len(MODES)), ids=map(str, MODES))
def test_a_repeat_at_other_lengths_equals_a_first_call(mode, checked):
    for draw, (rows, other_rows) in enumerate([(1, 1), (9, 11), (1, 1), (21, 23)]):
        dtypes = (torch.float32, torch.bfloat16)
        case = random_case(mode + 3 * draw * len(MODES), rows=rows, keys=35, widths=(8, 16, 64), dtypes=dtypes)
        case = replace(case, seed=3 * case.seed)  # which makes the counterfactual's seed an int
        case = replace(case, layout=case.layout.replace("column_major", "contiguous"))
        other = replace(case, rows=other_rows, keys=51, seed=case.seed + 6)
        first, second = tensors_of(case), tensors_of(other)
        expected = evaluate(other, second, "cpu")
        plan.forget()
        evaluate(case, first, "cpu")
        checked.clear()
        assert torch.equal(evaluate(other, second, "cpu"), expected)
        assert not checked


@pytest.mark.parametrize("mode", range(len(MODES)), ids=map(str, MODES))
def test_a_repeat_that_trains_meets_the_accuracy_rule(mode, checked):
    for draw, needs in enumerate([DIFFERENTIABLE, ("value",), ("query", "value")]):
        layout = ("transposed", "sliced", "contiguous")[draw]
        case = random_case(mode + draw * len(MODES), keys=131, weights=False, needs=needs, layout=layout)
        case = replace(case, seed=3 * case.seed)
        check(case, "cpu")
        checked.clear()
        check(replace(case, keys=147, seed=case.seed + 6), "cpu")
        assert "cpu" not in checked


@pytest.mark.parametrize("seed", range(40))
def test_a_repeat_with_groups_or_statistics_equals_a_first_call(seed, checked):
    plain = {"mode": MODES[8 + seed % 4], "also": None, "sinks": False, "packed": False, "dropout_p": 0.0}
    case = random_ranking(
        seed, rows=(1, 9)[seed % 2], keys=35, widths=(8, 16), table=(3, 5), layout="transposed", **plain
    )
    case = case if seed % 3 else replace(case, stats=(), key_weights=None)
    case = replace(case, dtype=(torch.float32, torch.bfloat16)[seed % 5 == 0])
    other = replace(case, keys=51)
    first, second = tensors_of(case), tensors_of(other)
    expected = evaluate(other, second, "cpu")
    plan.forget()
    evaluate(case, first, "cpu")
    checked.clear()
    assert_close(evaluate(other, second, "cpu"), expected, rtol=0, atol=0)
    assert not checked


@pytest.mark.parametrize(
    ("dtype", "trains"),
    [(torch.bool, True), (torch.int32, True), *((x, False) for x in (torch.int8, torch.int16, torch.int32))],
)
def test_a_repeat_takes_labels_of_any_dtype_and_layout(dtype, trains, fused, checked):
    query, table = torch.randn(2, 2, 1, 8), torch.randn(2, 2, dtype=torch.float64).T.requires_grad_(trains)
    for keys in (9, 13):
        key, labels = torch.randn(2, 2, keys, 8), torch.randint(2, (2, 64)).to(dtype)[:, : 2 * keys : 2]
        for map_ in (GroupMap(table, None, labels), GroupMap(table, labels[:, :1], None)):
            found = [attention(query, key, key, compose=Compose(map_), backend=x) for x in (fused, "reference")]
            assert_close(*([x, torch.autograd.grad(x.sin().sum(), table)[0].float()] if trains else x for x in found))
    assert checked.count(fused) == 2


def test_a_repeat_counts_the_groups_and_refuses_bad_values(checked):
    x, labels = inputs(), torch.zeros(1, 6, dtype=torch.int64)
    given = {"groups": labels, "query_groups": labels[:, :1].clone(), "at": labels[:, :1].clone()}
    given |= {"key_weights": torch.ones(1, 1, 6), "stats": ["mass", "pooled", "weight_at", "top_key"]}
    edit = Compose(GroupMap(torch.ones(1, 2), None, labels.clone()))
    for largest in (0, 4, 2):
        labels[0, 3] = largest
        found = attention_stats(**x, **given, compose=edit)
        assert (found.mass.shape, found.pooled.shape, found.top_weight) == (*[(2, 4, 1, largest + 1)] * 2, None)
    attention(**x, compose=edit)
    assert len(checked) == 2
    for name, bad in (("groups", -1), ("query_groups", -1), ("at", 6), ("at", -2), ("key_weights", -1)):
        with pytest.raises(ValueError, match=f"{name} .*(holds {bad}|at least one group)"):
            attention_stats(**x, **given | {name: torch.full_like(given[name], bad)}, compose=edit)
    edit.map.keys[0, 5] = 2**32
    for call in (lambda: attention(**x, compose=edit), lambda: attention_stats(**x, **given, compose=edit)):
        with pytest.raises(ValueError, match="holds 4294967296"):
            call()


@pytest.mark.parametrize("shape", [(3, 5, 13), (1, 5, 13), (3, 1, 13), (3, 5, 1)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_repeat_reads_a_3d_map_by_sentence(shape, transposed, checked):
    """With as many heads as sentences, so that reading it by head would fit too."""
    x = [torch.randn(3, 3, length, 8) for length in (5, 13, 13)]
    for _ in range(2):
        map_ = torch.rand(shape).mT.contiguous().mT if transposed else torch.rand(shape)
        output = attention(*x, compose=Compose(map_, "multiply"))
    assert len(checked) == 1
    assert_close(output, attention(*x, compose=Compose(map_[:, None], "multiply"), backend="reference"))


def test_a_growing_cache_is_checked_a_few_times_for_each_doubling(checked):
    query, cache = torch.randn(1, 4, 1, 8), torch.randn(1, 2, 1024, 8)
    for keys in range(513, 1025):
        key, mask = cache[:, :, :keys].contiguous(), torch.ones(keys, dtype=torch.bool)
        output = attention(query, key, key, mask, enable_gqa=True)
    assert len(checked) == 2
    assert_close(output, attention(query, key, key, enable_gqa=True, backend="reference"))


def test_lengths_that_do_not_fit_raise_although_a_call_like_it_came_first():
    x = {"query": torch.randn(3, 4, 5, 8), "key": torch.randn(3, 4, 13, 8), "value": torch.randn(3, 4, 13, 8)}
    terms = {"attn_mask": torch.randn(5, 13), "compose": Compose(torch.rand(3, 5, 13))}
    attention(**x, **terms)
    for change, words in [
        ({"value": torch.randn(3, 4, 15, 8)}, "one length"),
        ({"attn_mask": torch.randn(5, 15)}, "does not broadcast"),
        ({"attn_mask": torch.randn(7, 13)}, "does not broadcast"),
        ({"compose": Compose(torch.rand(4, 5, 13))}, "does not broadcast"),
        ({"query": torch.randn(3, 4, 5, 7)}, "one width"),
    ]:
        with pytest.raises(ValueError, match=words):
            attention(**x | terms | change)


@pytest.mark.parametrize("mask", [None, torch.tensor([True] * 5 + [False])], ids=["map", "map and mask"])
def test_checkpointing_may_repeat_a_first_call(mask, fused):
    """The second pass must save tensors of the same shapes as the first, which was checked and given more axes."""
    x = {name: tensor.requires_grad_() for name, tensor in inputs().items()}
    compose, mask = Compose(torch.rand(2, 1, 6)), mask if mask is None else mask.to(torch.get_default_device())
    output = checkpoint(attention, *x.values(), mask, compose=compose, backend=fused, use_reentrant=False)
    expected = attention(*x.values(), mask, compose=compose, backend="reference")
    assert_close(*(torch.autograd.grad(y.sum(), list(x.values())) for y in (output, expected)))


def test_autocast_repeats_what_it_does_not_cast(checked):
    x = {name: tensor.bfloat16() for name, tensor in inputs().items()}
    for dtype in (torch.bfloat16, torch.float16) * 2:
        with torch.autocast("cpu", dtype):
            assert attention(**x).dtype == dtype
    assert len(checked) == 3


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("needs", [DIFFERENTIABLE, ("query", "key", "value"), ("key",)])
def test_repeated_training_in_every_layout(layout, needs):
    for mode, dtype in (("add-scores", torch.float32), ("uniform", torch.float32), (None, torch.bfloat16)):
        for seed in (0, 6, 12):
            check(Case(mode, rows=1, mask="float", layout=layout, needs=needs, dtype=dtype, seed=seed), "cpu")


def test_backward_passes_that_differ_are_kept_apart():
    x, grad = {name: tensor.requires_grad_() for name, tensor in inputs().items()}, torch.randn(2, 4, 1, 8)
    terms = {"attn_mask": torch.randn(6), "compose": Compose(torch.rand(2, 1, 6)), "kinds": [None, "only_max"]}
    for second in [grad, grad[:1].expand_as(grad), torch.randn(2, 4, 1, 16)[..., ::2], None] * 3:
        grads = [grad] if second is None else [grad, second]
        outputs = (counterfactuals(**x, **terms, backend=name)[: len(grads)] for name in ("cpu", "reference"))
        assert_close(*(torch.autograd.grad(each, list(x.values()), grads) for each in outputs))
    assert len(plan.repeats) == 1


def test_inference_and_training_are_kept_apart():
    x = inputs() | {"counterfactual": "random_permute"}
    value = x["value"].requires_grad_()
    expected = torch.autograd.grad(attention(**x, backend="reference").sum(), value)
    for _ in range(2):
        for mode in (torch.inference_mode, torch.no_grad):
            with mode():
                assert not attention(**x).requires_grad
        assert_close(torch.autograd.grad(attention(**x).sum(), value), expected)


def test_a_list_of_kinds_is_read_anew_and_may_be_long():
    x, kinds = inputs(), ["uniform"]
    for more in ([], ["zero_out"], [None] * 9000, ["only_max"]):
        kinds += more
        assert_close(
            counterfactuals(**x, kinds=kinds)[-1], attention(**x, counterfactual=kinds[-1], backend="reference")
        )


def test_a_bad_call_raises_although_a_good_one_like_it_came_first():
    x, endless = inputs(), []
    endless.append(endless)
    attention(**x)
    for change, words in [
        ({"counterfactual": endless}, "must be a name"),
        ({"backend": "äuto"}, "unknown backend"),
        ({"dropout_p": 2**64}, "between 0 and 1"),
        ({"dropout_p": None}, "must be a number"),
        ({"key": x["key"].to_sparse()}, "dense"),
        ({"key": x["key"].to("meta")}, "is on meta"),
        ({"key": x["key"].int()}, "must be float16"),
        ({"query": None}, "must be a tensor"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            attention(**x | change)


def test_calls_that_differ_in_one_thing_are_kept_apart():
    x, term = inputs(), torch.rand(2, 1, 1, 6)
    changes = [
        {},
        *({"scale": scale} for scale in (0.0, 1, 2.0)),
        *({"is_causal": True, "causal_align": align} for align in ("top_left", "bottom_right")),
        *({"attn_mask": mask} for mask in (term, term > 0.5, term.half(), term[:1])),
        {"bias": term},
        *({"bias": -term, "mask_threshold": threshold} for threshold in (None, -0.5)),
        {"key": x["key"].mT.contiguous().mT},
        {"key": x["key"][:, :, :5], "value": x["value"][:, :, :5]},
        {"value": torch.randn(2, 4, 6, 16)[..., 1::2]},
        {"value": torch.randn(2, 4, 6, 8, dtype=torch.complex64).conj().imag},
        *({"counterfactual": kind} for kind in ("uniform", "only_max")),
        *({"counterfactual": Counterfactual("uniform", heads)} for heads in ([0], [1], slice(2), slice(2, None))),
        *({"counterfactual": Counterfactual("random_permute", seed=seed)} for seed in (0, 1, torch.tensor([2, 3]))),
        *({"compose": Compose(term, op, on=on)} for op in ("add", "multiply") for on in ("scores", "weights")),
        {"compose": Compose(term, heads=[3])},
    ]
    for change in changes * 2:
        assert_close(attention(**x | change), attention(**x | change, backend="reference"))
    for kinds in [[None, "uniform"], ["uniform", None], [None]] * 2:
        assert_close(counterfactuals(**x, kinds=kinds), counterfactuals(**x, kinds=kinds, backend="reference"))


def test_what_surrounds_a_call_still_counts():
    x, scale = inputs(), torch.tensor(1.0)
    plain = attention(**x)
    assert len(plan.repeats) == 1
    with torch.autocast("cpu", torch.bfloat16):
        assert attention(**x).dtype == torch.bfloat16
    assert not torch.equal(attention(**x, dropout_p=0.5), attention(**x, dropout_p=0.5))
    assert not torch.equal(attention(**x, scale=scale), attention(**x, scale=scale.mul_(2)))
    assert_close(torch.vmap(lambda query: attention(**x | {"query": query}))(x["query"][None])[0], plain)
    with pytest.raises(TypeError, match="Compose"):
        attention(**x, compose=torch.ones(2, 1, 6))
    x["key"].requires_grad_()
    assert attention(**x).requires_grad
