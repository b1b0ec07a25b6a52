"""Which `with intervene(...)` block an attention call belongs to.

Activation checkpointing reruns a layer during the backward pass, when its block may have closed or another opened.
Autograd numbers its nodes as it makes them, so the node that asks for the rerun tells when the forward pass ran.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from attnkern._interventions import Counterfactual

_REMEMBERED = 1024  # closed blocks whose backward pass may still be to come


@dataclass
class _Block:
    counterfactual: Counterfactual
    thread: int
    first_node: int
    end_node: int = 2**64


class _Blocks:
    """The blocks of one attention module."""

    def __init__(self) -> None:
        self.open: list[_Block] = []  # innermost last
        self.closed: deque[_Block] = deque(maxlen=_REMEMBERED)  # innermost first
        self.other_threads = False  # each thread numbers its own nodes, so then the numbers say nothing

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Blocks, ()  # a copy of the module is in no block


@contextlib.contextmanager
def applying(module: nn.Module, counterfactual: Counterfactual) -> Iterator[None]:
    blocks = module.__dict__.setdefault("_attnkern_blocks", _Blocks())
    block = _Block(counterfactual, threading.get_ident(), torch.autograd._get_sequence_nr())
    blocks.open.append(block)
    try:
        yield
    finally:
        blocks.open[:] = [other for other in blocks.open if other is not block]
        block.end_node = torch.autograd._get_sequence_nr()
        if block.end_node > block.first_node:
            blocks.closed.append(block)


def counterfactual_of(module: nn.Module) -> Counterfactual | None:
    """The counterfactual that `intervene` wants of this call of `module`."""
    # Not `__dict__.get`: torch.compile would not notice when the entry appears.
    blocks: _Blocks | None = getattr(module, "_attnkern_blocks", None)
    if blocks is None:
        return None
    if not torch.compiler.is_compiling():
        node = torch._C._current_autograd_node()
        if node is None:
            if blocks.open:
                blocks.other_threads = blocks.open[-1].thread != threading.get_ident()
        elif not blocks.other_threads:
            number = node._sequence_nr()
            for block in (*blocks.closed, *reversed(blocks.open)):
                if block.first_node <= number < block.end_node:
                    return block.counterfactual
            return None
    return blocks.open[-1].counterfactual if blocks.open else None
