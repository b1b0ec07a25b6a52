"""Pick attention modules by site and layer, in Hugging Face's models and in plain PyTorch ones."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from attnkern._core.interventions import check_name
from attnkern._core.selection import resolve_indices

IMPLEMENTATION = "attnkern"  # the name of our attention function in transformers
SITES = ("encoder", "decoder", "cross")
MERGED = "merged"  # in place of a site: one softmax over a sequence's own keys and another's
UNPLACED = "unplaced"  # in place of a site: a module of a user's own model, which may attend to anything
LISTS = (nn.ModuleList, nn.Sequential)

Layers = Iterable[int] | slice | int | None
Model = TypeVar("Model", bound=nn.Module)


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


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def is_hf_model(module: nn.Module) -> bool:
    loaded = sys.modules.get("transformers.modeling_utils")  # no such model can exist before that is imported
    return loaded is not None and isinstance(module, loaded.PreTrainedModel)


def implementation(module: nn.Module) -> str | None:
    """The name of the attention function that a Hugging Face module uses."""
    config: Any = getattr(module, "config", None)
    # Any module may have a config, and some raise KeyError for an attribute that they lack.
    return config._attn_implementation if hasattr(type(config), "_attn_implementation") else None


class SiteOfModel:
    """A model's attention at one site. `site=None` is the model's only site, or else `"cross"`."""

    def __init__(self, model: nn.Module, site: str | None) -> None:
        from attnkern._models import torch_layers

        check_module(model)
        self.model, self.name, self._torch = model, type(model).__name__, torch_layers
        self._hf: Any = None
        self._hf_places: list[Placement] = []
        if any(is_hf_model(x) or implementation(x) is not None for x in model.modules()):
            from attnkern._models import hf  # which loads transformers

            self._hf, self._hf_places = hf, hf.places(model)
        self._hf_modules = {place.module for place in self._hf_places}
        order = {path: index for index, (path, _) in enumerate(model.named_modules(remove_duplicate=False))}
        places = sorted(self._hf_places + torch_layers.places(model), key=lambda place: order[place.path])
        self.places = places or torch_layers.own_places(model)
        present = {place.site for place in self.places}
        self.site = (
            site if site is not None else present.pop() if len(present) == 1 and MERGED not in present else "cross"
        )
        if self._hf is not None and not self.places:
            self._hf.check_model(model)  # which says why the model cannot be served

    def _kind(self, module: nn.Module) -> Any:
        return self._hf if module in self._hf_modules else self._torch

    def all_modules(self) -> list[nn.Module]:
        return list(dict.fromkeys(place.module for place in self.places))

    def modules(self, layers: Layers) -> list[nn.Module]:
        """Raises if they cannot be served, or if the choice covers a layer whose attention cannot be reached."""
        chosen = select(self.places, self.site, layers, self.name)
        for place in self.places:
            if place.module in chosen:
                self._kind(place.module).check_served(place.module, place.path)
        stacks = {x.stack: x.depth for x in self._hf_places if x.stack and x.module in chosen and not x.reused}
        for stack, depth in stacks.items() if layers is None or isinstance(layers, slice) else ():
            served = {x.number for x in self._hf_places if x.stack == stack}
            for number in set(resolve_indices("layers", layers, depth)) - served:
                self._hf.count_served(self.model.get_submodule(stack)[number], f"{stack}.{number}.", True)  # type: ignore[index]
        return chosen

    def numbered(self, layers: Layers, may_share: bool = False) -> tuple[dict[int, nn.Module], int]:
        """The one module of each chosen layer, by the layer's number, and how many layers there are."""
        at_site = _at_site(self.places, self.site, self.name)
        _check_one_stack(at_site, self.site, self.name, "")
        by_layer = _by_layer(at_site)
        if may_share and at_site[0].reused:  # any layer stands for them all
            return {0: by_layer[resolve_indices("layers", layers, len(by_layer))[0]][0]}, len(by_layer)
        chosen = self.modules(layers)
        found = {}
        for number, modules in enumerate(by_layer):
            if modules := [module for module in dict.fromkeys(modules) if module in chosen]:
                if len(modules) > 1:
                    raise NotImplementedError(
                        f"layer {number} of {self.name} may run any of {len(modules)} attention modules at "
                        f"site={self.site!r}; pass the one that you mean"
                    )
                found[number] = modules[0]
        return found, len(by_layer)

    def head_count(self, module: nn.Module) -> int | None:
        return self._kind(module).head_count(module)

    def projection(self, module: nn.Module) -> Tensor:
        """The weight that follows the module's heads, `[H, Dv, width]`."""
        place = next(place for place in self.places if place.module is module)
        return self._kind(module).projection(lineage(self.model, place.path))

    def intercept(self, module: nn.Module) -> list[Callable[[], None]]:
        """Make the module's calls reach its blocks. Returns what undoes that."""
        return self._kind(module).intercept(module)

    def replay(self) -> Any:
        """What can skip the layers that an edit leaves as they were, or `None`."""
        return self._hf and self._hf.Replay(self.model, self._hf_places)

    def following(self, recording: bool) -> contextlib.AbstractContextManager[None]:
        """Keeps track of the tokens that calls cover. Only Hugging Face models have a cache."""
        return (
            self._hf.following(self.model, self._hf_places, recording) if self._hf_places else contextlib.nullcontext()
        )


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
            f"number is ambiguous; pass the part that holds the one you mean{or_else}"
        )


def _by_layer(places: Sequence[Placement]) -> list[list[nn.Module]]:
    """The modules of each layer. A hybrid model has layers with none."""
    if layered := [place for place in places if place.layer is not None]:
        places = layered
    if places[0].reused:
        return [[place.module for place in places]] * places[0].depth
    found: dict[str, list[nn.Module]] = {}
    for place in places:
        found.setdefault(place.path if place.layer is None else place.layer, []).append(place.module)
    paths = {place.number: place.layer for place in places}
    if None in paths or len(paths) < len(found) or len({place.stack for place in places}) > 1:
        return list(found.values())  # torch's layers, or lists within a list: they are counted in order
    return [found.get(paths.get(number) or "", []) for number in range(places[0].depth)]
