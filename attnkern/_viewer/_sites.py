"""Lines logs up with the text: for each site, its two sides and the runs that a reader can switch between."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern._core.errors import InputError
from attnkern._core.interventions import Positions
from attnkern._tokens import span_labels, token_pieces

MOST_GROUPS = 1000  # on a side of the map


class Recording(NamedTuple):
    """One sequence of one log."""

    layers: Mapping[int, Any]  # each a `LayerRecord`
    site: str
    weights: str  # "raw", "norm", or "weighted" for key weights of the user's own
    edited: bool
    groups: Positions
    query_groups: Positions


@dataclass(frozen=True)
class ShownText:
    """One row of ids, without the padding at either end."""

    name: str  # "text", or "source" for an encoder-decoder's input
    start: int  # the column of its first token
    ids: Tensor
    pieces: list[str]

    def __len__(self) -> int:
        return len(self.pieces)


class Axis(NamedTuple):
    """The queries or the keys of a site."""

    text: ShownText
    groups: Tensor  # [length]: each token's row or column of the map
    labels: Tensor  # for each of those, the label that it had in the log


Version = tuple[bool, str]  # whether it is edited, and its weights


@dataclass(frozen=True)
class ViewedSite:
    name: str
    row: int  # of the batch
    queries: Axis
    keys: Axis
    heads: list[tuple[int, int]]  # layer and head
    versions: dict[Version, dict[int, Any]]  # by layer, a record with the statistics of all its logs


def sites_of(
    recordings: Sequence[Recording], tokenizer: Any, ids: object, source_ids: object, row: int | None
) -> list[ViewedSite]:
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
    by_site: dict[str, list[Recording]] = {}
    for recording in recordings:
        by_site.setdefault(recording.site, []).append(recording)
    batches = {len(record.query_mask) for recording in recordings for record in recording.layers.values()}
    if len(batches) > 1:
        raise InputError(f"the logs are of batches of {sorted(batches)} rows, so not of one text.")
    row = _check_row(row, batch := batches.pop())

    masks: dict[str, list[Tensor]] = {}  # for each text, the columns that some log saw as tokens
    given = {"text": ("ids", ids), "source": ("source_ids", source_ids)}
    sides = {site: _text_names(group[0], source_ids is not None) for site, group in by_site.items()}
    rows = {name: _row_of(*given[name], row, batch) for pair in sides.values() for name in pair}
    for recording in recordings:
        of_queries, of_keys = sides[recording.site]
        for record in recording.layers.values():
            _check_width(record, given[of_queries][0], rows[of_queries], given[of_keys][0], rows[of_keys])
            masks.setdefault(of_keys, []).append(record.key_mask[row].cpu().nonzero()[:, 0])
            masks.setdefault(of_queries, []).append(record.positions.cpu()[record.query_mask[row].cpu()])
    texts = {name: _text(name, tokenizer, rows[name], torch.cat(seen)) for name, seen in masks.items()}
    return [_site(group, row, tokenizer, *(texts[name] for name in sides[site])) for site, group in by_site.items()]


def _check_row(row: int | None, batch: int) -> int:
    if row is None and batch > 1:
        raise InputError(f"the log has a batch of {batch} texts, and a page shows one. Choose it with `row`.")
    if not -batch <= (row or 0) < batch:
        raise InputError(f"`row` is {row}, but the log has rows 0 to {batch - 1}.")
    return (row or 0) % batch


def _text_names(recording: Recording, has_source: bool) -> tuple[str, str]:
    """Which text the queries are of, and which the keys."""
    if next(iter(recording.layers.values())).is_self_attention:
        return ("source", "source") if has_source and recording.site == "encoder" else ("text", "text")
    if not has_source:
        raise InputError(
            "cross-attention has two texts. Give the decoder's as `ids`, and the encoder's as `source_ids`."
        )
    return "text", "source"


def _row_of(name: str, ids: object, row: int, batch: int) -> Tensor:
    try:
        rows = torch.atleast_2d(torch.as_tensor(ids)).cpu()
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be token ids, such as batch['input_ids'], not {type(ids).__name__}") from None
    if rows.dim() != 2 or rows.is_floating_point() or batch % max(len(rows), 1) or not rows.numel():
        raise InputError(f"`{name}` must be integers [{batch}, length], as the model had them, not {list(rows.shape)}.")
    if name == "ids" and len(rows) != batch:
        raise InputError(f"`ids` has {len(rows)} rows, but the log has {batch}.")
    return rows[row * len(rows) // batch].long()  # `generate` may give several sequences for one source


def _check_width(record: Any, query_name: str, queries: Tensor, key_name: str, keys: Tensor) -> None:
    """The last generated token is never an input, so the ids may have one column more than the log."""
    seen = record.key_mask.shape[1]
    last = int(record.positions.max()) + 1 if len(record.positions) else 0
    for name, width, needed, fits in (
        (key_name, len(keys), seen, 0 <= len(keys) - seen <= record.is_self_attention),
        (query_name, len(queries), last, len(queries) >= last),
    ):
        if not fits:
            raise InputError(
                f"`{name}` has {width:,} tokens, but the model saw {needed:,}. Give the ids of the recorded pass, or "
                "what `generate` returned."
            )


def _text(name: str, tokenizer: Any, ids: Tensor, seen: Tensor) -> ShownText:
    if not len(seen):
        raise InputError("that row of the log is all padding.")
    start, stop = int(seen.min()), int(seen.max()) + 1
    while stop < len(ids) and int(ids[stop]) not in (tokenizer.pad_token_id, -100):
        stop += 1
    ids = ids[start:stop]
    if (ids < 0).any():
        raise InputError("the ids hold a negative number. Give the decoder's inputs, and not its labels.")
    found = ids.tolist()
    pieces = zip(found, token_pieces(tokenizer, found), strict=True)
    # A special token adds no text, so it is shown by its name.
    special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}.intersection(found)
    names = {one: f" {tokenizer.convert_ids_to_tokens(one)} " for one in special}
    return ShownText(name, start, ids, [piece or names.get(one, "") for one, piece in pieces])


def _site(recordings: Sequence[Recording], row: int, tokenizer: Any, queries: ShownText, keys: ShownText) -> ViewedSite:
    heads, *others = ([(layer, head) for layer, x in one.layers.items() for head in x.heads] for one in recordings)
    if any(other != heads for other in others):
        raise InputError("the logs of one site must have the same layers and heads.")
    versions: dict[Version, dict[int, Any]] = {}
    for recording in recordings:
        layers = versions.setdefault((recording.edited, recording.weights), {})
        for layer, record in recording.layers.items():
            layers[layer] = _merged(layers[layer], record) if layer in layers else record
    for (_, weights), layers in versions.items():
        first = next(iter(layers.values()))
        dense = first.weights is not None and weights == "raw"  # key weights do not reach them
        if not dense and (first.top_keys is None or first.top_weights is None):
            raise InputError("a page needs 'top_keys' and 'top_weights'. Record them, with top_k=8 for example.")

    pooled = [one for one in recordings if next(iter(one.layers.values())).pooled is not None]
    batch, sides = len(next(iter(recordings[0].layers.values())).query_mask), []
    for text, name in ((queries, "query_groups"), (keys, "groups")):
        labels = [_labels_on(text, getattr(one, name), row, batch) for one in pooled]
        if any(not torch.equal(other, labels[0]) for other in labels[1:]):
            raise InputError(f"the logs of one site must have the same `{name}`.")
        own = (labels[0] if labels else map_groups(tokenizer, text.ids)).tolist()
        places = {label: place for place, label in enumerate(dict.fromkeys(own))}  # in the order of the text
        sides.append(Axis(text, torch.tensor([places[label] for label in own]), torch.tensor(list(places))))
    return ViewedSite(recordings[0].site, row, sides[0], sides[1], heads, versions)


def _merged(first: Any, second: Any) -> Any:
    """Two logs of one run, as nested blocks give them, may each hold some of the statistics."""
    twice = any(
        getattr(first, name) is not None and getattr(second, name) is not None for name in ("top_keys", "weights")
    )
    if twice or not torch.equal(first.positions, second.positions):
        raise InputError("two logs have the same site and weights, but differ. Give that of a changed run as `edited`.")
    return first._replace(**{name: x for name, x in second._asdict().items() if getattr(first, name) is None})


def _labels_on(text: ShownText, labels: Tensor | slice, row: int, batch: int) -> Tensor:
    """As in `record`, a slice is group 1, and a token past the end of the labels is in group 0."""
    if isinstance(labels, slice):
        if min(labels.start or 0, labels.stop or 0) < 0:  # the log does not keep the length that it counted back from
            raise InputError(f"a page cannot place the groups {labels}. Record them as flags, or count from the start.")
        chosen, labels = labels, torch.zeros(1, text.start + len(text))
        labels[0, chosen] = 1
    own = labels[row * len(labels) // batch, text.start : text.start + len(text)].cpu().long()
    return torch.nn.functional.pad(own, (0, len(text) - len(own)))


def map_groups(tokenizer: Any, ids: Tensor, by: str = "sentence") -> Tensor:
    """Labels for the map of one row of ids. Where there are too many spans, some join their neighbours.

    The first token has a group of its own. Many heads rest on it, which would make its sentence look important.
    """
    labels = span_labels(tokenizer, ids[None], by=by)[0][0].cpu()
    spans = max(int(labels.max()), 1)
    labels = torch.where(labels > 0, (labels - 1) * min(spans, MOST_GROUPS - 2) // spans + 2, 0)
    labels[0] = 1
    return labels
