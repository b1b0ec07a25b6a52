"""Which `with intervene(...)` block an attention call belongs to.

Activation checkpointing reruns a layer during the backward pass, when its block may have closed or another opened.
Autograd numbers its nodes as it makes them, so the node that asks for the rerun tells when the forward pass ran.
Each thread numbers its own nodes. Where the numbers cannot tell, the rerun raises.
"""

import contextlib
import inspect
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from attnkern._core.interventions import Counterfactual

_REMEMBERED = 1024  # closed blocks whose backward pass may still be to come
_REMEDY = "call backward() inside the `with attnkern.intervene(...)` block of its forward pass, and in no other"


class _Surroundings(NamedTuple):
    """These differ between two points of a forward pass if a checkpoint starts between them."""

    pack_hook: object = None  # a non-reentrant checkpoint sets one
    in_function: bool = False  # a reentrant one is an autograd Function

    @classmethod
    def now(cls) -> "_Surroundings":
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        return cls(hooks and hooks[0], not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()))


def _running_nodes() -> tuple[int, ...]:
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


@dataclass(eq=False)
class Scope:
    counterfactual: Counterfactual
    thread: threading.Thread = field(default_factory=threading.current_thread)
    opened_by: tuple[int, ...] = field(default_factory=_running_nodes)  # empty but in a rerun
    surroundings: _Surroundings = field(default_factory=_Surroundings.now)
    first_node: int = field(default_factory=torch.autograd._get_sequence_nr)
    end_node: int = 2**64
    holds_checkpoint: bool = False


class ModuleScopes:
    """The blocks of one attention module."""

    def __init__(self) -> None:
        self.open: list[Scope] = []  # innermost last
        self.closed: deque[Scope] = deque(maxlen=_REMEMBERED)  # innermost first
        self.thread = threading.current_thread()  # whose nodes a rerun is taken to come from
        self.borrowed: Scope | None = None  # another thread's block, in which that thread ran
        self.doubtful: tuple[int, ...] = ()  # the last rerun that was given a block from inside a checkpoint
        self.reached_by: set[int] = set()  # the threads on which the module's present call has reached the kernels
        self.calls = 0
        _everywhere.add(self)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ModuleScopes, ()  # a copy of the module is in no block

    def innermost(self) -> Scope | None:
        return self.open[-1] if self.open else None

    def enter(self, block: Scope) -> None:
        if block.opened_by and block.opened_by == self.doubtful:
            raise RuntimeError(
                "a checkpointed function calls a model that checkpoints too, both outside and inside "
                "attnkern.intervene, so the calls cannot be replayed; checkpoint each call by itself"
            )
        if not block.opened_by and torch.is_grad_enabled():
            self.thread = block.thread
        self.open.append(block)

    def leave(self, block: Scope) -> None:
        """A checkpoint around the block opens it again when it reruns. Only one within it needs it remembered."""
        self.open.remove(block)
        block.end_node = torch.autograd._get_sequence_nr()
        if block.end_node > block.first_node and (block.holds_checkpoint or block.surroundings.pack_hook is None):
            self.closed.append(block)

    def of_call(self) -> Scope | None:
        nodes, here = _running_nodes(), _Surroundings.now()
        for around in self.open:
            around.holds_checkpoint |= around.surroundings != here
        if nodes:
            block = self.of_rerun(nodes)
            if block is not None and block not in self.open and block.surroundings.pack_hook is not None:
                self.doubtful = nodes
            return block
        block = self.innermost()
        if here != _Surroundings():
            self.thread = threading.current_thread()
            self.borrowed = block if block is not None and block.thread is not self.thread else None
        return block

    def of_rerun(self, nodes: tuple[int, ...]) -> Scope | None:
        if self.open and self.open[-1].opened_by == nodes:
            return self.open[-1]
        if self.borrowed is not None:
            if self.borrowed not in self.open:
                raise RuntimeError(f"a checkpointed forward pass ran on another thread than its block; {_REMEDY}")
            return self.innermost()
        for depth in reversed(range(len(nodes))):
            for block in (*self.closed, *reversed(self.open)):
                same_count = block.opened_by == nodes[:depth] and (depth > 0 or block.thread is self.thread)
                if same_count and block.first_node <= nodes[depth] < block.end_node:
                    return block
        return None


_everywhere: weakref.WeakSet[ModuleScopes] = weakref.WeakSet()


@dataclass
class _Tally:
    """The calls of all attention modules, chosen or not."""

    calls: int = 0
    misses_some: bool = False  # compiled code does not count


tally = _Tally()


def blocks_of(module: nn.Module) -> ModuleScopes:
    if "_attnkern_blocks" not in module.__dict__:
        module.__dict__["_attnkern_blocks"] = ModuleScopes()
    return module.__dict__["_attnkern_blocks"]


def is_in_block(module: nn.Module) -> bool:
    blocks: ModuleScopes | None = getattr(module, "_attnkern_blocks", None)
    return blocks is not None and blocks.innermost() is not None


@contextlib.contextmanager
def applying(module: nn.Module, counterfactual: Counterfactual) -> Iterator[None]:
    blocks = blocks_of(module)
    blocks.enter(block := Scope(counterfactual))
    try:
        yield
    finally:
        blocks.leave(block)


def counterfactual_of(
    module: nn.Module, query: Tensor, given: str | Counterfactual | None = None
) -> tuple[Any, Tensor]:
    """The counterfactual for this call of `module`, and the query to go on with. A `given` one beats a block's."""
    # Not `__dict__.get`: torch.compile would not notice when the entry appears.
    blocks: ModuleScopes | None = getattr(module, "_attnkern_blocks", None)
    if compiling := torch.compiler.is_compiling():
        if blocks is not None and blocks.open:
            _note_compiling()
    else:
        tally.calls += 1
        if blocks is not None and blocks.open:
            blocks.calls += 1
            blocks.reached_by.add(threading.get_ident())
    if blocks is None or given is not None:
        return given, query
    if not compiling:
        block = blocks.of_call()
    else:
        block = blocks.innermost()
        if torch.is_grad_enabled() and not torch.compiler.is_exporting():
            query = query + _zero_unless_misplayed()  # a training graph drops what no output depends on
    return None if block is None else block.counterfactual, query


@torch.compiler.assume_constant_result
def _note_compiling() -> bool:
    """torch.compile runs this as it traces, and leaves it out of the graph."""
    tally.misses_some = True
    return True


@torch.library.custom_op("attnkern::zero_unless_misplayed", mutates_args=())
def _zero_unless_misplayed() -> Tensor:
    """Compiled code sees only the open blocks. One graph serves many layers, so this looks at every module's."""
    # A compiled backward pass may recompute this too, and has its forward pass's counterfactual built in.
    is_forward = torch.is_grad_enabled() or _Surroundings.now() != _Surroundings()
    if is_forward and (nodes := _running_nodes()) and any(x.of_rerun(nodes) is not x.innermost() for x in _everywhere):
        raise RuntimeError(f"a checkpoint reran compiled attention, which follows only the open blocks; {_REMEDY}")
    return torch.zeros((), device="cpu")


_zero_unless_misplayed.register_fake(lambda: torch.empty((), device="cpu"))
