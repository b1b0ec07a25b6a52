"""A map over two sentences, drawn with every token's label. These figures take the user's settings of matplotlib."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from attnkern.report._figures import CELLS, COLUMN, LITERAL, SMALL
from attnkern.report._tables import visible

_CELL = 0.115  # inches, which a line of the smallest type needs
_LETTER = 0.062
_LONGEST_SIDE = 40.0  # inches. Beyond it the type shrinks, and the figure has to be zoomed into


def label(token: str) -> str:
    """Without the mark for a space before it. A dot stands for a token that is only that."""
    return visible(token[1:] if token.startswith(("▁", "Ġ")) else token) or "·"


def new_axes(source: Sequence[str], target: Sequence[str], panels: int = 1) -> list[Any]:
    """Side by side, each one column wide, or wider if its labels need that."""
    from matplotlib import pyplot

    left, below = (_LETTER * max(len(label(token)) for token in side) for side in (target, source))
    width = max(COLUMN, min(_CELL * len(source), _LONGEST_SIDE) + left + 0.8)
    height = max(1.0, min(_CELL * len(target), _LONGEST_SIDE)) + below + 0.6
    return list(pyplot.subplots(1, panels, figsize=(panels * width, height), layout="constrained", squeeze=False)[1][0])


def draw(axes: Any, values: np.ndarray, source: Sequence[str], target: Sequence[str], largest: float) -> Any:
    """`values` is `[target, source]`. Its colours run from 0 to `largest`, or from minus that if any is negative."""
    colours = {"cmap": "PuOr", "vmin": -largest} if values.min() < 0 else {"cmap": "Purples", "vmin": 0}
    mesh = axes.pcolormesh(range(len(source)), range(len(target)), values, vmax=largest, **CELLS, **colours)
    size = SMALL * min(1, _LONGEST_SIDE / (_CELL * max(values.shape)))
    axes.set_xticks(range(len(source)), list(map(label, source)), rotation=90, fontsize=size, **LITERAL)
    axes.set_yticks(range(len(target)), list(map(label, target)), fontsize=size, **LITERAL)
    axes.set(xlim=(-0.5, len(source) - 0.5), ylim=(len(target) - 0.5, -0.5))
    axes.tick_params(length=0, pad=2)
    return mesh


def add_scale(mesh: Any, axes: Any, meaning: str) -> None:
    scale = mesh.axes.figure.colorbar(mesh, ax=axes, pad=0.02, aspect=30)
    scale.set_label(meaning, fontsize=SMALL, **LITERAL)
    scale.ax.tick_params(labelsize=SMALL, length=2)


def scale_rows(values: np.ndarray) -> np.ndarray:
    """Each row over its largest magnitude. A gradient's rows may differ in size by many powers of ten."""
    largest = np.abs(values).max(-1, keepdims=True)
    return values / np.where(largest > 0, largest, 1)
