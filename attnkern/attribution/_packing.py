"""Packing the maps of consecutive input lines into one shard of the store (see docs/formats.md)."""

import json
from collections.abc import Mapping, Sequence

import safetensors.torch
import torch

from attnkern._decoding.tokens import Pair
from attnkern._runs.runs import Json
from attnkern._runs.shards import FLAGS, identity
from attnkern._runs.tensor_files import with_checksum
from attnkern.attribution._guards import Reduced


def pack(
    settings: Json, index: int, pairs: Sequence[Pair], maps: Mapping[tuple[int, str], Reduced], notes: Json
) -> bytes:
    """The file's bytes. `maps` is keyed by line and method."""
    sources = [[pair.source[column] for column in pair.columns] for pair in pairs]
    entries = [(pair.line, len(source), len(pair.target)) for pair, source in zip(pairs, sources, strict=True)]
    tensors = {
        "index": torch.tensor(entries, dtype=torch.int32).reshape(-1, 3),
        "source_ids": torch.tensor([token for source in sources for token in source], dtype=torch.int32),
        "target_ids": torch.tensor([token for pair in pairs for token in pair.target], dtype=torch.int32),
    }
    flagged = {}
    for method in settings["methods"]:
        found = [maps[pair.line, method] for pair in pairs]
        bits = [sum(1 << FLAGS.index(name) for name in one.flagged) for one in found]
        tensors[f"maps.{method}"] = torch.cat([torch.empty(0, dtype=torch.float32), *(x.map.flatten() for x in found)])
        tensors[f"flags.{method}"] = torch.tensor(bits, dtype=torch.uint8)
        counts = {name: [one.flagged[name] for one in found if name in one.flagged] for name in FLAGS}
        flagged[method] = {name: {"maps": len(rows), "rows": sum(rows)} for name, rows in counts.items() if rows}
    notes = {"pairs": len(pairs), "rows": len(tensors["target_ids"]), "flagged": flagged, **notes}
    metadata = {**identity(settings, index), "notes": json.dumps(notes, sort_keys=True)}
    return safetensors.torch.save(tensors, with_checksum(tensors, metadata))
