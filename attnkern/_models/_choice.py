"""What `intervene` and `record` share: finding a model's attention at one site, and getting it ready for a block."""

import contextlib
from collections.abc import Collection
from typing import Any

from torch import nn

from attnkern._models._kinds import check_module, holds_hf_model
from attnkern._models._patch import patch
from attnkern._patching import sites
from attnkern.nn import torch_layers


class SiteOfModel:
    """`site=None` is the model's only site, or else `"cross"`."""

    def __init__(self, model: nn.Module, site: str | None) -> None:
        check_module(model)
        self.model, self.name = model, type(model).__name__
        self._hf: Any = None
        self._hf_places: list[sites.Placement] = []
        if holds_hf_model(model):
            from attnkern.hf import whole_models

            self._hf, self._hf_places = whole_models, whole_models.places(model)
        order = {path: index for index, (path, _) in enumerate(model.named_modules(remove_duplicate=False))}
        places = sorted(self._hf_places + torch_layers.places(model), key=lambda place: order[place.path])
        self.places = places or torch_layers.own_places(model)
        self.site = sites.default_site(self.places) if site is None else site
        if self._hf is not None and not self.places:
            patch(model)  # which says why the model cannot be served

    def modules(self, layers: sites.Layers) -> list[nn.Module]:
        return sites.select(self.places, self.site, layers, self.name)

    def numbered(self, layers: sites.Layers) -> tuple[dict[int, nn.Module], int]:
        return sites.numbered(self.places, self.site, layers, self.name)

    def head_count(self, module: nn.Module) -> int | None:
        return torch_layers.head_count(module) if self._hf is None else self._hf.head_count(module)

    def patch(self) -> None:
        if self._hf is not None or torch_layers.check(self.model):  # a LuongAttention needs none
            patch(self.model)

    def following(self, modules: Collection[nn.Module], recording: bool) -> contextlib.AbstractContextManager[None]:
        """Keeps track of the positions that the calls of `modules` cover. Only Hugging Face models have a cache."""
        places = [place for place in self._hf_places if place.module in modules]
        return self._hf.following(self.model, places, recording) if places else contextlib.nullcontext()
