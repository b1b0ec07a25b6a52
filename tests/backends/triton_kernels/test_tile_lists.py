"""Tiles of one label, tiles that are left out, and the bits of what an edit does not name. Tiles are 16 by 16."""

import pytest
import torch
from torch.testing import assert_close

import attnkern
from attnkern import Compose, Counterfactual, GroupMap
from attnkern.backends._triton import block_info, card
from attnkern.backends.accuracy import largest, violation
from tests.same_bits import check_same_bits, partial_edit

pytestmark = pytest.mark.usefixtures("small_tiles")

LENGTH = 64
POSITIONS = torch.arange(LENGTH)[None]
SPANS = torch.tensor([[0] * 16 + [1] * 21 + [2] * 27])  # the third tile is mixed
LATE, EARLY = POSITIONS >= 32, POSITIONS < 19


def inputs(device, dtype=torch.float16, heads=1, rows=LENGTH, keys=LENGTH):
    return [torch.randn(1, heads, length, 8, device=device).to(dtype) for length in (rows, keys, keys)]


def assert_accurate(device, dtype, **options):
    """The output and the three gradients."""
    *x, grad = *inputs(device, dtype), inputs(device, dtype)[0]

    def run(backend, dtype):
        leaves = [each.detach().to(dtype).requires_grad_() for each in x]
        output = attnkern.attention(*leaves, **options, backend=backend)
        return output, *torch.autograd.grad(output, leaves, grad.to(dtype))

    results = zip(run("triton", dtype), run("reference", dtype), run("reference", torch.float64), strict=True)
    for index, found in enumerate(results):
        assert violation(*found, gradient=index > 0, terms=largest(x[2])) is None, index


@pytest.mark.parametrize(
    ("op", "groups", "dtype"),
    [("add", 3, torch.float16), ("add", 40, torch.float32), ("multiply", 3, torch.float16)],
    ids=["folded", "not spread", "multiply"],
)
def test_spans(op, groups, dtype, device):
    table = torch.randn(groups, groups, device=device)
    if op == "add":
        table[2, 0] = table[1, 1] = -torch.inf
    assert_accurate(device, dtype, compose=Compose(GroupMap(table, SPANS, SPANS), op))


@pytest.mark.parametrize("shift", [-1e9, torch.finfo(torch.float32).min, 1e30])
def test_a_huge_shift_of_whole_rows_rounds_their_scores_away_as_in_the_reference(shift, device):
    options = {"compose": Compose(GroupMap(torch.tensor([[0.0], [shift]], device=device), LATE))}
    x = inputs(device, keys=32)
    got, expected = (attnkern.attention(*x, **options, backend=name) for name in ("triton", "reference"))
    assert_close(got, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_mask_with_clean_mixed_and_forbidden_tiles(dtype, device):
    allowed = (POSITIONS.T + 5 >= POSITIONS).to(device)
    mask = allowed if dtype == torch.bool else torch.where(allowed, (POSITIONS == 3).float().to(device), -torch.inf)
    assert_accurate(device, torch.float16, attn_mask=mask)


def test_flags_on_whole_tiles_and_part_of_one(device):
    assert_accurate(device, torch.float16, counterfactual=Counterfactual("keep_max_uniform", keys=EARLY))


def test_mass_from_tiles_of_one_label(device):
    query, key, _ = inputs(device, torch.bfloat16, rows=17)
    found = (
        attnkern.attention_stats(query, key, stats="mass", groups=SPANS, backend=x) for x in ("triton", "reference")
    )
    assert_close(*(x.mass for x in found), atol=1e-6, rtol=0)


@pytest.mark.skipif(not card.INTERPRETED, reason="it counts the interpreter's products")
@pytest.mark.parametrize(
    ("options", "tiles"),
    [
        ({"compose": attnkern.knockout(LATE, EARLY)}, 16 - 2),
        ({"attn_mask": POSITIONS.T // 16 == POSITIONS // 16}, 4),
    ],
    ids=["knockout", "mask"],
)
def test_tiles_that_are_wholly_out_are_skipped(options, tiles, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    products, dot = [], InterpreterBuilder.create_dot
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda *args: products.append(1) or dot(*args))
    x = inputs("cpu")[0].requires_grad_()
    attnkern.attention(x, x, x, **options, backend="triton").sum().backward()
    assert len(products) == tiles * (2 + 3 + 4)  # forward, queries and keys


def test_only_the_tiles_that_an_edit_touches_are_mixed(device, monkeypatch):
    lists, make = [], block_info.TileLists.__call__
    monkeypatch.setattr(block_info.TileLists, "__call__", lambda *args: lists.append(found := make(*args)) or found)
    attnkern.attention(*inputs(device, heads=2), compose=attnkern.knockout(LATE, EARLY, [1]), backend="triton")
    ((_, view),) = lists
    mixed = [
        [[entry & 0xFFFF for entry in row[2 : 2 + row[0]] if entry >> 16 == 0] for row in head]
        for head in view.data[0].tolist()
    ]
    assert mixed == [[[], [], [], []], [[], [], [1], [1]]]


EDITS = {
    "knockout": lambda rows, keys: {"compose": attnkern.knockout(rows, keys, [1])},
    "replace": lambda rows, keys: {"compose": Compose(torch.rand(1, rows.shape[1], keys.shape[1]), "replace", [1])},
    "zero_out_max": lambda rows, keys: {"counterfactual": Counterfactual("zero_out_max", [1])},
}


@pytest.mark.parametrize("rows", [1, 35], ids=["split", "long"])
def test_what_is_not_named_keeps_its_bits_and_reading_changes_none(rows, device):
    """The scale is no power of two. In float16 few differences would survive the last rounding."""
    x, late = inputs(device, torch.float32, heads=2, rows=rows, keys=50), POSITIONS[:, :rows] >= 20
    options = {"is_causal": True, "causal_align": "bottom_right", "backend": "triton"}
    plain = attnkern.attention(*x, **options)
    with torch.device(device):
        edited = {name: attnkern.attention(*x, **options, **edit(late, EARLY[:, :50])) for name, edit in EDITS.items()}
    assert all(torch.equal(output[:, 0], plain[:, 0]) for output in edited.values())
    assert torch.equal(edited["knockout"][:, 1, :20], plain[:, 1, :20])
    options |= EDITS["knockout"](late, EARLY[:, :50]) | {"stats": ["entropy", "mass"], "groups": SPANS[:, :50]}
    assert torch.equal(attnkern.attention_stats(*x[:2], value=x[2], **options).output, edited["knockout"])


def test_a_folded_shift_of_zero_keeps_the_bits_of_the_sums(device):
    x, options = inputs(device, rows=32), {"stats": ["lse", "entropy"], "backend": "triton"}
    edit = {"compose": attnkern.knockout(POSITIONS[:, :32] >= 20, EARLY)}
    plain, edited = (attnkern.attention_stats(*x[:2], **options, **more) for more in ({}, edit))
    assert torch.equal(plain.lse[..., :20], edited.lse[..., :20])
    assert torch.equal(plain.entropy[..., :20], edited.entropy[..., :20])
    assert (plain.lse[..., 20:] > edited.lse[..., 20:]).all()


@pytest.mark.parametrize("seed", range(0, 20, 3))
def test_random_edits_keep_the_other_bits(seed, device):
    shape = {"batch": 1, "heads": 2, "key_heads": 1 + seed % 2, "longest": 36, "widths": (8, 31)}
    check_same_bits(partial_edit(seed, **shape, dtypes=(torch.float32, torch.float16)), "triton", device)
