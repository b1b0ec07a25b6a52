"""The forward pass: one kernel for all the outputs of a call and the statistics of its rows.

A value for each row is `[M, 1]` between functions, and `[M]` inside a loop.

Calls with too few queries to fill a card split their keys among programs. Each stores what its passes find as one row
of a float32 buffer. A second launch, with one program for each query row, merges those in place of the passes.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attnkern.backends._triton.arguments import Inputs, View
from attnkern.backends._triton.block_info import (
    Assignment,
    Range,
    assign,
    extent,
    key_block,
    key_range,
    keys_of,
    only_if,
    open_rows,
    step,
)
from attnkern.backends._triton.derangement import locate_table
from attnkern.backends._triton.memory import (
    Block,
    Matrix,
    hold,
    includes,
    is_key,
    load,
    load_field,
    load_index,
    load_labels,
    load_line,
    locate,
    locate_fields,
    locate_line,
    mix,
    peel,
    round_down,
    store,
    store_field,
    store_index,
)
from attnkern.backends._triton.score_mod import (
    ENTROPY,
    LN_2,
    MASS,
    NEG_INF,
    ROW_MAX,
    ROW_SUM,
    TOP_WEIGHT,
    WEIGHT_AT,
    Head,
    Stats,
    compose,
    dropout,
    exp,
    finite,
    forbid,
    level_stats,
    log2_ratio,
    look_up,
    look_up_label,
    masses_of,
    move,
    read_map,
    score,
    softmax_stats,
    store_stats,
    sum_by_group,
)

MOST_SPLITS = tl.constexpr(256)
_MERGE_STEP = tl.constexpr(32)  # splits that are merged at a time
_NO_KEY = tl.constexpr(2**30)  # above every key

# A row of the splits' buffer: these fields, the sums of values that `Needs` names, and then the masses.
_ROW_MAX, _ROW_SUM, _TOP, _TOP_SCORE, _WEIGHTED_LOGS, _WEIGHT_AT, _ALLOWED, _LAST = map(tl.constexpr, range(8))
PART_FIELDS = tl.constexpr(8)


class Slot(NamedTuple):
    """One kind's output, on the heads that it writes."""

    output: View | None
    stats: View | None
    heads: View | None
    unused: None = None  # as in `Edits`


class ReadViews(NamedTuple):
    """What the kernel takes of a `Read`, and where it writes."""

    groups: View | None
    at: View | None
    sinks: Tensor | None
    num_groups: int
    rows: View
    top_key: View | None
    unused: None = None  # as in `Edits`


class Softmax(NamedTuple):
    """Sums over a row of `r = exp(score - row_max)`. Those that were not asked for stay 0.

    With `needs.top` they leave out the top key, and `row_max` is the runner-up's score. Subtracting the top key
    afterwards would leave noise in a row where it leads by far.
    """

    row_max: tl.tensor
    row_sum: tl.tensor
    mixed: tl.tensor  # the values under r
    moved: tl.tensor  # the same under the derangement
    top: tl.tensor  # the first key with the highest score, or -1
    top_score: tl.tensor  # only with `needs.top`
    weighted_logs: tl.tensor  # of r log2(r)
    weight_at: tl.tensor  # r at the key that the row asks for
    mass: tl.tensor  # r in each group of keys


class Count(NamedTuple):
    """What needs no scores."""

    allowed: tl.tensor  # the number of allowed keys
    last: tl.tensor  # the last of them, or -1
    summed: tl.tensor  # their values


class Parts(NamedTuple):
    """One head of the splits' buffer. Query row `t` has the rows from `t * splits` on."""

    buffer: Matrix
    first: tl.tensor  # the rows that this program writes, or the first that it merges


@triton.jit
def forward_kernel(
    x: Inputs,
    slots: "tuple[Slot, ...]",
    read: ReadViews | None,
    targets: View | None,
    lists: View | None,
    buffer: View | None,
    splits: int,
    split_keys: int,
    merges: tl.constexpr,
    spec: tl.constexpr,
    needs: tl.constexpr,
) -> None:
    """With more than one split it writes only to `buffer`. If it `merges`, a tile is one row, and comes from there."""
    may_split: tl.constexpr = buffer is not None and not merges
    program, split = peel(tl.program_id(0), splits if may_split else 1)
    place = assign(x, program, spec.value_dim, spec.value_chunk, spec)
    at, rows, columns = open_rows(x, place, spec), place.rows, place.columns
    table = locate_table(targets, x, place.batch, place.key_head * x.group if spec.packed else place.head)
    end_row = at.end_row
    if merges:
        parts = Parts(locate(buffer, place.batch, place.head, place.end_row * splits), place.first_row * splits)
    elif may_split:
        end_row, end_part = tl.where(splits > 1, 0, end_row), tl.where(splits > 1, end_row * splits, 0)
        parts = Parts(locate(buffer, place.batch, place.head, end_part), rows * splits + split)
        tiles = _split_range(at, place.first_row, split, split_keys, spec)
    else:
        tiles = keys_of(at, place, lists, spec)

    zero, no_key = tl.zeros([spec.block_m, 1], tl.float32), tl.full([spec.block_m, 1], -1, tl.int32)
    nothing = tl.zeros([spec.block_m, spec.value_chunk], tl.float32)
    plain, whole = nothing, level_stats(no_key, zero, zero)
    if needs.softmax:
        if merges:
            found = _merge_softmax(at, table, rows, columns, parts, spec, needs)
        else:
            wanted = only_if(tiles, _any_slot(slots, place, needs, counts=False), spec)
            found = _softmax_pass(at, read, table, place, wanted, spec, needs)  # type: ignore[arg-type]
        if may_split:
            _store_softmax(parts, place, found, spec, needs)
        row_max = found.row_max * at.scale if needs.scales_stats else found.row_max
        moved, whole = found.moved, softmax_stats(row_max, found.row_sum, no_key, zero)
        if needs.top:
            unknown = found.row_sum * 0  # NaN if a score is, since then no key is the top one
            rest = softmax_stats(found.row_max, found.row_sum, tl.where(unknown == 0, found.top, -1), zero)
            _emit("zero_out_max", found.mixed * rest.inverse_sum, rest, slots, place, end_row, at, spec, needs)
            lag = exp(at, found.row_max - finite(found.top_score), spec)  # the runner-up's weight over the top's
            whole = softmax_stats(found.top_score, 1 + found.row_sum * lag, no_key, zero)
            moved = moved * lag + _moved_value_of(at, table, rows, found.top, columns, spec)
        _emit("random_permute", moved * whole.inverse_sum, whole, slots, place, end_row, at, spec, needs)
        plain = found.mixed * whole.inverse_sum
        if spec.reading:
            whole = _write_readings(at, read, place, end_row, found, whole, spec)
    if needs.mapped:
        if merges:
            mapped = _merge_sum(parts, needs.mixed + needs.moved, columns, spec)
        else:
            mapped = _map_pass(at, rows, columns, only_if(tiles, at.composed, spec), spec)
        if may_split:
            _store_sum(parts, needs.mixed + needs.moved, columns, mapped, spec)
        plain = compose(at, plain, mapped, spec)
    _emit("plain", plain, whole, slots, place, end_row, at, spec, needs)
    _emit("zero_out", nothing, level_stats(no_key, zero, zero), slots, place, end_row, at, spec, needs)

    if needs.counts:
        if merges:
            counted = _merge_count(parts, columns, spec, needs)
        else:
            wanted = only_if(tiles, _any_slot(slots, place, needs, counts=True), spec)
            counted = _count_pass(at, rows, columns, wanted, spec, needs)
        if may_split:
            _store_count(parts, place, counted, spec, needs)
        level = 1 / tl.maximum(counted.allowed, 1).to(tl.float32)
        even, last = level_stats(no_key, zero, level), level_stats(counted.last, zero + 1, zero)
        _emit("uniform", counted.summed * level, even, slots, place, end_row, at, spec, needs)
        last_value = _value_of(at, rows, counted.last, columns, spec)
        _emit("last_state", last_value, last, slots, place, end_row, at, spec, needs)
    if needs.top:
        top_value, only = _value_of(at, rows, found.top, columns, spec), level_stats(found.top, 1 + unknown, unknown)
        _emit("only_max", top_value + unknown, only, slots, place, end_row, at, spec, needs)
        if needs.counts:
            level = found.row_sum * lag * whole.inverse_sum / tl.maximum(counted.allowed - 1, 1).to(tl.float32)
            kept = top_value * (whole.inverse_sum - level) + counted.summed * level
            pooled = Stats(whole.row_max, whole.inverse_sum, whole.log_inverse, found.top, level)
            _emit("keep_max_uniform", kept, pooled, slots, place, end_row, at, spec, needs)


@triton.jit
def _any_slot(slots: "tuple[Slot, ...]", place: Assignment, needs: tl.constexpr, counts: tl.constexpr) -> tl.tensor:
    """Whether a slot on this head needs the scores, or with `counts` the count."""
    found = tl.full([], 0, tl.int1)
    for i in tl.static_range(len(needs.kinds)):
        if needs.count_of[i] if counts else needs.scores_of[i]:
            found = found | includes(slots[i].heads, place.batch, place.head)
    return found


@triton.jit
def _emit(
    kind: tl.constexpr,
    output: tl.tensor,
    stats: Stats,
    slots: "tuple[Slot, ...]",
    place: Assignment,
    end_row: tl.tensor,
    at: Head,
    spec: tl.constexpr,
    needs: tl.constexpr,
) -> None:
    """Write a result to the slots that ask for it on this head."""
    for i in tl.static_range(len(needs.kinds)):
        if needs.kinds[i] == kind:
            end = tl.where(includes(slots[i].heads, place.batch, place.head), end_row, 0)
            if slots[i].output is not None:
                into = locate(slots[i].output, place.batch, place.head, end)
                gained = output * at.dropout_gain if spec.dropout else output
                store(into, place.rows, place.columns[None, :], spec.value_dim, gained)
            if slots[i].stats is not None:
                fields = locate_fields(slots[i].stats, place.batch, place.head, tl.where(place.chunk == 0, end, 0))
                store_stats(fields, place.rows, stats)


@triton.jit
def _write_readings(
    at: Head, read: ReadViews, place: Assignment, end_row: tl.tensor, found: Softmax, stats: Stats, spec: tl.constexpr
) -> Stats:
    """Returns the row's statistics with its top key, and with `level` as `inverse_sum` beside any sink."""
    batch, head, rows, is_empty = place.batch, place.head, place.rows, found.row_sum == 0
    row_max = found.row_max * at.scale if spec.late_scale else found.row_max
    row_sum = tl.where(is_empty, 1.0, found.row_sum)
    with_sink = row_sum
    if read.sinks is not None:
        with_sink += tl.exp(tl.load(read.sinks + head) - finite(row_max))

    # As one tile: stores of single columns make Triton 3.6 fail in its pass on layouts.
    columns = tl.arange(0, 8)[None, :]
    scalars = tl.where(columns == ROW_MAX, row_max, tl.where(columns == ROW_SUM, row_sum, 0.0))
    if spec.entropy:
        entropy = tl.log(row_sum) - found.weighted_logs * LN_2 * stats.inverse_sum
        scalars = tl.where(columns == ENTROPY, entropy, scalars)
    if spec.top_weight:
        scalars = tl.where(columns == TOP_WEIGHT, tl.where(is_empty, 0.0, stats.inverse_sum), scalars)
    if spec.weight_at:
        scalars = tl.where(columns == WEIGHT_AT, found.weight_at * stats.inverse_sum, scalars)

    into = locate(read.rows, batch, head, tl.where(place.chunk == 0, end_row, 0))
    store(into, rows, columns, MASS, scalars)
    if spec.top_weight:
        tl.store(locate(read.top_key, batch, head, 0).data + rows, found.top.to(tl.int64), rows < into.length)
    if spec.groups > 0:
        store(masses_of(into), rows, _groups(spec), read.num_groups, found.mass * stats.inverse_sum)
    return Stats(stats.row_max, stats.inverse_sum, stats.log_inverse, found.top, 1 / with_sink)


@triton.jit
def _groups(spec: tl.constexpr) -> tl.tensor:
    return tl.arange(0, max(spec.groups, 1))[None, :]


@triton.jit
def _softmax_pass(
    at: Head,
    read: ReadViews,
    table: Matrix,
    place: Assignment,
    tiles: Range,
    spec: tl.constexpr,
    needs: tl.constexpr,
) -> Softmax:
    """The online softmax. Under `needs.top` the maximum has been found first, so nothing fades."""
    rows, columns = place.rows, place.columns
    query = hold(at.query, rows, spec.head_dim, spec.key_chunk)
    row_max, row_sum = tl.full([spec.block_m], NEG_INF, tl.float32), tl.zeros([spec.block_m], tl.float32)
    top, top_score, weighted_logs, weight_at = tl.full([spec.block_m], _NO_KEY, tl.int32), row_max, row_sum, row_sum
    mixed = tl.zeros([spec.block_m, spec.value_chunk], tl.float32)
    moved, mass = mixed, tl.zeros([spec.block_m, max(spec.groups, 1)], tl.float32)
    if needs.top:
        top, top_score, row_max = _find_top(at, query, rows, tiles, spec)
    if spec.weight_at:
        asked_key = load_line(locate_line(read.at, place.batch), rows, at.end_row)

    for interior in tl.static_range(spec.loops):
        for offset in range(0, extent(tiles, interior, spec), step(spec.block_n, interior, spec.loops)):
            block = key_block(rows, tiles, offset, step(spec.block_n, interior, spec.loops), interior, spec)
            e, allowed = read_map(at, block, interior, spec), forbid(at, block, interior, spec)
            if spec.lists_labels and spec.branches and interior:
                scores, gain, shift = _score_by_label(at, query, place.first_row, block, interior, spec)
            else:
                scores = score(at, query, block, e, interior, spec).composed
            scores, old_max = tl.where(allowed, scores, NEG_INF), row_max
            if spec.folds and interior:
                row_max = tl.maximum(row_max, tl.fma(tl.max(scores, 1), gain, shift))
                logs = log2_ratio(at, tl.fma(scores, gain, (shift - finite(row_max))[:, None]), spec)
            else:
                if not needs.top:
                    row_max = tl.maximum(row_max, tl.max(scores, 1))
                logs = log2_ratio(at, scores - finite(row_max)[:, None], spec)
            r = tl.where(is_key(block, top[:, None]), 0.0, tl.exp2(logs)) if needs.top else tl.exp2(logs)
            log_fade = log2_ratio(at, old_max - finite(row_max), spec)
            fade, tile_sum = tl.zeros_like(row_sum) + 1 if needs.top else tl.exp2(log_fade), tl.sum(r, 1)

            if spec.entropy:
                may_be_infinite: tl.constexpr = not interior or spec.has_terms
                tile_logs = _sum_of_products(r, _floored(logs) if may_be_infinite else logs)
                weighted_logs = _faded_logs(weighted_logs, row_sum, log_fade) + tile_logs
            row_sum = tl.fma(row_sum, fade, tile_sum)
            if spec.top_weight:  # the edges come before the interior, so a tie may go to the later tile
                first = block.start + _first_zero(logs)
                top = tl.where(row_max > old_max, first, tl.minimum(top, first))
            if spec.weight_at:
                weight_at = tl.fma(weight_at, fade, tl.sum(tl.where(is_key(block, asked_key), r, 0.0), 1))
            if spec.groups > 0:
                mass = tl.fma(mass, fade[:, None], _tile_mass(at, read, place, block, r, tile_sum, interior, spec))

            if not needs.top:
                mixed, moved = mixed * fade[:, None], moved * fade[:, None]
            if needs.mixed:
                # Of the operators on weights, only `multiply` commutes with normalising. `_map_pass` serves the rest.
                multiplies: tl.constexpr = spec.on == "weights" and spec.op == "multiply"
                weights = compose(at, r, tl.where(allowed, e, 0.0), spec) if multiplies else r
                mixed = _mix_values(at, mixed, weights, rows, block.keys, columns, interior, spec)
            if needs.moved:
                targets = move(at, table, True, rows, block.keys, spec)
                moved = _mix_values(at, moved, r, rows, targets, columns, interior, spec)
    top = tl.where(top < _NO_KEY, top, -1)[:, None]
    return Softmax(
        row_max[:, None], row_sum[:, None], mixed, moved, top, top_score[:, None],
        weighted_logs[:, None], weight_at[:, None], mass,
    )  # fmt: skip


@triton.jit
def _score_by_label(
    at: Head, query: tl.tensor, first_row: tl.tensor, block: Block, interior: tl.constexpr, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The scores of a listed tile. With `spec.folds`, they are still to be multiplied by a gain and shifted by row."""
    rows, gain = first_row + tl.arange(0, spec.block_m), at.edits.score_gain
    shift = look_up_label(at, rows, tl.maximum(block.label, 0), True, spec)
    scores = score(at, query, block, tl.zeros([1, 1], tl.float32), interior, spec).before_map
    # Not in an `else`: Triton 3.6 fails on a product that is first used in two branches.
    edited = scores if spec.folds else compose(at, scores, tl.broadcast_to(shift[:, None], scores.shape), spec)
    if block.label < 0:
        edited, gain, shift = compose(at, scores, look_up(at, block, interior, spec), spec), 1.0, tl.zeros_like(shift)
    return edited, gain, shift


@triton.jit
def _tile_mass(
    at: Head,
    read: ReadViews,
    place: Assignment,
    block: Block,
    r: tl.tensor,
    tile_sum: tl.tensor,
    interior: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    is_listed: tl.constexpr = spec.listed and interior
    mass = tl.where(_groups(spec) == block.group, tile_sum[:, None], 0.0)
    if block.group < 0 if is_listed else True:
        line = locate_line(read.groups, place.batch)
        labels = load_labels(line, tl.trans(block.keys), at.seqlen_k, read.num_groups, interior)
        mass = sum_by_group(at, r, labels, _groups(spec), True, spec)
    return mass


@triton.jit
def _floored(log2: tl.tensor) -> tl.tensor:
    """A weight is 0 long before its logarithm gets here, and the product of the two must not be NaN."""
    return tl.maximum(log2, -256.0)


@triton.jit
def _faded_logs(weighted_logs: tl.tensor, row_sum: tl.tensor, log_fade: tl.tensor) -> tl.tensor:
    """`weighted_logs` under a larger maximum. Both terms are negative, so nothing cancels."""
    return tl.exp2(log_fade) * tl.fma(_floored(log_fade), row_sum, weighted_logs)


@triton.jit
def _sum_of_products(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`tl.sum(a * b, 1)` in fused multiply-adds, where a thread holds the same places of each 8 columns.

    On fewer than 64 rows the warps divide the columns instead.
    """
    return tl.sum(a * b if a.shape[0] < 64 else _add_products(a, b, tl.zeros([a.shape[0], 8], tl.float32)), 1)


@triton.jit
def _add_products(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if a.shape[1] == total.shape[1]:
        total = tl.fma(a, b, total)
    else:
        a_left, a_right = tl.split(tl.reshape(a, [a.shape[0], 2, a.shape[1] // 2]).permute(0, 2, 1))
        b_left, b_right = tl.split(tl.reshape(b, [b.shape[0], 2, b.shape[1] // 2]).permute(0, 2, 1))
        total = _add_products(a_right, b_right, _add_products(a_left, b_left, total))
    return total


@triton.jit
def _first_zero(logs: tl.tensor) -> tl.tensor:
    """The place of each row's first +0, or `_NO_KEY`. Read as unsigned bits, every negative number is above that."""
    places = tl.arange(0, logs.shape[1])[None, :].to(tl.uint32)
    return tl.minimum(tl.min(logs.to(tl.uint32, bitcast=True) + places, 1), _NO_KEY).to(tl.int32)


@triton.jit
def _find_top(
    at: Head, query: tl.tensor, rows: tl.tensor, tiles: Range, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's top key or -1, its score, and the runner-up's score.

    The loop only keeps the scores of each row's best tile. The key is looked for in those once, afterwards.
    """
    top_score = tl.full([spec.block_m], NEG_INF, tl.float32)
    runner_up, best_start = top_score, tl.zeros([spec.block_m], tl.int32)
    best = tl.full([spec.block_m, spec.block_n], NEG_INF, tl.float32)
    for interior in tl.static_range(spec.loops):
        for offset in range(0, extent(tiles, interior, spec), spec.block_n):
            block = key_block(rows, tiles, offset, spec.block_n, interior, spec)
            scores = score(at, query, block, read_map(at, block, interior, spec), interior, spec).composed
            scores = tl.where(forbid(at, block, interior, spec), scores, NEG_INF)
            tile_max = tl.max(scores, 1)
            wins = (tile_max > top_score) | ((tile_max == top_score) & (block.start < best_start))
            runner_up = tl.maximum(runner_up, tl.where(wins, top_score, tile_max))
            top_score, best_start = tl.where(wins, tile_max, top_score), tl.where(wins, block.start, best_start)
            best = tl.where(wins[:, None], scores, best)

    places = tl.arange(0, spec.block_n)[None, :]
    place = tl.min(tl.where(best == top_score[:, None], places, spec.block_n), 1)
    runner_up = tl.maximum(runner_up, tl.max(tl.where(places == place[:, None], NEG_INF, best), 1))
    return tl.where(top_score == NEG_INF, -1, best_start + place), top_score, runner_up


@triton.jit
def _tested_block(rows: tl.tensor, start: tl.tensor, spec: tl.constexpr) -> Block:
    return Block(rows, start + tl.arange(0, spec.block_n)[None, :], start, 0, 0)


@triton.jit
def _map_pass(at: Head, rows: tl.tensor, columns: tl.tensor, tiles: Range, spec: tl.constexpr) -> tl.tensor:
    """The values mixed by the map itself. `add`, `average` and `replace` on the weights are linear in that."""
    total = tl.zeros([spec.block_m, spec.value_chunk], tl.float32)
    # Not pipelined: Triton 3.6 would load the next tile of the map into registers that a product is still reading.
    for offset in tl.range(0, tiles.end - tiles.start, spec.block_n, num_stages=1):
        block = _tested_block(rows, tiles.start + offset, spec)
        e = tl.where(forbid(at, block, False, spec), read_map(at, block, False, spec), 0.0)
        e = tl.broadcast_to(e, [spec.block_m, spec.block_n])
        total = _mix_values(at, total, e, rows, block.keys, columns, False, spec)
    return total


@triton.jit
def _count_pass(
    at: Head, rows: tl.tensor, columns: tl.tensor, tiles: Range, spec: tl.constexpr, needs: tl.constexpr
) -> Count:
    count, last = tl.zeros([spec.block_m], tl.int32), tl.full([spec.block_m], -1, tl.int32)
    summed = tl.zeros([spec.block_m, spec.value_chunk], tl.float32)
    for offset in range(0, tiles.end - tiles.start, spec.block_n):
        block = _tested_block(rows, tiles.start + offset, spec)
        allowed = forbid(at, block, False, spec)
        count += tl.sum(allowed.to(tl.int32), 1)
        last = tl.maximum(last, tl.max(tl.where(allowed, block.keys, -1), 1))
        if needs.summed:
            ones = tl.broadcast_to(tl.where(allowed, 1.0, 0.0), [spec.block_m, spec.block_n])
            summed = _mix_values(at, summed, ones, rows, block.keys, columns, False, spec)
    return Count(count[:, None], last[:, None], summed)


@triton.jit
def _mix_values(
    at: Head,
    total: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    columns: tl.tensor,
    interior: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    weights = dropout(at, weights, rows, keys, spec)
    return mix(total, weights, at.value, keys, columns, spec.value_dim, interior, spec.precision, again=False)


@triton.jit
def _value_of(at: Head, rows: tl.tensor, key: tl.tensor, columns: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """What a weight of 1 on each row's `key` adds to its output. Zeros where `key` is -1."""
    if spec.value_dim == 0:
        found = tl.zeros([key.shape[0], spec.value_chunk], tl.float32)
    else:
        key = tl.where(key < 0, at.seqlen_k, key)
        value = load(at.value, key, columns[None, :], spec.value_dim)
        found = dropout(at, tl.full(key.shape, 1.0, tl.float32), rows, key, spec) * value.to(tl.float32)
    return found


@triton.jit
def _moved_value_of(
    at: Head, table: Matrix, rows: tl.tensor, key: tl.tensor, columns: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """The same, once the derangement has moved that weight."""
    return _value_of(at, rows, move(at, table, True, rows, tl.where(key < 0, at.seqlen_k, key), spec), columns, spec)


@triton.jit
def _split_range(at: Head, first_row: tl.tensor, split: tl.tensor, split_keys: tl.tensor, spec: tl.constexpr) -> Range:
    """One split's keys. The splits start at the tile in which the first query's window does."""
    low = split * split_keys
    if spec.window:
        low += round_down(tl.maximum(at.edits.lower_diagonal, 0), spec.block_n)
    return key_range(at, first_row, low, tl.minimum(low + split_keys, at.seqlen_k), spec)


@triton.jit
def _sum_at(x: Matrix, place: tl.constexpr, spec: tl.constexpr) -> Matrix:
    return Matrix(x.data + PART_FIELDS + place * spec.value_dim, x.row, x.column, x.length)


@triton.jit
def _scalars_of(x: Matrix, chunk: tl.tensor) -> Matrix:
    """Each chunk of a wide output finds the same scalars, and the first stores them."""
    return Matrix(x.data, x.row, x.column, tl.where(chunk == 0, x.length, 0))


@triton.jit
def _store_sum(parts: Parts, place: tl.constexpr, columns: tl.tensor, total: tl.tensor, spec: tl.constexpr) -> None:
    store(_sum_at(parts.buffer, place, spec), parts.first, columns[None, :], spec.value_dim, total)


@triton.jit
def _store_softmax(parts: Parts, place: Assignment, found: Softmax, spec: tl.constexpr, needs: tl.constexpr) -> None:
    scalars = _scalars_of(parts.buffer, place.chunk)
    store_field(scalars, parts.first, _ROW_MAX, found.row_max)
    store_field(scalars, parts.first, _ROW_SUM, found.row_sum)
    if needs.top or spec.top_weight:
        store_index(scalars, parts.first, _TOP, found.top)
        store_field(scalars, parts.first, _TOP_SCORE, found.top_score if needs.top else found.row_max)
    if spec.entropy:
        store_field(scalars, parts.first, _WEIGHTED_LOGS, found.weighted_logs)
    if spec.weight_at:
        store_field(scalars, parts.first, _WEIGHT_AT, found.weight_at)
    if needs.mixed:
        _store_sum(parts, 0, place.columns, found.mixed, spec)
    if needs.moved:
        _store_sum(parts, needs.mixed, place.columns, found.moved, spec)
    if spec.groups > 0:
        store(_sum_at(scalars, needs.mixed, spec), parts.first, _groups(spec), spec.groups, found.mass)


@triton.jit
def _store_count(parts: Parts, place: Assignment, found: Count, spec: tl.constexpr, needs: tl.constexpr) -> None:
    scalars = _scalars_of(parts.buffer, place.chunk)
    store_index(scalars, parts.first, _ALLOWED, found.allowed)
    store_index(scalars, parts.first, _LAST, found.last)
    if needs.summed:
        _store_sum(parts, needs.mixed + needs.moved + needs.mapped, place.columns, found.summed, spec)


@triton.jit
def _down(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 0, keep_dims=True)


@triton.jit
def _load_score(x: Matrix, splits: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.where(splits < x.length, load_field(x, splits, field), NEG_INF)


@triton.jit
def _merge_softmax(
    at: Head, table: Matrix, row: tl.tensor, columns: tl.tensor, parts: Parts, spec: tl.constexpr, needs: tl.constexpr
) -> Softmax:
    """Under `needs.top` each split has left out its own top key. All but the best of those join the sums here."""
    x, every = parts.buffer, parts.first + tl.arange(0, MOST_SPLITS)[:, None]
    maxima = _load_score(x, every, _ROW_MAX)
    top, top_score = tl.full([1, 1], -1, tl.int32), tl.full([1, 1], NEG_INF, tl.float32)
    if needs.top or spec.top_weight:
        tops, top_scores = load_index(x, every, _TOP), _load_score(x, every, _TOP_SCORE)
        top_score = tl.max(top_scores, 0, keep_dims=True)
        top = tl.min(tl.where(top_scores == top_score, tops, at.seqlen_k), 0, keep_dims=True)
        maxima = tl.maximum(maxima, tl.where(tops == top, NEG_INF, top_scores))
    row_max = tl.max(maxima, 0, keep_dims=True)

    row_sum = tl.zeros([_MERGE_STEP, 1], tl.float32)
    mixed = tl.zeros([_MERGE_STEP, spec.value_chunk], tl.float32)
    weighted_logs, weight_at, moved = row_sum, row_sum, mixed
    mass = tl.zeros([_MERGE_STEP, max(spec.groups, 1)], tl.float32)
    for start in range(parts.first, x.length, _MERGE_STEP):
        splits = start + tl.arange(0, _MERGE_STEP)[:, None]
        log_fade = log2_ratio(at, _load_score(x, splits, _ROW_MAX) - finite(row_max), spec)
        fade, sums = tl.exp2(log_fade), load_field(x, splits, _ROW_SUM)
        row_sum += fade * sums
        if spec.entropy:
            weighted_logs += _faded_logs(load_field(x, splits, _WEIGHTED_LOGS), sums, log_fade)
        if spec.weight_at:
            weight_at += fade * load_field(x, splits, _WEIGHT_AT)
        if spec.groups > 0:
            mass += fade * load(_sum_at(x, needs.mixed, spec), splits, _groups(spec), spec.groups)
        if needs.mixed:
            mixed += fade * load(_sum_at(x, 0, spec), splits, columns[None, :], spec.value_dim)
        if needs.moved:
            moved += fade * load(_sum_at(x, needs.mixed, spec), splits, columns[None, :], spec.value_dim)
        if needs.top:
            keys = load_index(x, splits, _TOP)
            r = tl.where(keys == top, 0.0, exp(at, _load_score(x, splits, _TOP_SCORE) - finite(row_max), spec))
            row_sum += r
            if needs.mixed:
                mixed += r * _value_of(at, row, keys, columns, spec)
            if needs.moved:
                moved += r * _moved_value_of(at, table, row, keys, columns, spec)
    return Softmax(
        row_max, _down(row_sum), _down(mixed), _down(moved), top, top_score,
        _down(weighted_logs), _down(weight_at), _down(mass),
    )  # fmt: skip


@triton.jit
def _merge_sum(parts: Parts, place: tl.constexpr, columns: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    total = tl.zeros([_MERGE_STEP, spec.value_chunk], tl.float32)
    for start in range(parts.first, parts.buffer.length, _MERGE_STEP):
        splits = start + tl.arange(0, _MERGE_STEP)[:, None]
        total += load(_sum_at(parts.buffer, place, spec), splits, columns[None, :], spec.value_dim)
    return _down(total)


@triton.jit
def _merge_count(parts: Parts, columns: tl.tensor, spec: tl.constexpr, needs: tl.constexpr) -> Count:
    every = parts.first + tl.arange(0, MOST_SPLITS)[:, None]
    allowed = _down(tl.maximum(load_index(parts.buffer, every, _ALLOWED), 0))
    last = tl.max(load_index(parts.buffer, every, _LAST), 0, keep_dims=True)
    summed = tl.zeros([1, spec.value_chunk], tl.float32)
    if needs.summed:
        summed = _merge_sum(parts, needs.mixed + needs.moved + needs.mapped, columns, spec)
    return Count(allowed, last, summed)
