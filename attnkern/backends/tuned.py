"""What `attnkern tune` has found on this card: tile sizes, and the calls on which `cuda` beats `triton`.

It is kept in the user's cache, in one file for each card and set of versions. docs/formats.md describes the file.
"""

import functools
import hashlib
import json
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern._core.call import KINDS, Call
from attnkern._core.version import VERSION

FORMAT = 1
_SIDES, _WARPS, _STAGES = (16, 32, 64, 128, 256), (1, 2, 4, 8, 16), range(1, 9)
_TILE_CHOICES = (_SIDES, _SIDES, _SIDES, _WARPS, _STAGES, (False, True), (1, 2))  # for each field of `Tiles`


class Size(NamedTuple):
    batch_heads: int
    rows: int
    keys: int

    def fits(self, box: "Size") -> bool:
        return all(own <= most for own, most in zip(self, box, strict=True))


class Tuned(NamedTuple):
    tiles: dict[str, tuple[Any, ...]]  # by `tiles_key`
    cuda: dict[str, list[Size]]  # by `cuda_key`: `cuda` won at every size that was measured within one of these


def tiles_key(kernel: str, work: object) -> str:
    return f"{kernel}: {work!r}"


def cuda_key(dtype: torch.dtype, width: int, group: int, mode: str) -> str:
    return f"{str(dtype).removeprefix('torch.')}, width {width}, group {group}, {mode}"


def machine(device: torch.device) -> dict[str, str] | None:
    """All that the results depend on, or `None` if that is no card."""
    if device.type != "cuda":
        return None
    import triton

    versions = {"attnkern": VERSION, "torch": str(torch.__version__), "triton": triton.__version__}
    return {"card": torch.cuda.get_device_name(device), **versions}


def path(about: dict[str, str]) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "attnkern")
    digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode()).hexdigest()[:16]
    return Path(os.environ.get("ATTNKERN_CACHE") or default).expanduser() / f"tuned-{digest}.json"


@functools.cache
def load(device: torch.device) -> Tuned:
    """Empty without a usable file. `attnkern tune` changes the result in place."""
    about = machine(device)
    try:
        if about is not None:
            return _parse(json.loads(path(about).read_bytes()), about)
    except (FileNotFoundError, NotADirectoryError, RuntimeError):  # the last: a user with no home
        pass
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        reason = f"{type(error).__name__}: {error}"
        warnings.warn(f"attnkern ignores {about and path(about)} ({reason}); run `attnkern tune` again", stacklevel=2)
    return Tuned({}, {})


def _parse(stored: Any, about: dict[str, str]) -> Tuned:
    if stored["format"] != FORMAT:
        raise ValueError(f"it has format {stored['format']}, not {FORMAT}")
    if stored["machine"] != about:
        raise ValueError("it was made for another card or other versions")
    for sizes in stored["tiles"].values():
        if not all(isinstance(x, int) and x in known for x, known in zip(sizes, _TILE_CHOICES, strict=True)):
            raise ValueError(f"{sizes} are no tile sizes")
    return Tuned(
        {key: tuple(sizes) for key, sizes in stored["tiles"].items()},
        {key: [Size(*map(int, box)) for box in boxes] for key, boxes in stored["cuda"].items()},
    )


def dumps(tuned: Tuned, about: dict[str, str]) -> str:
    return json.dumps({"format": FORMAT, "machine": about, **tuned._asdict()}, indent=1) + "\n"


def tiles(device: torch.device, kernel: str, work: object) -> tuple[Any, ...] | None:
    return load(device).tiles.get(tiles_key(kernel, work))


def prefers_cuda(call: Call) -> bool:
    """Whether `call` is of a class that was measured, and within a size that won."""
    query, key, value = call.query, call.key, call.value
    # Only eager calls were measured. Comparing sizes would also make torch.compile recompile as lengths change.
    if torch.compiler.is_compiling() or type(query) is not Tensor or not load(query.device).cuda or call.is_empty:
        return False
    if value is None or len(call.kinds) > 1 or call.dropout_p > 0 or (call.map is not None and call.kinds[0] != 0):
        return False
    batch, heads, rows, width = query.shape
    mode = KINDS[call.kinds[0]] if call.map is None else "compose"
    boxes = load(query.device).cuda.get(cuda_key(query.dtype, width, heads // key.shape[1], mode), ())
    if not any(Size(batch * heads, rows, key.shape[2]).fits(box) for box in boxes):
        return False
    if value.shape[3] != width or key.stride(3) != 1 or value.stride(3) != 1:
        return False
    differentiated = torch.is_grad_enabled() and torch._C._any_requires_grad(*call.differentiable)
    return not differentiated and not torch._C._are_functorch_transforms_active()
