"""Several edits on one module: which may meet on a head, and the kernel launches that make them.

A launch takes one map and one counterfactual. So heads with the same edits share launches, and their maps are merged.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern._core import labels
from attnkern._core.call import OPS
from attnkern._core.interventions import Compose, Counterfactual, GroupMap, Output, head_flags
from attnkern._core.selection import resolve_indices
from attnkern._models.edits import Edit, Placed, Resolved, numbers_of, positions_of, rebuilt
from attnkern._models.positions import Tokens
from attnkern.backends.reference import combine

_FAST_GROUPS = 32  # the most groups a side that the kernels are fast for


class Launch(NamedTuple):
    """One kernel call, on some heads and rows of a module's call. Its edits are cut to those."""

    heads: Sequence[int]
    rows: range | None  # None for all
    on_scores: Compose | None = None
    on_weights: Any = None  # a Counterfactual, or a Compose
    named: Tensor | None = None  # bool [B or 1, heads or 1, rows or 1]: where its result is taken; None for everywhere
    is_frozen: bool = False  # whether no gradient passes through its weights


class Edits:
    """Those of all the blocks that are open on a module, the outermost block's first."""

    def __init__(self, blocks: Sequence[Sequence[Resolved]]) -> None:
        self.resolved = [edit for block in blocks for edit in block]
        self.takes_gradient = any(edit.takes_gradient for edit in self.resolved)

    def lined_up(self, tokens: Tokens, query: Tensor, heads: range, count: int, own: Sequence[Any]) -> "LinedUp":
        """For a call that holds these `heads` of the layer's `count`. `own` edits were handed to that very call."""
        # What has a gradient is made anew for each layer: a checkpoint expects its rerun to do the same work.
        keeps = not (torch.compiler.is_compiling() or own or (self.takes_gradient and torch.is_grad_enabled()))
        if keeps and (found := tokens.memo.get(key := (self, query.device, heads, count))) is not None:
            return found
        placed = [edit.place(tokens, query.device) for edit in self.resolved]
        placed += [Placed.as_given(edit, tokens, query.device) for edit in own]
        if len(heads) != count:
            placed = [x if x is None or isinstance(x.edit, Output) else _on_heads(x, heads, count) for x in placed]
        found = LinedUp([x for x in placed if x is not None], heads, count, query.device)
        if keeps:
            tokens.memo[key] = found
        return found


class LinedUp:
    """The edits of one call. But for an `Output`'s, their heads are numbered as the call holds them."""

    def __init__(self, placed: list[Placed], heads: range, count: int, device: torch.device) -> None:
        self.outputs = [x for x in placed if isinstance(x.edit, Output)]
        placed = [x for x in placed if not isinstance(x.edit, Output)]
        self.placed, self.heads, self.count, self.device = placed, heads, count, device
        self._launches: dict[object, list[Launch]] = {}
        maps = [x.edit for x in placed if isinstance(x.edit, Compose)]
        kinds = [x.edit for x in placed if isinstance(x.edit, Counterfactual)]
        self.keywords: dict[str, Any] | None = None  # of `attention`, where one launch makes all the edits
        if len(maps) <= 1 and len(kinds) <= 1 and not (kinds and maps and maps[0].on == "weights"):
            self.keywords = {"compose": maps[0] if maps else None, "counterfactual": kinds[0] if kinds else None}

    def launches(self, heads: tuple[int, ...], rows: range | None, softmax: bool = False) -> list[Launch]:
        """Those that change the named ones among `heads` and `rows`, each on top of the ones before.

        With `softmax`, those that give all of these their softmax instead: with the maps on the scores, and no more.
        """
        key = None if torch.compiler.is_compiling() else (heads, rows, softmax)
        if key is not None and key in self._launches:
            return self._launches[key]
        placed = [x for x in self.placed if is_on_scores(x.edit) or not softmax]
        found = []
        for group in _groups([x.edit for x in placed], len(self.heads), heads):
            edits = [x for x in (_on_heads(x, group, len(self.heads)) for x in placed) if x is not None]
            maps, others = [x for x in edits if is_on_scores(x.edit)], [x for x in edits if not is_on_scores(x.edit)]
            if softmax:
                found.append(Launch(group, rows, self._merged(maps, rows)))
                continue
            # Freezing changes no weight, so it gives way to any edit that does, and then freezes that one's.
            frozen = [x for x in others if _freezes(x.edit)]
            changes = [x for x in others if not _freezes(x.edit)]
            lasts: list[Any] = [None] if maps and not others else [*frozen, *changes]
            for index, last in enumerate(lasts):
                parts = [x for x in (*(() if index else maps), last) if x is not None]
                if (span := _span(parts, rows)) is not None and len(span) == 0:
                    continue
                flags = [_rows(x.named, 2, span) for x in parts]
                named = None if any(x is None for x in flags) else functools.reduce(torch.logical_or, flags)
                on_weights = None if last is None else _on_rows(last.edit, span)
                found.append(launch := Launch(group, span, self._merged(maps, span), on_weights, named))
                for cold in (_rows(x.named, 2, span) for x in (frozen if index >= len(frozen) else ())):
                    both = cold if named is None else named if cold is None else named & cold
                    found.append(Launch(*launch[:4], both, True))
        if key is not None:
            self._launches[key] = found
        return found

    def _merged(self, placed: Sequence[Placed], rows: range | None) -> Compose | None:
        """One map that does what these do in turn."""
        maps = [_on_rows(x.edit, rows) for x in placed]
        if len(maps) <= 1 or maps[-1].op == "replace":
            return maps[-1] if maps else None
        op, device = maps[0].op, self.device
        _check_ops([x.op for x in maps], "some heads")
        if all(isinstance(x.map, GroupMap) for x in maps):
            return Compose(functools.reduce(lambda a, b: _merged_groups(a, b, op, device), [x.map for x in maps]), op)
        return Compose(functools.reduce(lambda a, b: combined(op, a, b), [dense(x.map, device) for x in maps]), op)


def is_on_scores(edit: Edit) -> bool:
    return isinstance(edit, Compose) and edit.on == "scores"


def _freezes(edit: Edit) -> bool:
    return isinstance(edit, Counterfactual) and edit.kind == "frozen"


def chosen_heads(edit: Output, count: int) -> list[int]:
    """In the order of its value's second axis."""
    chosen = resolve_indices("heads", edit.heads, count)
    size = edit.value.shape[-3] if isinstance(edit.value, Tensor) and edit.value.dim() >= 3 else 1
    if size not in (1, len(chosen)):
        raise ValueError(
            f"the value of Output has {size} heads, and must broadcast to [B, {len(chosen)} chosen heads, T, Dv]"
        )
    given = range(count)[edit.heads] if isinstance(edit.heads, slice) else edit.heads or chosen
    if size > 1 and [head % count for head in given] != chosen:
        raise ValueError(f"Output has a value for each head, so list them as a log does: {chosen}, not {list(given)}")
    return chosen


def check_together(blocks: Sequence[Sequence[Edit]], count: int) -> None:
    """Raise where the edits of some head contradict each other. Between blocks, the inner one has the last word."""
    edits = [edit for block in blocks for edit in block]
    for edit in edits:
        if isinstance(edit, Output):
            chosen_heads(edit, count)
    for heads in _groups(edits, count, range(count)):
        on_head = [[x for x in block if head_flags(x.heads, count)[heads[0]]] for block in blocks]
        changes = [
            x for block in on_head for x in block if not (is_on_scores(x) or isinstance(x, Output) or _freezes(x))
        ]
        if changes and any(_freezes(x) and positions_of(x)[1] is not None for block in on_head for x in block):
            raise ValueError(
                f"'frozen' with keys= cannot go with {_name(changes[0])} on heads {heads}; freeze all the keys"
            )
        for block in on_head:
            on_weights = [x for x in block if any(x is change for change in changes)]
            for one, other in itertools.combinations(on_weights, 2):
                if not _agree(one, other):
                    raise ValueError(
                        f"two interventions ask different things of the weights of heads {heads}: {_name(one)} and "
                        f"{_name(other)}; give them different heads or queries, or make them one"
                    )
        ops = [[x.op for x in block if isinstance(x, Compose) and is_on_scores(x)] for block in on_head]
        if any(block not in ([], ["replace"]) for block in ops):
            _check_ops([op for block in ops for op in block], f"heads {heads}")


def _check_ops(ops: list[str], heads: str) -> None:
    if len(ops) > 1 and set(ops) not in ({"add"}, {"multiply"}):
        raise ValueError(
            f"the maps on the scores of {heads} ask different things, {' and '.join(ops)}; "
            "several go together only if all add, or all multiply"
        )


def _agree(one: Any, other: Any) -> bool:
    """Whether they ask the same of the weights, or ask it of different rows."""
    if isinstance(one, Compose) or isinstance(other, Compose):
        return type(one) is type(other) and one.map is other.map and one.op == other.op
    if one.kind == other.kind and _equal(one.seed, other.seed) and _equal(one.keys, other.keys):
        return True
    if one.queries is None or other.queries is None:
        return False
    both = [one.queries, other.queries]
    ends = [x.shape[1] if isinstance(x, Tensor) else abs(x.start or 0) + abs(x.stop or 0) + (x.step or 1) for x in both]
    first, second = (labels.as_tensor(x, sum(ends), torch.device("cpu")).cpu() for x in both)
    width = min(first.shape[1], second.shape[1])
    return not (first[:, :width] & second[:, :width]).any()


def _equal(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or torch.equal(a, b.to(a.device))
    return not isinstance(a, Tensor) and not isinstance(b, Tensor) and a == b


def _name(edit: Any) -> str:
    return repr(edit.kind) if isinstance(edit, Counterfactual) else f"a map under {edit.op!r}"


def _groups(edits: Sequence[Edit], count: int, heads: Sequence[int]) -> list[list[int]]:
    """`heads`, in groups that get the same edits."""
    flags = [head_flags(edit.heads, count) for edit in edits]
    groups: dict[tuple[int, ...], list[int]] = {}
    for head in heads:
        groups.setdefault(tuple(chosen[head] for chosen in flags), []).append(head)
    return list(groups.values())


def _span(placed: Sequence[Placed], rows: range | None) -> range | None:
    """The stretch of `rows` that holds all that these name."""
    spans = [x.rows for x in placed if x.rows is not None]
    if len(spans) < len(placed):
        return rows
    start, stop = min(x.start for x in spans), max(x.stop for x in spans)
    return range(start, stop) if rows is None else range(max(start, rows.start), min(stop, rows.stop))


def pick(x: Any, heads: Sequence[int], axis: int = 1) -> Any:
    """Some heads of `x`, with no index to copy to the device. They are a view if they follow one another."""
    parts = [x.narrow(axis, heads[first], count) for first, count in runs(heads)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis) if parts else x.narrow(axis, 0, 0)


def runs(heads: Sequence[int]) -> list[tuple[int, int]]:
    """Where in `heads` each run of consecutive numbers starts, and how long it is."""
    starts = [place for place in range(len(heads)) if place == 0 or heads[place] != heads[place - 1] + 1]
    return [(start, stop - start) for start, stop in zip(starts, [*starts[1:], len(heads)], strict=False)]


def _on_heads(placed: Placed, heads: Sequence[int], count: int) -> Placed | None:
    edit, flags = placed.edit, head_flags(placed.edit.heads, count)
    chosen = [place for place, head in enumerate(heads) if flags[head]]
    if not chosen:
        return None
    numbers, named = numbers_of(edit), placed.named
    if isinstance(edit, Compose) and numbers.dim() == 4 and numbers.shape[1] != 1:
        if numbers.shape[1] != count:
            raise ValueError(f"a map of shape {list(numbers.shape)} does not broadcast to the layer's {count} heads")
        numbers, named = pick(numbers, heads), None if named is None else pick(named, heads)
    edit = rebuilt(edit, numbers, *positions_of(edit), None if len(chosen) == len(heads) else tuple(chosen))
    return Placed(edit, named, placed.rows)


def _on_rows(edit: Any, rows: range | None) -> Any:
    if rows is None:
        return edit
    numbers, (queries, keys) = numbers_of(edit), positions_of(edit)
    if isinstance(edit, Compose) and isinstance(edit.map, Tensor):
        numbers = _rows(numbers, -2, rows)
    elif isinstance(queries, Tensor):
        queries = queries[:, rows.start : rows.stop].contiguous()
        queries = labels.vouch(queries, 0, numbers.shape[-2]) if isinstance(edit, Compose) else queries
    return rebuilt(edit, numbers, queries, keys, edit.heads)


def _rows(x: Any, axis: int, rows: range | None) -> Any:
    return x if x is None or rows is None or x.shape[axis] == 1 else x.narrow(axis, rows.start, len(rows))


def combined(op: str, x: Tensor, map_: Tensor) -> Tensor:
    return combine(OPS.index(op), x, map_)


def dense(map_: Any, device: torch.device) -> Tensor:
    """4-D, in float32 or wider, with size 1 on each axis that it broadcasts over."""
    if isinstance(map_, Tensor):
        return _widened(map_ if map_.dim() == 4 else map_[:, None], device)
    table = _table(map_, device)
    queries, keys = (
        table.new_zeros(1, 1, dtype=torch.int64) if x is None else x.to(device, torch.int64)
        for x in (map_.queries, map_.keys)
    )
    return table.take_along_dim(queries[:, None, :, None], 2).take_along_dim(keys[:, None, None, :], 3)


def _merged_groups(a: Any, b: Any, op: str, device: torch.device) -> GroupMap:
    """A group of the result is a pair of a group of `a` and one of `b`."""
    queries, rows = _paired(a.queries, b.queries, a.table.shape[-2], b.table.shape[-2], device)
    keys, columns = _paired(a.keys, b.keys, a.table.shape[-1], b.table.shape[-1], device)
    first, second = (_table(x, device)[:, :, rows[i, :, None], columns[i, None, :]] for i, x in enumerate((a, b)))
    return GroupMap(combined(op, first, second), queries, keys)


def _paired(a: Any, b: Any, count_a: int, count_b: int, device: torch.device) -> tuple[Tensor | None, Tensor]:
    """A label for each position's pair of labels, and the pair that each new label stands for, `[2, groups]`."""
    if a is None:
        pairs, count = b, 1 if b is None else count_b
    else:
        pairs, count = a.long() * count_b + (0 if b is None else b.to(a.device)), count_a * count_b
    if pairs is not None and count > _FAST_GROUPS and pairs.numel() > 0:
        used, pairs = pairs.unique(return_inverse=True)
    else:
        used = torch.arange(count, device=device)
    pairs = None if pairs is None else labels.vouch(pairs.to(torch.int32, copy=True), 0, len(used))
    return pairs, torch.stack([used // count_b, used % count_b]).to(device, torch.int64)


def _table(map_: GroupMap, device: torch.device) -> Tensor:
    return _widened(map_.table if map_.table.dim() == 4 else map_.table[None, None], device)


def _widened(x: Tensor, device: torch.device) -> Tensor:
    return x.to(device, torch.promote_types(x.dtype, torch.float32))
