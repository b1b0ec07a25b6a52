"""A CUDA driver that does nothing, so that Triton's real launcher runs without a card. It needs a C compiler."""

import ctypes
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import triton

from attnkern.backends import select

# What Triton needs an answer from. The card is an H100.
_ANSWERS = """
#include "cuda.h"
long launches;
void (*observer)(unsigned programs, void** parameters);

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void** parameters, void** extra) {
  ++launches;
  if (observer) observer(config->gridDimX, parameters);
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* answer, CUdevice_attribute question, CUdevice device) {
  *answer = question == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN      ? 227 * 1024
            : question == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR ? 228 * 1024
                                                                                   : 32;
  return CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int* answer, CUfunction_attribute question, CUfunction kernel) {
  *answer = question == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}
CUresult cuPointerGetAttribute(void* answer, CUpointer_attribute question, CUdeviceptr pointer) {
  *(CUdeviceptr*)answer = pointer;
  return CUDA_SUCCESS;
}
#define HAND_OUT(handle) { *handle = (void*)1; return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) HAND_OUT(context)
CUresult cuModuleLoadData(CUmodule* module, const void* image) HAND_OUT(module)
CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule module, const char* name) HAND_OUT(kernel)
"""
_OBSERVER = ctypes.CFUNCTYPE(None, ctypes.c_uint, ctypes.POINTER(ctypes.c_void_p))


class StubDriver:
    """Once it is made, `backend="triton"` takes CPU tensors and launches on it, for the rest of the process."""

    def __init__(self) -> None:
        from triton.backends.nvidia import driver as nvidia

        self._folder = tempfile.TemporaryDirectory()
        self._library = ctypes.CDLL(str(_build(Path(nvidia.__file__).parent, Path(self._folder.name))), os.RTLD_GLOBAL)
        os.environ["TRITON_LIBCUDA_PATH"] = self._folder.name
        driver = nvidia.CudaDriver.__new__(nvidia.CudaDriver)  # its constructor would ask torch for a card
        driver.utils, driver.launcher_cls = nvidia.CudaUtils(), nvidia.CudaLauncher
        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda device: 0
        driver.get_device_capability = lambda device: (9, 0)
        triton.runtime.driver.set_active(driver)
        select.refusal = lambda *args: None

    @property
    def launches(self) -> int:
        return ctypes.c_long.in_dll(self._library, "launches").value

    def observe(self, observer: Callable[[int, "ctypes._Pointer[ctypes.c_void_p]"], None]) -> None:
        """It is shown each launch's number of programs, and the addresses of its parameters."""
        self._observer = _OBSERVER(observer)
        ctypes.c_void_p.in_dll(self._library, "observer").value = ctypes.cast(self._observer, ctypes.c_void_p).value


def _build(backend: Path, folder: Path) -> Path:
    """Every other function of the driver that Triton names just reports success."""
    named = set(re.findall(r"\bcu[A-Z]\w+", (backend / "driver.c").read_text() + (backend / "driver.py").read_text()))
    others = [f"__attribute__((weak)) int {name}{end}() {{ return 0; }}" for name in named for end in ("", "_v2")]
    (folder / "answers.c").write_text(_ANSWERS)
    (folder / "others.c").write_text("\n".join(others))
    library = folder / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-O1", f"-I{backend / 'include'}", f"-Wl,-soname,{library.name}"]
    subprocess.run(["cc", *flags, folder / "answers.c", folder / "others.c", "-o", library], check=True)
    return library
