"""The edits that a block holds: resolved once, then lined up with the tokens of each pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern._core import labels
from attnkern._core.interventions import Compose, Counterfactual, GroupMap, Output, Positions
from attnkern._models.positions import Tokens, each, take

Edit = Counterfactual | Compose | Output

_NEUTRAL = {"add": 0.0, "multiply": 1.0}  # the entry of a map that changes nothing


def as_edits(given: object) -> tuple[Edit, ...]:
    """From a name, a `Counterfactual`, a `Compose`, an `Output` or a list of those."""
    entries: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not entries:
        raise ValueError("the list of interventions is empty, so it would change nothing")
    for entry in entries:
        if isinstance(entry, GroupMap | Tensor):
            raise TypeError(f"a {type(entry).__name__} does not say how it acts; pass attnkern.Compose(map, op)")
    return tuple(entry if isinstance(entry, Edit) else Counterfactual(entry) for entry in entries)


def positions_of(edit: Edit) -> tuple[Positions, Positions]:
    """Its flags or labels, for the queries and for the keys. A dense map has none."""
    owner = edit.map if isinstance(edit, Compose) else edit
    if isinstance(owner, Tensor):
        return None, None
    return owner.queries, None if isinstance(owner, Output) else owner.keys


def numbers_of(edit: Edit) -> Any:
    """Its map, table, value or seed."""
    if isinstance(edit, Compose):
        return edit.map.table if isinstance(edit.map, GroupMap) else edit.map
    return edit.value if isinstance(edit, Output) else edit.seed


def rebuilt(edit: Any, numbers: Any, queries: Positions, keys: Positions, heads: Any) -> Any:
    """`edit`, with these parts of its own tensors. It has passed its checks, which a decoding step has no time for."""
    if isinstance(edit, Counterfactual):
        return _unchecked(Counterfactual, kind=edit.kind, heads=heads, seed=numbers, queries=queries, keys=keys)
    if isinstance(edit, Output):
        return _unchecked(Output, value=numbers, op=edit.op, heads=heads, queries=queries)
    map_ = (
        _unchecked(GroupMap, table=numbers, queries=queries, keys=keys) if isinstance(edit.map, GroupMap) else numbers
    )
    return _unchecked(Compose, map=map_, op=edit.op, heads=heads, on=edit.on)


def _unchecked(cls: Any, **fields: Any) -> Any:
    if torch.compiler.is_compiling():
        return cls(**fields)
    made = object.__new__(cls)
    vars(made).update(fields)
    return made


class Placed(NamedTuple):
    """An edit whose tensors cover just one call."""

    edit: Any
    named: Tensor | None  # bool [B or 1, H or 1, T or 1]: the rows that it changes on its heads; None for all
    rows: range | None  # where the host knows those to lie, if it knows

    @classmethod
    def as_given(cls, edit: Counterfactual | Compose, tokens: Tokens, device: torch.device) -> "Placed":
        """For what a module was handed in this very call."""
        flags = edit.queries if isinstance(edit, Counterfactual) else None
        named = (
            None if flags is None else labels.along("queries", flags, tokens.batch, tokens.seqlen_q, device)[:, None]
        )
        return cls(edit, named, None)


class Resolved:
    """One edit of a block, on the model's device, with what the host has to know of the rows that it names.

    Finding that out waits for a card, so it is done when the block opens, and again only if a tensor is written to.
    """

    def __init__(self, given: Edit, device: torch.device | None) -> None:
        self.given, self.device = given, device
        self.tensors = [x for x in (numbers_of(given), *positions_of(given)) if isinstance(x, Tensor)]
        self.takes_gradient = any(x.requires_grad for x in self.tensors)
        self.covered: dict[str, range] = {}  # the positions of the "queries" and "keys" that have run
        self._resolve()

    def _versions(self) -> list[tuple[int, bool]]:
        return [(0 if x.is_inference() else x._version, x.requires_grad) for x in self.tensors]

    def _was_written_to(self) -> bool:
        """A tensor does not count writes in inference mode or through `.data`, so flags and tables are compared."""
        if self.versions != self._versions():
            return True
        for x, copy in self.copies:
            if not x.is_cpu:
                check(x == copy, "an edit's tensor on a card was written to in inference mode; open a new block for it")
            elif not torch.equal(x, copy):
                return True
        return False

    def _resolve(self) -> None:
        given, numbers, found = self.given, numbers_of(self.given), list(positions_of(self.given))
        if isinstance(given, Compose) and isinstance(given.map, GroupMap):
            for place, (axis, count) in enumerate(zip(("queries", "keys"), numbers.shape[-2:], strict=True)):
                if (x := found[place]) is not None:
                    checked = x if isinstance(x, Tensor) else torch.ones(1, 1, dtype=torch.bool)
                    checked = labels.within(f"the GroupMap's {axis}", checked, 0, count)
                    found[place] = checked if isinstance(x, Tensor) else x
        is_table = isinstance(given, Compose) and isinstance(given.map, GroupMap)
        small = [x for x in self.tensors if (is_table or x is not numbers) and not x.requires_grad]
        self.copies = [(x, x.clone()) for x in small if x.is_cpu or x.is_inference()]
        if isinstance(numbers, Tensor) and not numbers.requires_grad and (is_table or not numbers.is_inference()):
            numbers = numbers.to(self.device)
        queries, keys = (x.to(self.device) if isinstance(x, Tensor) else x for x in found)
        self.edit, self.versions = rebuilt(given, numbers, queries, keys, given.heads), self._versions()
        self.active = _active_rows(self.edit)
        self.names_all = self.active is None or bool(self.active.all())
        self.extent = range(labels.OPEN_END)
        if self.names_all or self.active is None or (isinstance(given, Compose) and not is_table):
            return  # a dense map's rows are read in each pass
        if not self.active.any():
            self.extent = range(0)
        elif queries is not None and not self.active[..., 0].any():
            if isinstance(queries, Tensor):
                columns = queries.any(0).nonzero().flatten().tolist()
                self.extent = range(columns[0], columns[-1] + 1) if columns else range(0)
            elif min(queries.start or 0, queries.stop or 0) >= 0:
                self.extent = range(*labels.bounds(queries, 0)[:2])

    def place(self, tokens: Tokens, device: torch.device) -> Placed | None:
        """`None` if it names none of the call's rows."""
        compiling, rows = torch.compiler.is_compiling(), None
        if not compiling:
            if self._was_written_to():
                self._resolve()
            self._note(tokens)
            if isinstance(first := tokens.queries, int) and len(self.extent) < labels.OPEN_END:
                rows = range(max(self.extent.start - first, 0), min(self.extent.stop - first, tokens.seqlen_q))
        edit, numbers = self.edit, numbers_of(self.edit)
        queries, keys = positions_of(edit)
        queries = None if queries is None else tokens.cut("queries", queries, "queries", device)
        keys = None if keys is None else tokens.cut("keys", keys, "keys", device)
        is_dense = isinstance(edit, Compose) and isinstance(edit.map, Tensor)
        if is_dense:
            numbers = _part_of_map(numbers, edit.op, tokens, device)
        elif isinstance(edit, Compose):
            numbers = (numbers if numbers.dim() == 2 else tokens.for_rows("the table", numbers)).to(device)
            queries, keys = (
                None if x is None else labels.vouch(x.int(), 0, count)
                for x, count in zip((queries, keys), numbers.shape[-2:], strict=True)
            )
        elif isinstance(edit, Output) and isinstance(numbers, Tensor):
            numbers = self._part_of_value(numbers.to(device)[(None,) * (4 - numbers.dim())], tokens, rows)
        elif isinstance(numbers, Tensor) and len(numbers) * tokens.repeats == tokens.batch:
            numbers = numbers.repeat_interleave(tokens.repeats)
        if rows is not None and len(rows) == 0:
            return None

        edit, named = rebuilt(edit, numbers, queries, keys, edit.heads), None
        if compiling or not self.names_all:  # compiled code cannot notice that a tensor was written to
            named = _active_rows(edit if is_dense else self.edit) if is_dense or compiling else self.active
        if named is not None and not is_dense:
            named = tokens.for_rows("keys", named.to(device))
            named = named[..., :1] if queries is None else named.take_along_dim(queries[:, None].long(), 2)
        if (
            isinstance(edit, Output)
            and isinstance(numbers, Tensor)
            and numbers_of(self.edit).shape[-2:-1] not in ((), (1,))
        ):
            where = tokens.where("queries")
            if isinstance(where, Tensor) or where < 0:  # a value for each position has none for virtual tokens
                has_value = each(where, tokens.seqlen_q, device)[:, None] >= 0
                named = has_value if named is None else named & has_value
        return Placed(edit, named, rows)

    def _part_of_value(self, value: Tensor, tokens: Tokens, rows: range | None) -> Tensor:
        value = tokens.for_rows("the value of Output", value)
        if value.shape[2] == 1:
            return value
        queries, end = positions_of(self.edit)[0], self.extent.stop
        if isinstance(queries, slice) and tokens.prompts[0] is not None:
            end = labels.bounds(queries, tokens.prompts[0])[1]
        where, needed = tokens.where("queries"), tokens.seqlen_q if rows is None else rows.stop
        if (rows is None or len(rows) > 0) and not (isinstance(where, int) and where >= end):
            _check_reach("the value of Output", "queries", value.shape[2], where, needed, end)
        return take(value, 2, where, tokens.seqlen_q)

    def _note(self, tokens: Tokens) -> None:
        for axis, first, count in (("queries", tokens.queries, tokens.seqlen_q), ("keys", tokens.keys, tokens.written)):
            known = self.covered.get(axis, range(labels.OPEN_END, 0))
            if isinstance(first, int) and isinstance(count, int):
                self.covered[axis] = range(min(known.start, max(first, 0)), max(known.stop, first + count))
            else:
                self.covered[axis] = range(labels.OPEN_END)

    def missed(self) -> tuple[str, range] | None:
        """An axis on which its flags met none of the positions that ran."""
        for axis, x in zip(("queries", "keys"), positions_of(self.given), strict=True):
            if x is None or (ran := self.covered.get(axis)) is None:
                continue
            if isinstance(x, slice):
                if (x.start or 0) >= ran.stop:
                    return axis, ran
            elif not x[:, ran.start : ran.stop].any() and (x.dtype == torch.bool or x.any()):
                return axis, ran
        return None


def _active_rows(edit: Edit) -> Tensor | None:
    """Bool `[B or 1, H or 1, n]`: which groups of queries, or which rows of a dense map, it changes. `None` is all."""
    numbers, (queries, keys) = numbers_of(edit), positions_of(edit)
    if not isinstance(edit, Compose):
        return None if queries is None else torch.arange(2, device=getattr(queries, "device", None))[None, None] == 1
    if edit.op not in _NEUTRAL or numbers.requires_grad:
        return None
    changes = numbers != _NEUTRAL[edit.op]
    if isinstance(edit.map, Tensor):
        return (changes if changes.dim() == 4 else changes[:, None]).any(3)
    changes = changes[(None,) * (4 - changes.dim())]
    if isinstance(keys, Tensor) and changes.shape[0] in (1, len(keys)):  # a sequence may have no key of some group
        present = changes.new_zeros(len(keys), changes.shape[3]).scatter(1, keys.to(changes.device).long(), True)
        changes = changes & (present | (torch.arange(changes.shape[3], device=changes.device) == 0))[:, None, None]
    return changes.any(3)[..., : 1 if queries is None else None]


def _part_of_map(map_: Tensor, op: str, tokens: Tokens, device: torch.device) -> Tensor:
    """4-D. An axis of size 1 broadcasts. Keys that are not written yet are masked, so the map may lack them."""
    map_ = tokens.for_rows("the map", map_ if map_.dim() == 4 else map_[:, None])
    for dim, axis, count, needed in (
        (2, "queries", tokens.seqlen_q, tokens.seqlen_q),
        (3, "keys", tokens.seqlen_k, tokens.written),
    ):
        if map_.shape[dim] != 1:
            where = tokens.where(axis)
            _check_reach("the map", axis, map_.shape[dim], where, needed)
            if op not in _NEUTRAL:
                check(where >= 0, f"a map under {op!r} has no entry for virtual tokens or those of a guidance pass")
            map_ = take(map_, dim, where, count, _NEUTRAL.get(op, 0.0))
    return map_.to(device)


def _check_reach(name: str, axis: str, size: int, where: Any, needed: Any, limit: int = labels.OPEN_END) -> None:
    """`name` has `size` entries, and must have those of the first `needed` positions that are below `limit`."""
    if isinstance(where, Tensor):
        unused = (torch.arange(where.shape[1], device=where.device) >= needed) | (where >= limit)
        check((where < size) | unused, f"{name} does not reach all the {axis} of the sequence")
    elif min(where + needed, limit) > size:
        raise ValueError(
            f"{name} covers {size} {axis} and does not reach position {min(where + needed, limit) - 1}; positions "
            "count the padding and the generated tokens, so pad it to the whole sequence, or use flags or a GroupMap"
        )


def check(condition: Tensor | bool, message: str) -> None:
    """A check of a tensor's values that neither waits for a GPU nor breaks a graph."""
    if isinstance(condition, Tensor) and (not condition.is_cpu or torch.compiler.is_compiling()):
        torch._assert_async(condition.all(), message)
    elif not (condition.all() if isinstance(condition, Tensor) else condition):
        raise ValueError(message)
