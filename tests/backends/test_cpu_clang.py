"""The CPU kernel as Clang builds it, held to the accuracy rule. ATTNKERN_REQUIRE_CLANG=1 makes a missing Clang fail."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import pytest

from tests.backends.test_cpu_sanitized import LOAD_KERNELS

ROOT = Path(__file__).parents[2]

SCRIPT = f"""{LOAD_KERNELS}
from attnkern.backends import _cpu, plan
from tests.cases import MODES, Case, check, decoding_case, random_case, random_ranking, random_reading
from tests.same_bits import check_same_bits, partial_edit
assert _cpu._kernels.__file__ == sys.argv[1]
torch.set_num_threads(2)  # a Clang build starts threads of its own, in place of OpenMP's
for _cpu._chosen, name in enumerate(_cpu.instruction_sets()):
    plan.forget()
    for mode in MODES:  # sliced rows start 4 bytes after a vector's boundary, or anywhere else
        for rows in (1, 19):
            check(Case(mode, rows=rows, keys=37, width=40, bias="TS", layout="sliced"), "cpu")
    for seed in range(48):
        check(random_case(seed + 48 * _cpu._chosen, dtypes=(torch.float32, torch.float32, torch.bfloat16)), "cpu")
        check(random_reading(seed + 48 * _cpu._chosen), "cpu")
    check(Case("multiply-scores", 1, 4, rows=140, keys=131, layout="sliced"), "cpu")
    for seed in range(8):
        check(decoding_case(seed + 8 * _cpu._chosen), "cpu")
        check(random_ranking(seed + 8 * _cpu._chosen), "cpu")
    for seed in range(20):  # Clang fuses other multiplications and additions than GCC does
        check_same_bits(partial_edit(seed + 20 * _cpu._chosen, widths=(8, 31)), "cpu")
    print(name)
"""


@pytest.mark.slow
def test_a_clang_build_is_accurate(tmp_path, monkeypatch):
    if shutil.which("clang++") is None:
        (pytest.fail if os.environ.get("ATTNKERN_REQUIRE_CLANG") == "1" else pytest.skip)("needs clang++")
    monkeypatch.setenv("CXX", "clang++")
    library = tmp_path / "_cpu_kernels.so"
    build = runpy.run_path(str(ROOT / "csrc/cpu/build.py"))["build"]
    build(library, [sysconfig.get_path("include"), pybind11.get_include()], ["-Werror"])

    run = subprocess.run([sys.executable, "-c", SCRIPT, library], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
    assert "portable" in run.stdout
