"""`attnkern.intervene` and `attnkern.record`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from attnkern._core import labels
from attnkern._core.interventions import Heads, Positions, check_name, freeze_heads, head_flags
from attnkern._core.selection import as_index
from attnkern._core.stats import MOST_TOP_KEYS, NAMES, READERS, check_keywords, check_names
from attnkern._models import blocks
from attnkern._models.edits import Edit, Resolved, as_edits
from attnkern._models.log import AttentionLog
from attnkern._models.recorder import Recorder, RecordRequest, Tap
from attnkern._models.sites import Layers, Model, SiteOfModel

Interventions = str | Edit | Sequence[str | Edit]

RECORDED = (*NAMES, "weights", "output", "value", "contribution")
_READERS = {**READERS, "groups": (*READERS["groups"], "contribution")}


class _LeftOut(str):
    """Tells a default from the same word given by the caller."""


_CROSS_UNLESS_ONE_SITE = _LeftOut("cross")


@contextlib.contextmanager
def intervene(
    model: Model,
    counterfactual: Interventions | Mapping[int, Interventions],
    site: str | None = _CROSS_UNLESS_ONE_SITE,
    layers: Layers = None,
) -> Iterator[Model]:
    """Change a model's attention inside a `with` block. What the block does not name keeps its bits.

    Args:
        model: a Hugging Face model, or a module that holds torch's Transformer layers or attnkern.nn's modules.
        counterfactual: a counterfactual's name, a `Counterfactual`, a `Compose` or an `Output`; a list of those; or a
            dict from a layer to any of that. A tensor of seeds is repeated for beams, as flags are.
        site: `"encoder"` or `"decoder"` for self-attention there, or `"cross"`. Left out, it is the model's only site,
            or `"cross"` if it has several.
        layers: the model's own layer indices, negative ones too, or a slice; `None` is all of them.

    Attention is at `"cross"` if its layer hands it another sequence. Self-attention is at `"decoder"` if it is causal
    or part of a model's decoder, and otherwise at `"encoder"`; so BERT has the other two when it is configured as a
    decoder, and GPT-2 has `"cross"` under `add_cross_attention`. Torch's layers count in order, through all the stacks
    of an `nn.Sequential`. Attention outside the layers, such as a pooling head, is chosen only by `layers=None`. A
    layer that runs several times is changed each time. `heads` and `layers` raise if they choose nothing, or hold a
    dict, bools, or a 0 or 1 for each.

    A head with one map on its scores and another on its weights has its `[T, S]` weights stored.

    A block is never silently without effect. It raises if a chosen module's `forward` was replaced, or if the decoder
    read `encoder_outputs` that lack the block's edits. It warns at its end if attention ran but none that it chose,
    or if its flags met no position that ran. Compiled code does not count its calls, so a model that has been compiled
    inside a block goes without these checks.

    Under gradient checkpointing, the backward pass replays each forward pass as it ran, even after the block has
    closed. Checkpoints may nest, around the block or inside it. If a layer is compiled inside its checkpoint, call
    `backward()` inside the block of its forward pass; it raises otherwise.
    """
    target = SiteOfModel(model, None if isinstance(site, _LeftOut) else site)
    resolved: dict[object, list[Resolved]] = {}
    edits: dict[nn.Module, Sequence[Resolved]] = {}
    for module, chosen in by_module(target, counterfactual, layers).items():
        device = next((x.device for x in module.parameters() if not x.is_meta), None)
        if (key := (chosen, device)) not in resolved:
            resolved[key] = [Resolved(edit, device) for edit in chosen]
        edits[module] = resolved[key]
    with blocks.opened(target, "intervene", edits, {}):
        yield model


def by_module(target: SiteOfModel, given: object, layers: Layers) -> dict[nn.Module, tuple[Edit, ...]]:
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


@contextlib.contextmanager
def record(
    model: nn.Module,
    stats: str | Sequence[str],
    site: str | None = None,
    layers: Layers = None,
    heads: Heads | Mapping[int, Heads] = None,
    *,
    rows: slice | None = None,
    groups: Positions = None,
    at: Tensor | None = None,
    top_k: int | None = None,
    query_groups: Positions = None,
    key_weights: Tensor | str | None = None,
) -> Iterator[AttentionLog]:
    """Keep statistics of a model's attention inside a `with` block. It changes no bit of the model's results.

    Args:
        model: as for `intervene`, and so are `site` and `layers`.
        stats: names that `attention_stats` takes, which describe the softmax: after a map on the scores, and before any
            other change. Also `"weights"`, those that were applied, before dropout; `"output"`, what each head hands
            to the output projection; `"value"`; and `"contribution"`, the part of that output from each of `groups`.
        heads: query-head indices or a slice, or a dict from layer to those; `None` is all of them. The log has them in
            ascending order.
        rows: which queries of each forward pass to keep. `received` and `pooled` sum over these, never over padding.
        groups: each key's group: integer or bool `[B or 1, S]`, or a slice. Keys past its end are in group 0.
        at: for `weight_at`, each query's key: integers `[B or 1, T]`. It is -1, for none, past its end.
        top_k: for `top_keys` and `top_weights`, how many, up to 32.
        query_groups: for `pooled`, each query's group, as `groups`.
        key_weights: as in `attention_stats`, and 1 past its end. `"norm"` is the length of each key's value after the
            output projection (Kobayashi et al. 2020).

    `groups`, `query_groups` and `at` are copied when the block opens. The results have gradients where the model's
    activations do, so not inside a reentrant checkpoint. A checkpoint's rerun is not recorded. Under `torch.compile`,
    recording breaks the graph.
    """
    names, rows = tuple(dict.fromkeys(check_names(stats, RECORDED))), slice(None) if rows is None else rows
    check_keywords(names, (groups, at, top_k, query_groups, key_weights), _READERS)
    if not isinstance(rows, slice):
        raise TypeError(f"rows must be a slice, such as slice(-1, None) for the last query, not {rows!r}")
    labels.check_flags("rows", rows, "T")
    if at is not None:
        labels.check_labels("at", at, "T", or_bool=False)
        at = labels.within("at", at, -1, 2**31)
    if top_k is not None and not 1 <= as_index("top_k", top_k) <= MOST_TOP_KEYS:
        raise ValueError(f"top_k must be from 1 to {MOST_TOP_KEYS}, not {top_k}; 'weights' gives them all")
    if isinstance(key_weights, Tensor) and key_weights.dim() != 3:
        raise ValueError(f"key_weights must be [B or 1, H or 1, S], not {list(key_weights.shape)}")
    if key_weights is not None and not isinstance(key_weights, Tensor):
        check_name("value of key_weights", key_weights, ("norm",))
    target = SiteOfModel(model, site)
    request = RecordRequest(
        names, target.site, rows, *_checked_groups("groups", groups, "S"), at, top_k,
        *_checked_groups("query_groups", query_groups, "T"), key_weights,
    )  # fmt: skip

    if isinstance(heads, Mapping) and layers is not None:
        raise ValueError("a dict of heads names its layers itself; leave layers out")
    modules, depth = target.numbered(list(heads) if isinstance(heads, Mapping) else layers)
    by_layer = {as_index("layers", n) % depth: x for n, x in heads.items()} if isinstance(heads, Mapping) else None
    if by_layer is not None and len(by_layer) < len(heads):  # type: ignore[arg-type]
        raise ValueError("the dict of heads names a layer twice, once from the end; give it one list")
    recorder, taps = Recorder(request), dict[nn.Module, Tap]()
    for layer, module in modules.items():
        chosen = freeze_heads(heads if by_layer is None else by_layer[layer])  # type: ignore[arg-type]
        if (count := target.head_count(module)) is not None:
            head_flags(chosen, count)
        if module not in taps:
            taps[module] = Tap(
                recorder, [], _narrow_projection(target, module) if isinstance(key_weights, str) else None
            )
        taps[module].layers.append((layer, chosen))
    with blocks.opened(target, "record", {}, taps):
        yield AttentionLog(recorder, depth)


def output_projection(model: nn.Module, layer: int, site: str | None = None) -> Tensor:
    """The weight that a layer's heads' outputs are multiplied by, as `[H, Dv, width]`. It includes any LoRA.

    `torch.einsum("bhtd,hdw->btw", log[layer].output, weight)` is the attention's result, less the projection's bias.
    It raises for a model that gates or normalises the heads' outputs first.
    """
    target = SiteOfModel(model, site)
    (module,) = target.numbered([as_index("layers", layer)], may_share=True)[0].values()
    return target.projection(module)


def _narrow_projection(target: SiteOfModel, module: nn.Module) -> Tensor:
    """`[H, Dv, Dv]`, which gives each value the length that the output projection does: the R of its QR factors."""
    weight = target.projection(module).detach()
    return torch.linalg.qr(weight.mT.to(torch.promote_types(weight.dtype, torch.float32)), mode="r").R.mT


def _checked_groups(name: str, groups: Positions, axis: str) -> tuple[Positions, int | None]:
    """The labels, and how many groups there are."""
    if groups is None:
        return None, None
    labels.check_labels(name, groups, axis)
    if isinstance(groups, slice):
        return groups, 2
    count = max(labels.extremes(groups)[1], 0) + 1 if groups.numel() else 1
    return labels.within(name, groups, 0, count), count
