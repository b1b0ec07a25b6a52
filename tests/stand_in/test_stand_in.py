import subprocess

from tests.absent import python_without_libraries
from tests.stand_in.build import ROOT


def test_every_study_runs_on_the_stand_in_device_without_the_text_libraries():
    """In a process of its own, since torch cannot forget a device. `pytest tests/stand_in/checks.py` also runs them."""
    arguments = ["-q", "--tb=short", "-p", "no:cacheprovider", "tests/stand_in/checks.py"]
    command = python_without_libraries(f"import pytest; sys.exit(pytest.main({arguments}))")
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
