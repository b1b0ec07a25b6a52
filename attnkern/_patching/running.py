"""Run an attention call that stands in `intervene` or `record` blocks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnkern._core.interventions import Compose, Counterfactual
from attnkern._core.tuples import replaced
from attnkern._patching import checkpoints, positions
from attnkern._patching.edits import Edit
from attnkern._patching.operands import Operands
from attnkern._patching.positions import Span
from attnkern._patching.recorder import Tap
from attnkern._patching.scopes import ActiveBlocks


def own_edits(compose: Compose | None, counterfactual: str | Counterfactual | None = None) -> tuple[Edit, ...]:
    """What a module was given for this very call."""
    if compose is not None and not isinstance(compose, Compose):
        raise TypeError(f"compose must be an attnkern.Compose, not {type(compose).__name__}")
    if counterfactual is not None and not isinstance(counterfactual, Counterfactual):
        counterfactual = Counterfactual(counterfactual)
    return tuple(edit for edit in (compose, counterfactual) if edit is not None)


def attend(
    blocks: ActiveBlocks, call: Operands, span: Span, dropout_p: float, has_beams: bool = False
) -> tuple[Tensor, Operands]:
    """The output, and `call` with the block's edits added. A counterfactual of the call's own beats the block's."""
    edits = blocks.edits
    if any(isinstance(edit, Counterfactual) for edit in call.edits):
        edits = tuple(edit for edit in edits if isinstance(edit, Compose))
    edits = tuple(positions.lined_up(edit, span, call.query, call.key, has_beams) for edit in edits)
    call = replaced(call, edits=(*call.edits, *edits))
    if blocks.scope is not None and not torch.compiler.is_compiling():
        blocks.scope.note(span, call.query.shape[2])
    output = _record(blocks.taps, call, span, dropout_p, has_beams) if blocks.taps else None
    return call.output(dropout_p) if output is None else output, call


@torch.compiler.disable(reason="attnkern.record keeps its results in Python objects, which breaks the graph")
def _record(taps: Sequence[Tap], call: Operands, span: Span, dropout_p: float, has_beams: bool) -> Tensor | None:
    """The output, if it comes with the statistics."""
    # A rerun is not recorded, so in a checkpoint the output comes from the plain call, as it will then.
    may_fuse, nodes, output = not checkpoints.are_saving(), checkpoints.running_nodes(), None
    for tap in taps:
        if tap.recorder.opened_by == nodes:
            found = tap.record(call, span, has_beams, dropout_p if may_fuse and output is None else None)
            output = found if output is None else output
    return output
