"""A few awkward calls under NVIDIA's compute-sanitizer. Run as a module, this file makes those calls."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.cases import MODES, STATS, Case, evaluate, tensors_of
from tests.gpu.card import BFLOAT16, DEVICE, REHEARSAL, needs_card, sized, synchronize

pytestmark = needs_card

EDITS = {"mode": "add-scores", "table": (3, 5), "window": (40, 3), "packed": True, "stats": STATS, "dtype": BFLOAT16}
WORK = {
    "cuda": [
        *(Case(mode, rows=2, keys=70, width=64, mask="holes", dtype=BFLOAT16) for mode in MODES),
        Case("random_permute", batch=1, heads=1, rows=1, keys=2100, width=31, mask="rows", dropout_p=0.3),
        Case("zero_out_max", rows=1, width=500, bias="HTS", dtype=torch.float16),
        Case("uniform", causal="top_left", weights=True, layout="column_major"),
        Case(rows=2, keys=70, width=64, softcap=30.0, **EDITS),
    ],
    "triton": [
        Case("random_permute", rows=70, keys=45, width=31, mask="padding", also="multiply", dtype=BFLOAT16),
        Case("multiply-scores", rows=70, keys=70, width=32, mask="padding", layout="transposed", dtype=BFLOAT16),
        Case("zero_out_max", 1, 4, 2, rows=1, keys=1001, width=64, mask="left_padding", dtype=BFLOAT16),
        Case(rows=131, keys=133, width=64, **EDITS),
    ],
}


@pytest.mark.parametrize(
    ("tool", "name"), [("memcheck", "triton"), ("memcheck", "cuda"), ("racecheck", "cuda"), ("synccheck", "cuda")]
)
def test_compute_sanitizer_finds_nothing(tool, name):
    command = [sys.executable, "-m", "tests.gpu.test_compute_sanitizer", name]
    if not REHEARSAL:
        sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
        if sanitizer is None:
            pytest.skip("needs compute-sanitizer")
        only = ["--kernel-name", "kns=attnkern"] if name == "cuda" else []
        command = [sanitizer, "--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no", *only, *command]
    # Without torch's pool each tensor is an allocation of its own, whose end the sanitizer knows.
    settings = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=settings, capture_output=True, text=True)
    log = done.stdout + done.stderr
    if "Device not supported" in log:
        pytest.skip("compute-sanitizer does not support this device")
    assert done.returncode == 0, log[:6000]
    assert f"made {len(WORK[name])} calls" in log
    assert REHEARSAL or "SUMMARY: 0 " in log, log[:6000]


def main(backend):
    if REHEARSAL:
        import tests.triton_interpreter  # noqa: F401
        from tests.backends.cuda_kernel import host

        host.serve_cuda_backend(pytest.MonkeyPatch())
    for case in map(sized, WORK[backend]):
        tensors = tensors_of(case, DEVICE)
        for name in tensors.keys() & {"attn_mask", "bias", "map"} if backend == "triton" else ():
            storage = tensors[name].untyped_storage()  # which is read in whole 16-byte words
            storage.resize_(-(-storage.nbytes() // 16) * 16)
        leaves = [x.requires_grad_() for x in tensors.values() if x.is_floating_point() and backend == "triton"]
        output = evaluate(case, tensors, backend)
        output = output.output if case.stats else output
        if leaves:
            torch.autograd.grad(output, leaves, output.detach())
        synchronize()
    print(f"made {len(WORK[backend])} calls")


if __name__ == "__main__":
    main(sys.argv[1])
