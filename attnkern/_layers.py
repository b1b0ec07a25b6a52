"""Pick attention modules by site and layer."""

import operator
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from attnkern._interventions import check_name

SITES = ("encoder", "decoder", "cross")

Layers = Iterable[int] | slice | int | None


def select(found: Sequence[tuple[str, nn.Module]], site: str, layers: Layers, owner: str) -> dict[int, nn.Module]:
    """The chosen modules by layer. `found` holds (site, module) in model order; layer n is the site's n-th module."""
    check_name("site", site, SITES)
    modules = [module for where, module in found if where == site]
    if not modules:
        present = [repr(name) for name in SITES if any(where == name for where, _ in found)]
        hint = (
            f"it has {', '.join(present)}"
            if present
            else "sites exist in Hugging Face models and torch's Transformer layers, "
            "and any other module takes counterfactual= and compose= directly"
        )
        raise ValueError(f"{owner} has no attention at site={site!r}; {hint}")
    return {index: modules[index] for index in _indices(layers, len(modules), site)}


def _indices(layers: Layers, count: int, site: str) -> Sequence[int]:
    if layers is None:
        return range(count)
    if isinstance(layers, slice):
        outside = any(end is not None and not -count <= end <= count for end in (layers.start, layers.stop))
        chosen = list(range(count)[layers])
    else:
        several = isinstance(layers, Iterable) and not isinstance(layers, str)
        chosen = [_index(layer) for layer in (layers if several else [layers])]  # type: ignore[union-attr]
        outside = any(not -count <= layer < count for layer in chosen)
    if outside:
        raise ValueError(f"layers={layers} is out of range: the {site} layers are 0 to {count - 1}")
    if not chosen:
        raise ValueError(f"layers={layers} selects none of the {count} {site} layers; pass None to select all")
    return sorted({layer % count for layer in chosen})


def _index(layer: object) -> int:
    flag = isinstance(layer.item() if isinstance(layer, Tensor) else layer, bool)
    if flag or not hasattr(layer, "__index__"):
        raise TypeError(f"layers must hold integer layer indices, not {layer!r}")
    return operator.index(layer)
