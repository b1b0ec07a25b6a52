"""One head of one run as the page shows it, and the few figures that place it among the others."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern._core.errors import InputError
from attnkern._viewer._sites import Version, ViewedSite

THUMBNAIL = 32  # cells on a side, at most
_DENSE_TOP = 32  # keys that are kept of a row of dense weights
_NEAR = 32  # tokens


class HeadView(NamedTuple):
    """Positions count from the start of each text. Every weight is a share of its row, so from 0 to 1."""

    keys: Tensor  # [T, k], -1 where there is none
    weights: Tensor  # [T, k]
    totals: Tensor | None  # [T]: with key weights, the row's sum before it was scaled to 1, if that is known
    map: Tensor  # [Gq, Gk]: the mean share that a query of each group gives to each group of keys
    counts: Tensor  # [Gq]: the queries of each group that were recorded
    entropy: float | None  # the mean over those, in nats


def knows(site: ViewedSite, version: Version) -> dict[str, bool]:
    """Whether a row's whole weight is known, and whether the map is of all keys and not only the top ones."""
    record = next(iter(site.versions[version].values()))
    return {
        "wholeRows": version[1] == "raw" or record.mass is not None,
        "wholeMap": record.pooled is not None or _is_dense(record),
    }


def _is_dense(record: Any) -> bool:
    return record.top_keys is None or record.top_weights is None


def head_view(site: ViewedSite, version: Version, layer: int, head: int) -> HeadView:
    record, queries, keys_side = site.versions[version][layer], site.queries, site.keys
    real = record.query_mask[site.row].cpu()
    if not real.any():
        raise InputError(f"only padding of row {site.row} was recorded. Record other `rows`.")
    rows = record.positions.cpu()[real] - queries.text.start

    def of_head(x: Tensor) -> Tensor:
        return x[site.row, record.heads.index(head)].detach().cpu()

    def on_text(x: Tensor, fill: float = 0) -> Tensor:
        return x.new_full((len(queries.text), *x.shape[1:]), fill).index_copy_(0, rows, x)

    if _is_dense(record):
        every = of_head(record.weights)[real].float()
        all_keys = torch.arange(every.shape[1]).expand_as(every)
        weights, keys = every.topk(min(_DENSE_TOP, every.shape[1]))
    else:
        all_keys, every = keys, weights = of_head(record.top_keys)[real], of_head(record.top_weights)[real].float()
    if not every.isfinite().all() or (every < 0).any():
        raise InputError(
            f"layer {layer}, head {head} has weights that are negative or not finite, which have no shade."
        )

    shape = len(queries.labels), len(keys_side.labels)
    counts = queries.groups[rows].bincount(minlength=shape[0])
    if record.pooled is not None:
        sums = of_head(record.pooled).float()[queries.labels][:, keys_side.labels]
    else:
        columns = keys_side.groups[(all_keys - keys_side.text.start).clamp(0, len(keys_side.text) - 1)]
        sums = _summed(queries.groups[rows, None], columns, every, shape)

    totals, group_totals = None, counts[:, None].float()
    if version[1] != "raw" and record.mass is not None:
        totals = of_head(record.mass)[real].float().sum(1)
        group_totals = torch.zeros(shape[0]).index_add_(0, queries.groups[rows], totals)[:, None]
        weights = _share(weights, totals[:, None])
    elif version[1] != "raw":
        weights, group_totals = _share(weights, weights.sum(1, keepdim=True)), sums.sum(1, keepdim=True)

    # Entropy describes the softmax, whatever the key weights, so any log of this run will do.
    same_run = (layers[layer] for (edited, _), layers in site.versions.items() if edited == version[0])
    measured = next((x for x in same_run if x.entropy is not None), None)
    entropy = measured and of_head(measured.entropy)[measured.query_mask[site.row].cpu()].mean().item()
    keys = torch.where(weights > 0, keys - keys_side.text.start, -1)
    whole = None if totals is None else on_text(totals)
    return HeadView(on_text(keys, -1), on_text(weights), whole, _share(sums, group_totals), counts, entropy)


def _share(part: Tensor, whole: Tensor) -> Tensor:
    return part / torch.where(whole > 0, whole, 1)


def _summed(rows: Tensor, columns: Tensor, weights: Tensor, shape: tuple[int, int]) -> Tensor:
    cells = (rows * shape[1] + columns).flatten()
    return torch.zeros(shape[0] * shape[1]).index_add_(0, cells, weights.flatten()).view(shape)


def thumbnail(site: ViewedSite, view: HeadView) -> Tensor:
    """The top keys' mean share, with each text cut into equal stretches."""
    lengths = len(site.queries.text), len(site.keys.text)
    down, across = (min(THUMBNAIL, length) for length in lengths)
    rows = torch.arange(lengths[0]) * down // lengths[0]
    sums = _summed(rows[:, None], view.keys.clamp(min=0) * across // lengths[1], view.weights, (down, across))
    return _share(sums, rows[view.keys[:, 0] >= 0].bincount(minlength=down)[:, None])


def received(view: HeadView) -> Tensor:
    """`[Gk]`: the mean share that a query gives to each group of keys."""
    return _share(view.counts.float(), view.counts.sum()) @ view.map


def first_is_alone(site: ViewedSite) -> bool:
    """Whether the map has a column for the first token alone. Otherwise only the top keys tell its weight."""
    return bool((site.keys.groups == site.keys.groups[0]).sum() == 1)


def measures(site: ViewedSite, view: HeadView) -> dict[str, float | None]:
    """Means over the queries. Many heads rest on the first token, so `distance`, `sharp` and `far` leave it out."""
    count, on_text = max(int(view.counts.sum()), 1), view.weights * (view.keys > 0)
    first = received(view)[site.keys.groups[0]] if first_is_alone(site) else view.weights[view.keys == 0].sum() / count
    found = {"first": first, "held": view.weights.sum() / count}
    if site.queries.text is site.keys.text:
        distances = (view.keys - torch.arange(len(view.keys))[:, None]).abs()
        found["distance"] = _share((on_text * distances).sum(), on_text.sum())
        found["far"] = on_text[distances > _NEAR].sum() / count
        on_text = on_text * (distances > 0)
    found["sharp"] = on_text.amax(1).sum() / count
    return {"entropy": view.entropy, **{name: value.item() for name, value in found.items()}}


def change(before: HeadView, after: HeadView) -> float:
    """The mean share of a row that an edit moved from one group of keys to another."""
    moved = (after.map - before.map).abs().sum(1) / 2
    return (_share(before.counts.float(), before.counts.sum()) @ moved).item()
