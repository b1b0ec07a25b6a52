import os
import subprocess
import sys

import pytest
import torch

import attnkern
from attnkern._core.kinds import KINDS
from attnkern._machine.doctor import doctor
from attnkern.backends import _cpu, select


def line_of(report, name):
    return next(line for line in report.splitlines() if line.split()[:1] == [name])


@pytest.fixture
def only_cpu(monkeypatch):
    """Leaves out the GPU backends, whose interpreter is slow."""
    refusal = select.refusal
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(select, "refusal", lambda name, *args: refusal(name, *args) if name == "cpu" else "no card")


def test_a_healthy_installation(only_cpu, capsys):
    state = torch.get_rng_state()
    with torch.no_grad():
        assert doctor()
    report = capsys.readouterr().out
    assert attnkern.__version__ in line_of(report, "attnkern")
    assert torch.__version__.split("+")[0] in line_of(report, "torch")
    assert _cpu.instruction_set() in line_of(report, "instruction")
    assert "16 modes and their gradients match the reference in float32, float16, bfloat16" in line_of(report, "cpu")
    assert line_of(report, "cuda").endswith("not usable: no card")
    assert "PROBLEM" not in report
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("step", "kind", "dtype", "error", "named"),
    [
        ("prepare_forward", "zero_out_max", torch.float32, 1e-4, "the output"),
        ("prepare_backward", "keep_max_uniform", torch.float32, 1e-3, "gradient of value"),
        ("prepare_backward", "random_permute", torch.bfloat16, 0.5, "gradient of value"),
    ],
)
def test_a_kernel_that_is_wrong_in_one_mode_and_dtype_is_found(
    step, kind, dtype, error, named, only_cpu, monkeypatch, capsys
):
    prepare = getattr(_cpu, step)

    def wrong(call, *others):
        prepare(call, *others)(call, *others)
        if KINDS[call.kinds[0]] == kind and call.query.dtype == dtype:
            (others[0][0] if step == "prepare_forward" else others[-1].value).mul_(1 + error)

    monkeypatch.setattr(_cpu, step, lambda *args: wrong)
    assert not doctor()
    report = capsys.readouterr().out
    assert f"PROBLEM: {kind} in {str(dtype)[6:]} differs from the reference in {named}" in line_of(report, "cpu")
    assert report.count("PROBLEM:") == 1


def test_a_backend_that_raises_does_not_end_the_report(only_cpu, monkeypatch, capsys):
    monkeypatch.setattr(_cpu, "prepare_forward", lambda *args: 1 / 0)
    assert not doctor()
    report = capsys.readouterr().out
    assert "PROBLEM: ZeroDivisionError" in line_of(report, "cpu")
    assert "no card" in line_of(report, "cuda")


def test_a_missing_cpu_backend_is_a_problem(only_cpu, monkeypatch, capsys):
    monkeypatch.setattr(select, "refusal", lambda *args: "it could not be loaded")
    assert not doctor()
    assert "PROBLEM: not usable: it could not be loaded" in line_of(capsys.readouterr().out, "cpu")


def test_the_command_explains_a_bad_setting():
    settings = os.environ | {"ATTNKERN_CPU_ISA": "abacus", "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-m", "attnkern", "doctor"], capture_output=True, text=True, env=settings)
    assert done.returncode == 1
    assert "ATTNKERN_CPU_ISA is 'abacus'" in line_of(done.stdout, "cpu")
    assert "not usable" in line_of(done.stdout.partition("backends")[2], "triton")
