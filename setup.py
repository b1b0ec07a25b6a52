"""Builds the native kernels. Neither extension uses torch's headers, so the build needs no torch.

ATTNKERN_CUDA=0 skips the CUDA extension. A failed build only warns, unless ATTNKERN_REQUIRE_KERNELS=1.
"""

import contextlib
import os
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CPU = "attnkern.backends._cpu_kernels"
CUDA = "attnkern.backends._cuda_kernels"
LOST = {
    CPU: "Calls on CPU tensors will use the reference backend: the same results, but slower and in more memory. For "
    "the fused kernels, install a C++ compiler (GCC or Clang), then reinstall attnkern with pip's --no-cache-dir.",
    CUDA: "The cuda backend will be missing. GPU calls still run fused, on the triton backend.",
}


def include_dirs() -> list[str]:
    """Python's headers and pybind11's. A machine that is offline and lacks pybind11 can use the copy in torch."""
    try:
        import pybind11

        bindings = pybind11.get_include()
    except ImportError:
        import torch

        bindings = str(Path(torch.__file__).parent / "include")
    return [sysconfig.get_path("include"), bindings]


def warn(message: str) -> None:
    """pip hides the output of a build that succeeds, so this also goes straight to the terminal, if there is one."""
    print(message, file=sys.stderr)
    if not sys.stderr.isatty():
        with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
            print(f"\n{message}", file=terminal)


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        newest = max(Path(source).stat().st_mtime for source in ext.depends)
        if target.exists() and target.stat().st_mtime > newest and not self.force:
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        try:
            if ext.name == CPU:
                runpy.run_path("csrc/cpu/build.py")["build"](target, include_dirs())
                return
            cuda = runpy.run_path("csrc/cuda/build.py")
            if nvcc := cuda["find_nvcc"]():
                cuda["build"](nvcc, target, include_dirs())
            else:
                print(f"attnkern: nvcc was not found. {LOST[CUDA]}", file=sys.stderr)
        except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
            if os.environ.get("ATTNKERN_REQUIRE_KERNELS") == "1":
                raise
            warn(f"attnkern: could not build {ext.name}: {error}\n{LOST[ext.name]}")


def extension(name: str, folder: str) -> Extension:
    files = [Path("attnkern/_core/kinds.py"), *Path("csrc").glob("*.*"), *Path("csrc", folder).glob("*.*")]
    return Extension(name, sources=[], depends=sorted(path.as_posix() for path in files), optional=True)


extensions = [extension(CPU, "cpu")]
if os.environ.get("ATTNKERN_CUDA") != "0":
    extensions.append(extension(CUDA, "cuda"))

setup(ext_modules=extensions, cmdclass={"build_ext": BuildKernels})
