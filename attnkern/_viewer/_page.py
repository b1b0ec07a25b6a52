"""Packs the heads that fit into one page."""

import base64
import html
import itertools
import os
import statistics
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnkern._core.errors import InputError
from attnkern._pages import fill
from attnkern._viewer import _heads
from attnkern._viewer._sites import Axis, Recording, Version, ViewedSite, sites_of

MAX_MEGABYTES = 30.0

_TEMPLATE = Path(__file__).with_name("templates") / "viewer.html"
_LEVELS = 10_000  # a share is stored as a whole number of these parts
_OVERHEAD = 200  # bytes that the page needs to hold and to name one packed array
# When not all heads fit, these measures take turns to add their best head.
_TELLING = {
    "sharp": "that look most sharply at one other token",
    "change": "that the edit changed most",
    "far": "that put most weight far away",
}

Json = dict[str, Any]
Place = tuple[int, int]  # a site, and one of its heads


@dataclass(frozen=True, repr=False)
class ViewerPage:
    """A page of the viewer. A notebook shows it.

    Attributes:
        path: its file, if it was written to one.
        html: the whole page.
        heads: by site, the layer and head of each head that it holds in full.
        omitted: how many others did not fit, and have only a thumbnail.
    """

    path: Path | None
    html: str
    heads: dict[str, list[tuple[int, int]]]
    omitted: int

    def __repr__(self) -> str:
        return f"ViewerPage(path={self.path!r}, heads={sum(map(len, self.heads.values()))}, omitted={self.omitted})"

    def _repr_html_(self) -> str:
        return (
            '<iframe title="Attention" sandbox="allow-scripts allow-downloads" '
            f'style="width: 100%; height: 48rem; border: 0" srcdoc="{html.escape(self.html)}"></iframe>'
        )


def write_page(
    path: str | os.PathLike[str] | None,
    recordings: Sequence[Recording],
    *,
    tokenizer: Any,
    ids: object,
    source_ids: object,
    row: int | None,
    heads: Mapping[int, Sequence[int]] | None,
    title: str,
    max_megabytes: float,
) -> ViewerPage:
    """The arguments are those of `AttentionLog.to_html`."""
    check_output(path, max_megabytes)
    sites = sites_of(recordings, tokenizer, ids, source_ids, row)
    chosen = _chosen(sites, heads)
    texts = {side.text.name: side.text for site in sites for side in (site.queries, site.keys)}
    described, packs = [], dict[str, str]()
    for number, site in enumerate(sites):
        figures, overviews = _survey(site)
        described.append(_describe(site, figures))
        packs |= {f"{number}-{_name(version)}": packed for version, packed in overviews.items()}
    data = {
        "levels": _LEVELS,
        "texts": {name: {"start": text.start, "pieces": text.pieces} for name, text in texts.items()},
        "sites": described,
    }

    def page(omitted: bool) -> str:
        reasons = [reason for name, reason in _TELLING.items() if any(_scores(site, name) for site in described)]
        pieces = fill(
            _TEMPLATE, title=title, finding=_finding(described[0]), data=data, packs=packs,
            omitted=omitted, chosen=bool(chosen), reasons=reasons, megabytes=max_megabytes,
        )  # fmt: skip
        return "".join(pieces).encode(errors="backslashreplace").decode()

    room, order = max_megabytes * 1e6 - len(page(True).encode()), dict.fromkeys([*chosen, *_most_telling(described)])
    for count, (number, index) in enumerate(order):
        site = sites[number]
        views = {_name(version): _heads.head_view(site, version, *site.heads[index]) for version in site.versions}
        packed = {f"{number}-{name}-{index}": _pack_head(view) for name, view in views.items()}
        room -= sum(len(text) + _OVERHEAD for text in packed.values())
        if room < 0 and count < max(len(chosen), 1):
            wanted = f"only {count} of the {len(chosen)} `heads` fit" if count else "not one head fits"
            raise InputError(f"{wanted} in {max_megabytes:g} MB. Raise `max_megabytes`, or record a smaller `top_k`.")
        if room < 0:
            break
        packs |= packed
        described[number]["held"].append(index)

    held = {x.name: [x.heads[at] for at in sorted(one["held"])] for x, one in zip(sites, described, strict=True)}
    omitted = len(order) - sum(map(len, held.values()))
    whole = page(omitted > 0)
    if path is not None:
        Path(path).write_bytes(whole.encode())
    return ViewerPage(None if path is None else Path(path), whole, held, omitted)


def check_output(path: str | os.PathLike[str] | None, megabytes: object) -> None:
    """A browser cannot hold a page of much over 500 MB."""
    if path is not None and (Path(path).is_dir() or not Path(path).parent.is_dir()):
        raise InputError(f"cannot write {path}: give the name of a file, in a folder that exists.")
    if not isinstance(megabytes, int | float) or not 0 < megabytes <= 500:
        raise InputError(f"`max_megabytes` must be above 0 and at most 500, not {megabytes!r}.")


def _chosen(sites: Sequence[ViewedSite], heads: Mapping[int, Sequence[int]] | None) -> list[Place]:
    if not isinstance(heads, Mapping | None):
        raise TypeError(f"heads must name heads by layer, such as {{9: [6, 9]}}, not {heads!r}")
    found: list[Place] = []
    for wanted in dict.fromkeys((layer, head) for layer, some in (heads or {}).items() for head in some):
        places = [(number, site.heads.index(wanted)) for number, site in enumerate(sites) if wanted in site.heads]
        if not places:
            raise InputError(f"`heads` names layer {wanted[0]}, head {wanted[1]}, which was not recorded.")
        found += places
    return found


def _name(version: Version) -> str:
    return f"{'edited' if version[0] else 'plain'}-{version[1]}"


def _survey(site: ViewedSite) -> tuple[dict[Version, list[Json]], dict[Version, str]]:
    """What the page has of every head: its measures, and packed, its thumbnail and its weight on each group of keys."""
    figures: dict[Version, list[Json]] = {version: [] for version in site.versions}
    arrays: dict[Version, list[Tensor]] = {version: [] for version in site.versions}
    for layer, head in site.heads:
        views = {version: _heads.head_view(site, version, layer, head) for version in site.versions}
        for version, view in views.items():
            pair = [views.get((edited, version[1])) for edited in (False, True)]
            figures[version].append(
                _heads.measures(site, view)
                | {"change": _heads.change(pair[0], pair[1]) if pair[0] and pair[1] else None}
                | {
                    "topK": view.keys.shape[1],
                    "largestTotal": None if view.totals is None else float(view.totals.max()),
                }
            )
            arrays[version] += [_levels(_heads.thumbnail(site, view)), _levels(_heads.received(view))]
    return figures, {version: _pack(parts) for version, parts in arrays.items()}


def _describe(site: ViewedSite, figures: Mapping[Version, Sequence[Json]]) -> Json:
    def side(one: Axis) -> Json:
        size = min(_heads.THUMBNAIL, len(one.text))
        return {"text": one.text.name, "groups": one.groups.tolist(), "count": len(one.labels), "thumbnail": size}

    def column(heads: Sequence[Json], name: str) -> list[float] | None:
        return None if heads[0][name] is None else [float(f"{head[name]:.5g}") for head in heads]

    return {
        "name": site.name,
        "queries": side(site.queries),
        "keys": side(site.keys),
        "heads": site.heads,
        "held": [],  # those that the page has in full, the most telling first
        "firstIsAlone": _heads.first_is_alone(site),
        "versionNames": [_name(version) for version in figures],  # in the order in which they were given
        "versions": {
            _name(version): _heads.knows(site, version) | {name: column(heads, name) for name in heads[0]}
            for version, heads in figures.items()
        },
    }


def _scores(site: Json, measure: str) -> list[float]:
    return next((version[measure] for version in site["versions"].values() if version.get(measure)), [])


def _most_telling(sites: Sequence[Json]) -> Iterator[Place]:
    """Every head, perhaps more than once."""
    orders = [
        [(number, int(index)) for index in np.argsort(np.negative(scores), kind="stable")]
        for measure in _TELLING
        for number, site in enumerate(sites)
        if (scores := _scores(site, measure))
    ]
    return (place for turn in itertools.zip_longest(*orders) for place in turn if place is not None)


def _finding(site: Json) -> str:
    name, version = next(iter(site["versions"].items()))
    sharpest = int(np.argmax(version["sharp"]))
    layer, head = site["heads"][sharpest]
    exact = site["firstIsAlone"] and version["wholeMap"]
    amount = (
        f"{'' if exact else 'at least ' if version['wholeRows'] else 'about '}{statistics.fmean(version['first']):.0%}"
    )
    return (
        f"The heads put {amount} of their {'attention' if name.endswith('raw') else 'weighted attention'} on the first "
        f"token, and the one that looks most sharply at another is head {head} of layer {layer}, with "
        f"{version['sharp'][sharpest]:.0%} on average."
    )


def _levels(shares: Tensor) -> Tensor:
    return (shares * _LEVELS).round()


def _pack_head(view: _heads.HeadView) -> str:
    """Each query's first key, then each one's second, and so on, since like values together compress best."""
    totals = [] if view.totals is None else [_levels(view.totals / view.totals.max().clamp(min=1e-30))]
    weights = _levels(view.weights.T)
    keys = view.keys.T + 1
    keys[1:] *= weights[1:] > 0  # a key with too little weight to store is not listed, unless it is the row's first
    return _pack([keys, weights, _levels(view.map), *totals])


def _pack(arrays: Sequence[Tensor]) -> str:
    """Whole numbers below 2²⁴ as base64 of zlib: all their low bytes, then the middle ones, then the high ones."""
    values = torch.cat([x.flatten().to(torch.int32) for x in arrays]).numpy().astype("<u4")
    return base64.b64encode(zlib.compress(values.view(np.uint8).reshape(-1, 4).T[:3].tobytes(), level=4)).decode()
