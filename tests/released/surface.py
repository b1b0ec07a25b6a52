"""The names, arguments and flags that the manual shows, which a program can rely on.

Run it at a release to write surface.json.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
from pathlib import Path
from unittest import mock

from attnkern.cli import main

RECORD = Path(__file__).with_name("surface.json")
MODULES = ("", ".attribution", ".hf", ".nn", ".probing", ".report", ".student", ".viewing")
# The classes that users make. They get every other from a function, so its constructor is private.
MADE_BY_USERS = ("Compose", "Counterfactual", "GroupMap", "Output", "LuongAttention", "MultiheadAttention")
# Methods that only torch or attnkern calls.
INTERNAL = ("block_fast_path", "extra_repr", "reset_parameters")


def describe():
    return {**_names(), **_commands()}


def breaks(released, present):
    """How a program written against `released` could fail on `present`."""
    for name, old in released.items():
        if (new := present.get(name)) is None:
            yield f"{name} is gone"
            continue
        for argument, traits in old.items():
            if argument not in new:
                yield f"{name} has lost {argument}"
            elif changed := [key for key, value in traits.items() if not _keeps(key, value, new[argument].get(key))]:
                yield f"{name} has changed the {' and '.join(changed)} of {argument}"
        yield from (f"{name} now needs {x}" for x in new if x not in old and "default" not in new[x])


def _keeps(trait, old, new):
    return new is None or set(old) <= set(new) if trait == "choices" else old == new


def _names():
    found = {}
    for module in (importlib.import_module(f"attnkern{suffix}") for suffix in MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_result = inspect.isclass(value) and name not in MADE_BY_USERS
            found[path] = {} if is_result and not issubclass(value, tuple) else _arguments(value)  # a tuple is unpacked
            if inspect.isclass(value):
                fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
                members = {**dict.fromkeys(fields), **vars(value)}
                public = (key for key in members if not key.startswith("_") and key not in INTERNAL)
                found |= {f"{path}.{key}": _arguments(members[key]) for key in public}
    return found


def _arguments(value):
    found = {}
    for position, (name, parameter) in enumerate(
        inspect.signature(value).parameters.items() if callable(value) else ()
    ):
        found[name] = traits = {} if parameter.default is parameter.empty else {"default": repr(parameter.default)}
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            traits["default"] = "empty"
        elif parameter.kind is not parameter.KEYWORD_ONLY:
            traits["position"] = position
    return found


def _commands():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.return_value = argparse.Namespace(run=lambda: 0)
        main([])
    (commands,) = parse.call_args.args[0]._subparsers._group_actions
    return {
        f"attnkern {name}": {
            flag: _flag(action) for action in parser._actions for flag in action.option_strings or [action.dest]
        }
        for name, parser in commands.choices.items()
    }


def _flag(action):
    traits = {} if action.required else {"default": repr(action.default)}
    return traits if action.choices is None else {**traits, "choices": list(action.choices)}


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(arguments)}" for name, arguments in describe().items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
