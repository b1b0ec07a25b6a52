"""Pick attention modules by site and layer."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import nn

from attnkern._core.interventions import check_name
from attnkern._core.selection import resolve_indices

SITES = ("encoder", "decoder", "cross")
MERGED = "merged"  # in place of a site: one softmax over a sequence's own keys and another's
UNPLACED = "unplaced"  # in place of a site: a module of a user's own model, which may attend to anything
LISTS = (nn.ModuleList, nn.Sequential)

Layers = Iterable[int] | slice | int | None


class Placement(NamedTuple):
    """Where an attention module sits. One that several layers share has a place in each. Paths are within the model."""

    site: str
    module: nn.Module
    path: str
    layer: str | None  # the path of its layer; None outside the layers, as in a pooling head
    stack: str | None  # the path of the list that holds that layer
    number: int | None = None  # the layer's index in a list that is known to hold nothing but layers
    depth: int = 0  # how many layers such a list stands for
    reused: bool = False  # whether the model runs the list's entries as more layers than there are entries


def lineage(model: nn.Module, path: str) -> dict[str, nn.Module]:
    """The modules from `model` down to the one at `path`, by their paths."""
    found, above = {"": model}, ""
    for name in path.split(".") if path else ():
        here = f"{above}.{name}" if above else name
        found[here], above = found[above].get_submodule(name), here
    return found


def default_site(places: Sequence[Placement]) -> str:
    present = {place.site for place in places}
    return present.pop() if len(present) == 1 and MERGED not in present else "cross"


def numbered(places: Sequence[Placement], site: str, layers: Layers, owner: str) -> tuple[dict[int, nn.Module], int]:
    """The one module of each layer that `select` chooses, by the layer's number, and how many layers there are."""
    at_site = _at_site(places, site, owner)
    _check_one_stack(at_site, site, owner, "")
    chosen, by_layer = select(places, site, layers, owner), _by_layer(at_site)
    found = {}
    for number, modules in enumerate(by_layer):
        if modules := [module for module in dict.fromkeys(modules) if module in chosen]:
            if len(modules) > 1:
                raise NotImplementedError(
                    f"layer {number} of {owner} may run any of {len(modules)} attention modules at site={site!r}; "
                    "patch the model and pass the one that you mean"
                )
            found[number] = modules[0]
    return found, len(by_layer)


def select(places: Sequence[Placement], site: str, layers: Layers, owner: str) -> list[nn.Module]:
    """The modules at `site` in `layers`, each once and in order. `owner` names the model."""
    places = _at_site(places, site, owner)
    if layers is None or (isinstance(layers, slice) and layers == slice(None)):
        return list(dict.fromkeys(place.module for place in places))
    _check_one_stack(places, site, owner, ", or pass layers=None")
    by_layer = _by_layer(places)
    indices = resolve_indices("layers", layers, len(by_layer))
    empty = [index for index in indices if not by_layer[index]]
    if empty and (empty == indices or not isinstance(layers, slice)):
        present = [index for index, modules in enumerate(by_layer) if modules]
        raise ValueError(f"layer {empty[0]} of {owner} has no attention at site={site!r}; layers {present} have")
    chosen = dict.fromkeys(module for index in indices for module in by_layer[index])
    if others := [i for i, modules in enumerate(by_layer) if i not in indices and any(x in chosen for x in modules)]:
        raise ValueError(
            f"{owner} shares attention modules between layers, so layers={layers} could change layers {others} too; "
            "choose those as well, or pass layers=None"
        )
    return list(chosen)


def _at_site(places: Sequence[Placement], site: str, owner: str) -> list[Placement]:
    found = [place for place in places if place.site == site]
    if not (found and site == UNPLACED):
        check_name("site", site, SITES)
    merged = next((place for place in places if place.site == MERGED), None)
    if merged is not None and (site == "cross" or not found):
        raise ValueError(
            f"{merged.path} of {owner} computes self-attention and cross-attention in one softmax, "
            f"so site={site!r} cannot be changed alone"
        )
    if not found:
        present = [repr(name) for name in SITES if any(place.site == name for place in places)]
        hint = (
            f"it has {', '.join(present)}"
            if present
            else "sites exist in Hugging Face models and torch's Transformer layers. Patch any other model and leave "
            "site out, or give its attnkern.nn modules counterfactual= and compose= directly"
        )
        raise ValueError(f"{owner} has no attention at site={site!r}; {hint}")
    return found


def _check_one_stack(places: Sequence[Placement], site: str, owner: str, or_else: str) -> None:
    stacks = list(dict.fromkeys(place.stack for place in places if place.stack))
    # A list that holds a stack and some more layers is no second tower.
    stacks = [stack for stack in stacks if not any(other.startswith(f"{stack}.") for other in stacks)]
    if len(stacks) > 1:
        raise ValueError(
            f"{owner} has {len(stacks)} stacks of layers at site={site!r}, in {' and '.join(stacks)}, so a layer's "
            f"number is ambiguous; patch the model and pass the part that holds the one you mean{or_else}"
        )


def _by_layer(places: Sequence[Placement]) -> list[list[nn.Module]]:
    """The modules of each layer. A hybrid model has layers with none."""
    if layered := [place for place in places if place.layer is not None]:
        places = layered
    if places[0].reused:
        return [[place.module for place in places]] * places[0].depth
    found: dict[str, list[nn.Module]] = {}
    for place in places:
        found.setdefault(place.layer or place.path, []).append(place.module)
    paths = {place.number: place.layer for place in places}
    if None in paths or len(paths) < len(found) or len({place.stack for place in places}) > 1:
        return list(found.values())  # torch's layers, or lists within a list: they are counted in order
    return [found.get(paths.get(number) or "", []) for number in range(places[0].depth)]
