"""The CUDA sources, built for the host against the shim and put behind the real `cuda` backend."""

import functools
import hashlib
import importlib.util
import os
import runpy
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pybind11
from filelock import FileLock

from attnkern import backends
from attnkern.backends import plan, select

ROOT = Path(__file__).resolve().parents[3]
SOURCES = ROOT / "csrc" / "cuda"
SHIM = Path(__file__).parent / "shim"
EXTENSION = "attnkern.backends._cuda_kernels"


def compile_for_host(*arguments):
    flags = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", "-Wall", "-Wextra", "-Wno-unknown-pragmas", f"-I{SHIM}"]
    command = [os.environ.get("CXX", "c++"), *flags, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        kinds = runpy.run_path(str(ROOT / "csrc" / "kinds_header.py"))["write"](folder)
        done = subprocess.run([*command, kinds], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def built_once(name, build):
    """`build(path)`'s file, kept under build/ for as long as the sources stay the same. Workers of one run share it."""
    inputs = [
        ROOT / "attnkern/_core/kinds.py",
        *ROOT.glob("csrc/*.*"),
        *SOURCES.glob("*.*"),
        *SHIM.iterdir(),
        Path(__file__),
    ]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(inputs))).hexdigest()[:16]
    target = ROOT / "build" / "cuda-tests" / digest / name
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                build(Path(folder) / name)
                (Path(folder) / name).replace(target)
    return target


def import_file(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _build_module(target):
    includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_paths()['include']}"]
    binding = target.with_name("module.o")
    compile_for_host("-O0", "-fvisibility=hidden", *includes, "-c", SOURCES / "module.cpp", "-o", binding)
    sources = [SHIM / "lanes.cpp", "-x", "c++", SOURCES / "launch.cu"]
    compile_for_host("-O1", "-fvisibility=hidden", "-shared", binding, *sources, "-o", target)


@functools.cache
def kernels():
    name = "_cuda_kernels" + sysconfig.get_config_var("EXT_SUFFIX")
    return import_file("on_host._cuda_kernels", built_once(name, _build_module))


def serve_cuda_backend(patch):
    """Until `patch`, a `pytest.MonkeyPatch`, is undone, `backend="cuda"` takes CPU tensors and runs on the shim."""
    patch.setitem(sys.modules, EXTENSION, kernels())
    patch.setattr(backends, "_cuda_kernels", kernels(), raising=False)
    backend = import_file("on_host._cuda", ROOT / "attnkern" / "backends" / "_cuda.py")
    backend.refusal = lambda device, dtype: None
    backend._on_stream = lambda launch, index, *args: launch(*args, 0)
    # `load` and `refusal` remember their answers, and other modules have imported them by name.
    patch.setitem(sys.modules, "attnkern.backends._cuda", backend)
    forget_backends()
    return backend


def forget_backends():
    plan.forget()
    select.load.cache_clear()
    select.refusal.cache_clear()
