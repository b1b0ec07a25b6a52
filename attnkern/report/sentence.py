"""One record of a probe's log, in the forms that an analysis needs: an array, the rows of a table, and a figure."""

import base64
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from attnkern._core.errors import InputError, check_choices
from attnkern._runs.runs import Json
from attnkern.report import heat_maps
from attnkern.report._figures import LITERAL, SMALL
from attnkern.report._kinds import UNIONS, preserved_by_row, row_names

# The columns of `rows`, with their types in pandas.
COLUMNS = {
    "line": "int64", "position": "int64", "token": "str", "word": "int64", "word_class": "str", "counted": "bool",
    "kind": "str", "preserved": "bool", "replaced_by": "object", "logprob": "float64", "logprob_change": "float64",
}  # fmt: skip


def attention(record: Json, kinds: Sequence[str], kind: str | None) -> np.ndarray:
    """float32 `[target, source]`: the original weights, or those of `kind`."""
    if kind is not None:
        check_choices(kind=(kind, tuple(kinds)))
    if "attention" not in record:
        raise InputError(f"no attention was stored with line {record['line']}. Probe again with `overwrite`.")
    stored = [record["attention"], *([record["search"]["attention"]] if "search" in record else [])]
    levels = np.frombuffer(b"".join(zlib.decompress(base64.b64decode(part)) for part in stored), np.uint8)
    planes = levels.reshape(1 + len(kinds), len(record["tokens"]), len(record["source_tokens"]))
    return (planes[0 if kind is None else 1 + kinds.index(kind)] / np.float32(255)) ** 2


def rows(record: Json, kinds: Sequence[str]) -> Iterator[tuple[object, ...]]:
    """One for each token and kind, the aggregate among them."""
    missing, names = [None] * len(record["tokens"]), row_names(kinds)
    flags = preserved_by_row(record, names).astype(bool)
    for step, token in enumerate(record["tokens"]):
        counted = not record["forced"][step] and record.get("predicted", missing)[step] is None
        start = record["line"], step, token, record["words"][step], record["classes"][step], counted
        for kind, preserved in zip(names, flags[:, step].tolist(), strict=True):
            winner, change = (record.get(x, {}).get(kind, missing)[step] for x in ("replaced_by", "logprob_change"))
            yield *start, kind, preserved, winner, record.get("logprob", missing)[step], change


def plot(record: Json, kinds: Sequence[str], step: int, kind: str | None) -> Any:
    """Each step is tested alone, so the two maps differ only in the row of `step`."""
    from matplotlib.patches import Rectangle

    count = len(record["tokens"])
    if not -count <= step < count:
        raise InputError(f"line {record['line']} has tokens 0 to {count - 1}, and no token {step}.")
    step %= count
    if record["forced"][step]:
        raise InputError(f"token {step} of line {record['line']} was forced, so it was not tested.")
    if kind is None or (kind in UNIONS and kind in row_names(kinds)):
        # A union has no weights of its own: show a part that preserved the token, if one did.
        parts = [one for one in UNIONS[kind or "aggregate_search"] if one in kinds] or kinds
        kind = next((one for one in parts if record["preserved"][one][step]), parts[0])
    original = attention(record, kinds, None)
    changed = original.copy()
    changed[step] = attention(record, kinds, kind)[step]

    source, tokens = record["source_tokens"], record["tokens"]
    chosen = ("predicted" in record and record["predicted"][step]) or tokens[step]
    winners = chosen, record["replaced_by"][kind][step] or chosen
    logprob, change = record["logprob"][step], record["logprob_change"][kind][step]
    logprobs = logprob, None if None in (logprob, change) else logprob + change
    panels = heat_maps.new_axes(source, [*tokens, *winners], 2)
    largest = max(original.max(), changed.max()) or 1
    sides = zip(panels, ("original", kind), (original, changed), winners, logprobs, strict=True)
    for axes, name, weights, winner, known in sides:
        mesh = heat_maps.draw(axes, weights, source, [*tokens[:step], winner, *tokens[step + 1 :]], largest)
        axes.add_patch(Rectangle((-0.5, step - 0.5), len(source), 1, fill=False, linewidth=0.9, clip_on=False))
        axes.get_yticklabels()[step].set_fontweight("bold")
        chance = "" if known is None else f"\np({heat_maps.label(tokens[step])}) = {math.exp(known):.2g}"
        axes.set_title(f"{name} gives “{heat_maps.label(winner)}”{chance}", fontsize=SMALL + 1, **LITERAL)
    heat_maps.add_scale(mesh, panels, "attention weight")
    return panels[0].figure
