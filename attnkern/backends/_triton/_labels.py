"""Tensors with one entry for each position of a sentence: labels, flags and key indices."""

from typing import Any

import triton
import triton.language as tl

from attnkern.backends._triton._arguments import View


@triton.jit
def locate_line(view: View | None, batch: tl.tensor) -> Any:
    """A pointer to one sentence's entries, which are contiguous. An absent view gives a placeholder."""
    return 0 if view is None else view.data + batch.to(tl.int64) * view.strides[0]


@triton.jit
def load_line(line: tl.tensor, positions: tl.tensor, length: tl.tensor, interior: tl.constexpr = False) -> tl.tensor:
    return tl.load(line + positions) if interior else tl.load(line + positions, positions < length, other=0)


@triton.jit
def load_labels(
    line: tl.tensor, positions: tl.tensor, length: tl.tensor, groups: tl.tensor, interior: tl.constexpr = False
) -> tl.tensor:
    """Clamped, so that no label leads out of bounds."""
    return tl.minimum(load_line(line, positions, length, interior).to(tl.uint32), (groups - 1).to(tl.uint32)).to(
        tl.int32
    )
