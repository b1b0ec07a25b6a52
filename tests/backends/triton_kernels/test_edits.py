"""Windows, caps, sinks, groups, flags and statistics, on small tiles so that they take the paths of long sentences."""

import pytest
import torch
from torch.testing import assert_close

import attnkern
from attnkern import Compose, GroupMap
from attnkern._core import labels
from attnkern._core.call import Packed
from attnkern._core.stats import NAMES
from attnkern.backends import _buffers, reference
from attnkern.backends._triton import card
from tests.cases import MODES, Case, check, evaluate, few_heads, random_edit, random_ranking, random_reading, tensors_of

pytestmark = pytest.mark.usefixtures("small_tiles")

OF_ROWS = NAMES[:7]
BF16, FP16 = torch.bfloat16, torch.float16
DRAWS = {"longest": 36, "widths": (8, 16, 31), "dtypes": (torch.float32, FP16, BF16)}
ONE_HEAD = {"batch": 1, "heads": 1}


@pytest.mark.parametrize("seed", range(len(MODES)), ids=map(str, MODES))
def test_random_edits(seed, device):
    check(few_heads(random_edit(seed, **DRAWS)), "triton", device)


@pytest.mark.parametrize("seed", range(17, 17 + len(MODES), 3))
def test_random_readings(seed, device):
    check(few_heads(random_reading(seed, **DRAWS)), "triton", device)


@pytest.mark.parametrize("seed", range(8))
def test_random_rankings(seed, device):
    check(few_heads(random_ranking(seed, **DRAWS)), "triton", device)


def test_the_top_keys_of_a_tie_are_the_first(device):
    query, key = torch.ones(1, 1, 17, 2, device=device), -torch.rand(1, 1, 70, 2, device=device)
    key[0, 0, [69, 40, 21, 20]] = 1.0
    found = attnkern.attention_stats(query, key, stats=["top_keys"], top_k=3, backend="triton").top_keys
    assert found.unique(dim=2).tolist() == [[[[20, 21, 40]]]]


@pytest.mark.parametrize(
    "options",
    [
        {
            "mode": "multiply-scores",
            "table": (5, 20),
            "window": (33, 14),
            "stats": OF_ROWS,
            "groups": 20,
            "dtype": BF16,
        },
        {"mode": "add-scores", "table": (2, 2), "packed": True, "stats": OF_ROWS, "groups": 40, "softcap": 3.0},
        {"mode": "multiply-weights", "table": (3, 40), "window": (36, None), "align": "bottom_right", "dtype": FP16},
    ],
    ids=["spread", "selected", "gathered"],
)
def test_interior_tiles_between_two_edges(options, device):
    check(Case(**ONE_HEAD, rows=50, keys=53, **options), "triton", device)


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({"mode": "add-scores", "table": (3, 3), "stats": OF_ROWS, "sinks": True, "dtype": FP16}, "merge"),
        ({"mode": "keep_max_uniform", "flags": "S", "also": "multiply", "table": (2, 1)}, "merge"),
    ],
)
def test_a_window_is_split_and_its_heads_are_packed(options, kernel, device, launches):
    case = Case(batch=1, key_heads=1, rows=1, keys=90, causal="bottom_right", window=(50, None), **options)
    check(case, "triton", device, backward=False)
    assert kernel in launches


def test_the_widest_heads(device):
    case = Case(**ONE_HEAD, rows=2, keys=5, width=512, window=(1, 1), softcap=5.0, stats=OF_ROWS, dtype=BF16)
    check(case, "triton", device)


@pytest.mark.parametrize("rows", [1, 17], ids=["split", "edges before the interior"])
def test_the_first_of_tied_keys_is_the_top_key(rows, device):
    query, key = torch.ones(1, 1, rows, 2, device=device), -torch.rand(1, 1, 70, 2, device=device)
    key[0, 0, [20, 21, 40, 69]] = 1.0
    assert (attnkern.attention_stats(query, key, stats=["top_key"], backend="triton").top_key == 20).all()


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_zeros_of_either_sign_tie_for_the_top_key(sign, device):
    query, key = torch.zeros(1, 1, 1, 2, device=device), torch.ones(1, 1, 3, 2, device=device)
    signs = attnkern.Compose(torch.tensor([[[-sign, sign, sign]]], device=device), "multiply")
    assert attnkern.attention_stats(query, key, stats=["top_key"], compose=signs, backend="triton").top_key == 0


@pytest.mark.parametrize("packed", [False, True], ids=["window", "first keys"])
def test_nan_beside_the_keys_that_are_seen_reaches_no_result_or_gradient(packed, device):
    """The keys from 19 to 39 are seen, so both ends lie inside a tile."""
    query, key, value = (torch.randn(1, 1, length, 8, device=device) for length in (3, 40, 40))
    options = {"attn_mask": Packed(torch.tensor([[19, 25, 30]]))} if packed else {"causal_align": "bottom_right"}
    options |= {"window": (None, 33) if packed else (18, 0), "softcap": 4.0, "counterfactual": "keep_max_uniform"}
    results = []
    for backend in ("reference", "triton"):
        leaves = [x.clone().requires_grad_() for x in (query, key, value)]
        found = attnkern.attention_stats(*leaves[:2], value=leaves[2], stats=["entropy"], **options, backend=backend)
        gradients = torch.autograd.grad(found.output.sin().sum() + found.entropy.sum(), leaves)
        results.append((found.output, found.entropy, gradients))
        for x in (key, value):
            x[:, :, :19] = x[:, :, 36 if packed else 40 :] = torch.nan
    assert_close(*results)


@pytest.mark.skipif(not card.INTERPRETED, reason="it counts the interpreter's products")
@pytest.mark.parametrize("packed", [False, True], ids=["window", "first keys"])
def test_tiles_outside_are_skipped(packed, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    products, dot = [], InterpreterBuilder.create_dot
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda *args: products.append(1) or dot(*args))
    x = torch.randn(1, 1, 64, 8, dtype=FP16, requires_grad=True)
    options = {"attn_mask": Packed(torch.arange(64)[None] // 16 * 16)} if packed else {"window": (0, 0)}
    attnkern.attention(x, x, x, is_causal=True, **options, backend="triton").sum().backward()
    assert len(products) == 4 * (2 + 3 + 4)  # for each tile on the diagonal: forward, queries and keys


@pytest.mark.parametrize("cap", [1e-3, 1.0, 50.0, 1e20])
def test_the_cap_is_accurate_at_every_size_of_score(cap, device):
    """With one key, the log-sum-exp is the capped score."""
    scores = cap * torch.cat([torch.logspace(-12, 2, 15), -torch.linspace(0.05, 1.5, 17)]).to(device)
    found = attnkern.attention_stats(scores[:, None], scores.new_ones(1, 1), stats="lse", softcap=cap, backend="triton")
    assert_close(found.lse.double(), cap * torch.tanh(scores.double() / cap), rtol=4 * 2**-23, atol=0)


@pytest.mark.parametrize("cap", [2.0, 1e6])
def test_the_cap_of_half_precision(cap, device):
    check(Case(**ONE_HEAD, softcap=cap, dtype=FP16), "triton", device)


def test_a_tiny_gradient_of_a_table_survives_float16(device):
    x, table = torch.zeros(1, 1, 8, 8, dtype=FP16, device=device), torch.ones(1, 1, device=device, requires_grad=True)
    value = torch.full_like(x, 2**-14)
    output = attnkern.attention(
        x, x, value, compose=Compose(GroupMap(table), "multiply", on="weights"), backend="triton"
    )
    assert torch.autograd.grad(output, table, value)[0].item() == 8 * 8 * 2**-28


@pytest.mark.parametrize("groups", [2, 3, 33], ids=["selected", "spread", "gathered"])
def test_cells_that_no_allowed_key_has_may_hold_anything(groups, device):
    x, table = torch.randn(1, 1, 17, 8, device=device), torch.randn(groups, groups, device=device)
    table[0, 0], table[0, 1], table[1, 1] = 0, torch.nan, -torch.inf
    late = (torch.arange(17) > 8)[None]
    options = {"is_causal": True, "compose": Compose(GroupMap(table, late, late))}
    assert_close(*(attnkern.attention(x, x, x, **options, backend=name) for name in ("triton", "reference")))


@pytest.mark.parametrize("groups", [3, 33], ids=["spread", "gathered"])
def test_labels_that_escape_the_checks_stay_in_bounds(groups, device, monkeypatch):
    """As they can when a CUDA graph is replayed. The interpreter checks every address."""
    monkeypatch.setattr(labels, "within", lambda name, x, first, end: x.int())
    x, table = torch.randn(1, 1, 17, 8, dtype=FP16, device=device), torch.ones(groups, groups, requires_grad=True)
    wild = torch.tensor([[-(2**31), -1, groups, 2**31 - 1] * 4 + [0]])
    options = {"groups": wild, "num_groups": groups, "at": wild, "compose": Compose(GroupMap(table, wild, wild))}
    found = attnkern.attention_stats(x, x, stats=["mass", "weight_at"], **options, backend="triton")
    assert_close(found.mass.sum(-1), torch.ones_like(found.weight_at))
    assert torch.autograd.grad(found.mass.square().sum(), table)[0].isfinite().all()


def test_no_buffer_grows_with_queries_times_keys_and_the_reference_is_not_called(device, monkeypatch):
    sizes, empty = [], _buffers.empty
    monkeypatch.setattr(_buffers, "empty", lambda *args: sizes.append((x := empty(*args)).numel()) or x)
    monkeypatch.setattr("attnkern.backends._triton.launch.Launcher.__call__", lambda *args: None)
    monkeypatch.setattr("tests.cases._has_clear_winners", lambda *args: True)
    monkeypatch.delattr(reference, "forbid")
    for table in ((2, 2), (32, 32), (1000, 1000)):
        edits = {"also": "add", "table": table, "flags": "TS", "window": (99, 0), "sinks": True, "stats": NAMES}
        case = Case("zero_out_max", **ONE_HEAD, rows=1000, keys=1000, **edits)
        found = evaluate(case, {name: x.requires_grad_() for name, x in tensors_of(case, device).items()}, "triton")
        (found.output.sum() + found.mass.sum()).backward()
    assert max(sizes) == 32 * 1008  # a spread table, in whole tiles
