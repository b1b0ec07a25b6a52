import os
import subprocess
import sys

import pytest
import torch

import attnkern
from attnkern._doctor import doctor
from attnkern.backends import _cpu, _select


def line_of(report, name):
    return next(line for line in report.splitlines() if line.split()[:1] == [name])


@pytest.fixture
def only_cpu(monkeypatch):
    """Leaves out the GPU backends, whose interpreter is slow."""
    refusal = _select.refusal
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(_select, "refusal", lambda name, *args: refusal(name, *args) if name == "cpu" else "no card")


def test_a_healthy_installation(only_cpu, capsys):
    state = torch.get_rng_state()
    with torch.no_grad():
        assert doctor()
    report = capsys.readouterr().out
    assert attnkern.__version__ in line_of(report, "attnkern")
    assert torch.__version__.split("+")[0] in line_of(report, "torch")
    assert _cpu.instruction_set() in line_of(report, "instruction")
    assert "match the reference" in line_of(report, "cpu")
    assert line_of(report, "cuda").endswith("not usable: no card")
    assert "PROBLEM" not in report
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("step", "named"), [("forward", "zero_out_max"), ("backward_together", "gradient of key")])
def test_a_slightly_wrong_kernel_is_found(step, named, only_cpu, monkeypatch, capsys):
    right = getattr(_cpu, step)

    def wrong(*args):
        right(*args)
        if step == "backward_together":
            args[-1].key.mul_(1.0001)
        elif len(args[1]) > 1:
            args[1][3].mul_(1.0001)

    monkeypatch.setattr(_cpu, step, wrong)
    assert not doctor()
    assert f"PROBLEM: differs from the reference in {named}" in line_of(capsys.readouterr().out, "cpu")


def test_a_backend_that_raises_does_not_end_the_report(only_cpu, monkeypatch, capsys):
    monkeypatch.setattr(_cpu, "forward", lambda *args: 1 / 0)
    assert not doctor()
    report = capsys.readouterr().out
    assert "PROBLEM: ZeroDivisionError" in line_of(report, "cpu")
    assert "no card" in line_of(report, "cuda")


def test_a_missing_cpu_backend_is_a_problem(only_cpu, monkeypatch, capsys):
    monkeypatch.setattr(_select, "refusal", lambda *args: "it could not be loaded")
    assert not doctor()
    assert "PROBLEM: not usable: it could not be loaded" in line_of(capsys.readouterr().out, "cpu")


def test_the_command_explains_a_bad_setting():
    settings = os.environ | {"ATTNKERN_CPU_ISA": "abacus", "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-m", "attnkern", "doctor"], capture_output=True, text=True, env=settings)
    assert done.returncode == 1
    assert "ATTNKERN_CPU_ISA is 'abacus'" in line_of(done.stdout, "cpu")
    assert "not usable" in line_of(done.stdout.partition("backends")[2], "triton")
