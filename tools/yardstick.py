"""FlashAttention-2 at its barest, to hold the kernels' inner loops against.

It knows one head of contiguous tensors, whole tiles and bfloat16. It has no mask, folds the scale into its exponent,
and keeps one number a row. A map, if given, multiplies the scores. The tiles are FlexAttention's for an H100.
"""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def _tile(x, down, across, stride):
    return x + down[:, None] * stride + across[None, :]


@triton.jit
def _turned(x, down, across, stride):
    """The transpose of `x[across, down]`."""
    return x + across[None, :] * stride + down[:, None]


@triton.jit
def forward(q, k, v, e, out, lse, scale, length, dim: tl.constexpr, block_m: tl.constexpr, block_n: tl.constexpr):
    rows, columns = tl.program_id(0) * block_m + tl.arange(0, block_m), tl.arange(0, dim)
    query = tl.load(_tile(q, rows, columns, dim))
    total, row_sum = tl.zeros([block_m, dim], tl.float32), tl.zeros([block_m], tl.float32)
    row_max = row_sum - float("inf")
    for start in range(0, length, block_n):
        keys = tl.multiple_of(start, block_n) + tl.arange(0, block_n)
        scores = tl.dot(query, tl.load(_turned(k, columns, keys, dim)))
        if e is not None:
            scores *= tl.load(_tile(e, rows, keys, length)).to(tl.float32)
        old_max, row_max = row_max, tl.maximum(row_max, tl.max(scores, 1) * scale)
        p, fade = tl.exp2(scores * scale - row_max[:, None]), tl.exp2(old_max - row_max)
        row_sum = row_sum * fade + tl.sum(p, 1)
        total = tl.dot(p.to(tl.bfloat16), tl.load(_tile(v, keys, columns, dim)), total * fade[:, None])
    tl.store(_tile(out, rows, columns, dim), (total / row_sum[:, None]).to(tl.bfloat16))
    tl.store(lse + rows, row_max + tl.log2(row_sum))


@triton.jit
def queries(
    q, k, v, e, d_out, d_q, lse, delta, scale, length, dim: tl.constexpr, block_m: tl.constexpr, block_n: tl.constexpr
):
    rows, columns = tl.program_id(0) * block_m + tl.arange(0, block_m), tl.arange(0, dim)
    query, grad = tl.load(_tile(q, rows, columns, dim)), tl.load(_tile(d_out, rows, columns, dim))
    row_lse, row_delta = tl.load(lse + rows)[:, None], tl.load(delta + rows)[:, None]
    total = tl.zeros([block_m, dim], tl.float32)
    for start in range(0, length, block_n):
        keys = start + tl.arange(0, block_n)
        key = tl.load(_turned(k, columns, keys, dim))
        factor = 1.0 if e is None else tl.load(_tile(e, rows, keys, length)).to(tl.float32)
        p = tl.exp2(tl.dot(query, key) * factor * scale - row_lse)
        d_scores = p * (tl.dot(grad, tl.load(_turned(v, columns, keys, dim))) - row_delta) * factor
        total = tl.dot(d_scores.to(tl.bfloat16), tl.trans(key), total)
    tl.store(_tile(d_q, rows, columns, dim), (total * scale).to(tl.bfloat16))


@triton.jit
def keys_and_values(
    q, k, v, e, d_out, d_k, d_v, lse, delta, scale, length,
    dim: tl.constexpr, block_m: tl.constexpr, block_n: tl.constexpr,
):  # fmt: skip
    keys, columns = tl.program_id(0) * block_n + tl.arange(0, block_n), tl.arange(0, dim)
    key, value = tl.load(_tile(k, keys, columns, dim)), tl.load(_tile(v, keys, columns, dim))
    key_total, value_total = tl.zeros([block_n, dim], tl.float32), tl.zeros([block_n, dim], tl.float32)
    for start in range(0, length, block_m):
        rows = start + tl.arange(0, block_m)
        query, grad = tl.load(_turned(q, columns, rows, dim)), tl.load(_tile(d_out, rows, columns, dim))
        factor = 1.0 if e is None else tl.load(_turned(e, keys, rows, length)).to(tl.float32)
        p = tl.exp2(tl.dot(key, query) * factor * scale - tl.load(lse + rows)[None, :])
        value_total = tl.dot(p.to(tl.bfloat16), grad, value_total)
        d_scores = p * (tl.dot(value, tl.trans(grad)) - tl.load(delta + rows)[None, :]) * factor
        key_total = tl.dot(d_scores.to(tl.bfloat16), tl.trans(query), key_total)
    tl.store(_tile(d_k, keys, columns, dim), (key_total * scale).to(tl.bfloat16))
    tl.store(_tile(d_v, keys, columns, dim), value_total.to(tl.bfloat16))


def compiled(dim: int, has_map: bool) -> Iterator[tuple[Any, int]]:
    """The three kernels for the active driver, each with the number of scores in its tile."""
    x, row = torch.empty(64, dtype=torch.bfloat16), torch.empty(64)
    inputs = (x, x, x, x if has_map else None)
    forward_tiles = (128, 128, 4) if dim == 64 and not has_map else (128, 64, 8 if dim == 128 else 4)
    for kernel, results, (block_m, block_n, warps) in (
        (forward, (x, row), forward_tiles),
        (queries, (x, x, row, row), (128, 64, 8)),
        (keys_and_values, (x, x, x, row, row), (64, 128, 8)),
    ):
        options = {"num_warps": warps, "num_stages": 3, "enable_fp_fusion": True}
        arguments = (*inputs, *results, 1.5, 4096, dim, block_m, block_n)
        yield kernel.run(*arguments, grid=(1,), warmup=True, **options), block_m * block_n
