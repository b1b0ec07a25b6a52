import argparse
import contextlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attnkern.probing
from attnkern.cli import _probe, main
from tests.probing.translators import save_marian
from tools.check_installs import HEAVY, imported


def test_the_same_command_twice_and_then_another(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = ["probe", "--model", str(save_marian(tmp_path)), "--target-lang", "de", "--device", "cpu"]
    assert main(command) == 0
    first = capsys.readouterr()
    assert "32/32" in first.err
    assert "Backend: cpu" in first.out
    assert "aggregate" in first.out

    assert main(command) == 0
    second = capsys.readouterr()
    assert second.out == first.out
    assert "already holds this run" in second.err

    assert main([*command, "--layers", "last"]) == 0
    assert len(list(tmp_path.glob("runs/*/report.html"))) == 2


def test_the_options_are_the_keywords_of_the_function():
    commands = argparse.ArgumentParser().add_subparsers()
    _probe.add(commands)
    options = {action.dest for action in commands.choices["probe"]._actions} - {"help"}
    assert options == set(inspect.signature(attnkern.probing.probe).parameters)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--source", "missing.txt"], "cannot read missing.txt"), (["--permutations", "0"], "--permutations")],
)
def test_bad_input_gives_one_line(arguments, message, capsys):
    assert main(["probe", *arguments]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (KeyboardInterrupt(), 130, "interrupted"),
        (MemoryError(), 1, "--batch-size"),
        (torch.OutOfMemoryError("CUDA out of memory."), 1, "--batch-size"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), 1, "--batch-size"),
        (OSError(28, "No space left on device"), 1, "disk is full"),
        (RuntimeError("Error while serializing: No space left on device (os error 28)"), 1, "disk is full"),
        (OSError(5, "Input/output error"), 1, "Input/output error. Check"),
    ],
)
def test_failures_on_the_way(error, status, message, monkeypatch, capsys):
    def fail():
        raise error

    monkeypatch.setattr(attnkern.probing, "probe", fail)
    assert main(["probe"]) == status
    assert message in capsys.readouterr().err


def test_help_does_not_import_the_work():
    command = [sys.executable, "-X", "importtime", "-m", "attnkern", "probe", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[2])
    assert "--function-words" in done.stdout
    assert "attnkern" in imported(done.stderr)
    assert not imported(done.stderr) & HEAVY


def test_a_closed_pipe_ends_quietly(monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    monkeypatch.setattr("attnkern._machine.doctor.doctor", lambda: print("a line"))
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert main(["doctor"]) == 141
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("healthy", "status"), [(True, 0), (False, 1)])
def test_doctor_sets_the_exit_status(healthy, status, monkeypatch):
    monkeypatch.setattr("attnkern._machine.doctor.doctor", lambda: healthy)
    assert main(["doctor"]) == status
