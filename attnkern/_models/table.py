"""A log as a tidy table."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern._core import labels
from attnkern._core.imports import require
from attnkern._core.interventions import Positions
from attnkern._models.positions import for_rows, take
from attnkern._models.sequences import LayerRecord

_UNFIT = ("weights", "pooled", "output", "value", "contribution")


def counted(found: LayerRecord, by_key: bool, where: Positions, repeats: int) -> tuple[Tensor, Tensor]:
    """The position of each query, or of each key, and bool `[B, that many]`: whether it is a token within `where`."""
    mask = (found.key_mask if by_key else found.query_mask).cpu()
    columns = torch.arange(mask.shape[1]) if by_key else found.positions
    if where is not None and len(columns):
        labels.check_flags("where", where, "T")
        flags = labels.as_tensor(where, int(columns.max()) + 1, mask.device).cpu()
        mask = mask & take(for_rows("where", flags, len(mask), repeats), 1, columns[None], len(columns))
    return columns, mask


def build(
    sequences: Sequence[dict[int, LayerRecord]],
    repeats: Sequence[int],
    stats: Sequence[str],
    needs_all: bool,
    tokens: Sequence[Any] | None,
    where: Positions,
) -> Any:
    pa = require("pyarrow", "A table")
    stats = _fitting(stats, needs_all, all(x.is_self_attention for found in sequences for x in found.values()))
    batches = [tokens] * len(sequences) if tokens is None or len(sequences) == 1 else tokens
    if len(batches) != len(sequences):
        raise ValueError(f"the log has {len(sequences)} sequences, so tokens must hold one batch of tokens for each")
    parts = []
    for number, (sequence, batch) in enumerate(zip(sequences, batches, strict=True)):
        for layer, found in sequence.items():
            positions, mask = counted(found, stats == ["received"], where, repeats[number])
            rows, heads, indices = mask[:, None].expand(-1, len(found.heads), -1).nonzero(as_tuple=True)
            columns: dict[str, Any] = {
                "sequence": torch.full_like(rows, number),
                "sentence": rows,
                "layer": torch.full_like(rows, layer),
                "head": torch.tensor(found.heads, dtype=torch.int64)[heads],
                "position": positions[indices],
            }
            if batch is not None:
                columns["token"] = pa.array(_tokens_at(batch, len(mask), rows, positions[indices]), pa.string())
            for name in stats:
                along = positions[indices] if name == "received" else indices
                values = getattr(found, name).detach().cpu()[rows, heads, along]
                columns |= {f"{name}_{n}": x for n, x in enumerate(values.T)} if values.dim() == 2 else {name: values}
            parts.append(pa.table({name: x.numpy() if isinstance(x, Tensor) else x for name, x in columns.items()}))
    return pa.concat_tables(parts)


def _fitting(stats: Sequence[str], needs_all: bool, is_self_attention: bool) -> list[str]:
    fitting = [name for name in stats if name not in _UNFIT]
    if (unfit := [name for name in stats if name in _UNFIT]) and (needs_all or not fitting):
        raise ValueError(
            f"{unfit[0]!r} has too many entries for each position, and fits no row; read log[layer].{unfit[0]}"
        )
    if "received" in fitting and len(fitting) > 1 and not is_self_attention:
        if needs_all:
            raise ValueError("these keys are not the queries' own tokens, so ask for table(['received']) by itself")
        fitting.remove("received")
    return fitting


def _tokens_at(batch: Sequence[Any], size: int, rows: Tensor, positions: Tensor) -> list[str]:
    if len(batch) != size or any(isinstance(x, str) or not all(isinstance(token, str) for token in x) for x in batch):
        raise ValueError(f"tokens must hold a list of strings for each of the batch's {size} sentences")
    if (positions >= torch.tensor([len(x) for x in batch])[rows]).any():
        raise ValueError(f"tokens does not reach position {int(positions.max())}; include padding and generated tokens")
    return [batch[row][position] for row, position in zip(rows.tolist(), positions.tolist(), strict=True)]


def write_csv(table: Any, path: str | os.PathLike[str]) -> None:
    compute, csv = require("pyarrow.compute", "A table"), require("pyarrow.csv", "A table")
    if "token" in table.column_names:
        as_text = compute.replace_substring_regex(table["token"], r"^([\s\p{Z}]*[=+\-@])", r"'\1")
        table = table.set_column(table.column_names.index("token"), "token", as_text)
    csv.write_csv(table, os.fspath(path))
