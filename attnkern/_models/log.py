"""What a `with record(...)` block gives."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern._core.interventions import Positions
from attnkern._core.selection import as_index
from attnkern._models import table as _table
from attnkern._models.recorder import Recorder
from attnkern._models.sequences import LayerRecord
from attnkern._viewer import MAX_MEGABYTES, Recording, ViewerPage, write_page

_MOST_TICKS = 24
_HAVE_NO_MEAN = ("top_key", "top_keys", "weights", "pooled")


class AttentionLog(Mapping[int, LayerRecord]):
    """`log[layer]` holds that layer's statistics, with the cached steps of one sequence joined along `T`.

    A sequence is a batch from its first token on: a forward pass, with the later ones that carry on its cache. If the
    block ran several, `log.sequences` has each, and `mean`, `table` and `plot` cover them all.

    Those three leave out what is no token, and any position that is false in `where`: bool `[B or 1, length]`, or a
    slice. After `generate`, the rows are the sequences that it returned.
    """

    def __init__(self, recorder: Recorder, depth: int) -> None:
        self._recorder, self._depth = recorder, depth

    def __getitem__(self, layer: int) -> LayerRecord:
        sequences = list(self._recorder.sequences.values())
        if len(sequences) > 1:
            raise ValueError(
                f"the block ran {len(sequences)} sequences, which are never joined; use log.sequences[i][layer]"
            )
        layer = as_index("layers", layer)
        number = layer + self._depth if layer < 0 else layer
        if number not in self:
            raise KeyError(f"layer {layer} was not recorded; the log has layers {list(self)}")
        return sequences[0].joined(number)

    def __contains__(self, layer: object) -> bool:
        return any(layer in sequence.tracks for sequence in self._recorder.sequences.values())

    def __iter__(self) -> Iterator[int]:
        return iter(sorted({layer for sequence in self._recorder.sequences.values() for layer in sequence.tracks}))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        stats, count = list(self._recorder.request.stats), len(self._recorder.sequences)
        return f"AttentionLog(stats={stats}, layers={list(self)}, sequences={count})"

    @property
    def sequences(self) -> list[dict[int, LayerRecord]]:
        """For each sequence, in the order in which they began, a dict from layer to its statistics."""
        return [{layer: x.joined(layer) for layer in sorted(x.tracks)} for x in self._recorder.sequences.values()]

    def mean(self, stat: str, *, where: Positions = None) -> Tensor:
        """`[layers, heads]`, and any further axes of `stat`: the mean over tokens. Its rows are `list(log)`."""
        self._check_recorded([stat])
        if stat in _HAVE_NO_MEAN:
            raise ValueError(f"{stat!r} has no mean over positions")
        by_layer: dict[int, list[Tensor]] = {layer: [] for layer in self}
        for sequence, repeats in zip(self.sequences, self._repeats(), strict=True):
            for layer, found in sequence.items():
                values = getattr(found, stat).transpose(1, 2)
                mask = _table.counted(found, stat in ("received", "value"), where, repeats)[1]
                by_layer[layer].append(values[mask.to(values.device)])
        tokens = [torch.cat(parts) for parts in by_layer.values()]
        if not all(len(x) for x in tokens):
            raise ValueError("no position is left to average over, among those that rows= and where= choose")
        if len({x.shape[1] for x in tokens}) > 1:
            raise ValueError("the layers differ in their numbers of heads; record layers that agree, or use table()")
        return torch.stack([x.mean(0).to(tokens[0].device) for x in tokens])

    def table(
        self, stats: Sequence[str] | None = None, *, tokens: Sequence[Any] | None = None, where: Positions = None
    ) -> Any:
        """A `pyarrow.Table` with a row for each sentence, layer, head and position. It has `.to_pandas()`.

        Args:
            stats: its columns; by default all that were recorded and fit. `mass` has one for each group, and
                `top_keys` one for each rank. `weights`, `pooled` and heads' outputs never fit.
                `received` belongs to keys: alone it gives a row for each key, and beside others it fits only
                self-attention.
            tokens: fills a `token` column. For each sentence, a list of strings from position 0 on, padding included.
                With several sequences, one such batch for each.
        """
        stats = [stats] if isinstance(stats, str) else stats
        self._check_recorded(stats or [])
        return _table.build(
            self.sequences, self._repeats(), stats or self._recorder.request.stats, bool(stats), tokens, where
        )

    def to_csv(self, path: str | os.PathLike[str], stats: Sequence[str] | None = None, **options: Any) -> None:
        """Write `table(stats, **options)`. A token that a spreadsheet would take for a formula gets a leading `'`."""
        _table.write_csv(self.table(stats, **options), path)

    def plot(self, stat: str, *, group: int | None = None, where: Positions = None, ax: Any = None) -> Any:
        """Draw `mean(stat)` as layers by heads, and return the matplotlib axes. `group` picks one for `mass`."""
        means = self.mean(stat, where=where)
        if (stat == "mass") != (group is not None):
            raise ValueError("'mass' needs group=" if group is None else "group= is only for 'mass'")
        if group is not None:
            if not 0 <= group < means.shape[2]:
                raise ValueError(f"group {group} is out of range: the groups are 0 to {means.shape[2] - 1}")
            means, stat = means[..., group], f"mass on group {group}"
        if means.dim() != 2:
            raise ValueError(f"{stat!r} has more than one number for each head, so it cannot be drawn this way")
        heads = {found.heads for found in self.sequences[0].values()}
        if len(heads) > 1:
            raise ValueError("the layers were recorded on different heads, which share no axis; use table()")
        return layers_by_heads(means, list(self), heads.pop(), f"mean {stat}", ax)

    def to_html(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        tokenizer: Any,
        ids: Any,
        source_ids: Any = None,
        row: int | None = None,
        sequence: int | None = None,
        also: "AttentionLog | Sequence[AttentionLog]" = (),
        edited: "AttentionLog | Sequence[AttentionLog]" = (),
        heads: Mapping[int, Sequence[int]] | None = None,
        title: str = "Attention",
        max_megabytes: float = MAX_MEGABYTES,
    ) -> ViewerPage:
        """Make one self-contained page that shows the attention on one text. A notebook shows what this returns.

        The log needs `top_keys` and `top_weights`, or `weights`. The page also uses `entropy`, `pooled` and `mass`.

        Args:
            path: the file to write, if any.
            tokenizer: the model's.
            ids: what the model read, padding included, or what `generate` returned. In an encoder-decoder these are
                the decoder's, and `source_ids` the encoder's.
            row: which text of a batch of several.
            sequence: which of several `sequences`.
            also: more logs of the same run: of other sites, with `key_weights`, or with other statistics.
            edited: logs of a run on the same ids under an edit.
            heads: by layer, those that the page must hold in full. It adds the most telling others that fit.
            title: the page's heading.
            max_megabytes: the page's largest size.
        """
        others, changed = ([logs] if isinstance(logs, AttentionLog) else logs for logs in (also, edited))
        recordings = [log._recording(sequence, False) for log in (self, *others)]
        recordings += [log._recording(sequence, True) for log in changed]
        return write_page(
            path, recordings, tokenizer=tokenizer, ids=ids, source_ids=source_ids, row=row, heads=heads, title=title,
            max_megabytes=max_megabytes,
        )  # fmt: skip

    def _recording(self, sequence: int | None, edited: bool) -> Recording:
        self._check_recorded([])
        sequences, request = self.sequences, self._recorder.request
        if (sequence is None and len(sequences) > 1) or not -len(sequences) <= (sequence or 0) < len(sequences):
            raise ValueError(f"the log has sequences 0 to {len(sequences) - 1}. Choose one with `sequence`")
        given = request.key_weights
        weights = "raw" if given is None else given if isinstance(given, str) else "weighted"
        return Recording(sequences[sequence or 0], request.site, weights, edited, request.groups, request.query_groups)

    def _repeats(self) -> list[int]:
        return [sequence.repeats for sequence in self._recorder.sequences.values()]

    def _check_recorded(self, stats: Sequence[str]) -> None:
        recorded = self._recorder.request.stats
        if missing := [name for name in stats if name not in recorded]:
            raise ValueError(f"{missing[0]!r} was not recorded; the log has {', '.join(recorded)}")
        if not self._recorder.sequences:
            raise ValueError("the log is empty: no chosen attention has run inside the block")


def layers_by_heads(
    values: Tensor, layers: Sequence[int], heads: Sequence[Any], label: str, ax: Any, **style: Any
) -> Any:
    if ax is None:
        from matplotlib import pyplot  # it takes a moment to load

        _, ax = pyplot.subplots(layout="constrained")
    image = ax.imshow(values.detach().float().cpu().numpy(), aspect="auto", interpolation="nearest", **style)
    for axis, name, numbers in ((ax.xaxis, "head", heads), (ax.yaxis, "layer", layers)):
        step = 1 + (len(numbers) - 1) // _MOST_TICKS
        axis.set_ticks(range(0, len(numbers), step), [str(number) for number in numbers[::step]])
        axis.set_label_text(name)
    ax.figure.colorbar(image, ax=ax, label=label)
    return ax
