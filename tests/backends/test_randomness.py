"""The derangement and dropout: one function of the seed on every backend, and a fair one."""

from collections import Counter

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from attnkern import Counterfactual, attention, attention_weights
from attnkern._core.hashing import derangement, hash_words, kept
from tests.test_docs import run_examples

# For each key, the key whose weight it takes. Results that users have published depend on these.
GOLDEN = {
    (0, 2): [1, 0],
    (0, 5): [1, 2, 4, 0, 3],
    (1, 5): [2, 3, 1, 4, 0],
    (-7, 9): [2, 4, 7, 0, 6, 1, 8, 5, 3],
    (1099511627779, 19): [14, 16, 8, 11, 0, 13, 10, 6, 1, 3, 4, 12, 15, 9, 5, 2, 17, 18, 7],
}


@pytest.fixture(scope="module")
def documented_hash():
    return run_examples("docs/api.md")["hash_words"]


def sources(backend, seed, mask):
    """Reads the derangement off the weights, which differ from key to key."""
    keys = mask.shape[-1]
    query, key = torch.ones(len(mask), 1, 1, 1), torch.linspace(0, 1, keys).view(1, 1, keys, 1)
    options = {"attn_mask": mask[:, None, None], "backend": backend}
    plain = attention_weights(query, key, **options)
    moved = attention_weights(query, key, counterfactual=Counterfactual("random_permute", seed=seed), **options)
    return (moved.mT - plain).abs().argmin(-1)[:, 0]


@pytest.mark.parametrize("seed", [0, 1, -1, 2**40 + 3, -(2**63)])
def test_the_hash_is_the_documented_one(documented_hash, seed):
    assert hash_words(*torch.tensor([seed, 7, 2**31 + 5])).item() == documented_hash(seed, 7, 2**31 + 5)


@pytest.mark.parametrize(("seed", "n"), GOLDEN)
def test_golden_derangements(backend, documented_hash, seed, n):
    order = sorted(range(n), key=lambda rank: documented_hash(seed, n, rank))
    assert [order[order.index(key) - 1] for key in range(n)] == GOLDEN[seed, n]
    assert sources(backend, seed, torch.ones(1, n, dtype=torch.bool))[0].tolist() == GOLDEN[seed, n]


def test_a_sentence_moves_alike_in_any_batch_and_padding(backend):
    masks = torch.tensor([[1, 1, 1, 1, 1, 0, 0, 0], [1] * 8, [0, 0, 0, 1, 1, 1, 1, 1], [1, 0, 1, 1, 0, 1, 1, 0]]).bool()
    found = sources(backend, torch.tensor([0, 9, 0, 0]), masks)
    for sentence in (0, 2, 3):
        places = masks[sentence].nonzero()[:, 0]
        assert found[sentence, places].tolist() == places[GOLDEN[0, 5]].tolist()


@pytest.mark.parametrize("n", [2, 3, 17, 200])
def test_a_derangement_is_one_cycle(n):
    source = derangement(torch.tensor([n]), torch.ones(1, 1, 1, n, dtype=torch.bool)).flatten().tolist()
    key, seen = 0, set()
    while key not in seen:
        seen.add(key)
        key = source[key]
    assert len(seen) == n


def test_all_cycles_are_about_equally_likely():
    drawn = derangement(torch.arange(24_000), torch.ones(1, 1, 1, 5, dtype=torch.bool))
    counts = Counter(map(tuple, drawn[:, 0, 0].tolist()))
    assert len(counts) == 24
    assert all(abs(count - 1000) < 130 for count in counts.values())  # four standard deviations


def test_dropout_keeps_its_share_with_no_pattern():
    keep = kept(torch.arange(8), 8, 64, 64, 0.25).float()
    assert keep.mean().item() == pytest.approx(0.75, abs=0.003)
    centred = keep - 0.75
    for axis in range(4):
        assert abs((centred * centred.roll(1, axis)).mean() / centred.var()) < 0.01


def test_dropout_follows_the_seed_and_drops_the_same_on_every_backend(fused):
    query, value = torch.zeros(2, 3, 20, 20), torch.eye(20).expand(2, 3, 20, 20)

    def dropped(backend, seed):
        torch.manual_seed(seed)
        return attention(query, query, value, dropout_p=0.5, backend=backend)

    assert_close(dropped(fused, 1), dropped("reference", 1))
    assert dropped(fused, 1).unique().tolist() == pytest.approx([0, 2 / 20])
    assert not torch.equal(dropped(fused, 1), dropped(fused, 2))


def test_dropping_everything_gives_zeros(backend):
    x = torch.randn(1, 2, 5, 8)
    assert not attention(x, x, x, dropout_p=1.0, backend=backend).any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(backend, reentrant):
    def layer(x):
        return attention(x, x, x, dropout_p=0.5, backend=backend).sin()

    def gradient(run):
        torch.manual_seed(3)
        x = torch.randn(2, 2, 6, 8, requires_grad=True)
        run(x).sum().backward()
        return x.grad

    assert_close(gradient(lambda x: checkpoint(layer, x, use_reentrant=reentrant)), gradient(layer))
