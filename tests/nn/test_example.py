import runpy
import sys
from pathlib import Path

import pytest

import attnkern

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_reverser.py"


def test_the_example_learns_the_same_without_its_one_line(tmp_path, monkeypatch, capsys):
    lines = EXAMPLE.read_text().splitlines()
    others = [line for line in lines if "attnkern." not in line]
    assert len(others) == len(lines) - 1
    (tmp_path / "plain.py").write_text("\n".join(others))
    monkeypatch.setattr(sys, "argv", ["train", "60"])

    curves = []
    for script, patched in ((EXAMPLE, True), (tmp_path / "plain.py", False)):
        model = runpy.run_path(str(script))["model"]
        assert any(isinstance(x, attnkern.nn.MultiheadAttention) for x in model.modules()) == patched
        curves.append([float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()])
    assert curves[0] == pytest.approx(curves[1], abs=2e-3)
    assert curves[0][-1] < curves[0][0] / 2
