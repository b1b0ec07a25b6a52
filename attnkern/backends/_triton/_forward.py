"""The forward pass: every output of a call from one pass over its scores."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attnkern.backends._call import KINDS, Call
from attnkern.backends._triton._arguments import (
    HeadSet,
    Inputs,
    View,
    constants,
    head_set,
    includes,
    inputs,
    matrix,
    matrix_or_none,
    reveal,
)
from attnkern.backends._triton._derangement import bands, locate_table
from attnkern.backends._triton._device import ceil_div, launch
from attnkern.backends._triton._memory import chunk_columns, locate, split, store
from attnkern.backends._triton._plan import Plan, differs_by_row, plan, traits
from attnkern.backends._triton._scan import compose_output, finite, scan, survey, value_of
from attnkern.backends._triton._steps import Head, Stats, end_of_keys, exp, open_head, store_stats

_PERMUTE = KINDS.index("random_permute")
_MOST_SLOTS = 12  # each is unrolled in the kernel


class Slot(NamedTuple):
    """One output of a launch."""

    output: View | None
    stats: View | None
    heads: HeadSet


class Place(NamedTuple):
    """The part of each output that a program writes."""

    batch: tl.tensor
    head: tl.tensor
    rows: tl.tensor
    chunk: tl.tensor
    columns: tl.tensor


class Needs(NamedTuple):
    """What the slots need between them. The compiler leaves out the rest."""

    scan: bool
    top: bool
    survey: bool
    plain: bool  # these four are weighted sums of the values
    rest: bool
    moved: bool
    summed: bool


def attend(call: Call, outputs: Sequence[Tensor | None], stats: Tensor | None) -> None:
    """Without values, this fills only the statistics."""
    heads, x = len(call.compose_heads), inputs(call)
    for group in _groups(call):
        flags = [tuple(call.kind_heads[i * heads : (i + 1) * heads]) for i in group]
        part = call
        if len(group) < len(call.kinds):
            part = call._replace(kinds=[call.kinds[i] for i in group], kind_heads=[f for own in flags for f in own])
        slots = tuple(
            Slot(matrix_or_none(outputs[i]), None if stats is None else matrix(stats[i]), head_set(own))
            for i, own in zip(group, flags, strict=True)
        )
        p = plan(traits(part, x), "forward")
        needs = _needs(p, tuple(slot.heads is not None for slot in slots))
        seeds = None
        if needs.moved and call.permute_seeds is not None:
            seeds = call.permute_seeds[group[p.kinds.index("random_permute")]]
        for band in bands(call, x, seeds):
            tiles = ceil_div(len(band.rows), p.rows) * max(1, ceil_div(p.value_width, p.value_chunk))
            programs = call.query.shape[0] * heads * tiles
            arguments = (band.inputs, slots, band.targets, constants(p), constants(needs))
            launch(forward_kernel, call.query.device, programs, *arguments, warps=p.warps, stages=p.stages)


def _groups(call: Call) -> list[list[int]]:
    """The outputs that share a launch. It holds one derangement, and none that would slow the others down."""
    if len(call.kinds) == 1:
        return [[0]]
    permutes = [i for i, kind in enumerate(call.kinds) if kind == _PERMUTE]
    alone = permutes if differs_by_row(call) else permutes[1:]
    rest = [i for i in range(len(call.kinds)) if i not in alone]
    return [rest[i : i + _MOST_SLOTS] for i in range(0, len(rest), _MOST_SLOTS)] + [[i] for i in alone]


@functools.cache
def _needs(p: Plan, partial: tuple[bool, ...]) -> Needs:
    def has(*kinds: str) -> bool:
        return any(kind in p.kinds for kind in kinds)

    values = p.value_width > 0
    top = has("zero_out_max", "only_max", "keep_max_uniform")
    # A derangement leaves the other heads' keys in place, so it gives their plain output itself.
    plain = has("plain") or any(
        some and (kind != "random_permute" or p.on == "weights") for kind, some in zip(p.kinds, partial, strict=True)
    )
    return Needs(
        scan=p.softmax or top,
        top=top,
        survey=has("uniform", "last_state", "keep_max_uniform"),
        plain=values and plain,
        rest=values and has("zero_out_max"),
        moved=values and has("random_permute"),
        summed=values and has("uniform", "keep_max_uniform"),
    )


@triton.jit
def forward_kernel(
    x: Inputs, slots: "tuple[Slot, ...]", targets: View | None, plan: tl.constexpr, needs: tl.constexpr
) -> None:
    # One sentence's heads run together, since they share its map. Late rows go first: causal ones take longest.
    chunks: tl.constexpr = max(1, (plan.value_width + plan.value_chunk - 1) // plan.value_chunk)
    tiles = tl.cdiv(reveal(x.end_row) - reveal(x.first_row), plan.rows)
    program, chunk = split(tl.program_id(0), chunks)
    program, head = split(program, reveal(x.heads))
    batch, tile = split(program, tiles)
    first = reveal(x.first_row) + (tiles - 1 - tile) * plan.rows
    rows, columns = first + tl.arange(0, plan.rows), chunk_columns(chunk, plan.value_width, plan.value_chunk)
    place = Place(batch, head, rows, chunk, columns)
    at = open_head(x, batch, head)
    end = end_of_keys(at, first + plan.rows, plan)
    scores_end, survey_end, permuted = _work_of_head(slots, head, end, plan)

    zero, no_key = tl.zeros([plan.rows], tl.float32), tl.full([plan.rows], -1, tl.int32)
    nothing = tl.zeros([plan.rows, plan.value_chunk], tl.float32)
    plain, whole = nothing, Stats(zero, zero, no_key, zero)
    if needs.scan:
        found = scan(at, locate_table(targets, x, batch, head), permuted, rows, columns, scores_end, plan, needs)
        summary = Stats(finite(found.peak), 1 / tl.where(found.total == 0, 1.0, found.total), no_key, zero)
        whole, plain = summary, found.mixed
        if needs.top:
            lag = exp(found.peak - finite(found.top_score))  # the runner-up's weight, relative to the top's
            whole = Stats(finite(found.top_score), 1 / (1 + found.total * lag), no_key, zero)
            if needs.rest:
                plain = plain * lag[:, None] + value_of(at, rows, found.top, columns, plan)
            rest = Stats(summary.peak, summary.unit, found.top, zero)
            _emit("zero_out_max", found.mixed * rest.unit[:, None], rest, slots, at, place, plan)
        moved = found.moved * whole.unit[:, None]
        _emit("random_permute", moved, whole, slots, at, place, plan)
        plain = plain * whole.unit[:, None] if needs.plain else moved
    if needs.plain and plan.on == "weights" and plan.op != "multiply":
        plain = compose_output(at, plain, rows, columns, end, plan)
    _emit("plain", plain, whole, slots, at, place, plan)
    _emit("zero_out", nothing, Stats(zero, zero, no_key, zero), slots, at, place, plan)

    if needs.survey:
        n, last, summed = survey(at, rows, columns, survey_end, plan, needs)
        flat = 1 / tl.maximum(n, 1).to(tl.float32)
        _emit("uniform", summed * flat[:, None], Stats(zero, zero, no_key, flat), slots, at, place, plan)
        last_value = value_of(at, rows, last, columns, plan) if plan.value_width > 0 else nothing
        _emit("last_state", last_value, Stats(zero, zero + 1, last, zero), slots, at, place, plan)
    if needs.top:
        top_value = value_of(at, rows, found.top, columns, plan) if plan.value_width > 0 else nothing
        _emit("only_max", top_value, Stats(zero, zero + 1, found.top, zero), slots, at, place, plan)
        if needs.survey:
            flat = found.total * lag * whole.unit / tl.maximum(n - 1, 1).to(tl.float32)
            kept = top_value * (whole.unit - flat)[:, None] + summed * flat[:, None]
            _emit("keep_max_uniform", kept, Stats(whole.peak, whole.unit, found.top, flat), slots, at, place, plan)


@triton.jit
def _work_of_head(
    slots: "tuple[Slot, ...]", head: tl.tensor, end: tl.tensor, plan: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where this head's `scan` and `survey` end, which is 0 if no slot reads them, and whether it is permuted."""
    scans, surveys, permuted = False, False, False
    for i in tl.static_range(len(plan.kinds)):
        chosen = includes(slots[i].heads, head)
        if plan.kinds[i] == "uniform" or plan.kinds[i] == "last_state" or plan.kinds[i] == "zero_out":
            scans = ~chosen | scans
        else:
            scans = True
        if plan.kinds[i] == "uniform" or plan.kinds[i] == "last_state" or plan.kinds[i] == "keep_max_uniform":
            surveys = chosen | surveys
        if plan.kinds[i] == "random_permute":
            permuted = chosen
    return tl.where(scans, end, 0), tl.where(surveys, end, 0), permuted


@triton.jit
def _emit(
    kind: tl.constexpr,
    output: tl.tensor,
    stats: Stats,
    slots: "tuple[Slot, ...]",
    at: Head,
    place: Place,
    plan: tl.constexpr,
) -> None:
    """Write a result to the slots that ask for it on this head. Heads that a slot has not chosen ask for "plain"."""
    for i in tl.static_range(len(plan.kinds)):
        if plan.kinds[i] == kind:
            _write(slots[i], includes(slots[i].heads, place.head), output, stats, at, place, plan)
        elif kind == "plain" and slots[i].heads is not None:
            _write(slots[i], ~includes(slots[i].heads, place.head), output, stats, at, place, plan)


@triton.jit
def _write(
    slot: Slot, wanted: tl.tensor, output: tl.tensor, stats: Stats, at: Head, place: Place, plan: tl.constexpr
) -> None:
    rows = tl.where(wanted, at.rows, 0)
    if slot.output is not None:
        if plan.dropout:
            output *= at.dropout_gain
        into = locate(slot.output, place.batch, place.head, rows)
        store(into, place.rows[:, None], place.columns[None, :], plan.value_width, output)
    if slot.stats is not None:
        store_stats(locate(slot.stats, place.batch, place.head, tl.where(place.chunk == 0, rows, 0)), place.rows, stats)
