"""A checksum inside a safetensors file. A file that another program saves again has none, and is taken as it is."""

import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from attnkern._core.errors import InputError

_KEY = "crc32"  # in the metadata


def with_checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> dict[str, str]:
    """The metadata for a safetensors file of these CPU tensors."""
    return {**metadata, _KEY: _tensors_checksum(tensors.__getitem__, list(tensors), metadata)}


def matches_checksum(file: Any) -> bool | None:
    """For an open safetensors file. None if it has no checksum, as in the first release."""
    metadata = dict(file.metadata() or {})
    stored = metadata.pop(_KEY, None)
    return None if stored is None else stored == _tensors_checksum(file.get_tensor, file.keys(), metadata)


def check_tensors(path: Path, remedy: str) -> None:
    """Refuse a file that cannot be read, or that differs from its checksum."""
    try:
        with safe_open(path, "pt") as file:
            intact = matches_checksum(file) is not False
    except SafetensorError:
        intact = False
    if not intact:
        raise InputError(f"{path} is damaged. {remedy}")


def as_bytes(x: Tensor) -> Tensor:
    # Not `flatten`, which lets a single element keep any stride.
    return x.detach().contiguous().as_strided([x.numel()], [1]).view(torch.uint8)


def _tensors_checksum(tensor: Callable[[str], Tensor], names: list[str], metadata: Mapping[str, str]) -> str:
    checksum = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for name in sorted(names):
        x = tensor(name)
        checksum = zlib.crc32(f"{name} {x.dtype} {list(x.shape)}".encode(), checksum)
        checksum = zlib.crc32(as_bytes(x).numpy().data, checksum)
    return str(checksum)
