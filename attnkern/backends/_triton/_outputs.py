"""The kernels of the forward pass: every output of a call from one pass over its scores."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.backends._triton._arguments import HeadSet, Inputs, View, includes
from attnkern.backends._triton._assignment import Assignment, assign
from attnkern.backends._triton._derangement import locate_table
from attnkern.backends._triton._head import Head, open_head
from attnkern.backends._triton._memory import Matrix, locate, locate_fields, peel, store
from attnkern.backends._triton._ranges import key_range, only_if
from attnkern.backends._triton._scan import count_pass, map_pass, moved_value_of, softmax_pass, value_of
from attnkern.backends._triton._split import (
    Parts,
    merge_count,
    merge_softmax,
    merge_sum,
    split_range,
    store_count,
    store_softmax,
    store_sum,
)
from attnkern.backends._triton._stats import Stats, finite, level_stats, softmax_stats, store_stats
from attnkern.backends._triton._steps import compose, exp


class Slot(NamedTuple):
    """One output of a launch."""

    output: View | None
    stats: View | None
    heads: HeadSet


class Wanted(NamedTuple):
    """Which passes some slot needs on this head."""

    softmax: tl.tensor
    counts: tl.tensor
    permuted: tl.tensor


@triton.jit
def _wanted(slots: "tuple[Slot, ...]", head: tl.tensor, needs: tl.constexpr) -> Wanted:
    softmax, count, permuted = tl.full([], 0, tl.int1), tl.full([], 0, tl.int1), tl.full([], 0, tl.int1)
    for i in tl.static_range(len(needs.kinds)):
        chosen = includes(slots[i].heads, head)
        softmax = softmax | (tl.full([], 1, tl.int1) if needs.scores_of[i] else ~chosen)
        if needs.count_of[i]:
            count = count | chosen
        if needs.derangement_of[i]:
            permuted = chosen
    return Wanted(softmax, count, permuted)


@triton.jit
def _open_table(targets: View | None, x: Inputs, place: Assignment, spec: tl.constexpr) -> Matrix:
    """Heads are packed only if they share their table."""
    return locate_table(targets, x, place.batch, place.key_head * x.group if spec.packed else place.head)


@triton.jit
def split_kernel(
    x: Inputs,
    slots: "tuple[Slot, ...]",
    targets: View | None,
    buffer: View,
    splits: int,
    split_keys: int,
    spec: tl.constexpr,
    needs: tl.constexpr,
) -> None:
    """The passes of `forward_kernel` over `split_keys` of the keys."""
    program, split = peel(tl.program_id(0), splits)
    place = assign(x, program, spec)
    at = open_head(x, place.batch, place.head, place.key_head, place.first_row, place.end_row, spec)
    wanted = _wanted(slots, place.head, needs)
    tiles = split_range(at, place.first_row, split, split_keys, spec)
    rows, columns = place.rows, place.columns
    parts = Parts(locate(buffer, place.batch, place.head, x.end_row * splits), rows * splits + split)

    if needs.softmax:
        table = _open_table(targets, x, place, spec)
        found = softmax_pass(at, table, wanted.permuted, rows, columns, only_if(tiles, wanted.softmax), spec, needs)
        store_softmax(parts, place.chunk, columns, found, spec, needs)
    if needs.mapped:
        mapped = map_pass(at, rows, columns, only_if(tiles, at.composed), spec)
        store_sum(parts, needs.mixed + needs.moved, columns, mapped, spec)
    if needs.counts:
        counted = count_pass(at, rows, columns, only_if(tiles, wanted.counts), spec, needs)
        store_count(parts, place.chunk, columns, counted, spec, needs)


@triton.jit
def forward_kernel(
    x: Inputs,
    slots: "tuple[Slot, ...]",
    targets: View | None,
    buffer: View | None,
    splits: int,
    spec: tl.constexpr,
    needs: tl.constexpr,
) -> None:
    """With a `buffer` that `split_kernel` has filled, a tile is one row, and each pass is merged from there."""
    place = assign(x, tl.program_id(0), spec)
    at = open_head(x, place.batch, place.head, place.key_head, place.first_row, place.end_row, spec)
    wanted = _wanted(slots, place.head, needs)
    rows, columns = place.rows, place.columns
    if buffer is None:
        tiles = key_range(at, place.first_row, tl.full([], 0, tl.int32), x.seqlen_k, spec)
    else:
        parts = Parts(locate(buffer, place.batch, place.head, place.end_row * splits), place.first_row * splits)

    zero, no_key = tl.zeros([spec.block_m, 1], tl.float32), tl.full([spec.block_m, 1], -1, tl.int32)
    nothing = tl.zeros([spec.block_m, spec.value_chunk], tl.float32)
    plain, whole = nothing, level_stats(no_key, zero, zero)
    if needs.softmax:
        table = _open_table(targets, x, place, spec)
        if buffer is None:
            found = softmax_pass(at, table, wanted.permuted, rows, columns, only_if(tiles, wanted.softmax), spec, needs)
        else:
            found = merge_softmax(at, table, wanted.permuted, rows, columns, parts, spec, needs)
        plain, moved, whole = found.mixed, found.moved, softmax_stats(found.row_max, found.row_sum, no_key, zero)
        if needs.top:
            unknown = found.row_sum * 0  # NaN if a score is, since then no key is the top one
            rest = softmax_stats(found.row_max, found.row_sum, tl.where(unknown == 0, found.top, -1), zero)
            _emit("zero_out_max", plain * rest.inverse_sum, rest, slots, at, place, spec, needs)
            lag = exp(at, found.row_max - finite(found.top_score), spec)  # the runner-up's weight over the top's
            whole = softmax_stats(found.top_score, 1 + found.row_sum * lag, no_key, zero)
            plain = plain * lag + value_of(at, rows, found.top, columns, spec)
            moved = moved * lag + moved_value_of(at, table, wanted.permuted, rows, found.top, columns, spec)
        moved *= whole.inverse_sum
        _emit("random_permute", moved, whole, slots, at, place, spec, needs)
        plain = plain * whole.inverse_sum if needs.mixed else moved
    if needs.mapped:
        if buffer is None:
            mapped = map_pass(at, rows, columns, only_if(tiles, at.composed), spec)
        else:
            mapped = merge_sum(parts, needs.mixed + needs.moved, columns, spec)
        plain = compose(at, plain, mapped, spec)
    _emit("plain", plain, whole, slots, at, place, spec, needs)
    _emit("zero_out", nothing, level_stats(no_key, zero, zero), slots, at, place, spec, needs)

    if needs.counts:
        if buffer is None:
            counted = count_pass(at, rows, columns, only_if(tiles, wanted.counts), spec, needs)
        else:
            counted = merge_count(parts, columns, spec, needs)
        level = 1 / tl.maximum(counted.allowed, 1).to(tl.float32)
        _emit("uniform", counted.summed * level, level_stats(no_key, zero, level), slots, at, place, spec, needs)
        last_value = value_of(at, rows, counted.last, columns, spec)
        _emit("last_state", last_value, level_stats(counted.last, zero + 1, zero), slots, at, place, spec, needs)
    if needs.top:
        top_value = value_of(at, rows, found.top, columns, spec)
        only = level_stats(found.top, 1 + unknown, unknown)
        _emit("only_max", top_value + unknown, only, slots, at, place, spec, needs)
        if needs.counts:
            level = found.row_sum * lag * whole.inverse_sum / tl.maximum(counted.allowed - 1, 1).to(tl.float32)
            kept = top_value * (whole.inverse_sum - level) + counted.summed * level
            pooled = Stats(whole.row_max, whole.inverse_sum, whole.log_inverse, found.top, level)
            _emit("keep_max_uniform", kept, pooled, slots, at, place, spec, needs)


@triton.jit
def _emit(
    kind: tl.constexpr,
    output: tl.tensor,
    stats: Stats,
    slots: "tuple[Slot, ...]",
    at: Head,
    place: Assignment,
    spec: tl.constexpr,
    needs: tl.constexpr,
) -> None:
    """Write a result to the slots that ask for it on this head. Heads that a slot has not chosen ask for "plain"."""
    for i in tl.static_range(len(needs.kinds)):
        if needs.kinds[i] == kind:
            _write(slots[i], includes(slots[i].heads, place.head), output, stats, at, place, spec)
        elif kind == "plain" and slots[i].heads is not None:
            _write(slots[i], ~includes(slots[i].heads, place.head), output, stats, at, place, spec)


@triton.jit
def _write(
    slot: Slot, wanted: tl.tensor, output: tl.tensor, stats: Stats, at: Head, place: Assignment, spec: tl.constexpr
) -> None:
    end_row = tl.where(wanted, at.end_row, 0)
    if slot.output is not None:
        if spec.dropout:
            output *= at.dropout_gain
        into = locate(slot.output, place.batch, place.head, end_row)
        store(into, place.rows, place.columns[None, :], spec.value_dim, output)
    if slot.stats is not None:
        into = locate_fields(slot.stats, place.batch, place.head, tl.where(place.chunk == 0, end_row, 0))
        store_stats(into, place.rows, stats)
