"""One attention call of a model with any number of edits, run as kernel calls that take one map and one kind each."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern._core.call import MASK_THRESHOLD, Packed
from attnkern._core.interventions import Compose, Counterfactual, GroupMap, head_flags
from attnkern._core.stats import AttentionStats
from attnkern._core.tuples import replaced
from attnkern._patching.edits import Edit, combined, dense, group_heads, is_on_scores, merged
from attnkern.functional import attention, attention_stats, attention_weights


class Operands(NamedTuple):
    query: Tensor  # [B, H, T, D]
    key: Tensor  # [B, Hk, S, D]
    value: Tensor
    options: dict[str, Any]  # the keywords of `attention_weights`, but for `compose` and `counterfactual`
    edits: tuple[Edit, ...]  # lined up with this call

    def output(self, dropout_p: float) -> Tensor:
        def run(x: Operands) -> tuple[Tensor]:
            return (attention(x.query, x.key, x.value, dropout_p=dropout_p, **x._keywords()),)

        return self._by_heads(run)[0]

    def weights(self) -> Tensor:
        return self._by_heads(lambda x: (attention_weights(x.query, x.key, **x._keywords()),))[0]

    def stats(self, wanted: dict[str, Any], dropout_p: float | None = None) -> AttentionStats:
        """`wanted` holds keywords of `attention_stats`. Given `dropout_p`, the result has the output too."""

        def run(x: Operands) -> AttentionStats:
            if dropout_p is not None and not x._has_maps_on_both_sides():
                return attention_stats(x.query, x.key, value=x.value, dropout_p=dropout_p, **x._keywords(), **wanted)
            found = attention_stats(x.query, x.key, **x._up_to_softmax()._keywords(), **wanted)
            return found if dropout_p is None else replaced(found, output=x.output(dropout_p))

        return AttentionStats(*self._by_heads(run))

    def on_heads(self, heads: Sequence[int]) -> "Operands":
        """The call of just these query heads."""
        count = self.query.shape[1]
        if list(heads) == list(range(count)):
            return self
        heads, key_heads = list(heads), [head // (count // self.key.shape[1]) for head in heads]

        def select(x: Any) -> Any:
            if isinstance(x, Packed):
                return replaced(x, mask=select(x.mask))
            return x if x is None or x.dim() < 3 or x.shape[-3] == 1 else x[..., heads, :, :]

        options = {**self.options, **{name: select(self.options.get(name)) for name in ("attn_mask", "bias")}}
        if options.get("sinks") is not None:
            options["sinks"] = options["sinks"][heads]
        edits = tuple(x for edit in self.edits if (x := _edit_on_heads(edit, heads, count)) is not None)
        return Operands(self.query[:, heads], self.key[:, key_heads], self.value[:, key_heads], options, edits)

    def on_rows(self, rows: slice) -> "Operands":
        """The call of just these queries. They leave their diagonal, so what that forbids becomes a mask."""
        if rows == slice(None):
            return self
        mask, allowed = self.options.get("attn_mask"), self._near_diagonal(rows)
        if isinstance(mask, Packed):
            columns = torch.arange(self.key.shape[2], device=self.key.device)
            allowed = allowed & (columns >= mask.first_keys.to(columns.device)[:, None, rows, None])
            mask = mask.mask
        if (mask := _select_rows(mask, rows)) is not None:
            allowed = mask & allowed if mask.dtype == torch.bool else torch.where(allowed, mask, -torch.inf)
        bias = _select_rows(self.options.get("bias"), rows)
        options = {**self.options, "attn_mask": allowed, "bias": bias, "is_causal": False, "window": None}
        edits = tuple(_edit_on_rows(edit, rows) for edit in self.edits)
        return replaced(self, query=self.query[:, :, rows], options=options, edits=edits)

    def with_queries(self, flags: Tensor) -> "Operands":
        """The call in which only the flagged queries, `[B, T]`, have any key to attend to."""
        bias = self.query.new_zeros(flags.shape).masked_fill(~flags, -torch.inf)[:, None, :, None]
        given = self.options.get("bias")
        return replaced(self, options={**self.options, "bias": bias if given is None else given + bias})

    def unmasked_keys(self) -> Tensor:
        """Bool `[B, S]`: false for a key that the mask hides from every query, as it does padding."""
        mask, shape = self.options.get("attn_mask"), (self.key.shape[0], self.key.shape[2])
        mask = mask.mask if isinstance(mask, Packed) else mask
        if mask is None or mask.numel() == 0:
            return self.key.new_ones(shape, dtype=torch.bool)
        largest = mask[(None,) * (4 - mask.dim())].amax((1, 2))
        return (largest if mask.dtype == torch.bool else largest > MASK_THRESHOLD).expand(shape)

    def _near_diagonal(self, rows: slice) -> Tensor:
        """Bool `[rows, S]`: the keys that the causal rule and the window allow."""
        seqlen_q, seqlen_k, device = self.query.shape[2], self.key.shape[2], self.query.device
        shift = seqlen_k - seqlen_q if self.options.get("causal_align") == "bottom_right" else 0
        diagonal, columns = (
            torch.arange(seqlen_q, device=device)[rows, None] + shift,
            torch.arange(seqlen_k, device=device),
        )
        left, right = self.options.get("window") or (None, None)
        right = 0 if self.options.get("is_causal") else right
        far = seqlen_q + seqlen_k
        return (columns >= diagonal - (far if left is None else left)) & (
            columns <= diagonal + (far if right is None else right)
        )

    def _by_heads(self, run: Callable[["Operands"], Sequence[Any]]) -> Sequence[Any]:
        """The results of `run`. It gets only calls that fit the kernels, or whose heads all have the same edits."""
        if self._fits_one_call():
            return run(self)
        groups = group_heads(self.edits, self.query.shape[1])
        if len(groups) == 1:
            return run(self)
        order = [head for heads in groups for head in heads]
        places = [order.index(head) for head in range(len(order))]
        results = zip(*[run(self.on_heads(heads)) for heads in groups], strict=True)
        return [None if parts[0] is None else torch.cat(parts, 1)[:, places] for parts in results]

    def _fits_one_call(self) -> bool:
        maps = len([edit for edit in self.edits if isinstance(edit, Compose)])
        return maps <= 1 and len(self.edits) - maps <= 1

    def _up_to_softmax(self) -> "Operands":
        return replaced(self, edits=tuple(edit for edit in self.edits if is_on_scores(edit)))

    def _has_maps_on_both_sides(self) -> bool:
        return len({edit.on for edit in self.edits if isinstance(edit, Compose)}) == 2

    def _keywords(self) -> dict[str, Any]:
        maps = [edit for edit in self.edits if isinstance(edit, Compose)]
        kinds = [edit for edit in self.edits if isinstance(edit, Counterfactual)]
        compose = maps[0] if maps else None  # where several are on the weights, they are the same
        if self._has_maps_on_both_sides():
            # A kernel call takes one map, so this is the one case in which the weights are stored.
            last = next(x for x in maps if not is_on_scores(x))
            weights = combined(last.op, self._up_to_softmax().weights(), dense(last.map, self.query.device))
            compose = Compose(weights, "replace", on="weights")
        elif compose is not None and is_on_scores(compose):
            compose = merged(maps, self.query.device)
        return {**self.options, "compose": compose, "counterfactual": kinds[0] if kinds else None}


def _edit_on_heads(edit: Edit, heads: list[int], count: int) -> Edit | None:
    flags = head_flags(edit.heads, count)
    chosen = [place for place, head in enumerate(heads) if flags[head]]
    if not chosen:
        return None
    if isinstance(edit, Counterfactual):
        return dataclasses.replace(edit, heads=chosen)

    def select(x: Tensor) -> Tensor:
        if x.dim() < 4 or x.shape[1] == 1:
            return x
        if x.shape[1] != count:
            raise ValueError(f"a map of shape {list(x.shape)} does not broadcast to the layer's {count} heads")
        return x[:, heads]

    map_ = edit.map
    map_ = GroupMap(select(map_.table), map_.queries, map_.keys) if isinstance(map_, GroupMap) else select(map_)
    return Compose(map_, edit.op, chosen, edit.on)


def _edit_on_rows(edit: Edit, rows: slice) -> Edit:
    def select(owner: Any) -> Any:
        return owner if owner.queries is None else dataclasses.replace(owner, queries=owner.queries[:, rows])

    if isinstance(edit, Counterfactual):
        return select(edit)
    return dataclasses.replace(
        edit, map=select(edit.map) if isinstance(edit.map, GroupMap) else _select_rows(edit.map, rows)
    )


def _select_rows(x: Any, rows: slice) -> Any:
    return x if x is None or x.dim() < 2 or x.shape[-2] == 1 else x[..., rows, :]
