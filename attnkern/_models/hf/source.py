"""Read from a module's source what it does. A model's inputs are unknown here, so it cannot be run to find out.

A class without source, such as one typed at Python's prompt, seems to make no calls.
"""

import ast
import dis
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn


def methods(kind: type, mentioning: str) -> Iterator[FunctionType]:
    """The methods of a module class, inherited ones too, that use the global or the attribute `mentioning`."""
    for base in kind.__mro__:
        if base is nn.Module:
            break
        for name, method in vars(base).items():
            if name != "__init__" and inspect.isfunction(method):
                method = inspect.unwrap(method)
                if inspect.isfunction(method) and mentioning in method.__code__.co_names:
                    yield method


def parameters(module: nn.Module) -> list[str]:
    """The names of `forward`'s arguments, without `self`, `*args` and `**kwargs`."""
    kind: type = type(module)
    return _parameters(kind)


@functools.cache
def _parameters(kind: type[nn.Module]) -> list[str]:
    names: list[str] = []
    for forward in (vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base)):
        _, *found = inspect.signature(forward).parameters.values()
        named = [x.name for x in found if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        names += [name for name in named if name not in names]
        if len(named) == len(found) or "forward" not in inspect.unwrap(forward).__code__.co_names:
            break  # otherwise it hands the rest to the `forward` that it overrides
    return names


def calls(parent: nn.Module, child: str, names: list[str]) -> list[dict[str, str]]:
    """The source of the arguments of each `self.<child>(...)` in `parent`. Positional ones are called `names`.

    A call with `*args`, as a wrapper makes, shows nothing and is left out.
    """
    return [
        {name: ast.unparse(x) for name, x in zip(names, node.args, strict=False)} | _keywords(node)
        for node in _nodes(parent, child)
        if isinstance(node, ast.Call) and _is_own(node.func, child) and ast.Starred not in map(type, node.args)
    ]


def keywords(module: nn.Module, mentioning: str) -> dict[str, str]:
    """The source of each keyword argument in those calls of `module` that pass `self` first, as attention's do."""
    kind: type = type(module)
    return _class_keywords(kind, mentioning)


@functools.cache
def _class_keywords(kind: type, mentioning: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for node in _class_nodes(kind, mentioning):
        if isinstance(node, ast.Call) and node.args and ast.unparse(node.args[0]) == "self":
            found |= _keywords(node)
    return found


def passes(module: nn.Module, function: str, keyword: str) -> bool:
    """Whether `module` calls the global `function` with `keyword`."""
    found = (node for node in _nodes(module, function) if isinstance(node, ast.Call))
    return any(ast.unparse(node.func) == function and keyword in _keywords(node) for node in found)


def uses(module: nn.Module, name: str) -> bool:
    return any(methods(type(module), name))


def hands_on(module: nn.Module) -> bool:
    """Whether `forward` does anything with its `**kwargs`. If not, they end there."""
    kind: Any = type(module)
    return _hands_on(kind)


@functools.cache
def _hands_on(kind: type[nn.Module]) -> bool:
    forward = inspect.unwrap(kind.forward)
    name = inspect.getfullargspec(forward).varkw
    # Newer Pythons load two variables with one instruction.
    loaded = [x.argval for x in dis.get_instructions(forward) if re.search("LOAD_(FAST|DEREF|CLOSURE)", x.opname)]
    return any(name == x or (isinstance(x, tuple) and name in x) for x in loaded)


def is_indexed_only(parent: nn.Module, child: str) -> bool:
    """Whether `parent` picks entries from its list `child`, and never loops over it."""
    nodes = _nodes(parent, child)
    loops = [node.iter for node in nodes if isinstance(node, ast.For)]
    indexed = any(isinstance(node, ast.Subscript) and _is_own(node.value, child) for node in nodes)
    return indexed and not any(_is_own(node, child) for loop in loops for node in ast.walk(loop))


def concatenates(module: nn.Module, mentioning: str, first: str, second: str) -> bool:
    """Whether `module` hands `torch.cat` one tensor made from its argument `first` alone, and one from `second`."""
    origins = {first: {first}, second: {second}}

    def origin(expression: ast.AST) -> set[str]:
        return {x for node in ast.walk(expression) if isinstance(node, ast.Name) for x in origins.get(node.id, ())}

    for assignment in (node for node in assignments(module, mentioning) if isinstance(node, ast.Assign)):
        match assignment.value:
            case ast.Call(ast.Attribute(attr="cat" | "concat"), [ast.List(parts) | ast.Tuple(parts), *_]):
                found = [origin(part) for part in parts]
                if {first} in found and any(second in x for x in found):
                    return True
        made_from = origin(assignment.value)
        for node in (node for target in assignment.targets for node in ast.walk(target)):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                origins[node.id] = origins.get(node.id, set()) | made_from
    return False


def assignments(module: nn.Module, mentioning: str) -> list[Any]:
    """With the `return`s, in the order of their lines."""
    found = [node for node in _nodes(module, mentioning) if isinstance(node, ast.Assign | ast.AugAssign | ast.Return)]
    return sorted(found, key=lambda node: node.lineno)


def arguments(call: ast.Call) -> list[str]:
    return [*map(ast.unparse, call.args), *_keywords(call).values()]


def _keywords(call: ast.Call) -> dict[str, str]:
    return {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords if keyword.arg}


def _is_own(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == name and ast.unparse(node.value) == "self"


def _nodes(module: nn.Module, mentioning: str) -> list[ast.AST]:
    kind: type = type(module)
    return _class_nodes(kind, mentioning)


@functools.cache
def _class_nodes(kind: type, mentioning: str) -> list[ast.AST]:
    found: list[ast.AST] = []
    for method in methods(kind, mentioning):
        try:
            found += ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method))))
        except (OSError, SyntaxError):
            continue
    return [
        node
        for node in found
        if isinstance(node, ast.Call | ast.Assign | ast.AugAssign | ast.Return | ast.For | ast.Subscript)
    ]
