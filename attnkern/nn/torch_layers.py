"""Find `torch.nn.MultiheadAttention` in a model, and turn it into ours."""

from types import MethodType

from torch import nn
from torch.nn.utils import parametrize

from attnkern._patching import sites
from attnkern._patching.sites import LISTS, UNPLACED, Placement
from attnkern.nn._luong import LuongAttention
from attnkern.nn._multihead import MultiheadAttention, block_fast_path


def check(model: nn.Module) -> bool:
    """Whether `model` holds any multi-head attention. Raises if one cannot be patched."""
    found = False
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention):
            found = True
            if not _is_torchs(module) and not isinstance(module, MultiheadAttention):
                raise ValueError(
                    f"{name or 'the model'} is a {type(module).__name__}, a subclass of torch.nn.MultiheadAttention "
                    "that patching would discard; derive it from attnkern.nn.MultiheadAttention instead"
                )
    return found


def patch(model: nn.Module) -> None:
    for module in model.modules():
        if _is_torchs(module):
            _convert(module)
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # the kernels skip padding themselves


def _is_torchs(module: nn.Module) -> bool:
    return parametrize.type_before_parametrizations(module) is nn.MultiheadAttention


def _convert(module: nn.Module) -> None:
    """The object stays, so optimisers, hooks and other references to it remain valid."""
    kind: type = MultiheadAttention
    if parametrize.is_parametrized(module):
        # Weight norm and the like live in a subclass that torch generates, and that copies of the module share.
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind
    for name, value in vars(module).items():  # Accelerate's hooks keep the old `forward`, and call it
        if getattr(value, "__func__", None) is nn.MultiheadAttention.forward and value.__self__ is module:
            vars(module)[name] = MethodType(MultiheadAttention.forward, module)
    block_fast_path(module)


def places(model: nn.Module) -> list[Placement]:
    """One for each attention of torch's Transformer layers, in order."""
    found = []
    for path, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, nn.TransformerEncoderLayer):
            parts = {"encoder": layer.self_attn}
        elif isinstance(layer, nn.TransformerDecoderLayer):
            parts = {"decoder": layer.self_attn, "cross": layer.multihead_attn}
        else:
            continue
        for site, part in parts.items():
            # An adapter such as LoRA wraps the module.
            modules = [x for x in part.modules() if isinstance(x, nn.MultiheadAttention)]
            if not modules:
                raise ValueError(f"the {site} attention of {path or 'the model'} is not a MultiheadAttention")
            found += [Placement(site, module, path, path, _stack(model, path)) for module in modules]
    return found


def own_places(model: nn.Module) -> list[Placement]:
    """For a model that is built from attnkern.nn's modules, without Transformer layers. Each counts as a layer."""
    if not any(isinstance(module, MultiheadAttention | LuongAttention) for module in model.modules()):
        return []
    return [
        Placement("cross" if isinstance(module, LuongAttention) else UNPLACED, module, path, None, None)
        for path, module in model.named_modules()
        if isinstance(module, nn.MultiheadAttention | LuongAttention)
    ]


def _stack(model: nn.Module, path: str) -> str | None:
    """The list within which the layer at `path` is numbered. A `Sequential` joins the stacks that it runs in turn."""
    found = None
    for where, module in sites.lineage(model, path).items():
        if isinstance(module, nn.Sequential):
            return found or where
        if isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder):
            return f"{where}.layers".lstrip(".")
        if isinstance(module, LISTS) and found is None:
            found = where
    return found


def head_count(module: nn.Module) -> int | None:
    return 1 if isinstance(module, LuongAttention) else getattr(module, "num_heads", None)
