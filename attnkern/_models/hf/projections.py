"""Find the linear layer that an attention module's heads write to."""

import ast
from typing import Any

import torch
from torch import Tensor, nn

from attnkern._models.hf import source
from attnkern._models.hf.families import INTERFACE
from attnkern._models.hf.sites import head_count

# Calls that only lay the heads side by side.
_RESHAPES = {"view", "reshape", "flatten", "contiguous", "to", "type_as", "squeeze", "unsqueeze", "cat", "_merge_heads"}


def projection(line: dict[str, nn.Module]) -> Tensor:
    """`[H, Dv, width]`. `line` holds the modules from the model down to the attention."""
    *above, module = line.values()
    layer = _reader(module)
    if layer is None and above:  # BERT and its kin project in the next module
        layer = getattr(getattr(above[-1], "output", None), "dense", None)
    layer = getattr(layer, "linear", layer) if type(layer).__name__ == "MoshiLinear" else layer
    weight, heads = None if layer is None else _weight(layer), head_count(module)
    if weight is None or heads is None or len(weight) % heads:
        reader = "" if layer is None else f", which go to a {type(layer).__name__}"
        raise NotImplementedError(
            f"attnkern cannot find the output projection of a {type(module).__name__}'s heads{reader}"
        )
    return weight.unflatten(0, (heads, -1))


def _reader(module: nn.Module) -> nn.Module | None:
    """The child that is handed the attention function's output, in the module's source."""
    names: set[str] = set()  # the variables that hold that output
    for statement in source.assignments(module, INTERFACE):
        value = statement.value
        if isinstance(statement, ast.Return):
            value = value.elts[0] if isinstance(value, ast.Tuple) else value or ast.Constant(None)
        calls = [node for node in ast.walk(value) if isinstance(node, ast.Call)]
        attends = any(
            isinstance(x.func, ast.Name) and "attention" in x.func.id and "self" in source.arguments(x) for x in calls
        )
        in_place = isinstance(statement, ast.AugAssign) and _mentions(statement.target, names)
        if not attends and (in_place or _mentions(value, names)):
            for call in reversed(calls):  # from the inside out
                child = getattr(module, ast.unparse(call.func).removeprefix("self."), None)
                reads = isinstance(child, nn.Module) and not isinstance(child, nn.Dropout | nn.Identity)
                if reads and call.args and _only_reshapes(call.args[0], names, module):
                    return child
            if in_place or not _only_reshapes(value, names, module):
                raise NotImplementedError(
                    f"a {type(module).__name__} has no plain output projection: it changes its heads' outputs first, "
                    f"in `{ast.unparse(statement)}`"
                )
        elif not attends:
            continue
        for target in getattr(statement, "targets", ()):
            names.add(ast.unparse(target.elts[0] if isinstance(target, ast.Tuple) else target))
    return None


def _mentions(node: ast.AST, names: set[str]) -> bool:
    """Whether `node` reads the numbers of one of these tensors, and not just its shape."""
    if isinstance(node, ast.Attribute) and node.attr in ("shape", "size", "dtype", "device"):
        return False
    return (isinstance(node, ast.Name) and node.id in names) or any(
        _mentions(x, names) for x in ast.iter_child_nodes(node)
    )


def _only_reshapes(node: ast.AST, names: set[str], module: nn.Module) -> bool:
    if isinstance(node, ast.Subscript):
        return _only_reshapes(node.value, names, module)
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return isinstance(node, ast.Name) and node.id in names
    harmless = node.func.attr in _RESHAPES or isinstance(
        getattr(module, node.func.attr, None), nn.Dropout | nn.Identity
    )
    return harmless and any(_only_reshapes(x, names, module) for x in (node.func.value, *node.args[:1]))


def _weight(layer: Any) -> Tensor | None:
    """`[inputs, outputs]`, or `None` if `layer` is not linear."""
    weight = getattr(layer, "weight", None)
    if hasattr(weight, "full_tensor") and not hasattr(layer, "base_layer"):  # sharded: every rank has to ask
        return weight.full_tensor().T  # type: ignore[union-attr]
    is_plain = type(weight) is nn.Parameter and not weight.is_meta
    if is_plain and (type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"):
        return weight.T if type(layer) is nn.Linear else weight  # type: ignore[union-attr]
    if not hasattr(layer, "in_features"):
        return None
    # An adapter, quantised weights or offloaded ones show what they multiply by only when they run.
    like = next((x for x in layer.parameters() if x.is_floating_point()), torch.zeros(()))
    basis = torch.eye(
        layer.in_features + 1, layer.in_features, dtype=like.dtype, device="cpu" if like.is_meta else like.device
    )
    modes = [(part, part.training) for part in layer.modules()]
    try:
        with torch.no_grad():
            images = layer.eval()(basis[None])[0]
    finally:
        for part, mode in modes:
            part.training = mode
    return images[:-1] - images[-1]
