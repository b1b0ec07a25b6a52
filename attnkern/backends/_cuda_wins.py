"""The calls on which a real card has shown the `cuda` backend to be right, and faster than `triton`.

`make gpu-check` measures them and writes a table in the form of _cuda_wins.json. docs/gpu.md describes it.
"""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnkern.backends._call import KINDS, Call

FORMAT = 1
PATH = Path(__file__).with_suffix(".json")

# (card, dtype, width, mode) -> the largest (batch * heads, rows, keys) of each box of sizes that won.
Table = dict[tuple[str, torch.dtype, int, str], list[tuple[int, int, int]]]


def parse(stored: dict[str, Any]) -> Table:
    if stored.get("format") != FORMAT:
        raise ValueError(f"the table of the cuda backend's wins has format {stored.get('format')}, not {FORMAT}")
    table: Table = {}
    for win in stored["wins"]:
        for mode in win["modes"]:
            boxes = table.setdefault((win["card"], getattr(torch, win["dtype"]), win["width"], mode), [])
            boxes.append((win["batch_heads"], win["rows"], win["keys"]))
    return table


@functools.cache
def table() -> Table:
    return parse(json.loads(PATH.read_text()))


@functools.cache
def card(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def covers(call: Call) -> bool:
    """Whether `call` is of a sort that was measured, and within a size that won."""
    query, key, value = call.query, call.key, call.value
    # Only eager calls were measured. Comparing sizes would also make torch.compile recompile as lengths change.
    if torch.compiler.is_compiling() or not table() or type(query) is not Tensor:
        return False
    if value is None or len(call.kinds) > 1 or call.dropout_p > 0 or (call.map is not None and call.kinds[0] != 0):
        return False
    batch, heads, rows, width = query.shape
    mode = KINDS[call.kinds[0]] if call.map is None else "compose"
    boxes = table().get((card(query.device), query.dtype, width, mode), ())
    if not any(batch * heads <= box[0] and rows <= box[1] and key.shape[2] <= box[2] for box in boxes):
        return False
    if value.shape[3] != width or key.stride(3) != 1 or value.stride(3) != 1:
        return False
    differentiated = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in call[:6])
    return not differentiated and not torch._C._are_functorch_transforms_active()
