"""The C++ under AddressSanitizer and UBSan. The 16-lane kernels are emulated, so their logic is run on any x86 CPU."""

import os
import platform
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import pytest

ROOT = Path(__file__).parents[2]

LOAD_KERNELS = """
import importlib.util, sys, torch
spec = importlib.util.spec_from_file_location("attnkern.backends._cpu_kernels", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
"""
SCRIPT = f"""{LOAD_KERNELS}
from attnkern import Counterfactual, counterfactuals
from attnkern.backends import _cpu, plan
from tests.cases import COUNTERFACTUALS, Case, check, check_bfloat16_products, decoding_case
from tests.cases import random_case, random_edit, random_ranking, random_reading
assert _cpu._kernels.__file__ == sys.argv[1]
torch.set_num_threads(3)
for _cpu._chosen, name in enumerate(_cpu.instruction_sets()):
    plan.forget()
    if name == "avx512_bf16":  # which is avx512 in every other dtype
        check_bfloat16_products()
        for seed in range(96):
            draw = (random_case, random_edit, random_reading)[seed % 3]
            longest = 150 if seed % 4 == 0 else 40
            check(draw(seed, longest=longest, widths=(1, 9, 16, 35), dtypes=(torch.bfloat16,)), "cpu")
        print(name)
        continue
    for seed in range(16 * _cpu._chosen, 16 * _cpu._chosen + 16):
        check(decoding_case(seed, widths=(9, 67), needs=("value",)), "cpu")
    check(Case("random_permute", 1, 2, rows=140, keys=140, width=4, causal="top_left"), "cpu")
    for seed in range(64):
        check(random_case(seed + 64 * _cpu._chosen, dtypes=(torch.float32, torch.float32, torch.float16)), "cpu")
    for seed in range(32 * _cpu._chosen, 32 * _cpu._chosen + 32):
        check(random_edit(seed, longest=150 if seed % 4 == 0 else 40, widths=(1, 9, 16)), "cpu")
        check(random_reading(seed, longest=150 if seed % 4 == 1 else 40, widths=(1, 9, 16)), "cpu")
        check(random_ranking(seed, longest=150 if seed % 4 == 3 else 40, widths=(1, 9)), "cpu")
    for seed in range(4 * _cpu._chosen, 4 * _cpu._chosen + 4):
        check(random_ranking(seed, decoding_case, widths=(9,), needs=("value",)), "cpu")
    check(Case("multiply-scores", 1, 4, rows=140, keys=131, bias="HTS"), "cpu")
    for _ in range(3):  # the last replays both passes
        check(Case("keep_max_uniform", rows=1, width=139), "cpu")
    for layout in ("contiguous", "transposed"):
        check(Case("uniform", 3, 4, 2, 70, 9, mask="holes", chosen=(0, 3), layout=layout), "cpu")
        check(Case("replace-scores", 1, 12, 6, 70, 75, causal="top_left", layout=layout, needs=("value",)), "cpu")
    check(Case(None, 1, 3, rows=70, keys=80, bias="TS", causal="top_left", layout="transposed"), "cpu")
    x = torch.randn(2, 2, 19, 9, requires_grad=True)
    kinds = [None, *COUNTERFACTUALS, Counterfactual("uniform", slice(1)), Counterfactual("only_max", [1])]
    sum(counterfactuals(x, x, x, is_causal=True, kinds=kinds, backend="cpu")).sum().backward()
    for repeats in (1, 1, 100):  # the last has too long a signature
        counterfactuals(x[:, :, :1].detach(), x.detach(), x.detach(), kinds=kinds * repeats)
    print(name)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer runtime")
def test_sanitizers_find_nothing(tmp_path):
    builder = runpy.run_path(str(ROOT / "csrc/cpu/build.py"))
    library = tmp_path / "_cpu_kernels.so"
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Werror", "-g1"]
    flags += ["-Og", "-DATTNKERN_FORCE_INLINE="]  # each inlined copy would be instrumented anew, which is slow
    builder["build"](library, [sysconfig.get_path("include"), pybind11.get_include()], flags, emulate_avx512=True)

    runtimes = [
        subprocess.check_output([*builder["find_compiler"](), f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    env = {
        **os.environ,
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "OMP_WAIT_POLICY": "passive",
    }
    run = subprocess.run([sys.executable, "-c", SCRIPT, library], cwd=ROOT, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
    assert "portable" in run.stdout
    assert "avx512_bf16" in run.stdout or platform.machine() != "x86_64"
