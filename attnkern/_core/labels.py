"""Tensors with an entry for each position: labels, flags and key indices. A slice of positions stands for its flags.

They may be on any device. A kernel clamps what it reads, but a value out of range is the caller's mistake, so it is
refused here. That takes a look at the values, which on a card is a wait: once for each tensor, until it is changed.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

OPEN_END = 2**31 - 1  # beyond every position
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_known = WeakIdKeyDictionary()  # for a tensor on a card: its version, its smallest and its largest value


def check_labels(name: str, x: object, axis: str, or_bool: bool = True) -> None:
    if or_bool and isinstance(x, slice):
        return _check_slice(name, x)
    _check(name, x, axis, (*_INTEGERS, torch.bool) if or_bool else _INTEGERS, "an integer" + " or bool" * or_bool)


def check_flags(name: str, x: object, axis: str) -> None:
    """Integers are refused, since they could be meant as positions."""
    return _check_slice(name, x) if isinstance(x, slice) else _check(name, x, axis, (torch.bool,), "a bool")


def _check_slice(name: str, x: slice) -> None:
    if not all(end is None or (hasattr(end, "__index__") and not isinstance(end, bool)) for end in _ends(x)):
        raise TypeError(f"{name} must be a slice of integer positions, not {x}")
    if x.step is not None and x.step < 1:
        raise ValueError(f"{name} must run forwards, not {x}")


def _ends(x: slice) -> tuple[Any, Any, Any]:
    return x.start, x.stop, x.step


def bounds(x: slice, length: int) -> tuple[int, int, int]:
    """Its start, stop and step. A negative end counts back from `length`, and an open one stays open."""
    start, stop = (int(x.start or 0), OPEN_END if x.stop is None else int(x.stop))
    return max(start + length, 0) if start < 0 else start, stop + length if stop < 0 else stop, int(x.step or 1)


def in_slice(x: slice, positions: Tensor, length: int) -> Tensor:
    start, stop, step = bounds(x, length)
    return (positions >= start) & (positions < stop) & ((positions - start) % step == 0)


def as_tensor(x: Tensor | slice, length: int, device: torch.device) -> Tensor:
    """A slice becomes its flags, `[1, length]`."""
    return in_slice(x, torch.arange(length, device=device)[None], length) if isinstance(x, slice) else x


def _check(name: str, x: object, axis: str, dtypes: tuple[torch.dtype, ...], words: str) -> None:
    if not isinstance(x, Tensor) or x.dtype not in dtypes or x.layout != torch.strided:
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be {words} tensor [B or 1, {axis}], not {found}")
    if x.dim() != 2:
        raise ValueError(f"{name} must be [B or 1, {axis}], not {list(x.shape)}")


def along(name: str, x: Tensor | slice, batch: int, length: int, device: torch.device) -> Tensor:
    """`x` on `device`, if it has an entry for each position."""
    x = as_tensor(x, length, device)
    if (x.shape[0] != 1 and x.shape[0] != batch) or x.shape[1] != length:
        raise ValueError(f"{name} must be [{batch}{' or 1' * (batch != 1)}, {length}], not {list(x.shape)}")
    return x.to(device, non_blocking=x.is_cpu and not torch.compiler.is_compiling())


def within(name: str, x: Tensor, first: int, end: int) -> Tensor:
    """A contiguous int32 copy of `x`, if `first <= x < end`. An operator, so that compiled code checks too."""
    return _within(x, name, first, end)


def extremes(x: Tensor) -> tuple[int, int]:
    """The smallest and the largest value."""
    keeps = not x.is_cpu and not x.is_inference()  # an inference tensor does not count its changes
    if not x.is_cpu and (known := _known.get(x)) is not None and (known[0] is None or known[0] == x._version):
        return known[1:]
    smallest, largest = torch.stack(x.long().aminmax()).tolist()
    if keeps:
        _known[x] = x._version, smallest, largest
    return smallest, largest


def vouch(x: Tensor, first: int, end: int) -> Tensor:
    """Spare a card the look at `x`, which was cut from checked labels and will not be changed."""
    if not x.is_cpu and not torch.compiler.is_compiling():
        _known[x] = None, first, end - 1
    return x


def _checked_copy(x: Tensor, name: str, first: int, end: int) -> Tensor:
    if x.numel() > 0 and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        smallest, largest = extremes(x)
        if smallest < first or largest >= end:
            found = smallest if smallest < first else largest
            raise ValueError(f"{name} holds {found}, which is outside the range from {first} to {end - 1}")
    return _copy(x)


def _copy(x: Tensor, *_: object) -> Tensor:
    return x.to(torch.int32, memory_format=torch.contiguous_format, copy=True)


def _under_vmap(info: Any, in_dims: tuple[Any, ...], x: Tensor, *limits: Any) -> tuple[Tensor, int]:
    return _within(x.movedim(in_dims[0], 0), *limits), 0


_library = torch.library.Library("attnkern", "FRAGMENT")
_library.define("labels_within(Tensor x, str name, SymInt first, SymInt end) -> Tensor")
_within = torch.ops.attnkern.labels_within.default
_library.impl(_within, _checked_copy, "CompositeExplicitAutograd")
torch.library.register_fake(_within, _copy, lib=_library)
torch.library.register_vmap(_within, _under_vmap, lib=_library)
