"""One attention call of a model, and its results under edits. Only what the edits name goes through them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern._core.call import MASK_THRESHOLD, Packed
from attnkern._core.interventions import Compose
from attnkern._models.combining import Launch, LinedUp, chosen_heads, combined, dense, pick, runs
from attnkern._models.edits import numbers_of, positions_of, rebuilt
from attnkern.functional import attention, attention_weights


class Operands(NamedTuple):
    query: Tensor  # [B, H, T, D]
    key: Tensor  # [B, Hk, S, D]
    value: Tensor
    options: dict[str, Any]  # the keywords of `attention_weights`, but for `compose` and `counterfactual`

    def part(self, heads: Sequence[int], rows: range | None = None) -> "Operands":
        """The call of just these query heads, in ascending order, and rows."""
        query, key, value, options = self
        mask = options.get("attn_mask")
        first_keys, mask = mask if isinstance(mask, Packed) else (None, mask)
        terms, options = [mask, options.get("bias")], dict(options)
        if len(heads) != query.shape[1]:
            size = query.shape[1] // key.shape[1]
            shared = [head // size for head in heads]
            distinct = sorted(set(shared))
            shared = distinct if all(shared.count(x) == shared.count(shared[0]) for x in distinct) else shared
            query, key, value = pick(query, heads), pick(key, shared), pick(value, shared)
            terms = [x if x is None or x.dim() < 3 or x.shape[-3] == 1 else pick(x, heads, -3) for x in terms]
            options["enable_gqa"] = True
            if options.get("sinks") is not None:
                options["sinks"] = pick(options["sinks"], heads, 0)
        if rows is not None and len(rows) != query.shape[2]:
            first_keys = _keep_diagonal(options, first_keys, rows, query, key)
            query = query.narrow(2, rows.start, len(rows))
            terms = [
                x if x is None or x.dim() < 2 or x.shape[-2] == 1 else x.narrow(-2, rows.start, len(rows))
                for x in terms
            ]
        options["attn_mask"], options["bias"] = (
            terms[0] if first_keys is None else Packed(first_keys, terms[0]),
            terms[1],
        )
        return Operands(query, key, value, options)

    def with_queries(self, flags: Tensor) -> "Operands":
        """The call in which only the flagged queries, `[B or 1, T]`, have any key to attend to."""
        bias = self.query.new_zeros(flags.shape).masked_fill(~flags, -torch.inf)[:, None, :, None]
        given = self.options.get("bias")
        return Operands(*self[:3], {**self.options, "bias": bias if given is None else given + bias})

    def unmasked_keys(self) -> Tensor | None:
        """Bool `[B, S]`: false for a key that the mask hides from every query, as it does padding."""
        mask = self.options.get("attn_mask")
        mask = mask.mask if isinstance(mask, Packed) else mask
        if mask is None or mask.numel() == 0:
            return None
        largest = mask[(None,) * (4 - mask.dim())].amax((1, 2))
        return (largest if mask.dtype == torch.bool else largest > MASK_THRESHOLD).expand(
            len(self.key), self.key.shape[2]
        )

    def output(self, edits: LinedUp, dropout_p: float = 0.0, own: Callable[[], Tensor] | None = None) -> Tensor:
        """`own` runs the model's own attention. Without it, what is not named runs on the plain kernel."""
        if own is None and edits.keywords is not None:
            return output_of(self, edits.keywords, dropout_p)
        run = functools.partial(output_of, dropout_p=dropout_p)
        return self.edited(edits, tuple(range(self.query.shape[1])), None, run, own, dropout_p > 0)

    def weights(self, edits: LinedUp, own: Tensor | None = None) -> Tensor:
        if own is None and edits.keywords is not None:
            return weights_of(self, edits.keywords)
        return self.edited(
            edits, tuple(range(self.query.shape[1])), None, weights_of, None if own is None else lambda: own
        )

    def edited(
        self,
        edits: LinedUp,
        heads: tuple[int, ...],
        rows: range | None,
        run: Callable[["Operands", dict[str, Any]], Tensor],
        own: Callable[[], Tensor] | None = None,
        draws: bool = False,
    ) -> Tensor:
        """`[B, heads, rows, ...]`: the unedited result, with that of each launch on the rows that it names."""
        launches = edits.launches(heads, rows)
        if len(launches) == 1 and not draws:
            (only,) = launches
            if only.named is None and only.rows == rows and len(only.heads) == len(heads):
                part = self.part(heads, rows)
                return run(part, part.keywords(only))
        parts = []
        with same_draws(self.query) if draws and launches else contextlib.nullcontext():
            for launch in launches:
                part = self.part(launch.heads, launch.rows)
                if launch.is_frozen:
                    part, launch = _frozen(part, launch)
                parts.append(run(part, part.keywords(launch)))
        whole = {head for x in launches if x.named is None and x.rows == rows for head in x.heads}
        if parts and len(whole) == len(heads) and not draws:
            result = parts[0].new_zeros(
                len(parts[0]), len(heads), len(rows or range(self.query.shape[2])), parts[0].shape[3]
            )
        else:
            result = run(self.part(heads, rows), {}) if own is None else own()
        for launch, found in zip(launches, parts, strict=True):
            first = 0 if launch.rows is None else launch.rows.start - (0 if rows is None else rows.start)
            result = put(result, [heads.index(head) for head in launch.heads], first, found, launch.named)
        return result

    def keywords(self, launch: Launch) -> dict[str, Any]:
        first, last = launch.on_scores, launch.on_weights
        if not isinstance(last, Compose):
            return {"compose": first, "counterfactual": last}
        if first is None:
            return {"compose": last}
        # A kernel call takes one map, so this is the one case in which the weights are stored.
        weights = combined(last.op, weights_of(self, {"compose": first}), dense(last.map, self.query.device))
        return {"compose": Compose(weights, "replace", on="weights")}


def output_of(x: Operands, keywords: dict[str, Any], dropout_p: float = 0.0) -> Tensor:
    return attention(x.query, x.key, x.value, dropout_p=dropout_p, **x.options, **keywords)


def weights_of(x: Operands, keywords: dict[str, Any]) -> Tensor:
    return attention_weights(x.query, x.key, **x.options, **keywords)


def _frozen(call: Operands, launch: Launch) -> tuple[Operands, Launch]:
    """With all that the weights are made of as constants."""

    def constant(x: Any) -> Any:
        if isinstance(x, Compose):
            return rebuilt(x, numbers_of(x).detach(), *positions_of(x), x.heads)
        return x.detach() if isinstance(x, Tensor) else x

    options = {name: constant(x) for name, x in call.options.items()}
    launch = Launch(launch.heads, launch.rows, constant(launch.on_scores), constant(launch.on_weights))
    return Operands(call.query.detach(), call.key.detach(), call.value, options), launch


def same_draws(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """What is drawn inside is drawn again afterwards, so the dropout of what is not named stays as it was."""
    if torch.compiler.is_compiling():
        return contextlib.nullcontext()
    return torch.random.fork_rng([]) if x.is_cpu else torch.random.fork_rng([x.device], device_type=x.device.type)


def put(whole: Tensor, heads: Sequence[int], first_row: int, part: Tensor, named: Tensor | None = None) -> Tensor:
    """A copy of `whole`, `[B, H, T, ...]`, with `part` in these heads from `first_row` on, where `named` is true."""
    part, result = part.to(whole.dtype), whole.clone()
    if named is not None:
        part = torch.where(named[..., None], part, pick(whole.narrow(2, first_row, part.shape[2]), heads))
    for place, count in runs(heads):
        result[:, heads[place] : heads[place] + count, first_row : first_row + part.shape[2]] = part[
            :, place : place + count
        ]
    return result


def edit_outputs(output: Tensor, edits: LinedUp, linear_part: bool = False) -> Tensor:
    """Apply each `Output` in turn. With `linear_part`, what they add or put in its place is left out."""
    for edit, named, _ in edits.outputs:
        chosen = chosen_heads(edit, edits.count)
        value = (
            edit.value
            if isinstance(edit.value, Tensor)
            else output.new_full((1, 1, 1, 1), edit.value, dtype=torch.float32)
        )
        shape = [output.shape[0], len(chosen), output.shape[2], output.shape[3]]
        if any(size != 1 and size != wanted for size, wanted in zip(value.shape, shape, strict=True)):
            raise ValueError(
                f"the value of Output must broadcast to [B, heads, T, Dv] = {shape}, not be {list(value.shape)}"
            )
        mine = [place for place, head in enumerate(chosen) if head in edits.heads]
        if not mine:
            continue
        heads, value = (
            [chosen[place] - edits.heads.start for place in mine],
            value if value.shape[1] == 1 else pick(value, mine),
        )
        before = pick(output, heads)
        value = value * 0 if linear_part and edit.op != "multiply" else value
        after = (
            value.expand_as(before) if edit.op == "replace" else before + value if edit.op == "add" else before * value
        )
        output = put(output, heads, 0, after, named)
    return output


def _keep_diagonal(options: dict[str, Any], first_keys: Any, rows: range, query: Tensor, key: Tensor) -> Any:
    """Some rows leave their diagonal. Restate in `options` what it forbade, and return their new `first_keys`."""
    first_keys = None if first_keys is None else first_keys[:, rows.start : rows.stop]
    left, right = options.get("window") or (None, None)
    right = 0 if options.get("is_causal") else right
    shift = key.shape[2] - query.shape[2] if options.get("causal_align") == "bottom_right" else 0
    if left is None and right is None:
        return first_keys
    if rows.stop + shift == key.shape[2]:
        options["causal_align"] = "bottom_right"
        return first_keys
    shift += rows.start
    options.update(is_causal=False, causal_align="top_left", window=(None, None if right is None else right + shift))
    if left is None:
        return first_keys
    earliest = (torch.arange(len(rows), device=query.device)[None] + (shift - left)).clamp(min=0)
    return earliest if first_keys is None else earliest.maximum(first_keys)
