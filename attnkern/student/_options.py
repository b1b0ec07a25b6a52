"""What makes one student differ from another."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from attnkern._core.call import OPS
from attnkern._core.errors import InputError, check_choices
from attnkern._core.limits import SHAPE_LIMITS
from attnkern._core.selection import Selection, select_indices
from attnkern._fitting import Recipe
from attnkern._runs.methods import BASELINE
from attnkern._runs.runs import Json

NORMALISATIONS = ("minmax", "sum", "none")


@dataclass(frozen=True)
class MarianShape:
    layers: int  # in the encoder, and in the decoder
    width: int
    heads: int
    feed_forward: int
    init_std: float
    trim_vocabulary: bool
    dropout: float = 0.1

    def __post_init__(self) -> None:
        for name, most in SHAPE_LIMITS.items():
            if type(count := getattr(self, name)) is not int or not 1 <= count <= most:
                raise InputError(f"the shape's {name} must be a whole number from 1 to {most:,}, not {count!r}.")
        if self.width % self.heads:
            raise InputError(f"a width of {self.width} cannot be shared among {self.heads} heads.")
        for name in ("dropout", "init_std"):
            if type(share := getattr(self, name)) not in (int, float) or not 0 <= share < 1:
                raise InputError(f"the shape's {name} must be at least 0 and under 1, not {share!r}.")
        if not isinstance(self.trim_vocabulary, bool):
            raise InputError(f"the shape's trim_vocabulary must be true or false, not {self.trim_vocabulary!r}.")


_SIZES = {
    "tiny": (
        MarianShape(2, 128, 4, 512, 0.06, True),
        Recipe(epochs=6, batch_size=48, learning_rate=2.5e-3, warmup=0.15),
    ),
    "paper": (
        MarianShape(6, 512, 8, 2048, 0.02, False),
        Recipe(epochs=20, batch_size=128, learning_rate=5e-4, warmup=0.1),
    ),
}


def choose_size(
    size: str = "tiny", shape: Mapping[str, Any] | None = None, **recipe: Any
) -> tuple[MarianShape, Recipe]:
    """A named size with some of its values changed. A value of None changes nothing."""
    check_choices(size=(size, tuple(_SIZES)))
    known = [field.name for field in dataclasses.fields(MarianShape)]
    if unknown := [name for name in shape or () if name not in known]:
        raise InputError(f"a shape has {', '.join(known)}, but no {unknown[0]!r}.")
    return dataclasses.replace(_SIZES[size][0], **shape or {}), _SIZES[size][1].but(**recipe)


@dataclass(frozen=True)
class Guidance:
    """Which maps a student gets, and how."""

    method: str
    op: str = "multiply"
    site: str = "encoder"
    rows: str = "source"
    heads: Selection = None
    layers: Selection = None
    on: str = "scores"
    normalise: str = "minmax"

    def __post_init__(self) -> None:
        check_choices(
            op=(self.op, OPS),
            site=(self.site, ("encoder", "cross")),
            rows=(self.rows, ("source", "target")),
            on=(self.on, ("scores", "weights")),
            normalise=(self.normalise, NORMALISATIONS),
        )

    def injection(self, shape: MarianShape) -> Json | None:
        """The arguments of `inject`. The baseline has none."""
        if self.method == BASELINE:
            return None
        heads = select_indices("heads", self.heads, shape.heads)
        return {
            "op": self.op,
            "site": self.site,
            "heads": None if len(heads) == shape.heads else list(heads),
            "layers": list(select_indices("layers", self.layers, shape.layers)),
            "on": self.on,
            "rows": self.rows if self.site == "encoder" else "source",
        }
