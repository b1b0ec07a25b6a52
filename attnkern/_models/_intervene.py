"""`attnkern.intervene`."""

import contextlib
from collections.abc import Iterator

from attnkern._core.interventions import Counterfactual, head_flags
from attnkern._models._kinds import Model, check_module, holds_hf_model
from attnkern._models._patch import patch
from attnkern._patching import guards, scopes, sites
from attnkern.nn import torch_layers


@contextlib.contextmanager
def intervene(
    model: Model, counterfactual: str | Counterfactual, site: str = "cross", layers: sites.Layers = None
) -> Iterator[Model]:
    """Swap attention weights for a counterfactual inside a `with` block. Patches `model` if needed.

    Args:
        model: a Hugging Face model, or a module that holds torch's Transformer layers.
        counterfactual: a name, or a `Counterfactual` with its heads and seed.
        site: `"encoder"` or `"decoder"` for self-attention there, or `"cross"`.
        layers: the model's own layer indices, negative ones too, or a slice; `None` is all of them.

    Where nested blocks choose the same layer, the inner one holds, and warns if it leaves out heads of the outer one.
    """
    check_module(model)
    if not isinstance(counterfactual, Counterfactual):
        counterfactual = Counterfactual(counterfactual)
    places = torch_layers.places(model)
    head_count = torch_layers.head_count
    if holds_hf_model(model):
        from attnkern.hf import whole_models

        order = {path: index for index, (path, _) in enumerate(model.named_modules(remove_duplicate=False))}
        places, head_count = (
            sorted(whole_models.places(model) + places, key=lambda x: order[x.path]),
            whole_models.head_count,
        )
    modules = sites.select(places, site, layers, type(model).__name__)
    counts = {module: head_count(module) for module in modules}
    for count in counts.values():
        if count is not None:
            head_flags(counterfactual.heads, count)
    patch(model)
    guards.warn_of_dropped_heads(counts, counterfactual)
    with guards.guarding(modules), contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(scopes.applying(module, counterfactual))
        yield model
