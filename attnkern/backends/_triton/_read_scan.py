"""The loop of a reading pass over the keys, and the merging of its splits. A value for each row is `[M, 1]`."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.backends._triton._groups import sum_by_group
from attnkern.backends._triton._head import Head
from attnkern.backends._triton._labels import load_labels
from attnkern.backends._triton._memory import hold, load, load_field, load_index, mix, store, store_field, store_index
from attnkern.backends._triton._ranges import Range, extent, step
from attnkern.backends._triton._scan import key_block
from attnkern.backends._triton._split import MERGE_STEP, MOST_SPLITS, Parts, down, load_score, scalars_of, sum_at
from attnkern.backends._triton._stats import finite
from attnkern.backends._triton._steps import NEG_INF, exp, forbid, log2_ratio, read_map, score
from attnkern.backends._triton._terms import is_key

NO_KEY = tl.constexpr(2**30)  # above every key

# A split's row of the buffer: these fields, and then `mixed` and `mass`.
_ROW_MAX, _ROW_SUM, _WEIGHTED_LOGS, _TOP, _WEIGHT_AT = map(tl.constexpr, range(5))


class RowSums(NamedTuple):
    """Sums over a row of `r = exp(score - row_max)`. Those that were not asked for stay 0."""

    row_max: tl.tensor
    row_sum: tl.tensor
    weighted_logs: tl.tensor  # of r log2(r)
    top: tl.tensor  # the first key at `row_max`, or at least `NO_KEY`
    weight_at: tl.tensor  # r at the key that the row asks for
    mixed: tl.tensor  # the values under r
    mass: tl.tensor  # r in each group of keys


@triton.jit
def _floored(log2: tl.tensor) -> tl.tensor:
    """A weight is 0 long before its logarithm gets here, and the product of the two must not be NaN."""
    return tl.maximum(log2, -256.0)


@triton.jit
def _faded_logs(weighted_logs: tl.tensor, row_sum: tl.tensor, log_fade: tl.tensor) -> tl.tensor:
    """`weighted_logs` under a larger maximum. Both terms are negative, so nothing cancels."""
    return tl.exp2(log_fade) * tl.fma(_floored(log_fade), row_sum, weighted_logs)


@triton.jit
def _first_zero(logs: tl.tensor) -> tl.tensor:
    """The place of each row's first +0, or `NO_KEY`. Read as unsigned bits, every negative number is above that."""
    places = tl.arange(0, logs.shape[1])[None, :].to(tl.uint32)
    return tl.minimum(tl.min(logs.to(tl.uint32, bitcast=True) + places, 1), NO_KEY).to(tl.int32)


@triton.jit
def read_pass(
    at: Head,
    rows: tl.tensor,
    columns: tl.tensor,
    asked_key: tl.tensor,
    labels: tl.tensor,
    groups: tl.tensor,
    num_groups: tl.tensor,
    tiles: Range,
    spec: tl.constexpr,
) -> RowSums:
    """An online softmax with more sums. `labels` is the line of the keys' groups, and `groups` those to sum here."""
    query = hold(at.query, rows, spec.head_dim, spec.key_chunk)
    row_max, row_sum = tl.full([spec.block_m], NEG_INF, tl.float32), tl.zeros([spec.block_m], tl.float32)
    weighted_logs, weight_at, top = row_sum, row_sum, tl.full([spec.block_m], NO_KEY, tl.int32)
    mixed = tl.zeros([spec.block_m, spec.value_chunk], tl.float32)
    mass = tl.zeros([spec.block_m, groups.shape[1]], tl.float32)

    for interior in tl.static_range(spec.loops):
        for offset in range(0, extent(tiles, interior), step(spec.block_n, interior, spec.loops)):
            block = key_block(rows, tiles, offset, interior, spec)
            e, allowed = read_map(at, block, interior, spec), forbid(at, block, interior, spec)
            scores = tl.where(allowed, score(at, query, block, e, interior, spec).composed, NEG_INF)
            old_max, row_max = row_max, tl.maximum(row_max, tl.max(scores, 1))
            base = finite(row_max)
            logs, log_fade = log2_ratio(at, scores - base[:, None], spec), log2_ratio(at, old_max - base, spec)
            r, fade = tl.exp2(logs), tl.exp2(log_fade)
            if spec.entropy:
                logs = _floored(logs)
                weighted_logs = _faded_logs(weighted_logs, row_sum, log_fade) + tl.sum(r * logs, 1)
            row_sum = tl.fma(row_sum, fade, tl.sum(r, 1))
            if spec.top_weight:  # the edges come before the interior, so a tie may go to the later tile
                first = block.start + _first_zero(logs)
                top = tl.where(row_max > old_max, first, tl.minimum(top, first))
            if spec.weight_at:
                weight_at = tl.fma(weight_at, fade, tl.sum(tl.where(is_key(block, asked_key), r, 0.0), 1))
            if spec.groups > 0 and (spec.entropy or spec.top_weight):
                # Never true. It makes the compiler finish these sums before the products, and so free their registers.
                r = tl.where(((row_sum < 0) | (weighted_logs > 0) | (top < 0))[:, None], 0.0, r)
            if spec.groups > 0:
                key_groups = load_labels(labels, tl.trans(block.keys), at.seqlen_k, num_groups, interior)
                mass = tl.fma(mass, fade[:, None], sum_by_group(at, r, key_groups, groups, True, spec))
            if spec.value_dim > 0:
                mixed *= fade[:, None]
                mixed = mix(mixed, r, at.value, block.keys, columns, spec.value_dim, interior, spec.precision, False)
    return RowSums(
        row_max[:, None], row_sum[:, None], weighted_logs[:, None], top[:, None], weight_at[:, None], mixed, mass
    )


@triton.jit
def store_row_sums(
    parts: Parts, chunk: tl.tensor, columns: tl.tensor, groups: tl.tensor, found: RowSums, spec: tl.constexpr
) -> None:
    scalars = scalars_of(parts.buffer, chunk)
    store_field(scalars, parts.first, _ROW_MAX, found.row_max)
    store_field(scalars, parts.first, _ROW_SUM, found.row_sum)
    store_field(scalars, parts.first, _WEIGHTED_LOGS, found.weighted_logs)
    store_index(scalars, parts.first, _TOP, tl.minimum(found.top, NO_KEY))
    store_field(scalars, parts.first, _WEIGHT_AT, found.weight_at)
    store(sum_at(parts.buffer, 0, spec), parts.first, columns[None, :], spec.value_dim, found.mixed)
    store(sum_at(scalars, 1, spec), parts.first, groups, spec.groups, found.mass)


@triton.jit
def merge_row_sums(at: Head, parts: Parts, columns: tl.tensor, groups: tl.tensor, spec: tl.constexpr) -> RowSums:
    x = parts.buffer
    every = parts.first + tl.arange(0, MOST_SPLITS)[:, None]
    maxima, sums = load_score(x, every, _ROW_MAX), load_field(x, every, _ROW_SUM)
    row_max = tl.max(maxima, 0, keep_dims=True)
    log_fades = log2_ratio(at, maxima - finite(row_max), spec)
    row_sum = down(tl.exp2(log_fades) * sums)
    weighted_logs = down(_faded_logs(load_field(x, every, _WEIGHTED_LOGS), sums, log_fades))
    top = tl.min(tl.where(maxima == finite(row_max), load_index(x, every, _TOP), NO_KEY), 0, keep_dims=True)
    weight_at = down(tl.exp2(log_fades) * load_field(x, every, _WEIGHT_AT))

    mixed = tl.zeros([MERGE_STEP, spec.value_chunk], tl.float32)
    mass = tl.zeros([MERGE_STEP, groups.shape[1]], tl.float32)
    for start in range(parts.first, x.length, MERGE_STEP):
        splits = start + tl.arange(0, MERGE_STEP)[:, None]
        fade = exp(at, load_score(x, splits, _ROW_MAX) - finite(row_max), spec)
        mixed += fade * load(sum_at(x, 0, spec), splits, columns[None, :], spec.value_dim)
        mass += fade * load(sum_at(x, 1, spec), splits, groups, spec.groups)
    return RowSums(row_max, row_sum, weighted_logs, top, weight_at, down(mixed), down(mass))
