"""Digests that tell one run from another, and checksums that show damage to a stored file."""

import hashlib
import json
import zlib
from pathlib import Path

_BLOCK = 2**20


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_checksum(path: Path, size: int | None = None) -> int:
    """The CRC-32 of the file, or of its first `size` bytes."""
    checksum, size = 0, path.stat().st_size if size is None else size
    with path.open("rb") as file:
        for start in range(0, size, _BLOCK):
            checksum = zlib.crc32(file.read(min(_BLOCK, size - start)), checksum)
    return checksum
