"""What all the figures for a paper share: one column's width, the type, the colours, and files that never vary."""

import io
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:  # matplotlib takes a moment to load, so it waits until a figure is drawn
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FORMATS = ("pdf", "svg")
COLUMN = 3.03  # inches: the 7.7 cm of ACL's style, which is among the narrowest
SMALL = 7  # points, the smallest type
BLUE, ORANGE, GREY = "#2f6fad", "#f0a35e", "#666666"  # the first two differ in lightness too, for print in grey
CELLS: dict[str, Any] = {"shading": "nearest", "edgecolor": "face", "linewidth": 0.2}  # no seams in a PDF viewer
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}  # for users' text

_STYLE = {
    "font.size": 8,
    **dict.fromkeys(("xtick.labelsize", "ytick.labelsize", "legend.fontsize"), SMALL),
    "axes.titlesize": 8,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon", "text.parse_math"), False),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 2),
    "grid.color": "#dddddd",
    "grid.linewidth": 0.5,
    "legend.handlelength": 1.2,
    "legend.columnspacing": 1,
    "legend.handletextpad": 0.4,
    "pdf.fonttype": 42,  # TrueType, since publishers refuse Type 3
    "svg.hashsalt": "attnkern",
}
_NO_DATE: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def render(drawing: Callable[[], "Figure | None"]) -> list[bytes]:
    """The figure in each of `FORMATS`, whatever the user's own settings of matplotlib. Empty if there is none."""
    from matplotlib import style

    with style.context(["default", _STYLE]):
        if (picture := drawing()) is None:
            return []
        files = [io.BytesIO() for _ in FORMATS]
        for file, suffix in zip(files, FORMATS, strict=True):
            picture.savefig(file, format=suffix, metadata=_NO_DATE[suffix])
            picture.set_layout_engine("none")  # the next format keeps this layout, which is half the work
    return [file.getvalue() for file in files]


def one_column(height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(COLUMN, height), layout="constrained")


def name_rows(axes: "Axes", names: Sequence[str]) -> None:
    """Row 0 is at the top."""
    axes.set_yticks(range(len(names)), [_broken(name) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params("y", length=0)


def _broken(name: str) -> str:
    """A long name on two lines, so that it leaves room for the data."""
    cut = name.rfind("_", 0, 18) + 1
    return f"{name[:cut]}\n{name[cut:]}" if len(name) > 20 and cut else name


def violins(samples: dict[str, np.ndarray], label: str) -> "Figure | None":
    """Each sample's density, quartiles and median."""
    if not samples:
        return None
    picture = one_column(0.5 + 0.3 * len(samples))
    axes = picture.subplots()
    for place, values in enumerate(samples.values()):
        if np.ptp(values) > 1e-9:  # equal values have no density
            parts = axes.violinplot(values, [place], orientation="horizontal", widths=0.85, showextrema=False)
            parts["bodies"][0].set(facecolor=BLUE, alpha=0.4)  # type: ignore[index]
        low, median, high = np.percentile(values, [25, 50, 75])
        axes.plot([low, high], [place, place], color=BLUE, linewidth=2)
        axes.plot(median, place, "o", color="white", markeredgecolor=BLUE, markersize=3.5)
    name_rows(axes, list(samples))
    axes.set_xlabel(label)
    axes.grid(axis="x")
    return picture
