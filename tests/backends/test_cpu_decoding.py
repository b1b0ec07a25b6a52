"""The CPU kernel's paths for long caches, for derangements that differ by row, and for bfloat16 products."""

import pytest
import torch

from attnkern import Counterfactual, attention, attention_weights
from attnkern.backends import _cpu
from tests.cases import MASKS, MODES, Case, check, check_bfloat16_products, decoding_case, random_case, random_edit

pytestmark = pytest.mark.usefixtures("_each_instruction_set")


@pytest.mark.parametrize("mode", range(len(MODES)), ids=map(str, MODES))
def test_a_few_queries_against_a_long_cache(mode, set_threads):
    for draw in range(5):
        set_threads(1 + draw % 3)
        check(decoding_case(mode + draw * len(MODES)), "cpu")


@pytest.mark.parametrize("key_heads", [1, 3])
@pytest.mark.parametrize("kind", [None, "zero_out_max", Counterfactual("uniform", [1])])
def test_splitting_the_keys_among_threads_changes_no_bit(key_heads, kind, set_threads):
    query, (key, value) = torch.randn(1, 6, 2, 40), torch.randn(2, 1, key_heads, 5000, 40)
    results = []
    for threads in (1, 2, 4):
        set_threads(threads)
        results.append(attention(query, key, value, torch.arange(5000) > 70, counterfactual=kind, enable_gqa=True))
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_cache_is_read_only_where_some_query_looks():
    query, (key, value) = torch.randn(1, 4, 2, 24), torch.randn(2, 1, 1, 700, 24)
    mask = (torch.arange(700) >= 33) & (torch.arange(700) < 650) & torch.tensor([[True], [False]])
    expected = attention(query, key[:, :, 33:650], value[:, :, 33:650], enable_gqa=True)
    for unused in (slice(33), slice(650, None)):
        key[:, :, unused] = value[:, :, unused] = torch.nan
    assert torch.equal(attention(query, key, value, mask, enable_gqa=True)[:, :, 0], expected[:, :, 0])
    output = attention(query, key, value.fill_(torch.inf), mask, enable_gqa=True)
    assert (output[:, :, 1] == 0).all()
    assert not output[:, :, 0].isfinite().any()


def test_decoding_finds_the_top_key_that_the_other_passes_find():
    """The keys hold the same numbers in other orders, so rounding alone decides which is the top."""
    query, numbers = torch.ones(1, 7, 1, 83), torch.randn(83)
    key = torch.stack([numbers[torch.randperm(83)] for _ in range(100)])[None, None]
    value, options = torch.eye(100)[None, None], {"counterfactual": "zero_out_max", "enable_gqa": True}
    assert torch.equal(attention(query, key, value, **options) == 0, attention_weights(query, key, **options) == 0)


@pytest.mark.parametrize(("batch", "rows", "threads"), [(1, 1000, 1), (1, 850, 2), (3, 260, 1), (2, 140, 3)])
def test_heads_share_the_derangements_of_a_band_of_rows(batch, rows, threads, set_threads):
    set_threads(threads)
    mask = MASKS[(rows // 10) % 5]
    check(
        Case(
            "random_permute", batch, 3, 1, rows, rows, 8, mask=mask, causal="top_left", chosen=(0, 2), needs=("value",)
        ),
        "cpu",
    )


def test_bfloat16_products():
    if not _cpu.instruction_set().endswith("_bf16"):
        pytest.skip("only this instruction set has them. The sanitizer test emulates it")
    check_bfloat16_products()
    for seed in range(160):
        check((random_edit if seed % 2 else random_case)(seed // 2, longest=150, dtypes=(torch.bfloat16,)), "cpu")
