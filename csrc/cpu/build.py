"""Compile the CPU extension with GCC or Clang. setup.py, the tests and the Arm check all call this."""

import os
import runpy
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent

# No -ffast-math: the kernels rely on infinities, on NaN and on the order of sums.
_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-Wall", "-Wextra", "-Wno-psabi"]


def find_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++")


def _instruction_sets(compiler: list[str]) -> dict[str, tuple[int, list[str]]]:
    """The number of floats in a vector, and the flags. The module picks among these when it is imported."""
    sets: dict[str, tuple[int, list[str]]] = {"portable": (4, [])}
    if subprocess.check_output([*compiler, "-dumpmachine"], text=True).startswith(("x86_64", "amd64")):
        sets |= {"avx2": (8, ["-mavx2", "-mfma"]), "avx512": (16, ["-mavx512f", "-mavx512dq", "-mfma"])}
    return sets


def _openmp(compiler: list[str], folder: Path) -> list[str]:
    """GCC's OpenMP runtime is the one that torch has loaded on Linux. Any other would fight torch's threads."""
    source = folder / "openmp.cpp"
    source.write_text("#include <omp.h>\n#ifdef __clang__\n#error\n#endif\nint main() { omp_get_max_threads(); }\n")
    trial = subprocess.run([*compiler, "-fopenmp", source, "-o", folder / "openmp"], capture_output=True)
    return ["-fopenmp"] if trial.returncode == 0 and sys.platform == "linux" else []


def build(target: Path, include_dirs: Sequence[str], flags: Sequence[str] = (), emulate_avx512: bool = False) -> None:
    """Raises `OSError` without a compiler, and `CalledProcessError` if it fails.

    `emulate_avx512` compiles the 16-lane kernels to baseline instructions, so that any x86 CPU can test their logic.
    """
    compiler = find_compiler()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        openmp = _openmp(compiler, folder)
        kinds = runpy.run_path(str(SOURCES.parent / "kinds_header.py"))["write"](folder)
        # Without NDEBUG, pybind11 checks for the GIL whenever it counts a reference.
        module = ["-DNDEBUG", *openmp, *(f"-isystem{path}" for path in include_dirs), SOURCES / "module.cpp"]
        units = {"module": ["-DATTNKERN_EMULATE_AVX512", *module] if emulate_avx512 else module}
        for isa, (lanes, machine) in _instruction_sets(compiler).items():
            machine = [] if emulate_avx512 and isa == "avx512" else machine
            units[isa] = [f"-DATTNKERN_ISA={isa}", f"-DATTNKERN_LANES={lanes}", *machine, SOURCES / "kernels.cpp"]

        def compile_unit(unit: str) -> Path:
            result = folder / f"{unit}.o"
            subprocess.run([*compiler, *_FLAGS, kinds, *flags, *units[unit], "-c", "-o", result], check=True)
            return result

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_unit, units))
        link = ["-shared", "-pthread", *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]
        subprocess.run([*compiler, *link, *openmp, *flags, *objects, "-o", target], check=True)
