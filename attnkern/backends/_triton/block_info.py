"""Which tile a program owns, which tiles it steps along, and how little it has to do on each.

A range of tiles has an interior, where no row starts or ends and there is no padding. The tiles on both sides of that
are its edges. Each has a loop of its own, and `interior` says which:

    for interior in tl.static_range(spec.loops):
        for offset in range(0, extent(tiles, interior, spec), step(side, interior, spec.loops)):
            block = key_block(rows, tiles, offset, step(side, interior, spec.loops), interior, spec)

With `spec.listed`, `list_kernel` has gone through the interior beforehand. It leaves out the tiles that are wholly
forbidden or knocked out, notes which have one label, and moves those that need no test to a third loop, `CLEAN`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnkern._core.call import Call
from attnkern.backends import _buffers
from attnkern.backends._triton.arguments import Inputs, View, constant, constants, table, varies
from attnkern.backends._triton.launch import Launcher
from attnkern.backends._triton.memory import (
    Block,
    chunk_columns,
    load_labels,
    load_line,
    load_term,
    locate,
    locate_line,
    peel,
    round_down,
)
from attnkern.backends._triton.score_mod import (
    CLEAN,
    NEG_INF,
    SCAN_STEP,
    Head,
    look_up_cells,
    look_up_label,
    open_head,
    permits,
    table_labels,
)
from attnkern.backends._triton.spec import Spec, differs_by_head

# An entry of a list has 16 bits for the tile's number, then 9 for `Block.label` + 1, and then `Block.group` + 1.
_MOST_LABELS = tl.constexpr(511)
_TILES = tl.constexpr(32)  # that `list_kernel` takes at a time
_MODERATE = tl.constexpr(64.0)  # a shift beyond this would round the scores, which only the path of mixed tiles does


class TileList(NamedTuple):
    """In memory: the two counts, the entries that need tests, a gap, and the clean ones from the end backwards."""

    first: tl.tensor
    last: tl.tensor
    tested: tl.tensor  # these two count positions, not tiles
    clean: tl.tensor


class Range(NamedTuple):
    start: tl.tensor
    interior_start: tl.tensor
    interior_end: tl.tensor
    end: tl.tensor
    listed: Any  # a `TileList`, or a placeholder


@triton.jit
def key_range(at: Head, first_row: tl.tensor, low: tl.tensor, high: tl.tensor, spec: tl.constexpr) -> Range:
    """The keys from `low` up to `high` that some row of a tile may see.

    `at` was opened for the tile's rows, and `low` is a multiple of the tile's width.
    """
    if spec.window or spec.first_keys:
        low = tl.maximum(low, at.key.first)
    if spec.causal:
        high = tl.minimum(high, at.key.length)
    if spec.key_mask:
        low, high, _ = _allowed_span(at, at.edits.key_mask, 1, low, high, SCAN_STEP)
    start, end, gapless = _unpadded(at, low, high, SCAN_STEP, spec)
    all_see_from, all_see_to = start, tl.where(gapless, end, 0)
    if spec.window or spec.first_keys:
        all_see_from = tl.maximum(start, at.edits.latest_first_key)
    if spec.causal:
        all_see_to = tl.minimum(all_see_to, first_row + at.diagonal + 1)
    return _tiled(round_down(start, spec.block_n), all_see_from, all_see_to, end, spec.block_n, spec)


@triton.jit
def query_range(at: Head, first_key: tl.tensor, first_row: tl.tensor, spec: tl.constexpr) -> Range:
    """The rows from `first_row` on that may see some key of a tile."""
    end_key = first_key + spec.block_n
    low, high, gapless = _unpadded(at, first_key, tl.minimum(end_key, at.seqlen_k), spec.block_n, spec)
    whole = gapless & (high - low == spec.block_n)
    if spec.key_mask:
        low, high, _ = _allowed_span(at, at.edits.key_mask, 1, low, high, spec.block_n)
    start, end = first_row, tl.where(low < high, at.end_row, 0)
    sees_all_from, sees_all_to = first_row, tl.where(whole, end, 0)
    if spec.causal:
        start = tl.maximum(first_row, round_down(low - at.diagonal, spec.block_m))
        sees_all_from = tl.maximum(first_row, end_key - 1 - at.diagonal)
    if spec.window:
        end = tl.minimum(end, high - at.edits.lower_diagonal)
        sees_all_to = tl.minimum(sees_all_to, first_key + 1 - at.edits.lower_diagonal)
    if spec.first_keys:
        end, first_late = _rows_by_first_key(at, start, end, first_key, high)
        sees_all_to = tl.minimum(sees_all_to, first_late)
    return _tiled(start, sees_all_from, sees_all_to, end, spec.block_m, spec)


@triton.jit
def _rows_by_first_key(
    at: Head, first_row: tl.tensor, end_row: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The end of the rows whose first key lies before `high`, and the first row whose first key lies after `low`."""
    end = tl.zeros([SCAN_STEP], tl.int32)
    first_late = end + end_row
    for start in tl.range(first_row, end_row, SCAN_STEP, num_stages=1):
        rows = start + tl.arange(0, SCAN_STEP)
        first_keys = load_line(at.edits.first_keys, rows, end_row)
        end = tl.where((rows < end_row) & (first_keys < high), rows + 1, end)
        first_late = tl.where(first_keys > low, tl.minimum(first_late, rows), first_late)
    return tl.max(end), tl.min(first_late)


@triton.jit
def _unpadded(
    at: Head, low: tl.tensor, high: tl.tensor, size: tl.constexpr, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`low` and `high` without the padding of a mask that the rows share, and whether it allows all between."""
    gapless = tl.full([], 1, tl.int1)
    if spec.mask == "shared":
        low, high, gapless = _allowed_span(at, at.mask.data, at.mask.column, low, high, size)
    return low, high, gapless


@triton.jit
def _allowed_span(
    at: Head, mask: tl.tensor, stride: tl.tensor, low: tl.tensor, high: tl.tensor, size: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Within `low` and `high`: the first key that `mask` allows, the end of those keys, and whether they have no gap.

    If it allows none, the first is at or after the end.
    """
    count = tl.zeros([size], tl.int32)
    first, end = count + tl.maximum(low, high), count + tl.minimum(low, high)
    for start in tl.range(low, high, size, num_stages=1):
        keys = start + tl.arange(0, size)
        allowed = permits(at, tl.load(mask + keys * stride, keys < high, other=0)) & (keys < high)
        first, end = tl.where(allowed, tl.minimum(first, keys), first), tl.where(allowed, keys + 1, end)
        count += allowed.to(tl.int32)
    low, high = tl.min(first), tl.max(end)
    return low, high, tl.sum(count) == high - low


@triton.jit
def _tiled(
    start: tl.tensor, low: tl.tensor, high: tl.tensor, end: tl.tensor, size: tl.constexpr, spec: tl.constexpr
) -> Range:
    """Tiles of `size` from `start` up to `end`, where those that lie between `low` and `high` are interior."""
    if spec.loops == 1:
        interior_start, interior_end = start, start
    else:
        interior_start = start + round_down(low - start + size - 1, size)
        interior_end = tl.maximum(interior_start, start + round_down(tl.maximum(high - start, 0), size))
    return Range(start, interior_start, interior_end, end, 0)


@triton.jit
def only_if(tiles: Range, wanted: tl.tensor, spec: tl.constexpr) -> Range:
    """Empty unless some row has `wanted`."""
    factor = tl.where(wanted, 1, 0)
    if len(factor.shape) > 0:
        factor = tl.max(factor)
    listed = tiles.listed
    if spec.listed:
        listed = TileList(listed.first, listed.last, listed.tested * factor, listed.clean * factor)
    start, end = tiles.start * factor, tiles.end * factor
    return Range(start, tiles.interior_start * factor, tiles.interior_end * factor, end, listed)


@triton.constexpr_function
def step(side: int, interior: int, loops: int) -> int:
    """The tests on an edge take registers, so a long side of a tile is halved there."""
    return side // 2 if loops > 1 and not interior and side > 32 else side


@triton.jit
def extent(tiles: Range, interior: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """Loops count from 0 up to this. Triton 3.9 forgets every alignment in a loop whose start came from a reduction."""
    found = tiles.interior_end - tiles.interior_start
    if not interior:
        found = tiles.end - tiles.start - found
    elif spec.listed:
        found = tiles.listed.clean if interior == CLEAN else tiles.listed.tested
    return found


@triton.jit
def find_tile(
    tiles: Range, offset: tl.tensor, side: tl.constexpr, interior: tl.constexpr, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first position of the tile at `offset` of a loop, and its `Block.label` and `Block.group`."""
    entry = tl.full([], 0, tl.int32)
    if not interior:  # the loop over the edges jumps the interior
        start = tiles.start + offset
        start += tl.where(start < tiles.interior_start, 0, tiles.interior_end - tiles.interior_start)
    elif spec.listed:
        place = (tl.cast(offset, tl.uint32) // side).to(tl.int32)
        entry = tl.load(tiles.listed.last - place if interior == CLEAN else tiles.listed.first + place)
        start = (entry & 0xFFFF) * side
    else:
        start = tiles.interior_start + offset
    label = (entry >> 16 & _MOST_LABELS) - 1
    if spec.map == "spread":  # where any position of the tile stands for its label
        label = start if interior == CLEAN and not spec.branches else tl.where(label < 0, -1, start)
    return start, label, (entry >> 25) - 1


@triton.jit
def key_block(
    rows: tl.tensor, tiles: Range, offset: tl.tensor, width: tl.constexpr, interior: tl.constexpr, spec: tl.constexpr
) -> Block:
    start, label, group = find_tile(tiles, offset, spec.block_n, interior, spec)
    return Block(rows, start + tl.arange(0, width)[None, :], start, label, group)


@triton.jit
def row_block(
    keys: tl.tensor, first_key: tl.tensor, tiles: Range, offset: tl.tensor, interior: tl.constexpr, spec: tl.constexpr
) -> Block:
    """On tiles of keys by queries."""
    start, label, group = find_tile(tiles, offset, spec.block_m, interior, spec)
    return Block(start + tl.arange(0, step(spec.block_m, interior, spec.loops))[None, :], keys, first_key, label, group)


@triton.jit
def with_list(
    tiles: Range, lists: View | None, batch: tl.tensor, head: tl.tensor, tile: tl.tensor, side: tl.constexpr
) -> Range:
    """`tile` is the number of the program's own tile, and `side` the length of those that it steps along."""
    listed = tiles.listed
    if lists is not None:
        x = locate(lists, batch, head, 0)
        counts = x.data + tile * x.row
        listed = TileList(counts + 2, counts + x.row - 1, tl.load(counts) * side, tl.load(counts + 1) * side)
    return Range(tiles.start, tiles.interior_start, tiles.interior_end, tiles.end, listed)


class Assignment(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    key_head: tl.tensor
    rows: tl.tensor
    first_row: tl.tensor
    end_row: tl.tensor
    chunk: tl.tensor
    columns: tl.tensor


@triton.jit
def assign(x: Inputs, program: tl.tensor, width: tl.constexpr, size: tl.constexpr, spec: tl.constexpr) -> Assignment:
    """A tile of rows, and `size` of a result's `width` columns.

    One sequence's heads run together, since they share its map. Late rows go first: causal ones take longest.
    A packed tile holds all the query heads of one key head, row by row, so that they load its keys and values once.
    """
    packing: tl.constexpr = x.group if spec.packed else 1
    chunks: tl.constexpr = max(1, (width + size - 1) // size)
    tiles = tl.cdiv((x.end_row - x.first_row) * packing, spec.block_m)
    program, chunk = peel(program, chunks)
    program, head = peel(program, x.heads // packing)
    batch, tile = peel(program, tiles)
    first = (tiles - 1 - tile) * spec.block_m
    lines = first + tl.arange(0, spec.block_m)[:, None]
    key_head = head * packing // x.group
    if spec.packed:
        head = head * packing + lines % packing
    first_row, end_row = x.first_row + first // packing, x.first_row + tl.cdiv(first + spec.block_m, packing)
    columns = chunk_columns(chunk, width, size)
    return Assignment(batch, head, key_head, x.first_row + lines // packing, first_row, end_row, chunk, columns)


@triton.jit
def open_rows(x: Inputs, place: Assignment, spec: tl.constexpr) -> Head:
    return open_head(x, place.batch, place.head, place.key_head, place.first_row, place.end_row, spec)


@triton.jit
def keys_of(at: Head, place: Assignment, lists: View | None, spec: tl.constexpr) -> Range:
    """All the keys that a program's rows need."""
    tiles = key_range(at, place.first_row, tl.full([], 0, tl.int32), at.seqlen_k, spec)
    return with_list(tiles, lists, place.batch, place.head, place.first_row // spec.block_m, spec.block_n)


@triton.jit
def keys_in_groups(
    at: Head,
    place: Assignment,
    line: tl.tensor,
    groups: tl.tensor,
    first: tl.tensor,
    count: tl.constexpr,
    spec: tl.constexpr,
) -> Range:
    """Of those, the tiles from the first to the last key whose label is among `count` groups from `first`."""
    end = tl.zeros([SCAN_STEP], tl.int32)
    low = end + at.seqlen_k
    for start in tl.range(0, at.seqlen_k, SCAN_STEP, num_stages=1):
        keys = start + tl.arange(0, SCAN_STEP)
        labels = load_labels(line, keys, at.seqlen_k, groups)
        is_member = (labels >= first) & (labels < first + count) & (keys < at.seqlen_k)
        low, end = tl.where(is_member, tl.minimum(low, keys), low), tl.where(is_member, keys + 1, end)
    return key_range(at, place.first_row, round_down(tl.min(low), spec.block_n), tl.max(end), spec)


class TileLists:
    """Makes the lists of one kernel, for calls with one signature. Heads share theirs if nothing tells them apart."""

    def __init__(self, call: Call, spec: Spec, owns_keys: bool = False) -> None:
        self._by_head = differs_by_head(call) or (
            spec.lists_labels and (varies(call.map, 1) or not all(call.compose_heads))
        )
        self._spec, self._owns_keys = spec, owns_keys
        self._constants = (
            constant(owns_keys),
            constants(spec._replace(map="gathered") if spec.map == "spread" else spec),
        )
        self._launch = Launcher(list_kernel, call.query.device, warps=8, stages=1)

    def __call__(self, x: Inputs, batch: int, groups: View | None = None, num_groups: int = 0) -> tuple[Inputs, View]:
        """The inputs, with the table spread if the kernel reads it that way, and the lists."""
        spec, heads, spread = self._spec, x.heads if self._by_head else 1, None
        own, stepped = (-(-x.end_row // spec.block_m), -(-x.seqlen_k // spec.block_n))[:: -1 if self._owns_keys else 1]
        lists = self._table(x, (batch, heads, own, 2 + stepped), torch.int32)
        if spec.map == "spread":
            size = (
                (x.edits.table_columns, stepped * spec.block_m)
                if self._owns_keys
                else (x.edits.table_rows, stepped * spec.block_n)
            )
            spread = self._table(x, (batch, heads, *size), torch.float32)
        self._launch(batch * heads * own, x, groups, num_groups, lists, spread, heads, *self._constants)
        return x if spread is None else x._replace(map=spread), lists

    def _table(self, x: Inputs, shape: Sequence[int], dtype: torch.dtype) -> View:
        buffer = _buffers.empty(x.query[0], shape, dtype)
        return table(buffer, (buffer.stride(0), buffer.stride(1) * self._by_head, shape[3], 1))


@triton.jit
def list_kernel(
    x: Inputs,
    groups: View | None,
    num_groups: int,
    lists: View,
    spread: View | None,
    heads: int,
    owns_keys: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    """Write the `TileList` of one tile of rows, or of keys. And its share of `spread`. `groups` are those of `mass`."""
    own_side: tl.constexpr = spec.block_n if owns_keys else spec.block_m
    side: tl.constexpr = spec.block_m if owns_keys else spec.block_n
    length = x.seqlen_k if owns_keys else x.end_row
    program, head = peel(tl.program_id(0), heads)
    batch, tile = peel(program, tl.cdiv(length, own_side))
    first = tile * own_side
    own = tl.minimum(first + tl.arange(0, own_side), length - 1)[:, None]
    if owns_keys:
        at = open_head(x, batch, head, head // x.group, 0, x.end_row, spec)
        tiles = query_range(at, first, 0, spec)
    else:
        at = open_head(x, batch, head, head // x.group, first, first + own_side, spec)
        tiles = key_range(at, first, tl.full([], 0, tl.int32), x.seqlen_k, spec)
    if spec.lists_labels:
        is_named = _is_named(at, own, owns_keys, spec)
    into = locate(lists, batch, head, 0)
    counts, tested, clean = into.data + tile * into.row, 0, 0

    for start in range(tiles.interior_start, tiles.interior_end, _TILES * side):
        starts = start + tl.arange(0, _TILES) * side
        live, dirty = starts < tiles.interior_end, tl.full([_TILES], spec.loops < 3, tl.int1)
        positions = tl.minimum(starts, tiles.interior_end - side)[:, None] + tl.arange(0, side)[None, :]
        entries = starts // side
        if spec.key_mask:
            flags = (load_line(at.edits.key_mask, tl.trans(own) if owns_keys else positions, 0, True) != 0).to(tl.int32)
            live, dirty = live & (tl.max(flags, 1) > 0), dirty | (tl.min(flags, 1) == 0)
        if spec.lists_mask:
            allowed, touched = _count_mask(at, own, first, start, tiles.interior_end, side, owns_keys, spec)
            live, dirty = live & (allowed > 0), dirty | (touched > 0)
        if spec.lists_labels:
            label = tl.where(is_named, _one_label(table_labels(at, positions, owns_keys, True)), 0)
            label = tl.where(label < _MOST_LABELS, label, -1)
            if spec.shifts:
                e = look_up_label(at, own, tl.maximum(label, 0)[None, :], not owns_keys, spec)
                knocked_out = e == NEG_INF
                label = tl.where(_all(knocked_out | (tl.abs(e) <= _MODERATE)), label, -1)
                if spec.skips_knocked_out:
                    live = live & ~((label >= 0) & _all(knocked_out))
            entries += (label + 1) << 16
            if not spec.branches:
                dirty = dirty | (label < 0)
        if groups is not None:
            entries += (_one_label(load_labels(locate_line(groups, batch), positions, 0, num_groups, True)) + 1) << 25

        is_tested, is_clean = (live & dirty).to(tl.int32), (live & ~dirty).to(tl.int32)
        places = tl.where(dirty, 1 + tested + tl.cumsum(is_tested, 0), into.row - clean - tl.cumsum(is_clean, 0))
        tl.store(counts + places, entries, live)
        tested, clean = tested + tl.sum(is_tested), clean + tl.sum(is_clean)
    tl.store(counts, tested)
    tl.store(counts + 1, clean)

    if spread is not None:
        rows, groups_here = locate(spread, batch, head, 0), at.edits.table_columns if owns_keys else at.edits.table_rows
        for start in range(tile * side, rows.row.to(tl.int32), tl.cdiv(length, own_side) * side):
            others, labels = (
                start + tl.arange(0, side)[None, :],
                tl.minimum(tl.arange(0, _TILES), groups_here - 1)[:, None],
            )
            cells = look_up_cells(at, labels, table_labels(at, others, owns_keys, False), not owns_keys, spec)
            tl.store(rows.data + labels * rows.row + others, cells)


@triton.jit
def _one_label(labels: tl.tensor) -> tl.tensor:
    """For each row of `labels`, the one that all its entries have, or -1."""
    lowest = tl.min(labels, 1)
    return tl.where(lowest == tl.max(labels, 1), lowest, -1)


@triton.jit
def _all(flags: tl.tensor) -> tl.tensor:
    return tl.min(flags.to(tl.int32), 0) > 0


@triton.jit
def _is_named(at: Head, own: tl.tensor, owns_keys: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """Whether the table may change a score of these positions. If not, any one label serves for all their tiles."""
    groups = at.edits.table_rows if owns_keys else at.edits.table_columns
    changes = tl.full([own.shape[0], _TILES], spec.op != "add" and spec.op != "multiply", tl.int1)
    for start in range(0, groups, _TILES):
        e = look_up_label(at, own, tl.minimum(start + tl.arange(0, _TILES), groups - 1)[None, :], not owns_keys, spec)
        changes = changes | (e != (1.0 if spec.op == "multiply" else 0.0))
    return tl.max((changes & at.composed).to(tl.int32)) > 0


@triton.jit
def _count_mask(
    at: Head,
    own: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    side: tl.constexpr,
    owns_keys: tl.constexpr,
    spec: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For `_TILES` tiles from `start`: the rows in which the mask allows a key, and in which it changes a score."""
    found = tl.zeros([_TILES], tl.int32)
    for offset in range(0, tl.minimum(end - start, _TILES * side), side):
        others = start + offset + tl.arange(0, side)
        if owns_keys:
            block = Block(others[:, None], first + tl.arange(0, own.shape[0])[None, :], first, 0, 0)
        else:
            block = Block(own, others[None, :], start + offset, 0, 0)
        mask = load_term(at.mask, block, at.seqlen_k, tl.full([], 1, tl.int1), spec.mask, True)
        allowed = permits(at, mask)
        touched = ~allowed | (mask.to(tl.float32) != 0) if spec.float_mask else ~allowed
        both = tl.sum(tl.max(allowed.to(tl.int32), 1) + (tl.max(touched.to(tl.int32), 1) << 16))
        found = tl.where(tl.arange(0, _TILES) * side == offset, both, found)
    return found & 0xFFFF, found >> 16
