"""One head of a call's inputs, as the steps of a kernel read it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkern.backends._triton._arguments import Inputs, includes
from attnkern.backends._triton._hash import absorb, seeded
from attnkern.backends._triton._labels import load_line, locate_line
from attnkern.backends._triton._memory import Matrix, locate, starting_at

SCAN_STEP = tl.constexpr(512)  # positions a step, in a loop over a whole sentence's flags or first keys


class HeadEdits(NamedTuple):
    """One head of `Edits`. The first four are lines, as `_labels.py` reads them."""

    first_keys: tl.tensor
    key_mask: tl.tensor
    query_groups: tl.tensor
    key_groups: tl.tensor
    lower_diagonal: tl.tensor
    latest_first_key: tl.tensor  # among the rows that the head was opened for. The earliest is `Head.key.first`.
    cap_gain: tl.tensor
    table_rows: tl.tensor
    table_columns: tl.tensor


class Head(NamedTuple):
    """One query head of one sentence. Where a tile packs several heads, what differs among them has a value a row."""

    query: Matrix
    key: Any  # these two are a `LateMatrix` under a window or first keys, and else a `Matrix`
    value: Any
    mask: Matrix
    bias: Matrix
    map: Matrix
    end_row: tl.tensor
    seqlen_k: tl.tensor
    diagonal: tl.tensor
    scale: tl.tensor  # the factor of `q·k`, or under a cap that of its hyperbolic tangent
    mask_threshold: tl.tensor
    composed: tl.tensor  # whether the map applies to this head
    dropout_state: tl.tensor
    dropout_threshold: tl.tensor
    dropout_gain: tl.tensor
    edits: Any  # `HeadEdits`, or a placeholder


@triton.jit
def open_head(
    x: Inputs,
    batch: tl.tensor,
    head: tl.tensor,
    key_head: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    spec: tl.constexpr,
) -> Head:
    """For the query rows from `first_row` up to `end_row`. Keys and values beyond all their windows read as 0."""
    state = 0
    if x.dropout_seeds is not None:
        state = absorb(seeded(tl.load(x.dropout_seeds + batch)), head)
    end_key = x.seqlen_k
    if spec.causal:
        end_key = tl.minimum(end_key, tl.minimum(end_row, x.end_row) + x.diagonal)
    key, value = locate(x.key, batch, key_head, end_key), locate(x.value, batch, key_head, end_key)

    edits = 0
    if spec.edits:  # Triton 3.6 cannot compare a tuple that holds `None` with `None`
        first_keys = locate_line(x.edits.first_keys, batch)
        earliest, latest = _first_keys(x, first_keys, first_row, tl.minimum(end_row, x.end_row), spec)
        if spec.window or spec.first_keys:
            key = starting_at(key, earliest)
            if x.value is not None:
                value = starting_at(value, earliest)
        edits = HeadEdits(  # type: ignore[assignment]
            first_keys,
            locate_line(x.edits.key_mask, batch),
            locate_line(x.edits.query_groups, batch),
            locate_line(x.edits.key_groups, batch),
            x.edits.lower_diagonal,
            latest,
            x.edits.cap_gain,
            x.edits.table_rows,
            x.edits.table_columns,
        )

    first_head = key_head * x.group if spec.packed else head  # stands for the group in a term that it shares
    return Head(
        locate(x.query, batch, head, x.end_row),
        key,
        value,
        locate(x.mask, batch, first_head if spec.mask == "shared" else head, x.end_row),
        locate(x.bias, batch, first_head if spec.bias == "shared" else head, x.end_row),
        locate(x.map, batch, first_head if spec.map == "shared" else head, x.end_row),
        x.end_row,
        x.seqlen_k,
        x.diagonal,
        x.scale if spec.softcap == "" else x.edits.softcap,
        x.mask_threshold,
        includes(x.compose_heads, head),
        state,
        x.dropout_threshold,
        x.dropout_gain,
        edits,
    )


@triton.jit
def _first_keys(
    x: Inputs, given: tl.tensor, first_row: tl.tensor, end_row: tl.tensor, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The earliest and the latest key at which one of the rows starts, from 0 to `seqlen_k`."""
    earliest, latest = first_row + x.edits.lower_diagonal, end_row - 1 + x.edits.lower_diagonal
    if spec.first_keys:
        high = tl.zeros([SCAN_STEP], tl.int32)
        low = high + x.seqlen_k
        for start in tl.range(first_row, end_row, SCAN_STEP, num_stages=1):
            rows = start + tl.arange(0, SCAN_STEP)
            first = tl.maximum(load_line(given, rows, end_row), rows + x.edits.lower_diagonal)
            low = tl.where(rows < end_row, tl.minimum(low, first), low)
            high = tl.where(rows < end_row, tl.maximum(high, first), high)
        earliest, latest = tl.min(low), tl.max(high)
    return tl.minimum(tl.maximum(earliest, 0), x.seqlen_k), tl.minimum(tl.maximum(latest, 0), x.seqlen_k)
