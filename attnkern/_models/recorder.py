"""Take what a `with record(...)` block asks for from each attention call."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern._core import labels
from attnkern._core.interventions import Heads, Positions
from attnkern._core.selection import resolve_indices
from attnkern._core.stats import NAMES, AttentionStats
from attnkern._models import checkpoints
from attnkern._models.combining import LinedUp, pick
from attnkern._models.operands import Operands, edit_outputs, output_of, put, weights_of
from attnkern._models.positions import ForwardPass, Tokens, Where, each, spread, take
from attnkern._models.sequences import RecordedSequence, Track
from attnkern.functional import attention_stats
from attnkern.nn.weight_gradients import on_the_path

SUMS = ("received", "pooled")  # over a sequence's queries; the other statistics have an entry for each query
_WIDEST = 512  # of the values of one launch for `contribution`


class RecordRequest(NamedTuple):
    """The checked arguments of `attnkern.record`."""

    stats: tuple[str, ...]
    site: str
    rows: slice
    groups: Positions
    num_groups: int | None
    at: Tensor | None
    top_k: int | None
    query_groups: Positions
    num_query_groups: int | None
    key_weights: Tensor | str | None


@dataclass(eq=False)
class Recorder:
    """One block's request, and what it has found so far."""

    request: RecordRequest
    sequences: dict[object, RecordedSequence] = field(default_factory=dict)  # in the order in which they began
    own_pass: ForwardPass = field(default_factory=ForwardPass)  # for modules that run outside any known stack

    def __post_init__(self) -> None:
        self.by_row = [name for name in self.request.stats if name in NAMES and name not in SUMS]
        self.goes_on = bool({"weights", "output", "contribution"} & set(self.request.stats))
        self.sums = [name for name in self.request.stats if name in SUMS]


class Step:
    """What the layers that have the same tokens share in one pass: the rows that are kept, and their labels."""

    def __init__(self, recorder: Recorder, call: Operands, tokens: Tokens, forward_pass: ForwardPass) -> None:
        request, count, device = recorder.request, tokens.seqlen_q, call.query.device
        first = 0 if tokens.forward_pass is None else int(tokens.where("queries"))
        self.tokens, self.request, self.first, self.device = tokens, request, first, device
        self.real, self.unmasked = forward_pass.real, call.unmasked_keys()
        if tokens.is_self_attention and self.unmasked is not None:
            start = int(tokens.written) - count if tokens.forward_pass is not None else 0
            own = self.unmasked[:, start : start + count].clone()
            self.real = own if self.real is None else own & self.real.to(device)
        key = (forward_pass.sequence or forward_pass, tokens.batch)
        if key not in recorder.sequences:
            recorder.sequences[key] = RecordedSequence(tokens.repeats)
        self.sequence = recorder.sequences[key]
        self.sequence.begin(forward_pass, first, count, self.real)
        self.new = min(max(self.sequence.start - first, 0), count)  # the first row that is the user's, and is new
        kept = range(count)[request.rows]
        self.kept = kept[len(range(kept.start, self.new, kept.step)) :]
        self.positions = range(first + self.kept.start, first + self.kept.stop, self.kept.step)
        self.rows = (
            None if len(self.kept) == count else range(self.kept[0], self.kept[-1] + 1) if self.kept else range(0)
        )
        self.labels: dict[str, Any] = {}
        if request.groups is not None:
            groups = tokens.cut("groups", request.groups, "keys", device).int()
            self.labels["groups"] = labels.vouch(groups, 0, request.num_groups or 0)
        if isinstance(request.key_weights, Tensor):
            weights = tokens.for_rows("key_weights", request.key_weights.to(device))
            self.labels["key_weights"] = take(weights, 2, tokens.where("keys"), tokens.seqlen_k, 1)
        self.keywords = self.keywords_for(recorder.by_row, self.rows)

    def keywords_for(self, names: Sequence[str], rows: range | None) -> dict[str, Any]:
        """Those of `attention_stats`, but for `key_weights`."""
        request, tokens, found = self.request, self.tokens, dict[str, Any](stats=tuple(names))
        part = slice(None) if rows is None else slice(rows.start, rows.stop)
        if "mass" in names or "pooled" in names:
            found |= {"groups": self.labels["groups"], "num_groups": request.num_groups}
        if "top_keys" in names or "top_weights" in names:
            found["top_k"] = request.top_k
        if "pooled" in names:
            assert request.query_groups is not None
            groups = tokens.cut("query_groups", request.query_groups, "queries", self.device)[:, part].int()
            found["query_groups"] = labels.vouch(groups, 0, request.num_query_groups or 0)
            found["num_query_groups"] = request.num_query_groups
        if "weight_at" in names:
            assert request.at is not None
            at = tokens.cut("at", request.at, "queries", self.device, fill=-1)[:, part]
            keys = each(tokens.where("keys"), tokens.seqlen_k, self.device)
            at, keys = (x.expand(max(len(at), len(keys)), -1).contiguous() for x in (at.long(), keys))
            index = torch.searchsorted(keys, at)
            # A key that the cache has dropped, or does not hold yet, has no weight.
            absent = (at < 0) | (keys.gather(1, index.clamp(max=tokens.seqlen_k - 1)) != at)
            if tokens.is_self_attention and tokens.forward_pass is not None:
                found["at"] = labels.vouch(index.masked_fill(absent, -1), -1, tokens.seqlen_k)
            else:
                found["at"] = torch.where(at < 0, -1, at - keys[:, :1])
        return found

    def keep(self, found: AttentionStats, values: dict[str, Tensor]) -> None:
        """Put the statistics that have an entry for each query into `values`."""
        for name in self.keywords["stats"]:
            values[name] = self.of_rows(getattr(found, name))
            if name == "top_key" or name == "top_keys":
                values[name] = _positions_of_keys(values[name], self.tokens.where("keys"))

    def of_rows(self, x: Tensor) -> Tensor:
        """From a result for `rows`, the ones that are kept."""
        return x if self.kept.step == 1 else x[:, :, :: self.kept.step].clone()


class _Visit(NamedTuple):
    step: Step
    track: Track
    heads: tuple[int, ...]  # as the call numbers them
    values: dict[str, Tensor]


@dataclass(eq=False)
class Tap:
    """Joins one attention module to a recorder. A call passes through its three `take_` methods, in turn."""

    recorder: Recorder
    layers: list[tuple[int, Heads]]  # several, if layers share the module
    projection: Tensor | None  # for `key_weights="norm"`: [H, Dv, Dv]
    known_heads: dict[object, tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=dict)

    @property
    def goes_on(self) -> bool:
        """Whether `take_weights` or `take_output` has anything to do."""
        return self.recorder.goes_on

    def take_statistics(self, call: Operands, edits: LinedUp, tokens: Tokens, may_attend: bool) -> Tensor | None:
        """With `may_attend`, this returns the call's output if the pass for the statistics has found that too."""
        visit = self._visit(call, edits, tokens)
        if self.recorder.goes_on:
            tokens.memo[self] = visit
        if visit is None:
            return None
        step, track, heads, values = visit
        recorder, output = self.recorder, None
        # Which queries count may be known only once `generate` has judged this pass's drafts.
        deferred = step.sequence.is_generated and tokens.seqlen_q > 1
        together = recorder.sums and step.real is None and step.kept.step == 1 and not deferred
        keywords = step.keywords_for([*recorder.by_row, *recorder.sums], step.rows) if together else step.keywords
        takes_gradient = torch.is_grad_enabled()
        if keywords["stats"]:
            is_whole = step.rows is None and len(heads) == call.query.shape[1]
            if may_attend and is_whole and edits.keywords is not None and not takes_gradient:
                weights = self._key_weights(call, edits, step, heads, keywords)
                options = {**call.options, **edits.keywords, **keywords, **weights}
                found = attention_stats(call.query, call.key, value=call.value, **options)
                output = found.output
            else:
                found = AttentionStats(**self._statistics(call, edits, step, heads, step.rows, keywords))
            step.keep(found, values)
            if together:
                track.add(_by_position({name: getattr(found, name) for name in recorder.sums}, tokens))
        if (recorder.sums and not together) or "value" in recorder.request.stats:
            track.pending = functools.partial(self._sums, call, edits, visit, [] if together else recorder.sums)
            if not deferred:
                track.settle(step.first + tokens.seqlen_q)
        return output

    @property
    def is_like_the_others(self) -> bool:
        """Whether it does nothing with a call but keep, for all heads, what one launch finds of each query."""
        recorder, chosen = self.recorder, [heads for _, heads in self.layers]
        return chosen == [None] and len(recorder.by_row) == len(recorder.request.stats) and self.projection is None

    def repeat(self, step: Step, found: AttentionStats) -> None:
        """Take the statistics of a launch that was pinned in an earlier layer of `step`."""
        step.keep(found, step.sequence.tracks[self.layers[0][0]].new_piece(step.positions, step.sequence.steps))

    def take_weights(self, call: Operands, edits: LinedUp, tokens: Tokens, output: Tensor) -> Tensor:
        """`output`, unchanged, with the recorded weights on the path of its gradient."""
        if "weights" not in self.recorder.request.stats or (visit := tokens.memo[self]) is None:
            return output
        step, _, heads, values = visit
        # Rows that lie far apart are taken one by one, so that those between them are never stored.
        spans = [step.rows] if step.kept.step == 1 or not step.kept else [range(row, row + 1) for row in step.kept]
        with checkpoints.outside():
            parts = [call.edited(edits, heads or (0,), rows, weights_of) for rows in spans]
            keys = tokens.where("keys")
            weights = (parts[0] if len(parts) == 1 else torch.cat(parts, 2))[:, : len(heads), :, : int(tokens.written)]
            values["weights"] = weights = spread(weights, 3, keys, _end_of(keys, tokens))
            if weights.requires_grad and weights.numel() > 0:
                value = call.part(heads).value[:, :, : int(tokens.written)]
                kept = slice(step.kept.start, step.kept.stop, step.kept.step)
                part, values["weights"] = on_the_path(
                    pick(output, heads)[:, :, kept], weights, spread(value, 2, keys, weights.shape[3])
                )
                output = _with_rows(output, heads, kept, part)
        return output

    def take_output(self, call: Operands, edits: LinedUp, tokens: Tokens, output: Tensor) -> Tensor:
        """`output`, unchanged, with the recorded one on the path of its gradient."""
        stats, visit = self.recorder.request.stats, tokens.memo.pop(self)
        if visit is None:
            return output
        step, _, heads, values = visit
        kept = slice(step.kept.start, step.kept.stop, step.kept.step)
        if "contribution" in stats:
            with checkpoints.outside():
                values["contribution"] = self._contribution(call, edits, step, heads)
        if "output" in stats:
            values["output"] = pick(output, heads)[:, :, kept].clone()
            if output.requires_grad:
                output = _with_rows(output, heads, kept, values["output"])
        return output

    def _visit(self, call: Operands, edits: LinedUp, tokens: Tokens) -> _Visit | None:
        recorder, forward_pass = self.recorder, tokens.forward_pass
        if forward_pass is None:
            if recorder.own_pass.calls.get(self) == len(self.layers):
                recorder.own_pass = ForwardPass()
            forward_pass = recorder.own_pass
        beside = forward_pass.beside
        if not forward_pass.is_returned or (beside and any(x in beside for x in recorder.sequences.values())):
            return None
        turn = forward_pass.calls.get(self, 0)
        if turn == len(self.layers):
            raise NotImplementedError(
                f"layer {self.layers[-1][0]} attends more than once in one forward pass, so its statistics have no "
                "one place; pass that layer alone, and each call is then a sequence of the log"
            )
        forward_pass.calls[self] = turn + 1
        step = tokens.memo.get(key := (recorder, call.query.device))
        if step is None:
            step = tokens.memo[key] = Step(recorder, call, tokens, forward_pass)
        layer, chosen = self.layers[turn]
        if (known := self.known_heads.get(share := (turn, edits.heads))) is None:
            numbers = tuple(head for head in resolve_indices("heads", chosen, edits.count) if head in edits.heads)
            known = self.known_heads[share] = numbers, tuple(head - edits.heads.start for head in numbers)
        track = step.sequence.tracks.get(layer)
        if track is None:
            unmasked = (
                call.key.new_ones(tokens.batch, tokens.seqlen_k, dtype=torch.bool)
                if step.unmasked is None
                else step.unmasked
            )
            keys = tokens.keys
            keys_mask = (
                unmasked[:, :0]
                if keys is None
                else spread(unmasked[:, : int(tokens.written)], 1, keys, _end_of(keys, tokens))
            )
            track = step.sequence.tracks[layer] = Track(known[0], tokens.is_self_attention, keys_mask.clone())
        return _Visit(step, track, known[1], track.new_piece(step.positions, step.sequence.steps))

    def _statistics(
        self,
        call: Operands,
        edits: LinedUp,
        step: Step,
        heads: tuple[int, ...],
        rows: range | None,
        keywords: dict[str, Any],
    ) -> dict[str, Tensor]:
        """Of just these heads and rows. A rank that holds none of the heads finds the shapes from its first."""
        launches, found = edits.launches(heads or (0,), rows, softmax=True), []
        with checkpoints.outside():
            for launch in launches:
                part, weights = (
                    call.part(launch.heads, rows),
                    self._key_weights(call, edits, step, launch.heads, keywords),
                )
                found.append(
                    attention_stats(
                        part.query, part.key, **part.options, compose=launch.on_scores, **keywords, **weights
                    )
                )
            if len(found) == 1 and heads:
                return {name: getattr(found[0], name) for name in keywords["stats"]}
            order = [head for launch in launches for head in launch.heads]
            places = [order.index(head) for head in heads]
            return {name: pick(torch.cat([getattr(x, name) for x in found], 1), places) for name in keywords["stats"]}

    def _key_weights(
        self, call: Operands, edits: LinedUp, step: Step, heads: Sequence[int], keywords: dict[str, Any]
    ) -> dict[str, Any]:
        given = self.recorder.request.key_weights
        if given is None or not {"top_keys", "top_weights", "mass", "pooled"} & set(keywords["stats"]):
            return {}
        numbers = [edits.heads[head] for head in heads]
        if isinstance(given, Tensor):
            if given.shape[1] not in (1, edits.count):
                raise ValueError(f"key_weights must be [B or 1, {edits.count} or 1, S], not {list(given.shape)}")
            return {
                "key_weights": step.labels["key_weights"]
                if given.shape[1] == 1
                else pick(step.labels["key_weights"], numbers)
            }
        assert self.projection is not None
        factors, size = self.projection.to(call.value.device), call.query.shape[1] // call.value.shape[1]
        with torch.autocast(call.value.device.type, enabled=False):
            lengths = [
                (call.value[:, head // size].to(factors.dtype) @ factors[number]).norm(dim=-1)
                for head, number in zip(heads, numbers, strict=True)
            ]
        return {"key_weights": torch.stack(lengths, 1)}

    def _sums(self, call: Operands, edits: LinedUp, visit: _Visit, names: list[str], end: int) -> dict[str, Tensor]:
        """This call's part of what is summed over a sequence, from its tokens before position `end`."""
        step, track, heads, _ = visit
        tokens, found = step.tokens, {}
        if names:
            counted = torch.zeros(1, tokens.seqlen_q, dtype=torch.bool, device=step.device)
            counted[:, step.kept.start : max(min(step.kept.stop, end - step.first), 0) : step.kept.step] = True
            call = call.with_queries(counted if step.real is None else counted & step.real.to(step.device))
            found = self._statistics(call, edits, step, heads, step.rows, step.keywords_for(names, step.rows))
        if "value" in self.recorder.request.stats:
            size = call.query.shape[1] // call.value.shape[1]
            keys = each(tokens.where("keys"), tokens.seqlen_k, step.device)
            stop = end if tokens.is_self_attention else _end_of(tokens.where("keys"), tokens)
            is_new, track.values_end = (keys >= track.values_end) & (keys < stop), stop
            with checkpoints.outside():
                found["value"] = pick(call.value, [head // size for head in heads]).masked_fill(
                    ~is_new[:, None, :, None], 0
                )
        return _by_position(found, tokens)

    def _contribution(self, call: Operands, edits: LinedUp, step: Step, heads: tuple[int, ...]) -> Tensor:
        """Each group's values get columns of their own, so that one launch mixes many groups."""
        width, count, parts = call.value.shape[3], self.recorder.request.num_groups or 1, []
        for first in range(0, count, size := max(_WIDEST // width, 1)):
            numbers = torch.arange(first, min(first + size, count), device=step.device)
            inside = (step.labels["groups"][:, :, None] == numbers)[:, None, :, :, None]
            values = torch.where(inside, call.value[:, :, :, None], 0).flatten(3)
            found = Operands(call.query, call.key, values, call.options).edited(
                edits, heads or (0,), step.rows, output_of
            )
            parts += found[:, : len(heads)].split(width, 3)
        if edits.outputs:
            blank = call.value.new_zeros(*call.query.shape[:3], width)
            rows = range(call.query.shape[2]) if step.rows is None else step.rows
            parts = [
                pick(edit_outputs(put(blank, heads, rows.start, x), edits, True), heads).narrow(
                    2, rows.start, len(rows)
                )
                for x in parts
            ]
        return step.of_rows(torch.stack(parts, 3))


def _with_rows(output: Tensor, heads: Sequence[int], rows: slice, part: Tensor) -> Tensor:
    chosen = pick(output, heads).clone()
    chosen[:, :, rows] = part
    return put(output, heads, 0, chosen)


def _end_of(keys: Where, tokens: Tokens) -> int:
    """The position after the call's last key."""
    return keys + int(tokens.written) if isinstance(keys, int) else int(tokens.where("queries")) + tokens.seqlen_q


def _by_position(sums: dict[str, Tensor], tokens: Tokens) -> dict[str, Tensor]:
    """Move what has an entry for each key to the keys' positions."""
    for name in sums.keys() & {"received", "value"}:
        keys = tokens.where("keys")
        sums[name] = spread(sums[name][:, :, : int(tokens.written)], 2, keys, _end_of(keys, tokens))
    return sums


def _positions_of_keys(index: Tensor, keys: Where) -> Tensor:
    """-1 stands for no key, and for a virtual token."""
    if isinstance(keys, int):
        return index if keys == 0 else torch.where(index < 0, -1, index + keys).clamp(min=-1)
    found = keys.take_along_dim(index.flatten(1).clamp(min=0), 1).view_as(index)
    return torch.where(index < 0, -1, found).clamp(min=-1)
