"""Windows, caps, sinks, groups, flags and statistics on a card. The cuda backend's gradients are triton's."""

from dataclasses import replace

import pytest
import torch

import attnkern
from attnkern import Compose, GroupMap
from attnkern._core.stats import NAMES
from attnkern.backends.accuracy import violation
from tests.cases import (
    MODES,
    STATS,
    Case,
    check,
    evaluate,
    few_heads,
    random_edit,
    random_ranking,
    random_reading,
    tensors_of,
)
from tests.gpu.card import BFLOAT16, DEVICE, REHEARSAL, captured, needs_card, never_rehearsed, randn, size, sized
from tests.same_bits import check_same_bits, partial_edit

pytestmark = needs_card

DTYPES = (BFLOAT16, torch.float16, torch.float32)
# Long enough for interior tiles. Each takes another path: the three ways to read a table, and the two to sum a mass.
LONG = {
    "knockout": {"mode": "add-scores", "table": (2, 2), "causal": "top_left", "packed": True},
    "groups": {"mode": "multiply-weights", "table": (8, 32), "window": (400, 30), "softcap": 30.0},
    "many groups": {"mode": "average-scores", "table": (45, 3), "stats": ("mass",), "groups": 45},
    "statistics": {"stats": STATS, "groups": 8, "causal": "top_left", "sinks": True},
    "statistics in float16": {"stats": ("entropy", "mass"), "groups": 32, "dtype": torch.float16},
    "top keys and pooled": {"stats": NAMES, "groups": 150, "query_groups": 45, "top_k": 8, "key_weights": "H"},
    "float32": {"mode": "add-scores", "table": (8, 8), "causal": "top_left", "dtype": torch.float32},
    "some keys": {"mode": "uniform", "flags": "TS", "mask": "padding"},
}


def long_case(name, **options):
    return sized(
        Case(**{"batch": 1, "rows": 700, "keys": 701, "width": 64, "dtype": BFLOAT16, **LONG[name], **options})
    )


@pytest.mark.parametrize("draw", [random_edit, random_reading, random_ranking])
@pytest.mark.parametrize("seed", range(size(len(MODES), 2)))
def test_random_edits_on_triton(seed, draw):
    case = sized(draw(seed, longest=200, dtypes=DTYPES))
    check(few_heads(case) if REHEARSAL else case, "triton", DEVICE)


@pytest.mark.parametrize("draw", [random_edit, random_reading])
@pytest.mark.parametrize("seed", range(size(10 * len(MODES), 2)))
def test_random_edits_on_cuda(seed, draw):
    case = draw(seed, longest=600, widths=(8, 31, 64, 128, 512), dtypes=DTYPES)
    check(sized(replace(case, rows=1 + (case.rows - 1) % 4)), "cuda", DEVICE, backward=False)


@pytest.mark.parametrize("name", LONG)
def test_long_sentences(name, backend):
    check(long_case(name), backend, DEVICE, backward=backend == "triton")


@pytest.mark.parametrize("name", LONG)
def test_repeats_give_the_same_bits_on_triton(name, monkeypatch):
    """These are the kernels of `test_long_sentences`, on a full card."""
    monkeypatch.setattr("tests.cases._has_clear_winners", lambda *args: True)
    case = long_case(name, batch=32)
    tensors = tensors_of(case, DEVICE)
    leaves = [x.requires_grad_() for x in tensors.values() if x.is_floating_point()]

    def run():
        found = evaluate(case, tensors, "triton")
        results = [x for x in (found if case.stats else [found]) if x is not None]
        outputs = [x for x in results if x.requires_grad]
        return [*results, *torch.autograd.grad(outputs, leaves, [x.detach() for x in outputs])]

    first = run()
    for _ in range(size(30, 1)):
        assert all(map(torch.equal, run(), first))


@pytest.mark.parametrize("options", [{"stats": STATS, "sinks": True}, {"mode": "zero_out_max", "softcap": 50.0}])
def test_decoding_in_a_window_of_a_long_cache(options, backend):
    shape = {"heads": 4, "key_heads": 2, "rows": 1, "keys": 9001, "width": 128, "dtype": BFLOAT16}
    case = Case(**shape, causal="bottom_right", window=(size(4095, 9), None), **options)
    check(sized(case), backend, DEVICE, backward=False)


@pytest.mark.parametrize("shape", [{"rows": 700, "keys": 701}, {"rows": 1, "keys": 4001}], ids=["long", "split"])
@pytest.mark.parametrize("seed", range(0, 20, size(2, 20)))
def test_what_is_not_named_keeps_its_bits_on_triton(seed, shape):
    """Each variant is compiled apart, so only a card can show that they all sum in one order."""
    case = partial_edit(seed, batch=1, heads=4, key_heads=2, widths=(64, 128), dtypes=DTYPES, **shape)
    check_same_bits(sized(case), "triton", DEVICE)


@pytest.mark.parametrize("width", [64, 128])
def test_spans_that_cover_whole_tiles_on_triton(width):
    length = size(1500, 19)
    spans, table = (torch.arange(length, device=DEVICE)[None] * 4 // length), randn(4, 4, dtype=torch.float32)
    table[3, 1] = -torch.inf
    *x, grad = randn(4, 1, 2, length, width)

    def run(backend, dtype):
        leaves = [each.detach().to(dtype).requires_grad_() for each in x]
        options = {"is_causal": True, "compose": Compose(GroupMap(table, spans, spans)), "backend": backend}
        output = attnkern.attention(*leaves, **options)
        mass = attnkern.attention_stats(*leaves[:2], stats="mass", groups=spans, **options).mass
        return output, mass, *torch.autograd.grad(output, leaves, grad.to(dtype))

    results = zip(run("triton", BFLOAT16), run("reference", BFLOAT16), run("reference", torch.float64), strict=True)
    for index, found in enumerate(results):
        assert violation(*found, gradient=index > 1, terms=1.0) is None, index


def test_the_widest_heads(backend):
    case = Case(width=512, window=(4, 1), softcap=5.0, sinks=True, stats=STATS, dtype=BFLOAT16)
    check(sized(case), backend, DEVICE, backward=backend == "triton")


@never_rehearsed
def test_a_cuda_graph_follows_a_table_and_its_labels(backend):
    length = 200
    x, table = randn(1, 2, length, 64), randn(4, 4, dtype=torch.float32)
    labels = torch.randint(4, (1, length), device=DEVICE)

    def masses():
        options = {"groups": labels, "num_groups": 4, "compose": Compose(GroupMap(table, labels, labels))}
        return attnkern.attention_stats(x, x, stats=["mass"], backend=backend, **options).mass

    replay = captured(masses)
    table.normal_()
    labels.random_(4)
    assert torch.equal(replay(), masses())
