"""What a call can learn about the activation checkpoints around it."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction


class Surroundings(NamedTuple):
    """These differ between two points of a forward pass if a checkpoint starts between them."""

    pack_hook: object = None  # a non-reentrant checkpoint sets one
    in_function: bool = False  # a reentrant one is an autograd Function

    @classmethod
    def now(cls) -> "Surroundings":
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        return cls(hooks and hooks[0], not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()))

    def owners(self) -> list[object]:
        """Objects that autograd keeps for as long as it may rerun the present call."""
        found = [] if self.pack_hook is None else [self.pack_hook]
        return found + list(_nodes_in_forward()) if self.in_function else found


def running_nodes() -> tuple[int, ...]:
    """The numbers of the nodes whose backward pass this call is in, outermost first. Each one's rerun made the next."""
    if (current := torch._C._current_autograd_node()) is None:
        return ()
    nodes: list[Any] = [current]
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == BackwardCFunction.__module__:
            node = frame.f_locals.get("self")
            if isinstance(node, BackwardCFunction) and node is not nodes[-1]:
                nodes.append(node)
        frame = frame.f_back
    return tuple(node._sequence_nr() for node in reversed(nodes))


def _nodes_in_forward() -> Iterator[BackwardCFunction]:
    """The `ctx` of each autograd Function whose `forward` is running."""
    frame = inspect.currentframe()
    while frame is not None:
        is_method = frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",)
        if is_method and isinstance(node := frame.f_locals.get("ctx"), BackwardCFunction):
            yield node
        frame = frame.f_back


def are_saving() -> bool:
    """Whether a checkpoint counts the tensors saved here, and will expect the same ones from its rerun."""
    return Surroundings.now().pack_hook is not None


def outside() -> contextlib.AbstractContextManager[Any]:
    """For work that a rerun leaves out: its tensors are saved as if there were no checkpoint."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
