"""Open `intervene` and `record` blocks, and the attention calls that run inside them.

While a block is open, each attention module of its model has a `ModuleBlocks`, which the module's call goes through.
"""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnkern._core.interventions import Compose, Counterfactual
from attnkern._core.tracing import is_exporting
from attnkern._models import checkpoints
from attnkern._models.combining import Edits, LinedUp, check_together
from attnkern._models.edits import Resolved
from attnkern._models.operands import Operands, edit_outputs
from attnkern._models.positions import Tokens
from attnkern._models.recorder import Tap
from attnkern._models.sites import SiteOfModel
from attnkern.nn.weight_gradients import on_the_path

# `register_forward_hook` gives each hook a new key, and torch.compile would then compile each block and layer anew.
HOOK = "attnkern"
_NO_EDITS = Edits([])


@dataclass(eq=False)
class Block:
    """What one block asks of each module that it names."""

    edits: dict["ModuleBlocks", Sequence[Resolved]] = field(default_factory=dict)
    taps: dict["ModuleBlocks", Tap] = field(default_factory=dict)
    thread: int = field(default_factory=threading.get_ident)
    node: Any = field(default_factory=checkpoints.running_node)  # not None if it was opened in a rerun
    checkpoints: Sequence[Any] = field(default_factory=checkpoints.around)
    may_be_rerun: bool = False


class Asked(NamedTuple):
    """What the blocks ask of one call."""

    edits: Edits
    taps: tuple[Tap, ...]
    alike: object = None  # equal for the layers that can repeat one another's launch, and None for any other


@dataclass
class _Process:
    """What all models share."""

    lock: Any = field(default_factory=threading.Lock)
    open: tuple[Block, ...] = ()  # outermost first
    unmarked_calls: int = 0  # of Hugging Face attention in models that no block is open on
    marked: "weakref.WeakSet[nn.Module]" = field(default_factory=weakref.WeakSet)  # those with a `ModuleBlocks`
    compiled: "weakref.WeakSet[nn.Module]" = field(default_factory=weakref.WeakSet)  # whose calls may go uncounted


_process = _Process()


class ModuleBlocks:
    """The blocks of one attention module."""

    def __init__(self) -> None:
        self.open: tuple[Block, ...] = ()  # all that are open on its model, whether they name it or not
        self.asked: Asked | None = None
        self.locator: Any = None  # in a Hugging Face model, what finds the tokens of a call
        self.undo: list[Callable[[], None]] = []  # puts the module back as it was
        self.may_be_rerun = False
        self.calls = 0
        self.reached_by: set[int] = set()  # the threads on which its present call has come here

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ModuleBlocks, ()  # a copy of the module is in no block

    def asked_by(self, blocks: Sequence[Block], shared: dict[object, Edits]) -> Asked | None:
        """Layers with the same edits share an `Edits`, and so all that is lined up for them."""
        edits = [block.edits[self] for block in blocks if self in block.edits]
        taps = tuple(block.taps[self] for block in blocks if self in block.taps)
        if not edits and not taps:
            return None
        together = shared.setdefault(tuple(map(id, edits)), Edits(edits)) if edits else _NO_EDITS
        may_repeat = len(taps) <= 1 and all(tap.is_like_the_others for tap in taps)
        return Asked(together, taps, (together, taps and taps[0].recorder) if may_repeat else None)

    def of_call(self, query: Tensor, training: bool) -> tuple[Asked | None, Tensor]:
        """What is asked of this call, if anything is, and the query to go on with."""
        if torch.compiler.is_compiling():
            _note_compiling()
            if (torch.is_grad_enabled() or training or _is_in_checkpoint()) and not is_exporting():
                query = query + _zero_unless_misplayed()  # a training graph drops what no output depends on
            return self.asked, query
        self.count_call()
        if checkpoints.running_node() is None and not (checkpoints.are_saving() or checkpoints.is_in_function()):
            return self.asked, query
        blocks = _blocks_in_force()
        return self.asked if blocks == _process.open else self.asked_by(blocks, {}), query

    def count_call(self) -> None:
        self.calls += 1
        self.reached_by.add(threading.get_ident())

    def named_rows(self, asked: Asked, query: Tensor, shape: tuple[int, int, int, int]) -> Tensor:
        """Bool `[B or 1, T]`: the rows of a module without a cache that some edit names. `shape` is `[B, H, T, S]`."""
        batch, heads, seqlen_q, seqlen_k = shape
        edits = asked.edits.lined_up(whole_sequence(batch, seqlen_q, seqlen_k, "cross"), query, range(heads), heads, ())
        found = torch.zeros(1, seqlen_q, dtype=torch.bool, device=query.device)
        for _, named, _ in (*edits.placed, *edits.outputs):
            found = found | (True if named is None else named.any(1))
        return found

    def attend_in_module(
        self, module: nn.Module, call: tuple[Any, ...], own: tuple[Any, Any], dropout_p: float, weights: bool, kind: str
    ) -> tuple[Tensor, Tensor | None] | None:
        """For attnkern.nn's modules, whose `own` are their `compose` and `counterfactual`. `None` if nothing is asked.

        `kind` is `"self"` or `"cross"`, with `" nested"` for such inputs; or `"step"`, of a recurrent decoder.
        """
        asked, query = self.of_call(call[0], module.training)
        if asked is None and query is call[0]:
            return None
        compose, counterfactual = own
        if compose is not None and not isinstance(compose, Compose):
            raise TypeError(f"compose must be an attnkern.Compose, not {type(compose).__name__}")
        if counterfactual is not None and not isinstance(counterfactual, Counterfactual):
            counterfactual = Counterfactual(counterfactual)
        operands, asked = Operands(query, *call[1:]), asked or Asked(_NO_EDITS, ())
        tokens, heads = whole_sequence(len(query), query.shape[2], operands.key.shape[2], kind), range(query.shape[1])
        edits = asked.edits.lined_up(tokens, query, heads, len(heads), [x for x in (compose, counterfactual) if x])
        return attend(asked.taps, edits, operands, tokens, dropout_p, weights)


def whole_sequence(batch: int, seqlen_q: int, seqlen_k: int, kind: str) -> Tokens:
    """The tokens of a module that has no cache."""
    found = Tokens(batch, seqlen_q, seqlen_k, 0, 0, seqlen_k, kind.startswith("self"), (seqlen_q, seqlen_k))
    if kind.endswith("nested"):  # torch's encoder nests a padded batch, and so drops the padding that all rows have
        found.prompts = None, None
    if kind == "step":
        found.queries = None
        found.unknown = ValueError(
            "a query of shape [B, width] does not say which step it is, so it cannot be chosen by position; "
            "open a block for that step alone, or pass all steps as [B, T, width]"
        )
    return found


def attend(
    taps: Sequence[Tap],
    edits: LinedUp,
    call: Operands,
    tokens: Tokens,
    dropout_p: float,
    with_weights: bool,
    own: Callable[[], tuple[Tensor, Tensor | None]] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The output `[B, H, T, Dv]`, and the weights if they are wanted. `own` is the model's own attention, if any."""
    output, weights = None, None
    for tap in taps:
        found = tap.take_statistics(call, edits, tokens, own is None and output is None and dropout_p == 0)
        output = found if output is None else output
    if own is not None and not edits.placed:
        output, weights = own()
    elif output is None:
        results: list[Any] = []  # of the model's own attention, unless the edits name everything

        def own_output() -> Tensor:
            results.extend(own())  # type: ignore[misc]
            return results[0]

        output = call.output(edits, dropout_p, None if own is None else own_output)
        weights = results[1] if results and with_weights else None
    if with_weights and (weights is None or edits.placed):
        with checkpoints.outside():  # nothing may be collecting weights while a checkpoint recomputes
            output, weights = on_the_path(output, call.weights(edits, weights), call.value)
    taps = [tap for tap in taps if tap.goes_on]
    for tap in taps:
        output = tap.take_weights(call, edits, tokens, output)
    output = edit_outputs(output, edits) if edits.outputs else output
    for tap in taps:
        output = tap.take_output(call, edits, tokens, output)
    return output, weights


@contextlib.contextmanager
def opened(
    target: SiteOfModel, name: str, edits: dict[nn.Module, Sequence[Resolved]], taps: dict[nn.Module, Tap]
) -> Iterator[None]:
    """Stands for the block `attnkern.<name>`. Everything that it does to the model is undone at its end."""
    block, named, modules = Block(), [*edits, *taps], target.all_modules()
    with _process.lock:
        _check_may_open(block, target, modules, edits)
        marks = {module: _mark(module, target) for module in modules}
        block.edits = {marks[module]: x for module, x in edits.items()}
        block.taps = {marks[module]: x for module, x in taps.items()}
        _process.open += (block,)
        _update(marks, lambda blocks: (*blocks, block))
    before, elsewhere = {module: mark.calls for module, mark in marks.items()}, _process.unmarked_calls
    try:
        with target.following(bool(taps)):
            yield
    finally:
        with _process.lock:
            _process.open = tuple(x for x in _process.open if x is not block)
            for module in named if block.may_be_rerun else ():
                marks[module].may_be_rerun = True
            _update(marks, lambda blocks: tuple(x for x in blocks if x is not block))
            block.checkpoints, block.node = (), None
    ran = [module for module, mark in marks.items() if mark.calls > before[module]]
    if (ran or _process.unmarked_calls > elsewhere) and not any(module in _process.compiled for module in named):
        _check_effect(name, target, named, ran, edits)


def count_call() -> None:
    """For a call that no block is open on."""
    if not torch.compiler.is_compiling():
        _process.unmarked_calls += 1


def _check_may_open(block: Block, target: SiteOfModel, modules: list[nn.Module], edits: dict[nn.Module, Any]) -> None:
    outer = {module: mark.open for module in modules if (mark := vars(module).get("_attnkern_blocks")) is not None}
    if block.node is None and any(x.thread != block.thread for blocks in outer.values() for x in blocks):
        raise RuntimeError(
            "another thread has a block open on this model, and a block acts on every thread that runs the model; "
            "open all blocks on one thread, or give each thread a copy of the model"
        )
    checked = set()
    for module, inner in edits.items():
        mark = vars(module).get("_attnkern_blocks")
        levels = [*(x.edits[mark] for x in outer.get(module, ()) if mark in x.edits), inner]
        if (count := target.head_count(module)) is not None and (key := (count, *map(id, levels))) not in checked:
            check_together([[edit.given for edit in level] for level in levels], count)
            checked.add(key)


def _mark(module: nn.Module, target: SiteOfModel) -> ModuleBlocks:
    if module not in _process.marked:
        vars(module)["_attnkern_blocks"] = mark = ModuleBlocks()
        mark.undo = target.intercept(module)
        _process.marked.add(module)
    return vars(module)["_attnkern_blocks"]


def _update(marks: dict[nn.Module, ModuleBlocks], change: Callable[[tuple[Block, ...]], tuple[Block, ...]]) -> None:
    shared: dict[object, Edits] = {}
    for module, mark in marks.items():
        mark.open = change(mark.open)
        mark.asked = mark.asked_by(mark.open, shared)
        if mark.asked is None:
            module._forward_hooks.pop(HOOK, None)  # type: ignore[call-overload]
        else:
            module._forward_hooks[HOOK] = _check_reached  # type: ignore[index]
        if not (mark.open or mark.may_be_rerun):
            del vars(module)["_attnkern_blocks"]
            _process.marked.discard(module)
            for undo in mark.undo:
                undo()


def _check_reached(module: Any, args: tuple[Any, ...], output: Any) -> None:
    if torch.compiler.is_compiling() or module._attnkern_blocks.asked is None:  # a copy keeps the hook
        return
    reached, thread = module._attnkern_blocks.reached_by, threading.get_ident()
    is_missed = thread not in reached and module not in _process.compiled
    if is_missed and torch._C._dynamo.eval_frame.get_eval_frame_callback() is None:
        raise RuntimeError(
            f"a {type(module).__name__} that attnkern.intervene or attnkern.record chose ran without attnkern's "
            "attention, so the block missed it; its forward has been replaced, or it needs attnkern.patch(model)"
        )
    reached.discard(thread)
    if not isinstance(module, nn.MultiheadAttention):  # whose hook also keeps torch's layer from bypassing it
        module._forward_hooks.pop(HOOK, None)  # one call has shown the way, and a hook slows every call down


def _check_effect(name: str, target: SiteOfModel, named: list[nn.Module], ran: list[nn.Module], edits: Any) -> None:
    """A block that has done nothing says so. It raises if the model has used unedited results of what it names."""
    if not set(named) & set(ran):
        if edits and target.site == "encoder" and any(x.site == "cross" and x.module in ran for x in target.places):
            raise RuntimeError(
                "attnkern.intervene did nothing: the decoder read encoder_outputs that were made before the block, "
                "and so without its edits; run the encoder inside the block"
            )
        warnings.warn(
            f"attnkern.{name} did nothing, since none of the attention that it chose ran inside it. Did a copy of "
            "the model run, or were encoder_outputs made before the block, or does that site need other inputs?",
            stacklevel=6,
        )
    elif missed := next(filter(None, (x.missed() for x in {x for found in edits.values() for x in found})), None):
        warnings.warn(
            f"an intervention singles out none of the {missed[0]} that ran in its block, at positions "
            f"{missed[1].start} to {missed[1].stop - 1}; positions are columns of the whole sequence, padding included",
            stacklevel=6,
        )


def _blocks_in_force() -> tuple[Block, ...]:
    """For a call in a checkpoint or in its rerun. A rerun is never recorded, unless it opens the block itself."""
    blocks = _process.open
    if (node := checkpoints.running_node()) is not None:
        blocks = checkpoints.replayed() + tuple(block for block in blocks if block.node is node)
    checkpoints.tag(tuple(block for block in blocks if block.edits))
    return blocks


@torch.compiler.assume_constant_result
def _note_compiling() -> bool:
    """torch.compile runs this as it traces, and leaves it out of the graph, which later blocks may use again."""
    _process.compiled |= _process.marked
    return True


@torch.compiler.assume_constant_result
def _is_in_checkpoint() -> bool:
    return checkpoints.is_in_function()


@torch.library.custom_op("attnkern::zero_unless_misplayed", mutates_args=())
def _zero_unless_misplayed() -> Tensor:
    """Compiled code follows the open blocks, which in a rerun may not be those of its forward pass."""
    # A compiled backward pass may recompute this too, and has its forward pass's edits built in.
    is_forward = torch.is_grad_enabled() or checkpoints.are_saving() or checkpoints.is_in_function()
    if is_forward and [x for x in _blocks_in_force() if x.edits] != [x for x in _process.open if x.edits]:
        raise RuntimeError(
            "a checkpoint reran compiled attention, which follows only the open blocks; call backward() inside "
            "the `with attnkern.intervene(...)` block of its forward pass, and in no other"
        )
    return torch.zeros((), device="cpu")


_zero_unless_misplayed.register_fake(lambda: torch.empty((), device="cpu"))
