"""The interventions that one attention module gets together: which may meet on a head, and how their maps add up."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern._core import labels
from attnkern._core.call import OPS
from attnkern._core.interventions import Compose, Counterfactual, GroupMap, head_flags
from attnkern.backends.reference import combine

Edit = Counterfactual | Compose

_FAST_GROUPS = 32  # the most groups a side that the kernels are fast for


def as_edits(given: object) -> tuple[Edit, ...]:
    """From a name, a `Counterfactual`, a `Compose` or a list of those."""
    entries: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not entries:
        raise ValueError("the list of interventions is empty, so it would change nothing")
    for entry in entries:
        if isinstance(entry, GroupMap | Tensor):
            raise TypeError(f"a {type(entry).__name__} does not say how it acts; pass attnkern.Compose(map, op)")
        if isinstance(entry, Compose) and isinstance(entry.map, GroupMap):
            for (axis, x), count in zip(positions_of(entry), entry.map.table.shape[-2:], strict=True):
                if x is not None:
                    labels.within(f"the GroupMap's {axis}", x, 0, count)
    return tuple(entry if isinstance(entry, Edit) else Counterfactual(entry) for entry in entries)


def positions_of(edit: Edit) -> Iterator[tuple[str, Tensor | None]]:
    """Its flags or labels, for the queries and then for the keys. A dense map has none."""
    owner = edit.map if isinstance(edit, Compose) else edit
    if not isinstance(owner, Tensor):
        yield "queries", owner.queries
        yield "keys", owner.keys


def is_positional(edit: Edit) -> bool:
    """Whether it treats some positions differently from others."""
    if isinstance(edit, Compose):
        return isinstance(edit.map, Tensor) or edit.map.queries is not None or edit.map.keys is not None
    return edit.queries is not None or edit.keys is not None


def is_on_scores(edit: Edit) -> bool:
    return isinstance(edit, Compose) and edit.on == "scores"


def group_heads(edits: Sequence[Edit], count: int) -> list[list[int]]:
    """The heads, in groups that get the same edits. Raises where those of one head contradict each other."""
    flags = [head_flags(edit.heads, count) for edit in edits]
    groups: dict[tuple[int, ...], list[int]] = {}
    for head in range(count):
        groups.setdefault(tuple(chosen[head] for chosen in flags), []).append(head)
    for chosen, heads in groups.items():
        _check_together([edit for edit, flag in zip(edits, chosen, strict=True) if flag], heads)
    return list(groups.values())


def _check_together(edits: Sequence[Edit], heads: list[int]) -> None:
    on_weights = [edit for edit in edits if not is_on_scores(edit)]
    for other in on_weights[1:]:
        if not _ask_the_same(on_weights[0], other):
            raise ValueError(
                f"two interventions ask different things of the weights of heads {heads}: {_name(on_weights[0])} and "
                f"{_name(other)}; give them different heads, or make them one"
            )
    ops = [edit.op for edit in edits if isinstance(edit, Compose) and is_on_scores(edit)]
    if len(ops) > 1 and set(ops) not in ({"add"}, {"multiply"}):
        raise ValueError(
            f"the maps on the scores of heads {heads} ask different things, {' and '.join(ops)}; "
            "several go together only if all add, or all multiply"
        )


def _ask_the_same(one: Edit, other: Edit) -> bool:
    if isinstance(one, Compose) or isinstance(other, Compose):
        return isinstance(one, Compose) and isinstance(other, Compose) and one.map is other.map and one.op == other.op
    pairs = ((one.seed, other.seed), (one.queries, other.queries), (one.keys, other.keys))
    return one.kind == other.kind and all(_equal(a, b) for a, b in pairs)


def _equal(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or torch.equal(a, b.to(a.device))
    return not isinstance(a, Tensor) and not isinstance(b, Tensor) and a == b


def _name(edit: Edit) -> str:
    return repr(edit.kind) if isinstance(edit, Counterfactual) else f"a map under {edit.op!r}"


def merged(maps: Sequence[Compose], device: torch.device) -> Compose:
    """One map that does what these do in turn. They are on the scores of all heads, and all add or all multiply."""
    if len(maps) == 1:
        return maps[0]
    op = maps[0].op
    grouped = [x.map for x in maps if isinstance(x.map, GroupMap)]
    if len(grouped) == len(maps):
        return Compose(functools.reduce(lambda a, b: _merged_groups(a, b, op, device), grouped), op)
    return Compose(functools.reduce(lambda a, b: combined(op, a, b), [dense(x.map, device) for x in maps]), op)


def combined(op: str, x: Tensor, map_: Tensor) -> Tensor:
    return combine(OPS.index(op), x, map_)


def dense(map_: Tensor | GroupMap, device: torch.device) -> Tensor:
    """4-D, in float32 or wider, with size 1 on each axis that it broadcasts over."""
    if isinstance(map_, Tensor):
        return _widened(map_ if map_.dim() == 4 else map_[:, None], device)
    table = _table(map_, device)
    queries, keys = (
        table.new_zeros(1, 1, dtype=torch.int64) if x is None else x.to(device, torch.int64)
        for x in (map_.queries, map_.keys)
    )
    return table.take_along_dim(queries[:, None, :, None], 2).take_along_dim(keys[:, None, None, :], 3)


def _merged_groups(a: GroupMap, b: GroupMap, op: str, device: torch.device) -> GroupMap:
    """A group of the result is a pair of a group of `a` and one of `b`."""
    queries, rows = _paired(a.queries, b.queries, a.table.shape[-2], b.table.shape[-2])
    keys, columns = _paired(a.keys, b.keys, a.table.shape[-1], b.table.shape[-1])
    rows, columns = rows.to(device), columns.to(device)
    first, second = (_table(x, device)[:, :, rows[i, :, None], columns[i, None, :]] for i, x in enumerate((a, b)))
    return GroupMap(combined(op, first, second), queries, keys)


def _paired(a: Tensor | None, b: Tensor | None, count_a: int, count_b: int) -> tuple[Tensor | None, Tensor]:
    """A label for each position's pair of labels, and the pair that each new label stands for, `[2, groups]`."""
    if a is None:
        pairs, count = b, 1 if b is None else count_b
    else:
        pairs, count = a.long() * count_b + (0 if b is None else b.to(a.device)), count_a * count_b
    if pairs is not None and count > _FAST_GROUPS and pairs.numel() > 0:
        used, pairs = pairs.unique(return_inverse=True)
    else:
        used = torch.arange(count)
    return pairs, torch.stack([used // count_b, used % count_b]).long()


def _table(map_: GroupMap, device: torch.device) -> Tensor:
    return _widened(map_.table if map_.table.dim() == 4 else map_.table[None, None], device)


def _widened(x: Tensor, device: torch.device) -> Tensor:
    return x.to(device, torch.promote_types(x.dtype, torch.float32))
