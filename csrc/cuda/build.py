"""Build the `cuda` backend's extension module with nvcc. setup.py calls this, so it uses the standard library alone."""

import os
import runpy
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path

_HERE = Path(__file__).resolve().parent
# Machine code for sm_80 also runs on sm_86 and sm_89. The driver compiles the PTX for anything after sm_90.
_TARGETS = ("arch=compute_80,code=sm_80", "arch=compute_90,code=[sm_90,compute_90]")


def find_nvcc() -> str | None:
    """The nvcc under `CUDA_HOME` or `CUDA_PATH`, else the one on `PATH`, else the one in the usual place."""
    named = [f"{home}/bin/nvcc" for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    return next(filter(None, map(shutil.which, [*named, "nvcc", "/usr/local/cuda/bin/nvcc"])), None)


def build(nvcc: str, target_so_path: str | Path, include_dirs: Iterable[str | Path]) -> str:
    """Write the module and return ptxas's report. `include_dirs` must hold pybind11's headers. Raises on failure."""
    target = Path(target_so_path)
    target.parent.mkdir(parents=True, exist_ok=True)
    # A running process may have the old file mapped, and a failed build must not leave half of a new one.
    partial = target.with_name(f"partial-{os.getpid()}-{target.name}")
    command = [
        nvcc,
        *("-std=c++17", "-O2", "--shared", "--threads=0", "--resource-usage"),
        "--generate-line-info",  # so that compute-sanitizer names source lines
        "--compiler-options=-fPIC,-fvisibility=hidden",
        # A private copy of the runtime: the module then imports with no driver, and never binds to torch's copy.
        *("--cudart=static", "--linker-options=--exclude-libs=ALL"),
        *(f"--generate-code={code}" for code in _TARGETS),
        *(f"-I{folder}" for folder in (*include_dirs, sysconfig.get_paths()["include"])),
        *(str(_HERE / source) for source in ("launch.cu", "module.cpp")),
        *("-o", str(partial)),
    ]
    try:
        with tempfile.TemporaryDirectory() as folder:
            command.append(runpy.run_path(str(_HERE.parent / "kinds_header.py"))["write"](folder))
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
        if done.returncode != 0:
            raise RuntimeError(f"nvcc failed with status {done.returncode}:\n{' '.join(command)}\n{done.stdout}")
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    return done.stdout
