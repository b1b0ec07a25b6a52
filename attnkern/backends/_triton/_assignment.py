"""Which rows and columns of an output a program of a forward or reading pass works on."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.backends._triton._arguments import Inputs
from attnkern.backends._triton._memory import chunk_columns, peel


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
def assign(x: Inputs, program: tl.tensor, spec: tl.constexpr) -> Assignment:
    """One sentence's heads run together, since they share its map. Late rows go first: causal ones take longest.

    A packed tile holds all the query heads of one key head, row by row, so that they load its keys and values once.
    """
    packing: tl.constexpr = x.group if spec.packed else 1
    chunks: tl.constexpr = max(1, (spec.value_dim + spec.value_chunk - 1) // spec.value_chunk)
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
    columns = chunk_columns(chunk, spec.value_dim, spec.value_chunk)
    return Assignment(batch, head, key_head, x.first_row + lines // packing, first_row, end_row, chunk, columns)
