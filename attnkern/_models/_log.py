"""What a `with record(...)` block gives."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern._core.selection import as_index
from attnkern._models import _plot, _table
from attnkern._models._layer_record import LayerRecord, counted, joined
from attnkern._patching.recorder import CallsByLayer, Recorder


class AttentionLog(Mapping[int, LayerRecord]):
    """`log[layer]` holds that layer's statistics, with the cached steps of one sequence joined along `T`.

    A sequence is a batch from its first token on: a forward pass, with the later ones that carry on its cache. If the
    block ran several, `log.sequences` has each, and `mean`, `table` and `plot` cover them all.

    Those three leave out padding, and any position that is false in `where`, bool `[B or 1, length]`. Padding is what
    the model's masks hide: so not the steps after a generated end token, nor the queries of a cross-attention whose
    decoder has no 2-D `attention_mask`.
    """

    def __init__(self, recorder: Recorder, depth: int) -> None:
        self._recorder, self._depth = recorder, depth
        self._joined: dict[int, tuple[int, LayerRecord]] = {}  # by the id of a list of calls, with its length then

    def __getitem__(self, layer: int) -> LayerRecord:
        sequences = list(self._recorder.sequences.values())
        if len(sequences) > 1:
            raise ValueError(
                f"the block ran {len(sequences)} sequences, which are never joined; use log.sequences[i][layer]. "
                "Without a cache, each step of generate is a sequence"
            )
        layer = as_index("layers", layer)
        number = layer + self._depth if layer < 0 else layer
        if number not in self:
            raise KeyError(f"layer {layer} was not recorded; the log has layers {list(self)}")
        return self._join(sequences[0], number)

    def __contains__(self, layer: object) -> bool:
        return any(layer in sequence for sequence in self._recorder.sequences.values())

    def __iter__(self) -> Iterator[int]:
        return iter(sorted({layer for sequence in self._recorder.sequences.values() for layer in sequence}))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        stats, count = list(self._recorder.request.stats), len(self._recorder.sequences)
        return f"AttentionLog(stats={stats}, layers={list(self)}, sequences={count})"

    @property
    def sequences(self) -> list[dict[int, LayerRecord]]:
        """For each sequence, in the order in which they began, a dict from layer to its statistics."""
        return [{layer: self._join(x, layer) for layer in sorted(x)} for x in self._recorder.sequences.values()]

    def mean(self, stat: str, *, where: Tensor | None = None) -> Tensor:
        """`[layers, heads]`, or `[layers, heads, G]` for `mass`: the mean over tokens. Its rows are `list(log)`."""
        self._check_recorded([stat])
        if stat in ("top_key", "weights"):
            raise ValueError(f"{stat!r} has no mean over positions")
        by_layer: dict[int, list[Tensor]] = {layer: [] for layer in self}
        for sequence in self.sequences:
            for layer, found in sequence.items():
                values = getattr(found, stat).transpose(1, 2)
                by_layer[layer].append(values[counted(found, stat == "received", where)[1].to(values.device)])
        tokens = [torch.cat(parts) for parts in by_layer.values()]
        if not all(len(x) for x in tokens):
            raise ValueError("no position is left to average over, among those that rows= and where= choose")
        if len({x.shape[1] for x in tokens}) > 1:
            raise ValueError("the layers differ in their numbers of heads; record layers that agree, or use table()")
        return torch.stack([x.mean(0).to(tokens[0].device) for x in tokens])

    def table(
        self, stats: Sequence[str] | None = None, *, tokens: Sequence[Any] | None = None, where: Tensor | None = None
    ) -> Any:
        """A `pyarrow.Table` with a row for each sentence, layer, head and position. It has `.to_pandas()`.

        Args:
            stats: its columns; by default all that were recorded and fit. `mass` has one for each group, and `weights`
                never fit. `received` belongs to keys: alone it gives a row for each key, and beside others it fits only
                self-attention.
            tokens: fills a `token` column. For each sentence, a list of strings from position 0 on, padding included.
                With several sequences, one such batch for each.
        """
        stats = [stats] if isinstance(stats, str) else stats
        self._check_recorded(stats or [])
        return _table.build(self.sequences, stats or self._recorder.request.stats, bool(stats), tokens, where)

    def to_csv(self, path: str | os.PathLike[str], stats: Sequence[str] | None = None, **options: Any) -> None:
        """Write `table(stats, **options)`. A token that a spreadsheet would take for a formula gets a leading `'`."""
        _table.write_csv(self.table(stats, **options), path)

    def plot(self, stat: str, *, group: int | None = None, where: Tensor | None = None, ax: Any = None) -> Any:
        """Draw `mean(stat)` as layers by heads, and return the matplotlib axes. `group` picks one for `mass`."""
        means = self.mean(stat, where=where)
        if (stat == "mass") != (group is not None):
            raise ValueError("'mass' needs group=" if group is None else "group= is only for 'mass'")
        if group is not None:
            if not 0 <= group < means.shape[2]:
                raise ValueError(f"group {group} is out of range: the groups are 0 to {means.shape[2] - 1}")
            means, stat = means[..., group], f"mass on group {group}"
        heads = next(iter(self.sequences[0].values())).heads
        return _plot.layers_by_heads(means, list(self), heads, f"mean {stat}", ax)

    def _check_recorded(self, stats: Sequence[str]) -> None:
        recorded = self._recorder.request.stats
        if missing := [name for name in stats if name not in recorded]:
            raise ValueError(f"{missing[0]!r} was not recorded; the log has {', '.join(recorded)}")
        if not self._recorder.sequences:
            raise ValueError("the log is empty: no chosen attention has run inside the block")

    def _join(self, sequence: CallsByLayer, layer: int) -> LayerRecord:
        calls = sequence[layer]
        if id(calls) not in self._joined or self._joined[id(calls)][0] != len(calls):
            self._joined[id(calls)] = len(calls), joined(calls)
        return self._joined[id(calls)][1]
