"""A log as a heat map."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

_MOST_TICKS = 24


def layers_by_heads(values: Tensor, layers: Sequence[int], heads: Sequence[int], label: str, ax: Any) -> Any:
    if ax is None:
        from matplotlib import pyplot  # it takes a moment to load

        _, ax = pyplot.subplots(layout="constrained")
    image = ax.imshow(values.detach().cpu().numpy(), aspect="auto", interpolation="nearest")
    for axis, name, numbers in ((ax.xaxis, "head", heads), (ax.yaxis, "layer", layers)):
        step = 1 + (len(numbers) - 1) // _MOST_TICKS
        axis.set_ticks(range(0, len(numbers), step), [str(number) for number in numbers[::step]])
        axis.set_label_text(name)
    ax.figure.colorbar(image, ax=ax, label=label)
    return ax
