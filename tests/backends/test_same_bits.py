"""Statistics change no bit of the output, and an edit none of the heads and rows that it does not name."""

import pytest
import torch

import attnkern
from tests.cases import decoding_case
from tests.same_bits import MODES, check_same_bits, partial_edit

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.bfloat16)


def check_draws(backend, draws):
    seeds = range(draws * len(MODES))
    spared = [check_same_bits(partial_edit(seed, longest=150, dtypes=DTYPES), backend) for seed in seeds]
    assert sum(rows > 0 for rows in spared) > len(spared) * 0.7


@pytest.mark.usefixtures("_each_instruction_set")
def test_whole_sequences_on_the_cpu():
    check_draws("cpu", 4)


def test_the_reference():
    check_draws("reference", 2)


@pytest.mark.usefixtures("_each_instruction_set")
def test_decoding_on_the_cpu(set_threads):
    for seed in range(2 * len(MODES)):
        set_threads(1 + seed % 3)
        check_same_bits(partial_edit(seed, decoding_case, widths=(8, 31, 64)), "cpu")


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize("rows", [1, 70])
def test_the_well_known_edits_in_repeated_calls(dtype, rows):
    query, (key, value) = torch.randn(2, 6, rows, 64, dtype=dtype), torch.randn(2, 2, 2, 600, 64, dtype=dtype)
    queries, keys = torch.zeros(2, rows, dtype=torch.bool), torch.arange(600)[None] % 7 == 3
    queries[1, -1] = True
    options = {"is_causal": True, "causal_align": "bottom_right", "enable_gqa": True}
    plain = attnkern.attention(query, key, value, **options)
    for _ in range(2):
        cut = attnkern.attention(query, key, value, compose=attnkern.knockout(queries, keys), **options)
        assert torch.equal((cut != plain).any(-1).any(1), queries)
        assert torch.equal(attnkern.attention(query, key, value, compose=attnkern.emphasize(keys, 1), **options), plain)
        found = attnkern.attention_stats(query, key, stats=["mass", "entropy"], value=value, groups=keys, **options)
        assert torch.equal(found.output, plain)
