"""`attnkern.scan`: make one edit in each head or layer in turn, and see what it does to a metric."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from attnkern._core.imports import require
from attnkern._core.interventions import Output, check_name
from attnkern._core.selection import as_index, resolve_indices
from attnkern._models import blocks, checkpoints
from attnkern._models.calls import Interventions, by_module
from attnkern._models.combining import Edits, LinedUp, check_together, chosen_heads
from attnkern._models.edits import Edit, Resolved, numbers_of, positions_of, rebuilt
from attnkern._models.log import layers_by_heads
from attnkern._models.operands import Operands, edit_outputs
from attnkern._models.positions import Tokens
from attnkern._models.sites import Layers, SiteOfModel

Metric = Callable[[], Tensor | float]


@dataclass(frozen=True, eq=False)
class Scan:
    """What `scan` found."""

    values: Tensor  # the metric under each edit: [layers, heads], with NaN for a head that was left out; or [layers]
    baseline: float  # the metric with no edit
    layers: tuple[int, ...]  # the layer of each row of `values`; with a window, the first of its run
    window: int = 1

    def table(self) -> Any:
        """A `pyarrow.Table` with a row for each edit: its `layer`, its `head` or `last_layer`, `value` and `effect`."""
        rows, *heads = torch.ones_like(self.values).nonzero(as_tuple=True)
        layers, values = torch.tensor(self.layers)[rows], self.values.flatten()
        columns = {"layer": layers, **({"head": heads[0]} if heads else {"last_layer": layers + self.window - 1})}
        columns |= {"value": values, "effect": values - self.baseline}
        return require("pyarrow", "A table").table({name: x.numpy() for name, x in columns.items()})

    def plot(self, ax: Any = None) -> Any:
        """Draw the change in the metric as layers by heads, and return the matplotlib axes."""
        effects = (self.values - self.baseline).view(len(self.layers), -1)
        limit = effects.nan_to_num(0, 0, 0).abs().max().item() or 1.0
        heads = range(effects.shape[1]) if self.values.dim() == 2 else ["all"]
        return layers_by_heads(
            effects, self.layers, heads, "change in the metric", ax, cmap="RdBu", vmin=-limit, vmax=limit
        )


def scan(
    model: nn.Module,
    metric: Metric,
    edit: Interventions | Mapping[int, Interventions],
    over: str = "heads",
    site: str | None = None,
    layers: Layers = None,
    method: str = "exact",
    *,
    window: int | None = None,
    progress: bool = True,
) -> Scan:
    """The value of `metric()` with `edit` made in each head, or each layer, alone.

    Args:
        model: as for `intervene`, and so are `site` and `layers`. Put it in eval mode.
        metric: runs the model, and returns one number. It must not change the model, or put hooks on it.
        edit: what `intervene` takes, a dict from layer to edit included. If it names heads, only those are scanned.
        over: `"heads"`, or `"layers"` to edit each layer whole.
        method: `"exact"` runs the metric once for each cell, without gradients. `"gradient"` runs it once, and
            estimates every cell to first order from one backward pass, as attribution patching does: the baseline,
            plus the metric's gradient at a head's output times the change that the edit makes to that output.
        window: with `over="layers"`, edit each run of this many consecutive layers together.
        progress: show a progress bar, in a terminal or a notebook.
    """
    check_name("value of over", over, ("heads", "layers"))
    check_name("method", method, ("exact", "gradient"))
    if not callable(metric):
        raise TypeError(
            f"metric must be a function, such as `lambda: model(**batch).loss`, not {type(metric).__name__}"
        )
    target = SiteOfModel(model, site)
    edits = by_module(target, edit, layers)
    modules = target.numbered(list(edit) if isinstance(edit, Mapping) else layers)[0]
    if len(set(modules.values())) < len(modules):
        raise ValueError(f"{target.name} shares attention modules between layers, so no layer can be edited alone")
    counts = {layer: target.head_count(module) or 0 for layer, module in modules.items()}
    if not all(counts.values()):
        raise NotImplementedError(f"{target.name} does not say how many heads its layers have")
    for layer, module in modules.items():
        check_together([edits[module]], counts[layer])
    if window is not None and over != "layers":
        raise ValueError("window= needs over='layers'")
    size = 1 if window is None else as_index("window", window)
    firsts = tuple(x for x in modules if 0 < size <= len(modules) and all(x + n in modules for n in range(size)))
    if not firsts:
        raise ValueError(f"window={window} must be from 1 to the number of consecutive layers among {list(modules)}")

    cells: dict[tuple[int, ...], dict[int, Sequence[Edit]]] = {}
    for row, first in enumerate(firsts):
        if over == "layers":
            cells[row,] = {layer: edits[modules[layer]] for layer in range(first, first + size)}
            continue
        for head in range(counts[first]):
            if alone := [x for x in (_on_head(x, head, counts[first]) for x in edits[modules[first]]) if x is not None]:
                cells[row, head] = {first: alone}
    values = torch.full((len(firsts), max(counts.values()))[: 1 + (over == "heads")], math.nan, dtype=torch.float64)
    if method == "gradient":
        baseline, effects = _first_order(target, metric, {x: edits[modules[x]] for x in modules}, modules, counts)
        for cell, chosen in cells.items():
            values[cell] = float(baseline) + sum(effects[layer][cell[1:]].sum() for layer in chosen)
    else:
        with torch.no_grad():
            replay = target.replay()
            baseline = _number(replay.first(metric) if replay else metric())
            for cell, chosen in tqdm(cells.items(), desc=f"scanning {over}", disable=None if progress else True):
                resolved = {modules[layer]: [Resolved(x, None) for x in found] for layer, found in chosen.items()}
                with blocks.opened(target, "scan", resolved, {}):  # type: ignore[arg-type]
                    values[cell] = float(_number(replay.again(metric, resolved) if replay else metric()))
    return Scan(
        values if getattr(baseline, "dtype", None) == torch.float64 else values.float(), float(baseline), firsts, size
    )


def _on_head(edit: Edit, head: int, count: int) -> Edit | None:
    chosen = chosen_heads(edit, count) if isinstance(edit, Output) else resolve_indices("heads", edit.heads, count)
    if head not in chosen:
        return None
    numbers = numbers_of(edit)
    if isinstance(edit, Output) and isinstance(numbers, Tensor) and numbers.dim() >= 3 and numbers.shape[-3] != 1:
        numbers = numbers.narrow(-3, chosen.index(head), 1)
    return rebuilt(edit, numbers, *positions_of(edit), (head,))


def _number(found: Any) -> Any:
    if not (isinstance(found, Real) or (isinstance(found, Tensor) and found.numel() == 1)):
        shown = f"a tensor of shape {list(found.shape)}" if isinstance(found, Tensor) else type(found).__name__
        raise ValueError(f"metric must return one number, not {shown}; take a mean over the batch")
    return found


def _first_order(
    target: SiteOfModel, metric: Metric, edits: dict[int, Any], modules: dict[int, nn.Module], counts: dict[int, int]
) -> tuple[Any, dict[int, Tensor]]:
    """The metric, and for each layer `[H]`: its derivative in the direction of each head's edited output."""
    with torch.enable_grad():
        gates = {layer: _Gate(edits[layer], counts[layer]) for layer in modules}
        with blocks.opened(target, "scan", {}, {modules[layer]: gate for layer, gate in gates.items()}):  # type: ignore[misc]
            found = _number(metric())
            if not (isinstance(found, Tensor) and found.requires_grad) or any(
                x.modes == {False} for x in gates.values()
            ):
                raise ValueError(
                    "method='gradient' needs a metric with a gradient: it must return a tensor, and run the model "
                    "outside no_grad, inference_mode, generate and reentrant checkpoints"
                )
            leaves = [gate.opening for gate in gates.values()]
            gradients = torch.autograd.grad(found, leaves, allow_unused=True, materialize_grads=True)
    if any(
        gate.is_shared_out for gate in gates.values()
    ):  # under tensor parallelism, each rank has found its own heads'
        gradients = tuple(x.to(gate.device) for x, gate in zip(gradients, gates.values(), strict=True))
        for gradient, module in zip(gradients, modules.values(), strict=True):
            torch.distributed.all_reduce(
                gradient,
                group=next(x.device_mesh for x in module.parameters() if hasattr(x, "device_mesh")).get_group(),
            )
    return found.detach(), {layer: x.double().cpu() for layer, x in zip(gates, gradients, strict=True)}


class _Gate:
    """Acts as a recorder's `Tap`. It adds `opening` times the edit's change to each head, and `opening` is 0."""

    goes_on, is_like_the_others = True, False

    def __init__(self, edits: Sequence[Edit], count: int) -> None:
        self.edits = Edits([[Resolved(edit, None) for edit in edits]])
        self.opening = torch.zeros(count, requires_grad=True)
        self.modes: set[bool] = set()  # whether gradients were on in its calls
        self.is_shared_out, self.device = False, torch.device("cpu")

    def take_statistics(self, *_: Any) -> None:
        return None

    def take_weights(self, call: Operands, edits: LinedUp, tokens: Tokens, output: Tensor) -> Tensor:
        return output

    def take_output(self, call: Operands, edits: LinedUp, tokens: Tokens, output: Tensor) -> Tensor:
        heads, self.device = edits.heads, output.device
        self.modes.add(torch.is_grad_enabled())
        self.is_shared_out = len(heads) != edits.count
        with torch.no_grad():
            ours = self.edits.lined_up(tokens, call.query, heads, edits.count, ())
            both = LinedUp(
                [*edits.placed, *ours.placed, *edits.outputs, *ours.outputs], heads, edits.count, output.device
            )
            change = (
                edit_outputs(call.output(both, 0.0, None if edits.outputs else lambda: output), both).float() - output
            )
        with checkpoints.outside():
            return output + (self.opening[heads.start : heads.stop, None, None].to(output.device) * change).to(
                output.dtype
            )
