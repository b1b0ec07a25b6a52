"""Which `intervene` and `record` blocks an attention call belongs to.

Activation checkpointing reruns a layer during the backward pass, when its block may have closed or another opened.
Autograd numbers its nodes as it makes them, so the node that asks for the rerun tells when the forward pass ran.
Each thread numbers its own nodes. Where the numbers cannot tell, the rerun raises.
"""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnkern._patching.checkpoints import Surroundings, running_nodes
from attnkern._patching.edits import Edit, is_positional
from attnkern._patching.positions import Span
from attnkern._patching.recorder import Tap

_REMEMBERED = 1024  # closed blocks whose backward pass may still be to come
_REMEDY = "call backward() inside the `with attnkern.intervene(...)` block of its forward pass, and in no other"


@dataclass(eq=False)
class _HeldEdits:
    """A tuple that can be referred to weakly."""

    edits: tuple[Edit, ...]


@dataclass(eq=False)
class Scope:
    """One `intervene` block, in one module."""

    held: _HeldEdits | None  # maps may be large, so a closed block leaves them to the checkpoints that may rerun it
    thread: threading.Thread = field(default_factory=threading.current_thread)
    opened_by: tuple[int, ...] = field(default_factory=running_nodes)  # empty but in a rerun
    surroundings: Surroundings = field(default_factory=Surroundings.now)
    first_node: int = field(default_factory=torch.autograd._get_sequence_nr)
    end_node: int = 2**64
    holds_checkpoint: bool = False
    lent: "weakref.ref[_HeldEdits] | None" = None  # set once a checkpoint holds the edits too
    must_hold: bool = False  # whether some checkpoint could not
    covered: dict[str, range] = field(default_factory=dict)  # the positions of the "queries" and "keys" that have run

    def edits(self) -> tuple[Edit, ...]:
        held = self.held or (self.lent and self.lent())
        if not held:
            raise RuntimeError(f"attention was rerun outside any checkpoint that its block knows of; {_REMEDY}")
        return held.edits

    def lend_edits(self, here: Surroundings) -> None:
        """To the checkpoints around the present call, which then keep them for as long as autograd keeps those."""
        assert self.held is not None
        owners = here.owners()
        self.lent = weakref.ref(self.held)
        self.must_hold |= not owners or not all(hasattr(owner, "__dict__") for owner in owners)
        for owner in () if self.must_hold else owners:
            vars(owner).setdefault("_attnkern_edits", set()).add(self.held)

    def note(self, span: Span, seqlen_q: int) -> None:
        for axis, first, count in (
            ("queries", span.first_query, seqlen_q),
            ("keys", span.first_key, span.written_keys),
        ):
            start = int(first or 0)
            known = self.covered.get(axis, range(start, start))
            self.covered[axis] = range(min(known.start, start), max(known.stop, start + int(count)))


class ActiveBlocks(NamedTuple):
    """What the blocks ask of one call."""

    scope: Scope | None
    edits: tuple[Edit, ...]
    taps: tuple[Tap, ...]

    @property
    def need_positions(self) -> bool:
        return len(self.taps) > 0 or any(is_positional(edit) for edit in self.edits)


class ModuleScopes:
    """The blocks of one attention module."""

    def __init__(self) -> None:
        self.open: list[Scope] = []  # innermost last
        self.taps: list[Tap] = []  # one for each open `record` block
        self.stack: Any = None  # in a Hugging Face model: the module's site, and the passes of the stack that runs it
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
        if not block.must_hold:
            block.held = None
        if block.end_node > block.first_node and (block.holds_checkpoint or block.surroundings.pack_hook is None):
            self.closed.append(block)

    def of_call(self) -> Scope | None:
        nodes, here = running_nodes(), Surroundings.now()
        for around in self.open:
            if around.surroundings != here:
                around.holds_checkpoint = True
                around.lend_edits(here)
        if nodes:
            block = self.of_rerun(nodes)
            if block is not None and block not in self.open and block.surroundings.pack_hook is not None:
                self.doubtful = nodes
            return block
        block = self.innermost()
        if here != Surroundings():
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
    return blocks is not None and (len(blocks.open) > 0 or len(blocks.taps) > 0)


@contextlib.contextmanager
def applying(module: nn.Module, edits: tuple[Edit, ...]) -> Iterator[Scope]:
    blocks = blocks_of(module)
    blocks.enter(block := Scope(_HeldEdits(edits)))
    try:
        yield block
    finally:
        blocks.leave(block)


@contextlib.contextmanager
def recording(module: nn.Module, tap: Tap) -> Iterator[None]:
    taps = blocks_of(module).taps
    taps.append(tap)
    try:
        yield
    finally:
        taps.remove(tap)


def active_blocks(module: nn.Module, query: Tensor) -> tuple[ActiveBlocks | None, Tensor]:
    """What is asked of this call of `module`, if anything is, and the query to go on with."""
    # Not `__dict__.get`: torch.compile would not notice when the entry appears.
    blocks: ModuleScopes | None = getattr(module, "_attnkern_blocks", None)
    if compiling := torch.compiler.is_compiling():
        if blocks is not None and (blocks.open or blocks.taps):
            _note_compiling()
    else:
        tally.calls += 1
        if blocks is not None and (blocks.open or blocks.taps):
            blocks.calls += 1
            blocks.reached_by.add(threading.get_ident())
    if blocks is None:
        return None, query
    if not compiling:
        block = blocks.of_call()
    else:
        block = blocks.innermost()
        if torch.is_grad_enabled() and not _is_exporting():
            query = query + _zero_unless_misplayed()  # a training graph drops what no output depends on
    if block is None and not blocks.taps:
        return None, query
    return ActiveBlocks(block, () if block is None else block.edits(), tuple(blocks.taps)), query


@torch.compiler.assume_constant_result
def _note_compiling() -> bool:
    """torch.compile runs this as it traces, and leaves it out of the graph."""
    tally.misses_some = True
    return True


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Asked outside the trace, in which torch 2.11 answers yes under torch.compile too."""
    return torch.compiler.is_exporting()


@torch.library.custom_op("attnkern::zero_unless_misplayed", mutates_args=())
def _zero_unless_misplayed() -> Tensor:
    """Compiled code sees only the open blocks. One graph serves many layers, so this looks at every module's."""
    # A compiled backward pass may recompute this too, and has its forward pass's counterfactual built in.
    is_forward = torch.is_grad_enabled() or Surroundings.now() != Surroundings()
    if is_forward and (nodes := running_nodes()) and any(x.of_rerun(nodes) is not x.innermost() for x in _everywhere):
        raise RuntimeError(f"a checkpoint reran compiled attention, which follows only the open blocks; {_REMEDY}")
    return torch.zeros((), device="cpu")


_zero_unless_misplayed.register_fake(lambda: torch.empty((), device="cpu"))
