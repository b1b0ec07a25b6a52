"""The paths of long sentences, on small tiles: interior loops, wide loads, skipped tiles, splits and packing."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import attnkern
from attnkern import Compose, Counterfactual
from attnkern.backends._triton import passes, tiling
from tests.cases import COUNTERFACTUALS, MODES, NEED_TOP, Case, check, random_case

pytestmark = pytest.mark.usefixtures("small_tiles")

LIMITS = [
    {"mask": "left_padding", "causal": "bottom_right"},
    {"mask": "float_padding"},
    {"causal": "top_left", "bias": "TS"},
    {"mask": "padding", "dropout_p": 0.3},
    {},
]


@pytest.mark.parametrize("number", range(len(MODES)), ids=map(str, MODES))
def test_interior_tiles_in_bfloat16(number, device):
    limit = LIMITS[3] if MODES[number] == "random_permute" else LIMITS[number % len(LIMITS)]
    check(Case(MODES[number], 1, 1, rows=35, keys=53, dtype=torch.bfloat16, seed=number, **limit), "triton", device)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32])
@pytest.mark.parametrize(("keys", "stride", "offset"), [(47, 47, 0), (32, 33, 3), (35, 48, 0)])
def test_a_term_is_read_rightly_wherever_its_rows_start(keys, stride, offset, dtype, device):
    """Seventeen rows of an odd stride start at every byte of a word. What lies beside them is NaN, or allows a key."""
    rows, is_mask = 17, dtype == torch.bool
    storage = torch.full((offset + (rows - 1) * stride + keys,), torch.nan, device=device).to(dtype)
    term = storage.as_strided((1, rows, keys), (0, stride, 1), offset)
    term.copy_(torch.rand(term.shape) < 0.6 if is_mask else torch.randn(term.shape))
    options = {"attn_mask": term} if is_mask else {"compose": Compose(term, "multiply")}
    x = [torch.randn(1, 1, length, 16, device=device, requires_grad=True) for length in (rows, keys, keys)]
    outputs = [attnkern.attention(*x, **options, backend=name) for name in ("triton", "reference")]
    assert_close(*((output, torch.autograd.grad(output.sin().sum(), x)) for output in outputs))


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("kind", [None, "keep_max_uniform"])
def test_padded_tiles_are_not_read(kind, rows, device):
    """A value that was read would be multiplied by 0, which leaves it NaN."""
    query, key, value = (torch.randn(1, 1, length, 16, device=device) for length in (rows, 96, 96))
    mask = (torch.arange(96, device=device) >= 35) & (torch.arange(96, device=device) < 61)
    results = []
    for backend in ("reference", "triton"):
        leaves = [x.clone().requires_grad_() for x in (query, key, value)]
        output = attnkern.attention(*leaves, mask, counterfactual=kind, backend=backend)
        results.append((output, torch.autograd.grad(output.sin().sum(), leaves)))
        for x in (key, value):
            x[:, :, :32] = x[:, :, 64:] = torch.nan
    assert_close(*results)


@pytest.mark.parametrize("seed", range(len(MODES)))
def test_split_keys_and_packed_heads(seed, device, launches):
    case = random_case(seed, widths=(8, 16, 31), dtypes=(torch.float32, torch.float16), batch=1, heads=3, key_heads=1)
    case = replace(case, rows=1 + seed % 3, keys=75, chosen=case.chosen and (0, 2), needs=("query",))
    if case.mode == "random_permute":
        case = replace(case, rows=1, mask="holes", bias=None, chosen=None)
    check(case, "triton", device, backward=seed % 2 == 1)
    assert "merge" in launches


@pytest.mark.parametrize("heads", [None, [1]])
def test_all_kinds_from_one_split(heads, device, launches):
    query, key, value = torch.randn(1, 2, 1, 8, device=device), *torch.randn(2, 1, 1, 70, 8, device=device)
    options = {"attn_mask": torch.rand(70, device=device) < 0.8, "enable_gqa": True}
    options["kinds"] = [None, *(Counterfactual(kind, heads) for kind in COUNTERFACTUALS)]
    assert_close(*(attnkern.counterfactuals(query, key, value, **options, backend=x) for x in ("triton", "reference")))
    assert launches == ["derangement_kernel", *["forward_kernel", "merge"] * 2]  # plain outputs have their own


@pytest.mark.parametrize("rows", [1, 17], ids=["split", "edges before the interior"])
@pytest.mark.parametrize(("lead", "places"), [(200.0, [69]), (200.0, [3, 40]), (1.0, [20, 21, 40, 69])])
def test_the_top_key_among_splits_and_loops(lead, places, rows, device):
    query, key = torch.ones(1, 1, rows, 2, device=device), -torch.rand(1, 1, 70, 2, device=device)
    key[0, 0, places] = lead
    value = torch.randn(1, 1, 70, 4, device=device)
    results = (attnkern.counterfactuals(query, key, value, kinds=NEED_TOP, backend=x) for x in ("triton", "reference"))
    assert_close(*results)


def test_more_splits_than_are_merged_at_a_time(device, monkeypatch):
    monkeypatch.setattr(passes, "LEAST_SPLIT", 16)
    check(Case("zero_out_max", 1, 1, rows=1, keys=16 * 33 + 5, mask="left_padding"), "triton", device, backward=False)


def test_a_packed_group_takes_one_program(device, monkeypatch):
    programs = []
    monkeypatch.setattr(passes.Launcher, "__call__", lambda self, count, *args: programs.append(count))
    query, key = torch.randn(3, 8, 2, 16, device=device), torch.randn(3, 2, 20, 16, device=device)
    attnkern.attention(query, key, key, enable_gqa=True, backend="triton")
    attnkern.attention(query.repeat(1, 1, tiling.FEW, 1), key, key, enable_gqa=True, backend="triton")
    assert programs == [3 * 2, 3 * 8 * 2]
