"""What `record` keeps of one sequence as it grows, and how that becomes the record of the tokens that the user got."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern._models.positions import ForwardPass, take


class LayerRecord(NamedTuple):
    """`H` counts the chosen heads, `T` the queries that were kept, and `S` all keys from position 0 on.

    What was not asked for is `None`.
    """

    heads: tuple[int, ...]
    positions: Tensor  # [T]: each query's column in the whole sequence
    query_mask: Tensor  # bool [B, T], false at padding and after a sequence's end
    key_mask: Tensor  # bool [B, S]
    is_self_attention: bool
    lse: Tensor | None = None  # [B, H, T]
    entropy: Tensor | None = None  # [B, H, T]
    top_key: Tensor | None = None  # [B, H, T], int64
    top_weight: Tensor | None = None  # [B, H, T]
    mass: Tensor | None = None  # [B, H, T, G]
    weight_at: Tensor | None = None  # [B, H, T]
    received: Tensor | None = None  # [B, H, S]
    weights: Tensor | None = None  # [B, H, T, S]
    top_keys: Tensor | None = None  # [B, H, T, k], int64
    top_weights: Tensor | None = None  # [B, H, T, k]
    pooled: Tensor | None = None  # [B, H, Gq, Gk]
    output: Tensor | None = None  # [B, H, T, Dv]
    value: Tensor | None = None  # [B, H, S, Dv]
    contribution: Tensor | None = None  # [B, H, T, G, Dv]


class _Piece(NamedTuple):
    positions: range
    step: int  # of generation
    values: dict[str, Tensor]  # each is [B, H, len(positions), ...]


Sums = dict[str, Tensor]


@dataclass(eq=False)
class Track:
    """One layer's part of a sequence: a piece for each pass, and running sums."""

    heads: tuple[int, ...]
    is_self_attention: bool
    first_keys: Tensor  # bool [B, S]: the real keys of its first call
    pieces: list[_Piece] = field(default_factory=list)
    sums: Sums = field(default_factory=dict)  # in beam search, of the present step alone
    pending: Callable[[int], Sums] | None = None  # the latest pass's part of them, given where its accepted tokens end
    values_end: int = 0
    running: Sums = field(default_factory=dict)  # in beam search: the sums of each row, up to the latest step
    finished: dict[tuple[int, int], Sums] = field(default_factory=dict)  # of the best beams, by last step and row

    def new_piece(self, positions: range, step: int) -> dict[str, Tensor]:
        self.pieces.append(_Piece(positions, step, {}))
        return self.pieces[-1].values

    def add(self, sums: Sums) -> None:
        self.sums = _added(self.sums, sums)

    def settle(self, end: int) -> None:
        pending, self.pending = self.pending, None
        if pending is not None:
            self.add(pending(end))


class RecordedSequence:
    """A batch from its first token on: a forward pass, and the later ones that carry it on."""

    def __init__(self, repeats: int) -> None:
        self.tracks: dict[int, Track] = {}
        self.repeats = repeats  # the rows of the log for each sequence that the user gave
        self.start = self.end = self.steps = 0  # the positions that the latest pass added, and the steps before it
        self.is_generated = self.has_beams = False
        self._real: list[tuple[int, Tensor]] = []  # a pass's first position, and which of its queries are tokens
        self._latest: ForwardPass | None = None
        self._beams: Tensor | None = None  # [returned sequences, steps]: the row that ran each step, or -1
        self._joined: dict[int, tuple[object, LayerRecord]] = {}

    def begin(self, forward_pass: ForwardPass, first: int, count: int, real: Tensor | None) -> None:
        if forward_pass is self._latest:
            return
        self._settle()
        self._latest, self.start, self.end = forward_pass, self.end, first + count
        if real is not None:  # without a cache, a step runs all the earlier tokens again
            new = max(self.start - first, 0)
            self._real.append((first + new, real[:, new:].clone() if new else real))
        generation = forward_pass.generation
        self.is_generated = generation is not None
        if generation is not None:
            self.has_beams, self.repeats = generation.has_beams, generation.returned
            generation.recorded[self] = None

    def accept(self, rejected: int) -> None:
        """A step of generation is over, and has taken back its last `rejected` tokens."""
        self.end -= rejected
        self.steps += 1
        self._settle()
        if rejected and self._real:
            first, real = self._real[-1]
            self._real[-1] = first, real[:, : max(self.end - first, 0)]
        for track in self.tracks.values() if rejected else ():
            positions, step, values = track.pieces[-1]
            kept = range(positions.start, min(positions.stop, self.end), positions.step)
            track.pieces[-1] = _Piece(kept, step, {name: x[:, :, : len(kept)].clone() for name, x in values.items()})

    def follow_beams(self, candidates: Tensor, finished: Tensor) -> None:
        """Both are `[sequences, beams, steps]`, and hold the row that ran each step of a beam, or -1."""
        step, self._beams = self.steps - 1, finished[:, : self.repeats, : self.steps].flatten(0, 1).long()
        tracks = [track for track in self.tracks.values() if track.sums]
        if not tracks:
            return
        paths, best = candidates.flatten(0, 1).long(), _ends(finished.flatten(0, 1).long())
        parents = paths.new_zeros(finished.shape[0] * finished.shape[1]).scatter(
            0, paths[:, step], paths[:, max(step - 1, 0)]
        )
        for track in tracks:
            track.running = _added({name: x[parents.to(x.device)] for name, x in track.running.items()}, track.sums)
            track.sums = {name: torch.zeros_like(x[:, :, :0]) for name, x in track.sums.items()}
            track.finished = {
                end: track.finished.get(end) or {name: x[end[1]].clone() for name, x in track.running.items()}
                for end in best
            }

    def _settle(self) -> None:
        for track in self.tracks.values():
            if track.pending is not None:
                track.settle(self.end)

    def joined(self, layer: int) -> LayerRecord:
        state = (len(self.tracks[layer].pieces), self.steps)
        if layer not in self._joined or self._joined[layer][0] != state:
            self._settle()
            self._joined[layer] = state, self._join(self.tracks[layer])
        return self._joined[layer][1]

    def _join(self, track: Track) -> LayerRecord:
        keys, sums, beams = track.first_keys, track.sums, self._beams
        real = keys.new_ones(len(keys), max(self.end, 0))
        for first, flags in self._real:
            real[:, first : first + flags.shape[1]] &= flags.to(real.device)
        if self.has_beams:
            if beams is None:
                raise RuntimeError("the log cannot follow its beams, since their search did not say which it returned")
            beams = beams.to(real.device)
            keys, real = keys[beams[:, 0]], real[beams[:, 0]]
            real[:, self.end - self.steps + 1 :] &= beams[:, 1:] >= 0
            best = [track.finished[end] for end in _ends(beams)] if sums else []
            sums = {
                name: torch.stack([take(x[name], 1, 0, track.running[name].shape[2]) for x in best]) for name in sums
            }
        if self.is_generated and real.any():  # a search may go on for a while after all that it returns have ended
            real = real[:, : int(real.any(0).nonzero().max()) + 1]
        if track.is_self_attention:  # torch's attention can have a key or two more than it has tokens
            length = real.shape[1] if self.is_generated else max(real.shape[1], keys.shape[1])
            keys = take(keys, 1, 0, length, True) & take(real, 1, 0, length, True)
        pieces = [x for x in track.pieces if x.positions and x.positions[0] < real.shape[1]] or track.pieces[:1]

        values = {name: x if name == "pooled" else take(x, 2, 0, keys.shape[1]) for name, x in sums.items()}
        for name in pieces[0].values:
            parts = [piece.values[name] for piece in pieces]
            if beams is not None:
                parts = [x[beams[:, piece.step].to(x.device)] for x, piece in zip(parts, pieces, strict=True)]
            parts = [take(x, 3, 0, keys.shape[1]) for x in parts] if name == "weights" else parts
            values[name] = parts[0] if len(parts) == 1 else torch.cat(parts, 2)
        positions = torch.tensor([position for piece in pieces for position in piece.positions], dtype=torch.int64)
        query_mask = take(real, 1, positions[None], len(positions))
        return LayerRecord(track.heads, positions, query_mask, keys, track.is_self_attention, **values)


def _added(total: Sums, part: Sums) -> Sums:
    """Their third axis may be that of the keys, which grows."""
    total = dict(total)
    for name, x in part.items():
        length = max(x.shape[2], total.get(name, x).shape[2])
        total[name] = take(total[name], 2, 0, length) + take(x, 2, 0, length) if name in total else x
    return total


def _ends(beams: Tensor) -> list[tuple[int, int]]:
    """The last step of each beam, and the row that ran it."""
    steps = ((beams >= 0).sum(1) - 1).clamp(min=0)
    return list(zip(steps.tolist(), beams.gather(1, steps[:, None])[:, 0].tolist(), strict=True))
