import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tools import gpu_check
from tools.gpu_check import Step


def python(name, code):
    return Step(name, 1, ["-c", code])


def statuses(out):
    return {name: step["status"] for name, step in json.loads((out / "summary.json").read_text())["steps"].items()}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_failure_or_a_crash_does_not_hide_later_steps(tmp_path):
    steps = [
        python("fails", "raise SystemExit('the reason')"),
        python("crashes", "import os; os.kill(os.getpid(), 9)"),
        python("works", "print('all well')"),
    ]
    assert not gpu_check.run(steps, tmp_path, 600, os.environ, {})
    assert statuses(tmp_path) == {"fails": "failed", "crashes": "failed", "works": "passed"}
    assert "the reason" in (tmp_path / "check.log").read_text()
    assert gpu_check.run(steps[2:], tmp_path, 600, os.environ, {})


def test_finished_results_are_on_disk_while_a_later_step_runs(tmp_path):
    (tmp_path / "seen").mkdir()
    copy = f"import shutil; shutil.copy({str(tmp_path / 'summary.json')!r}, {str(tmp_path / 'seen')!r})"
    gpu_check.run([python("a", ""), python("b", copy), python("c", "")], tmp_path, 600, os.environ, {})
    assert statuses(tmp_path / "seen") == {"a": "passed", "b": "cut short", "c": "not run"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_hung_step_is_stopped_with_its_children_and_leaves_the_next_its_share(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "GRACE", 0.1)
    hang = "import os, signal, time; signal.signal(2, signal.SIG_IGN); print(os.fork(), flush=True); time.sleep(600)"
    steps = [python("hangs", hang), python("works", "")._replace(share=299)]
    assert not gpu_check.run(steps, tmp_path, 600, os.environ, {})
    assert statuses(tmp_path) == {"hangs": "out of time", "works": "passed"}
    child = max(int(line) for line in (tmp_path / "check.log").read_text().splitlines() if line.isdigit())
    for _ in range(100):
        time.sleep(0.05 * is_running(child))
    assert not is_running(child)


def test_it_refuses_to_overwrite_a_run_or_to_start_without_a_card(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "describe_machine", lambda settings: {"cards": "none found"})
    (tmp_path / "summary.json").write_text("earlier")
    for arguments, message in (([], "holds an earlier run"), (["--overwrite"], "cards: none found")):
        with pytest.raises(SystemExit):
            gpu_check.main(["--out", str(tmp_path), *arguments])
        assert message in capsys.readouterr().err
    assert (tmp_path / "summary.json").read_text() == "earlier"


def test_only_a_real_run_builds_in_place(tmp_path):
    real, rehearsed = (gpu_check.plan(tmp_path, 1, scratch)[0].arguments for scratch in (None, tmp_path))
    assert ("--inplace" in real, "--inplace" in rehearsed) == (True, False)


def test_the_card_only_tests_of_the_cuda_backend_run_in_rehearsal():
    chosen = (
        "cuda and not (triton or compile or sanitizer or gradients or backward or every_mode or repeats or studies)"
    )
    command = [sys.executable, "-m", "pytest", "-q", "tests/gpu", "-m", "not gpu", "-k", chosen]
    done = subprocess.run(command, cwd=gpu_check.ROOT, env=gpu_check.environment(True), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout


def test_a_dead_cuda_context_costs_one_test(tmp_path):
    (tmp_path / "test_card.py").write_text(
        "import torch\n"
        "def dead(): raise RuntimeError('an illegal memory access')\n"
        "def test_first():\n"
        "    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, dead\n"
        "    dead()\n"
        "def test_second(): assert torch.cuda.synchronize is not dead\n"
    )
    command = [sys.executable, "-m", "pytest", "-v", "-p", "tests.gpu.restart", "-n1", "--dist=worksteal", tmp_path]
    report = subprocess.run(command, cwd=gpu_check.ROOT, capture_output=True, text=True).stdout
    assert "RuntimeError: an illegal memory access" in report
    assert re.search("PASSED .*test_second", report), report
