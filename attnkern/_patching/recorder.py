"""Take the statistics of each attention call inside a `with record(...)` block."""

import contextlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern._core.interventions import Heads
from attnkern._core.selection import resolve_indices
from attnkern._patching import checkpoints, positions
from attnkern._patching.operands import Operands
from attnkern._patching.positions import ForwardPass, Span


class RecordRequest(NamedTuple):
    """The checked arguments of `attnkern.record`."""

    stats: tuple[str, ...]  # with any "weights"
    heads: Heads
    rows: slice
    groups: Tensor | None
    num_groups: int | None
    at: Tensor | None


class RecordedCall(NamedTuple):
    """R of the call's queries are kept, and K of its keys belong to tokens."""

    values: dict[str, Tensor]  # by statistic, for the chosen heads
    heads: tuple[int, ...]
    positions: Tensor  # [R]
    query_mask: Tensor  # [B, R]
    first_key: int
    key_mask: Tensor  # [B, K]
    is_self_attention: bool


CallsByLayer = dict[int, list[RecordedCall]]


@dataclass(eq=False)
class Recorder:
    """One block's request, and what it has found so far."""

    request: RecordRequest
    sequences: dict[object, CallsByLayer] = field(default_factory=dict)  # in the order in which they began
    opened_by: tuple[int, ...] = field(default_factory=checkpoints.running_nodes)  # empty but in a rerun
    own_pass: ForwardPass = field(default_factory=ForwardPass)  # for modules that run outside any known stack


@dataclass(eq=False)
class Tap:
    """Joins one attention module to a recorder."""

    recorder: Recorder
    layers: list[int]  # several, if layers share the module

    def record(self, call: Operands, span: Span, has_beams: bool, dropout_p: float | None) -> Tensor | None:
        """Given `dropout_p`, this returns the call's output if the pass for the statistics has found that too."""
        request, seqlen_q = self.recorder.request, call.query.shape[2]
        first_query, first_key, written = int(span.first_query or 0), int(span.first_key), int(span.written_keys)
        heads = resolve_indices("heads", request.heads, call.query.shape[1])
        key_mask = call.unmasked_keys()
        query_mask = _unpadded_queries(span, key_mask, seqlen_q)
        counted = torch.zeros_like(query_mask)
        counted[:, request.rows] = query_mask[:, request.rows]

        # `received` sums over all the queries of a call. To leave some out, it takes a call of its own.
        apart = "received" in request.stats and not counted.all()
        names = [name for name in request.stats if name != "weights" and not (apart and name == "received")]
        values, output = {}, None
        with checkpoints.outside() if checkpoints.are_saving() else contextlib.nullcontext():
            if names:
                found = call.stats({"stats": names, **_labels(request, call, span, has_beams)}, dropout_p)
                values, output = {name: getattr(found, name) for name in names}, found.output
            if apart:
                values["received"] = call.with_queries(counted).stats({"stats": ["received"]}).received
            for name, x in values.items():  # indexing by a list copies, which frees the rest
                values[name] = (x[..., :written] if name == "received" else x[:, :, request.rows])[:, heads]
            if "weights" in request.stats:
                values["weights"] = call.on_heads(heads).on_rows(request.rows).weights()[..., :written]
        if "top_key" in values:
            values["top_key"] = torch.where(values["top_key"] < 0, -1, values["top_key"] + first_key)

        rows = torch.arange(first_query, first_query + seqlen_q)[request.rows]
        masks = query_mask[:, request.rows].clone(), first_key, key_mask[:, :written].clone()
        self._calls_of(span, len(key_mask)).append(
            RecordedCall(values, tuple(heads), rows, *masks, span.is_self_attention)
        )
        return output

    def _calls_of(self, span: Span, batch: int) -> list[RecordedCall]:
        """The earlier calls of this call's layer on the same sequence."""
        recorder = self.recorder
        if span.forward_pass is None and recorder.own_pass.calls.get(self) == len(self.layers):
            recorder.own_pass = ForwardPass()
        forward_pass = span.forward_pass or recorder.own_pass
        turn = forward_pass.calls.get(self, 0)
        if turn == len(self.layers):
            raise NotImplementedError(
                f"layer {self.layers[-1]} attends more than once in one forward pass, so its statistics have no one "
                "place; patch the model and pass that layer alone, and each call is then a sequence of the log"
            )
        forward_pass.calls[self] = turn + 1
        sequence = recorder.sequences.setdefault((forward_pass.opening_pass or forward_pass, batch), {})
        return sequence.setdefault(self.layers[turn], [])


def _unpadded_queries(span: Span, key_mask: Tensor, seqlen_q: int) -> Tensor:
    """Bool `[B, T]`. The mask of a cross-attention says nothing about them, but the decoder's own does."""
    first_query = int(span.first_query or 0)
    if span.is_self_attention:
        return key_mask.narrow(1, first_query - int(span.first_key), seqlen_q)
    given = None if span.forward_pass is None else span.forward_pass.attention_mask
    if given is None or given.shape != (len(key_mask), first_query + seqlen_q):
        return key_mask.new_ones(len(key_mask), seqlen_q)
    return given[:, first_query:].to(key_mask.device, torch.bool)


def _labels(request: RecordRequest, call: Operands, span: Span, has_beams: bool) -> dict[str, Any]:
    """`groups` and `at`, lined up with the call."""
    batch, seqlen_q, seqlen_k = call.query.shape[0], call.query.shape[2], call.key.shape[2]
    first_key, found = int(span.first_key), dict[str, Any]()
    if request.groups is not None:
        groups = positions.for_batch("groups", positions.columns(request.groups, first_key, seqlen_k), batch, has_beams)
        found |= {"groups": groups, "num_groups": request.num_groups}
    if request.at is not None:
        at = positions.columns(request.at, int(positions.first_query(span)), seqlen_q, fill=-1) - first_key
        # A key that the cache has dropped, or does not hold yet, has no weight.
        absent = (at < 0) | (at >= seqlen_k) if span.may_grow else at < 0
        found["at"] = positions.for_batch("at", at.masked_fill(absent, -1), batch, has_beams)
    return found
