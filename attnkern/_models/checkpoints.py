"""Activation checkpoints, which rerun a layer in the backward pass, when its block may have closed or another opened.

Each checkpoint around an attention call is tagged with the blocks that it started in. Its rerun gets those. A reentrant
checkpoint is known by its autograd node, and a non-reentrant one by the hook that unpacks its saved tensors.
"""

import contextlib
import inspect
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._C import _autograd, _current_autograd_node, _is_fwd_grad_enabled
from torch.autograd.function import BackwardCFunction

running_node = _current_autograd_node  # the node whose backward pass this thread is in, or None
_tags: "weakref.WeakKeyDictionary[Any, tuple[Any, ...]]" = weakref.WeakKeyDictionary()  # they last as the graph does


def are_saving() -> bool:
    """Whether a checkpoint may count the tensors saved here, and expect the same ones from its rerun."""
    return _autograd._top_saved_tensors_default_hooks(True) is not None


def is_in_function() -> bool:
    """Whether this is the forward pass of an autograd Function, as a reentrant checkpoint is."""
    return not (_is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def outside() -> contextlib.AbstractContextManager[Any]:
    """For work that a rerun leaves out: its tensors are saved as if there were no checkpoint."""
    if torch.compiler.is_compiling() or not are_saving():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def around() -> list[Any]:
    """The checkpoints whose forward pass is running."""
    hooks = []
    while (top := _autograd._top_saved_tensors_default_hooks(True)) is not None:  # only the top one can be read
        hooks.append(top)
        _autograd._pop_saved_tensors_default_hooks()
    for pair in reversed(hooks):
        _autograd._push_saved_tensors_default_hooks(*pair)
    found = [unpack for _, unpack in hooks if inspect.isfunction(unpack)]
    if is_in_function():
        found += [node for frame in _frames() if (node := _node_of(frame, "forward")) is not None]
    return found


def tag(blocks: tuple[Any, ...]) -> None:
    """Each of `blocks` has `checkpoints`, those that were already running when it opened."""
    for checkpoint in around():
        if checkpoint not in _tags:
            _tags[checkpoint] = tuple(block for block in blocks if checkpoint not in block.checkpoints)
            for block in _tags[checkpoint]:
                block.may_be_rerun = True


def replayed() -> tuple[Any, ...]:
    """The blocks in which the checkpoint that is being rerun had started."""
    hooks = [x for x in _tags if inspect.isfunction(x)]
    for frame in _frames():
        if (node := _node_of(frame, "apply", "apply_boxed")) is not None:
            return _tags.get(node, ())
        for hook in hooks:
            if hook.__code__ is frame.f_code:  # which all checkpoints share, unlike what it closes over
                held = zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True)
                if all(frame.f_locals.get(name) is cell.cell_contents for name, cell in held):
                    return _tags[hook]
    return ()


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _node_of(frame: FrameType, *methods: str) -> BackwardCFunction | None:
    code = frame.f_code
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_name in methods and code.co_argcount else None
    return first if isinstance(first, BackwardCFunction) else None
