"""The kernel on the host under the sanitizers. ThreadSanitizer sees only the ordering that CUDA's barriers give."""

import platform
import shutil
import subprocess

import pytest

from tests.backends.cuda_kernel import host

ROUNDS = 24  # every kind in every dtype


def build_stress(target, sanitizers, macro, sources=host.SOURCES):
    lanes = target.with_name("lanes.o")
    host.compile_for_host("-O1", f"-D{macro}", "-c", host.SHIM / "lanes.cpp", "-o", lanes)
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-O0", "-g1", f"-I{sources}"]
    host.compile_for_host(*flags, lanes, host.SHIM / "stress.cpp", "-x", "c++", sources / "launch.cu", "-o", target)


def run_stress(program, rounds):
    # Older sanitizer runtimes crash at random under the address randomisation of newer Linux kernels.
    fixed = ["setarch", platform.machine(), "--addr-no-randomize"]
    if shutil.which("setarch") is None or subprocess.run([*fixed, "true"], capture_output=True).returncode != 0:
        fixed = []
    options = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0", "PATH": "/usr/bin:/bin"}
    return subprocess.run([*fixed, program, str(rounds)], capture_output=True, text=True, env=options)


@pytest.mark.parametrize(("sanitizers", "macro"), [("thread", "LANES_TSAN"), ("address,undefined", "LANES_ASAN")])
def test_the_kernel_is_clean(sanitizers, macro):
    done = run_stress(host.built_once(macro.lower(), lambda path: build_stress(path, sanitizers, macro)), ROUNDS)
    assert (done.returncode, done.stdout) == (0, f"ran {ROUNDS} rounds\n"), done.stderr


def test_a_missing_barrier_is_found(tmp_path):
    shutil.copytree(host.SOURCES.parent, tmp_path / "csrc")
    header = tmp_path / "csrc" / "cuda" / "products.cuh"
    header.write_text(header.read_text().replace("__syncthreads();", "", 1))
    build_stress(tmp_path / "stress", "thread", "LANES_TSAN", header.parent)
    assert "data race" in run_stress(tmp_path / "stress", ROUNDS).stderr
