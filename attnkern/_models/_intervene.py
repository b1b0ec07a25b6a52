"""`attnkern.intervene`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from torch import nn

from attnkern._core.interventions import Compose, Counterfactual
from attnkern._core.selection import as_index
from attnkern._models._choice import SiteOfModel
from attnkern._models._kinds import Model
from attnkern._patching import guards, scopes, sites
from attnkern._patching.edits import Edit, as_edits, group_heads, is_positional

Intervention = str | Counterfactual | Compose
Interventions = Intervention | Sequence[Intervention]


class _LeftOut(str):
    """Tells a default from the same word given by the caller."""


_CROSS_UNLESS_ONE_SITE = _LeftOut("cross")


@contextlib.contextmanager
def intervene(
    model: Model,
    counterfactual: Interventions | Mapping[int, Interventions],
    site: str | None = _CROSS_UNLESS_ONE_SITE,
    layers: sites.Layers = None,
) -> Iterator[Model]:
    """Change a model's attention inside a `with` block. Patches `model` if needed, and leaves it patched.

    Args:
        model: a Hugging Face model, or a module that holds torch's Transformer layers or attnkern.nn's modules.
        counterfactual: a counterfactual's name, a `Counterfactual` or a `Compose`; a list of those; or a dict from a
            layer to any of that. A tensor of seeds is repeated for beams, as flags are.
        site: `"encoder"` or `"decoder"` for self-attention there, or `"cross"`. Left out, it is the model's only site,
            or `"cross"` if it has several.
        layers: the model's own layer indices, negative ones too, or a slice; `None` is all of them.

    Attention is at `"cross"` if its layer hands it another sequence. Self-attention is at `"decoder"` if it is causal
    or part of a model's decoder, and otherwise at `"encoder"`; so BERT has the other two when it is configured as a
    decoder, and GPT-2 has `"cross"` under `add_cross_attention`. Torch's layers count in order, through all the stacks
    of an `nn.Sequential`. Attention outside the layers, such as a pooling head, is chosen only by `layers=None`. A
    layer that runs several times is changed each time. `heads` and `layers` raise if they choose nothing, or hold a
    dict, bools, or a 0 or 1 for each.

    Flags, labels and maps are read by column of the whole sequence, padding and generated tokens included. Past their
    end, flags are false and labels 0; a dense map raises, unless it broadcasts along that axis. With `B / n` rows for
    a Hugging Face model's batch of `B`, each serves `n` rows in a row, as `generate` lays out beams and samples.

    In a list, a head's weights take one intervention, and its scores any number of maps that all add or all multiply.
    A head with a map on its scores and another on its weights has its `[T, S]` weights stored.

    Where nested blocks choose the same layer, the inner one holds. It warns if that leaves heads of the outer one
    unchanged, or if a map or chosen positions are involved. A block belongs to the model, so all threads see it.

    A block is never silently without effect:

    - A model that is switched to eager attention, as Whisper is for timestamps, is switched back. Any other switch
      raises, as does that one in compiled code, and so does a chosen module whose `forward` was replaced.
    - It warns at its end if attention ran but none that it chose, or if its flags met no position that ran. Compiled
      code does not count its calls, so these warnings stop once the process has compiled a module inside a block, and
      a replaced `forward` goes unnoticed there.

    Under gradient checkpointing, the backward pass replays each forward pass as it ran, even after the block has
    closed. Checkpoints may nest, around the block or inside it. `backward()` raises where no replay is possible:

    - The forward pass ran on another thread than the block, as under `DataParallel`, or a layer is compiled inside
      its checkpoint. Call `backward()` inside the block, and in no other.
    - One checkpointed function calls a model that checkpoints too, before and inside a block. Checkpoint each call.

    One case is not detected: if two threads train one model, each must finish its backward pass before the other's
    forward pass.
    """
    target = SiteOfModel(model, None if isinstance(site, _LeftOut) else site)
    edits = _by_module(target, counterfactual, layers)
    counts = {module: target.head_count(module) for module in edits}
    for chosen, count in dict.fromkeys((edits[module], count) for module, count in counts.items()):
        if count is not None:
            group_heads(chosen, count)
    target.patch()
    guards.warn_of_what_is_dropped(edits, counts)
    positional = {module for module, chosen in edits.items() if any(map(is_positional, chosen))}
    with (
        guards.guarding(list(edits), "intervene"),
        target.following(positional, False),
        contextlib.ExitStack() as stack,
    ):
        blocks = {module: stack.enter_context(scopes.applying(module, chosen)) for module, chosen in edits.items()}
        yield model
    for chosen, block in {edits[module]: block for module, block in blocks.items() if module in positional}.items():
        if guards.warn_of_missed_positions(chosen, block.covered):
            break


def _by_module(target: SiteOfModel, given: object, layers: sites.Layers) -> dict[nn.Module, tuple[Edit, ...]]:
    if not isinstance(given, Mapping):
        edits = as_edits(given)
        return dict.fromkeys(target.modules(layers), edits)
    if layers is not None:
        raise ValueError("a dict of interventions names its layers itself; leave layers out")
    if not given:
        raise ValueError("the dict of interventions is empty, so it would change nothing")
    found: dict[nn.Module, tuple[Edit, ...]] = {}
    for layer, entry in given.items():
        modules = target.modules([as_index("layers", layer)])
        if any(module in found for module in modules):
            raise ValueError(f"the dict names layer {layer} twice, once from the end; give it one list")
        found |= dict.fromkeys(modules, as_edits(entry))
    return found
