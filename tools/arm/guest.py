"""Runs the extension's passes for host.py, in an emulated Python that has only the standard library.

The extension reads a tensor through DLPack's table of C functions, which `Tensor` here offers in torch's place.
"""

import ctypes
import importlib.util
import mmap
import pickle
import platform
import sys
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any, BinaryIO


class Info(ctypes.Structure):
    """`TensorInfo` in csrc/tensor_from_python.h."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_index", c_int32),
        ("rank", c_int32),
        ("type_code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


Reader = ctypes.PYFUNCTYPE(c_int, ctypes.py_object, POINTER(Info))


class Table(ctypes.Structure):
    _fields_ = (("major", c_uint32), ("minor", c_uint32), ("unused", c_void_p * 4), ("read", Reader))


@Reader
def read(tensor: "Tensor", into: Any) -> int:
    into[0] = tensor.info
    return 0


TABLE, CAPSULE_NAME, CPU = Table(major=1, read=read), b"dlpack_exchange_api", 1
capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))


class Tensor:
    __dlpack_c_exchange_api__ = capsule(ctypes.addressof(TABLE), CAPSULE_NAME, None)

    def __init__(self, address: int, offset: int, code: int, bits: int, shape: list[int], strides: list[int]) -> None:
        axes = c_int64 * len(shape)
        self.info = Info(address, CPU, 0, len(shape), code, bits, 1, axes(*shape), axes(*strides), offset)


class Request(pickle.Unpickler):
    """Reads a pass's arguments. Each storage is copied to pages of its own, which are aligned as torch's memory is."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.storages: dict[int, tuple[bytes, mmap.mmap]] = {}

    def persistent_load(self, described: Any) -> Tensor:
        original, content, *layout = described
        if not content:
            return Tensor(0, *layout)
        if original not in self.storages:
            self.storages[original] = content, mmap.mmap(-1, len(content))
            self.storages[original][1].write(content)
        return Tensor(ctypes.addressof(ctypes.c_char.from_buffer(self.storages[original][1])), *layout)

    def written(self) -> dict[int, bytes]:
        """The storages that have changed, by their address on the host."""
        return {original: now for original, (before, pages) in self.storages.items() if (now := pages[:]) != before}


def answer(value: object) -> None:
    pickle.dump(value, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def main() -> None:
    sys.modules["torch"] = SimpleNamespace(Tensor=Tensor)
    kernels = importlib.util.module_from_spec(importlib.util.spec_from_file_location("_cpu_kernels", sys.argv[1]))
    kernels.__spec__.loader.exec_module(kernels)
    answer((platform.machine(), kernels.instruction_sets()))
    while sys.stdin.buffer.peek(1):
        request = Request(sys.stdin.buffer)
        settings, threads, name, arguments = request.load()
        try:
            getattr(kernels.Passes(*settings, lambda count=threads: count), name)(*arguments)
        except Exception as error:
            answer(error)
        else:
            answer(request.written())


if __name__ == "__main__":
    main()
