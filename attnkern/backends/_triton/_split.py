"""Splitting the keys among programs, for calls with too few queries to fill a card.

Each split stores what the passes of `_scan` find on its keys, as one row of a float32 buffer. A second launch, with one
program for each query row, merges those rows into what a single pass would have found.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.backends._triton._head import Head
from attnkern.backends._triton._memory import (
    Matrix,
    load,
    load_field,
    load_index,
    round_down,
    store,
    store_field,
    store_index,
)
from attnkern.backends._triton._ranges import Range, key_range
from attnkern.backends._triton._scan import Count, Softmax, moved_value_of, value_of
from attnkern.backends._triton._stats import finite
from attnkern.backends._triton._steps import NEG_INF, exp

MOST_SPLITS = tl.constexpr(256)
MERGE_STEP = tl.constexpr(32)  # splits that are merged at a time

# A row of the buffer: these fields, and then the sums of values that `Needs` names, each as wide as the output.
_ROW_MAX, _ROW_SUM, _TOP, _TOP_SCORE, _ALLOWED, _LAST = map(tl.constexpr, range(6))
FIELDS = tl.constexpr(8)


class Parts(NamedTuple):
    """One head of the buffer. Query row `t` has the rows from `t * splits` on."""

    buffer: Matrix
    first: tl.tensor  # the rows that this program writes, or the first that it merges


@triton.jit
def split_range(at: Head, first_row: tl.tensor, split: tl.tensor, split_keys: tl.tensor, spec: tl.constexpr) -> Range:
    """One split's keys. The splits start at the tile in which the first query's window does."""
    low = split * split_keys
    if spec.window:
        low += round_down(tl.maximum(at.edits.lower_diagonal, 0), spec.block_n)
    return key_range(at, first_row, low, tl.minimum(low + split_keys, at.seqlen_k), spec)


@triton.jit
def sum_at(x: Matrix, place: tl.constexpr, spec: tl.constexpr) -> Matrix:
    return Matrix(x.data + FIELDS + place * spec.value_dim, x.row, x.column, x.length)


@triton.jit
def scalars_of(x: Matrix, chunk: tl.tensor) -> Matrix:
    """Each chunk of a wide output finds the same scalars, and the first stores them."""
    return Matrix(x.data, x.row, x.column, tl.where(chunk == 0, x.length, 0))


@triton.jit
def store_sum(parts: Parts, place: tl.constexpr, columns: tl.tensor, total: tl.tensor, spec: tl.constexpr) -> None:
    store(sum_at(parts.buffer, place, spec), parts.first, columns[None, :], spec.value_dim, total)


@triton.jit
def store_softmax(
    parts: Parts, chunk: tl.tensor, columns: tl.tensor, found: Softmax, spec: tl.constexpr, needs: tl.constexpr
) -> None:
    scalars = scalars_of(parts.buffer, chunk)
    store_field(scalars, parts.first, _ROW_MAX, found.row_max)
    store_field(scalars, parts.first, _ROW_SUM, found.row_sum)
    if needs.top:
        store_index(scalars, parts.first, _TOP, found.top)
        store_field(scalars, parts.first, _TOP_SCORE, found.top_score)
    if needs.mixed:
        store_sum(parts, 0, columns, found.mixed, spec)
    if needs.moved:
        store_sum(parts, needs.mixed, columns, found.moved, spec)


@triton.jit
def store_count(
    parts: Parts, chunk: tl.tensor, columns: tl.tensor, found: Count, spec: tl.constexpr, needs: tl.constexpr
) -> None:
    scalars = scalars_of(parts.buffer, chunk)
    store_index(scalars, parts.first, _ALLOWED, found.allowed)
    store_index(scalars, parts.first, _LAST, found.last)
    if needs.summed:
        store_sum(parts, needs.mixed + needs.moved + needs.mapped, columns, found.summed, spec)


@triton.jit
def down(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 0, keep_dims=True)


@triton.jit
def merge_sum(parts: Parts, place: tl.constexpr, columns: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    total = tl.zeros([MERGE_STEP, spec.value_chunk], tl.float32)
    for start in range(parts.first, parts.buffer.length, MERGE_STEP):
        splits = start + tl.arange(0, MERGE_STEP)[:, None]
        total += load(sum_at(parts.buffer, place, spec), splits, columns[None, :], spec.value_dim)
    return down(total)


@triton.jit
def merge_softmax(
    at: Head,
    table: Matrix,
    permuted: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    parts: Parts,
    spec: tl.constexpr,
    needs: tl.constexpr,
) -> Softmax:
    """Each split has left out its own top key. All but the best of those join the sums here."""
    x = parts.buffer
    every = parts.first + tl.arange(0, MOST_SPLITS)[:, None]
    maxima = load_score(x, every, _ROW_MAX)
    top, top_score = tl.full([1, 1], -1, tl.int32), tl.full([1, 1], NEG_INF, tl.float32)
    if needs.top:
        tops, top_scores = load_index(x, every, _TOP), load_score(x, every, _TOP_SCORE)
        top_score = tl.max(top_scores, 0, keep_dims=True)
        top = tl.min(tl.where(top_scores == top_score, tops, at.seqlen_k), 0, keep_dims=True)
        maxima = tl.maximum(maxima, tl.where(tops == top, NEG_INF, top_scores))
    row_max = tl.max(maxima, 0, keep_dims=True)

    row_sum = tl.zeros([MERGE_STEP, 1], tl.float32)
    mixed = tl.zeros([MERGE_STEP, spec.value_chunk], tl.float32)
    moved = mixed
    for start in range(parts.first, x.length, MERGE_STEP):
        splits = start + tl.arange(0, MERGE_STEP)[:, None]
        fade = exp(at, load_score(x, splits, _ROW_MAX) - finite(row_max), spec)
        row_sum += fade * load_field(x, splits, _ROW_SUM)
        if needs.mixed:
            mixed += fade * load(sum_at(x, 0, spec), splits, columns[None, :], spec.value_dim)
        if needs.moved:
            moved += fade * load(sum_at(x, needs.mixed, spec), splits, columns[None, :], spec.value_dim)
        if needs.top:
            keys = load_index(x, splits, _TOP)
            p = tl.where(keys == top, 0.0, exp(at, load_score(x, splits, _TOP_SCORE) - finite(row_max), spec))
            row_sum += p
            if needs.mixed:
                mixed += p * value_of(at, row, keys, columns, spec)
            if needs.moved:
                moved += p * moved_value_of(at, table, permuted, row, keys, columns, spec)
    return Softmax(row_max, down(row_sum), down(mixed), down(moved), top, top_score)


@triton.jit
def load_score(x: Matrix, splits: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.where(splits < x.length, load_field(x, splits, field), NEG_INF)


@triton.jit
def merge_count(parts: Parts, columns: tl.tensor, spec: tl.constexpr, needs: tl.constexpr) -> Count:
    every = parts.first + tl.arange(0, MOST_SPLITS)[:, None]
    allowed = down(tl.maximum(load_index(parts.buffer, every, _ALLOWED), 0))
    last = tl.max(load_index(parts.buffer, every, _LAST), 0, keep_dims=True)
    summed = tl.zeros([1, spec.value_chunk], tl.float32)
    if needs.summed:
        summed = merge_sum(parts, needs.mixed + needs.moved + needs.mapped, columns, spec)
    return Count(allowed, last, summed)
