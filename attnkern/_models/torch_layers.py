"""Find `torch.nn.MultiheadAttention` in a model, and turn it into ours: for good, or for the length of a block."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from attnkern._models import sites
from attnkern._models.operands import same_draws
from attnkern._models.sites import LISTS, UNPLACED, Placement
from attnkern.nn import LuongAttention, MultiheadAttention

_OUR_KEYWORDS = {"compose", "counterfactual", "window", "softcap", "sinks"}


def check(model: nn.Module) -> bool:
    """Whether `model` holds any multi-head attention. Raises if one cannot be patched."""
    for name, module in model.named_modules():
        check_served(module, name)
    return any(isinstance(module, nn.MultiheadAttention) for module in model.modules())


def check_served(module: nn.Module, path: str) -> None:
    if (
        isinstance(module, nn.MultiheadAttention)
        and not _is_torchs(module)
        and not isinstance(module, MultiheadAttention)
    ):
        raise ValueError(
            f"{path or 'the model'} is a {type(module).__name__}, a subclass of torch.nn.MultiheadAttention "
            "that patching would discard; derive it from attnkern.nn.MultiheadAttention instead"
        )


def patch(model: nn.Module) -> None:
    for module in model.modules():
        if _is_torchs(module) or isinstance(module, _Borrowed):
            _convert(module, MultiheadAttention)
            module.block_fast_path()  # type: ignore[operator]
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # the kernels skip padding themselves


def intercept(module: nn.Module) -> list[Callable[[], None]]:
    if not _is_torchs(module):
        return []
    undo = functools.partial(_give_back, module, type(module))
    _convert(module, _Borrowed)
    return [undo]


def _give_back(module: nn.Module, kind: type) -> None:
    if isinstance(module, _Borrowed):  # unless it has been patched meanwhile
        _convert(module, nn.MultiheadAttention)
        module.__class__ = kind


def _is_torchs(module: nn.Module) -> bool:
    return parametrize.type_before_parametrizations(module) is nn.MultiheadAttention


def _convert(module: nn.Module, kind: Any) -> None:
    """The object stays, so optimisers, hooks and other references to it remain valid."""
    for name, value in vars(module).items():  # Accelerate's hooks keep the old `forward`, and call it
        if getattr(value, "__func__", None) is type(module).forward and value.__self__ is module:
            vars(module)[name] = MethodType(kind.forward, module)
    if parametrize.is_parametrized(module):
        # Weight norm and the like live in a subclass that torch generates, and that copies of the module share.
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind


class _Borrowed(MultiheadAttention):
    """torch's module inside a block. Its heads are mixed before they leave it, so the named rows are taken whole."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if _OUR_KEYWORDS & kwargs.keys():
            return super().forward(query, key, value, *args, **kwargs)
        blocks: Any = self._attnkern_blocks
        asked, zero = blocks.of_call(torch.zeros((), device="cpu"), self.training)
        if asked is None:
            own = nn.MultiheadAttention.forward(self, query, key, value, *args, **kwargs)
            return (own[0] + zero, own[1]) if torch.compiler.is_compiling() else own
        on_the_path = any(tap.goes_on for tap in asked.taps)
        if on_the_path and self.training and self.dropout > 0:
            raise NotImplementedError(
                "torch's attention does not show which weights it drops, so its heads' outputs and weights cannot be "
                "read in training; call attnkern.patch(model) or model.eval()"
            )
        with same_draws(query):
            ours: Any = super().forward(query, key, value, *args, **kwargs)
        own = nn.MultiheadAttention.forward(self, query, key, value, *args, **kwargs)
        if query.is_nested:
            lengths = [len(x) for x in query.unbind()]
            batch, seqlen_q, seqlen_k = len(lengths), max(lengths), max(len(x) for x in key.unbind())
        else:
            axis = int(self.batch_first and query.dim() == 3)
            batch, seqlen_q = query.shape[1 - axis] if query.dim() == 3 else 1, query.shape[axis]
            seqlen_k = key.shape[axis] + (self.bias_k is not None) + self.add_zero_attn
        named = blocks.named_rows(asked, query, (batch, self.num_heads, seqlen_q, seqlen_k))[:, :, None].expand(
            batch, -1, 1
        )
        if query.is_nested:
            rows = [
                x.where(flags[: len(x)], y)
                for flags, x, y in zip(named, ours[0].unbind(), own[0].unbind(), strict=True)
            ]
            output = torch.nested.as_nested_tensor(rows, layout=query.layout)
        else:
            flags = named[0] if query.dim() == 2 else named if self.batch_first else named.transpose(0, 1)
            kept = own[0]
            if on_the_path and ours[0].requires_grad:
                kept = kept.detach() + (ours[0] - ours[0].detach())  # torch's bits, with the gradient of ours
            # In torch's own layout, since the next dropout draws in the order of memory.
            output = torch.empty_like(own[0]).copy_(ours[0].where(flags, kept))
        if own[1] is None:
            return output, None
        return output, ours[1].where(
            named[0] if query.dim() == 2 else named if own[1].dim() == 3 else named[:, None], own[1]
        )


def places(model: nn.Module) -> list[Placement]:
    """One for each attention of torch's Transformer layers, in order."""
    found = []
    for path, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, nn.TransformerEncoderLayer):
            parts = {"encoder": "self_attn"}
        elif isinstance(layer, nn.TransformerDecoderLayer):
            parts = {"decoder": "self_attn", "cross": "multihead_attn"}
        else:
            continue
        for site, name in parts.items():
            # An adapter such as LoRA wraps the module.
            part = layer.get_submodule(name).named_modules(prefix=f"{path}.{name}".lstrip("."))
            modules = {where: x for where, x in part if isinstance(x, nn.MultiheadAttention)}
            if not modules:
                raise ValueError(f"the {site} attention of {path or 'the model'} is not a MultiheadAttention")
            found += [Placement(site, x, where, path, _stack(model, path)) for where, x in modules.items()]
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


def projection(line: dict[str, nn.Module]) -> Tensor:
    """`line` holds the modules from the model down to the attention."""
    *_, module = line.values()
    if not isinstance(module, nn.MultiheadAttention):
        raise NotImplementedError(
            f"a {type(module).__name__} has no output projection: it returns its context as it is"
        )
    if any(hasattr(x, "base_layer") for x in line.values()) or hasattr(module.out_proj, "base_layer"):
        raise NotImplementedError(
            "an adapter changes this output projection only while it runs; merge the adapter first"
        )
    return module.out_proj.weight.T.unflatten(0, (module.num_heads, -1))
