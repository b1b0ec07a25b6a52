"""The hash of `attnkern._core.hashing`, bit for bit."""

import triton
import triton.language as tl


@triton.jit
def absorb(state: tl.tensor, word: tl.tensor) -> tl.tensor:
    """`state` is uint32, and `word` any integer, of which the low 32 bits count."""
    x = state + (word.to(tl.uint32) + 1) * 0x9E3779B9
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def seeded(seed: tl.tensor) -> tl.tensor:
    """The state after both halves of an int64 seed."""
    return absorb(absorb(tl.full([], 0, tl.uint32), seed), seed >> 32)
