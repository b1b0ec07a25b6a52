"""What has been found out on this card: the winners of `attnkern tune`, and which kernels match the reference.

Both are kept in the user's cache, for each card and set of versions. docs/formats.md describes the files.
"""

import contextlib
import functools
import hashlib
import json
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern._core.call import Call
from attnkern._core.version import VERSION

FORMAT = 1
_SAME_CLASSES = ("0.1.0",)  # earlier versions of attnkern, whose files serve until this one has its own
_SIDES, _WARPS, _STAGES = (16, 32, 64, 128, 256), (1, 2, 4, 8, 16), range(1, 9)
_TILE_CHOICES = (_SIDES, _SIDES, _SIDES, _WARPS, _STAGES, (False, True), (1, 2))  # for each field of `Tiles`

_verdicts: dict[tuple[torch.device, str], bool] = {}  # this process's own, in case the cache cannot be written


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


def cuda_key(dtype: torch.dtype, width: int, group: int) -> str:
    return f"{str(dtype).removeprefix('torch.')}, width {width}, group {group}, plain"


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
    own = machine(device)
    for about in [] if own is None else [own, *(own | {"attnkern": version} for version in _SAME_CLASSES)]:
        try:
            return _parse(json.loads(path(about).read_bytes()), about)
        except (FileNotFoundError, NotADirectoryError, RuntimeError):  # the last: a user with no home
            pass
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            reason = f"{type(error).__name__}: {error}"
            warnings.warn(f"attnkern ignores {path(about)} ({reason}); run `attnkern tune` again", stacklevel=2)
            break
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


def verdict(device: torch.device, digest: str) -> bool | None:
    """Whether the compiled kernel with this digest matches the reference, or `None` if it has not been tried."""
    if (device, digest) not in _verdicts:
        with contextlib.suppress(OSError, RuntimeError):
            for is_right in (False, True):
                if _verdict_file(device, digest, is_right).exists():
                    return is_right
    return _verdicts.get((device, digest))


def record_verdict(device: torch.device, digest: str, is_right: bool) -> None:
    """As an empty file, so that processes need not take turns."""
    _verdicts[device, digest] = is_right
    with contextlib.suppress(OSError, RuntimeError):
        file = _verdict_file(device, digest, is_right)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()


def _verdict_file(device: torch.device, digest: str, is_right: bool) -> Path:
    tuning = path(machine(device) or {})
    return tuning.with_name(tuning.stem.replace("tuned", "checked")) / f"{digest}.{'right' if is_right else 'wrong'}"


def prefers_cuda(call: Call) -> bool:
    """Whether the plain form of `call` is of a class that was measured, and within a size that won.

    Edits and statistics have no say, since what they leave alone has to keep its bits.
    """
    query, key, value = call.query, call.key, call.value
    # Only eager calls were measured. Comparing sizes would also make torch.compile recompile as lengths change.
    if torch.compiler.is_compiling() or type(query) is not Tensor or not load(query.device).cuda or call.is_empty:
        return False
    if call.dropout_p > 0:
        return False
    batch, heads, rows, width = query.shape
    boxes = load(query.device).cuda.get(cuda_key(query.dtype, width, heads // key.shape[1]), ())
    if not any(Size(batch * heads, rows, key.shape[2]).fits(box) for box in boxes):
        return False
    if key.stride(3) != 1 or (value is not None and (value.shape[3] != width or value.stride(3) != 1)):
        return False
    differentiated = torch.is_grad_enabled() and torch._C._any_requires_grad(*call.differentiable)
    return not differentiated and not torch._C._are_functorch_transforms_active()
