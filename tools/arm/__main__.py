"""Cross-compile the CPU extension for 64-bit Arm, and run the kernel's tests on it under qemu-user.

Only the extension is emulated: pytest, torch and the reference run natively, and host.py sends each pass to guest.py.
It needs Debian, with the packages g++-aarch64-linux-gnu and qemu-user. Other arguments go to pytest.
"""

import argparse
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pybind11
import pytest

from tools.arm import host

ROOT = Path(__file__).resolve().parents[2]
COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
PACKAGES = ("python3", "libpython3-dev", "libstdc++6", "libgomp1")
TESTS = [f"tests/backends/test_{name}.py" for name in ("cpu", "cpu_edits", "cpu_decoding", "same_bits")]
NOT_EMULATED = (
    "test_offsets_beyond_32_bits",  # its 4 GiB would go through a pipe
    "test_the_reference",
    # These are about the process that runs the kernel, so they would try the native extension.
    "test_python_runs_while_a_kernel_does",
    "test_training_at_length_8192_stores_no_scores",
    "test_an_unknown_instruction_set_is_refused",
    "test_without_the_extension",
)


def unpack_python(system: Path) -> None:
    """Unpack Debian's Python for Arm and its libraries in a folder. Nothing is installed, so this needs no root."""
    with tempfile.TemporaryDirectory(dir=system.parent) as name:
        folder = Path(name)
        for part in ("lists/partial", "archives/partial", "system"):
            (folder / part).mkdir(parents=True)
        settings = {
            "APT::Architecture": "arm64",
            "APT::Architectures": "arm64",
            "Dir::State": folder,
            "Dir::State::status": os.devnull,
            "Dir::Cache": folder,
            "Debug::NoLocking": "true",
        }
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *PACKAGES], check=True)
        for package in folder.glob("archives/*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, folder / "system"], check=True)
        (folder / "system").rename(system)


def cross_compile(library: Path, system: Path) -> None:
    sources = [ROOT / "attnkern/_core/kinds.py", *ROOT.glob("csrc/*.*"), *ROOT.glob("csrc/cpu/*.*")]
    if library.exists() and library.stat().st_mtime > max(path.stat().st_mtime for path in sources):
        return
    os.environ["CXX"] = COMPILER
    headers = system / "usr/include"
    [python] = headers.glob("python3.*")
    build = runpy.run_path(str(ROOT / "csrc/cpu/build.py"))["build"]
    build(library, [str(python), pybind11.get_include()], ["-Werror", f"-idirafter{headers}"])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.arm", description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=ROOT / "build/arm", help="keeps Arm's Python and the extension")
    options, for_pytest = parser.parse_known_args()
    if missing := [program for program in (COMPILER, QEMU, "apt-get") if shutil.which(program) is None]:
        parser.error(f"{', '.join(missing)} not found. On Debian: apt-get install g++-aarch64-linux-gnu qemu-user")

    folder = options.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    system, library = folder / "system", folder / "_cpu_kernels.so"
    if not system.exists():
        unpack_python(system)
    cross_compile(library, system)

    # The Cortex-A72 has only the first version of the architecture, so a later instruction would fail.
    python = [QEMU, "-cpu", "cortex-a72", "-L", system, system / "usr/bin/python3", "-I", "-S"]
    with host.emulated([*python, Path(__file__).with_name("guest.py"), library]) as guest:
        chosen = " and ".join(f"not {name}" for name in NOT_EMULATED)
        status = pytest.main([*(str(ROOT / path) for path in TESTS), "-k", chosen, *for_pytest])
    print(f"{guest.passes:,} passes ran on {guest.machine}, with the {', '.join(guest.instruction_sets())} kernel")
    return int(status or not guest.passes)


if __name__ == "__main__":
    sys.exit(main())
