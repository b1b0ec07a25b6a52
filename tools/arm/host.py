"""Stands in for the extension in the `cpu` backend, and has guest.py run each pass on copies of its tensors."""

import contextlib
import ctypes
import functools
import pickle
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO
from unittest import mock

import torch

from attnkern._core.call import Call
from attnkern.backends import _cpu

TYPE_CODES = {torch.int32: 0, torch.int64: 0, torch.bfloat16: 4, torch.bool: 6}  # DLPack's
FLOAT = 2


def portable(x: Any) -> Any:
    """`x` without attnkern's classes, which the guest lacks. The extension reads their fields by name."""
    if hasattr(x, "_asdict"):
        derived = ("dropout_threshold", "dropout_gain") if isinstance(x, Call) else ()
        return SimpleNamespace(**{name: portable(getattr(x, name)) for name in (*x._fields, *derived)})
    return tuple(map(portable, x)) if isinstance(x, list | tuple) else x


class Request(pickle.Pickler):
    """Writes a tensor with its whole storage, so that its strides, its alignment and any overlap are kept."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.storages: dict[int, bytes] = {}

    def persistent_id(self, x: Any) -> tuple[Any, ...] | None:
        if not isinstance(x, torch.Tensor):
            return None
        address, size = x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()
        if address not in self.storages:
            self.storages[address] = ctypes.string_at(address, size)
        code = FLOAT if x.is_floating_point() and x.dtype != torch.bfloat16 else TYPE_CODES[x.dtype]
        layout = x.storage_offset() * x.itemsize, code, 8 * x.itemsize, list(x.shape), list(x.stride())
        return address, self.storages[address], *layout


class Guest:
    """Has the names that `_cpu.py` uses of the extension."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process, self._lock = process, threading.Lock()
        self.machine, self._instruction_sets = pickle.load(process.stdout)
        self.passes = 0

    def instruction_sets(self) -> list[str]:
        return self._instruction_sets

    def Passes(self, call: Call, kinds: tuple[Any, ...], chosen: int, threads: Callable[[], int]) -> SimpleNamespace:
        without_tensors = Call(*[None] * len(call.tensors), *call.settings)
        run = functools.partial(self._run, portable((without_tensors, kinds, chosen)), threads)
        names = ("forward", "backward", "read", "read_backward")
        return SimpleNamespace(**{name: functools.partial(run, name) for name in names})

    def _run(self, settings: tuple[Any, ...], threads: Callable[[], int], name: str, *arguments: Any) -> None:
        with self._lock:
            Request(self._process.stdin).dump((settings, threads(), name, portable(arguments)))
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
            self.passes += 1
        if isinstance(answer, Exception):
            raise answer
        for address, content in answer.items():
            ctypes.memmove(address, content, len(content))


@contextlib.contextmanager
def emulated(command: Sequence[str | Path]) -> Iterator[Guest]:
    """Within this block, the `cpu` backend's passes run in the guest that `command` starts."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        guest = Guest(process)
        with mock.patch.multiple(_cpu, _kernels=guest, _chosen=0):
            yield guest
