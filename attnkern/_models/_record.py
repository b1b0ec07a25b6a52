"""`attnkern.record`."""

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from attnkern._core import labels
from attnkern._core.interventions import Heads, check_name, freeze_heads, head_flags
from attnkern._core.stats import STATS
from attnkern._models._choice import SiteOfModel
from attnkern._models._log import AttentionLog
from attnkern._patching import guards, scopes, sites
from attnkern._patching.recorder import Recorder, RecordRequest, Tap


@contextlib.contextmanager
def record(
    model: nn.Module,
    stats: str | Sequence[str],
    site: str | None = None,
    layers: sites.Layers = None,
    heads: Heads = None,
    *,
    rows: slice | None = None,
    groups: Tensor | None = None,
    at: Tensor | None = None,
) -> Iterator[AttentionLog]:
    """Keep statistics of a model's attention inside a `with` block. Patches `model` if needed, and changes no output.

    Args:
        model: as for `intervene`, and so are `site` and `layers`.
        stats: names that `attention_stats` takes, and `"weights"` for the dense weights that were applied, before
            dropout. The others describe the softmax: after a map on the scores, and before any other change.
        heads: query-head indices or a slice; `None` is all of them. The log has them in ascending order.
        rows: which queries of each forward pass to keep. `received` sums over these, and never over padding.
        groups: for `mass`, each key's group: integer or bool `[B or 1, S]`. Keys past its end are in group 0.
        at: for `weight_at`, each query's key: integers `[B or 1, T]`. It is -1, for none, past its end.

    Positions, those of `top_key` too, are columns of the whole sequence, as for `intervene`. The results have gradients
    where the model's activations do, so not inside a reentrant checkpoint. A checkpoint's rerun is not recorded. For
    the gradient at the weights, use `output_attentions=True`. Under `torch.compile`, recording breaks the graph.
    """
    request = _checked(stats, freeze_heads(heads), slice(None) if rows is None else rows, groups, at)
    target = SiteOfModel(model, site)
    modules, depth = target.numbered(layers)
    recorder, taps = Recorder(request), dict[nn.Module, Tap]()
    for layer, module in modules.items():
        taps.setdefault(module, Tap(recorder, [])).layers.append(layer)
        if (count := target.head_count(module)) is not None:
            head_flags(request.heads, count)
    target.patch()
    with guards.guarding(list(taps), "record"), target.following(taps, True), contextlib.ExitStack() as stack:
        for module, tap in taps.items():
            stack.enter_context(scopes.recording(module, tap))
        yield AttentionLog(recorder, depth)


def _checked(stats: object, heads: Heads, rows: object, groups: Tensor | None, at: Tensor | None) -> RecordRequest:
    known = (*STATS, "weights")
    if not isinstance(stats, Sequence | set | frozenset):
        raise TypeError(f"stats must be a list of names, such as ['entropy'], not {stats!r}")
    names = (stats,) if isinstance(stats, str) else tuple(stats)
    if not names:
        raise ValueError(f"stats is empty; choose from {', '.join(known)}")
    for name in names:
        check_name("statistic", name, known)
    for name, keyword, given in (("mass", "groups", groups), ("weight_at", "at", at)):
        if (name in names) != (given is not None):
            raise ValueError(f"{name!r} needs {keyword}=" if given is None else f"{keyword}= needs {name!r} in stats")
    if not isinstance(rows, slice):
        raise TypeError(f"rows must be a slice, such as slice(-1, None) for the last query, not {rows!r}")
    if rows.indices(0)[2] < 0:
        raise ValueError(f"rows must run forwards, not {rows}")

    num_groups = None
    if groups is not None:
        labels.check_labels("groups", groups, "S")
        num_groups = max(labels.extremes(groups)[1], 0) + 1 if groups.numel() else 1
        groups = labels.within("groups", groups, 0, num_groups)
    if at is not None:
        labels.check_labels("at", at, "T", or_bool=False)
        at = labels.within("at", at, -1, 2**31)
    return RecordRequest(tuple(dict.fromkeys(names)), heads, rows, groups, num_groups, at)
