"""Each in a process of its own, since torch cannot forget a device. `pytest tests/stand_in/checks.py` runs them too."""

import subprocess
import sys

from tests.absent import python_without_libraries
from tests.stand_in.build import ROOT

CHECKS = ["-q", "--tb=short", "-p", "no:cacheprovider", "tests/stand_in/checks.py"]


def assert_passes(command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_study_of_lists_runs_on_the_stand_in_device_without_the_text_libraries():
    arguments = [*CHECKS, "-k", "not test_a_sweep"]
    assert_passes(python_without_libraries(f"import pytest; sys.exit(pytest.main({arguments}))"))


def test_a_sweep_runs_on_the_stand_in_device():
    """It reads files, which takes Babel and xopen."""
    assert_passes([sys.executable, "-m", "pytest", *CHECKS, "-k", "test_a_sweep"])
