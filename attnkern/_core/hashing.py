"""The counter-based hash behind dropout and `random_permute`, in plain PyTorch. Every kernel computes the same bits."""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def _absorb(state: Tensor | int, word: Tensor) -> Tensor:
    """Take in one 32-bit word, then apply MurmurHash3's finaliser. For a given state, no two words collide."""
    x = (state + 0x9E3779B9 * (word + 1)) & _WORD
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _WORD
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _WORD
    return x ^ (x >> 16)


def hash_words(seed: Tensor, *words: Tensor) -> Tensor:
    """32 bits from the low half of `seed`, its high half and then `words`. All are int64, and broadcast."""
    state = _absorb(_absorb(0, seed & _WORD), (seed >> 32) & _WORD)
    for word in words:
        state = _absorb(state, word)
    return state


def dropout_threshold(dropout_p: float) -> int:
    """A weight is kept when the top 24 bits of its hash reach this."""
    return round(dropout_p * 2**24)


def dropout_gain(dropout_p: float) -> float:
    """What a kept weight is multiplied by."""
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def kept(seeds: Tensor, heads: int, rows: int, keys: int, dropout_p: float) -> Tensor:
    """Bool `[B, H, T, S]`: the weights that dropout keeps, given `seeds` `[B]`."""
    head, row, key = (torch.arange(size, device=seeds.device) for size in (heads, rows, keys))
    bits = hash_words(seeds[:, None, None, None], head[:, None, None], row[:, None], key)
    return (bits >> 8) >= dropout_threshold(dropout_p)


def derangement(seeds: Tensor, allowed: Tensor) -> Tensor:
    """For each key, the key whose weight it takes. `allowed` is bool `[B or 1, ·, ·, S]` and `seeds` is `[B]`.

    The `n` allowed keys are sorted by the hash of `(seed, n, rank among the allowed)`. Each takes the weight of the
    one before it in that order, and the first takes that of the last. A forbidden key keeps its own.
    """
    n = allowed.sum(-1, keepdim=True)
    bits = hash_words(seeds[:, None, None, None], n, allowed.cumsum(-1) - 1)
    order = torch.where(allowed, bits, _WORD + 1).argsort(-1)
    place = torch.arange(allowed.shape[-1], device=allowed.device)
    before = torch.where(place < n, (place - 1) % n.clamp(min=1), place)
    return order.scatter(-1, order, order.gather(-1, before.expand_as(order)))
