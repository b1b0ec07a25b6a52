import re
from pathlib import Path

import pytest


@pytest.mark.pretrained
def test_the_example_runs(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs" / "attribution.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert "Stored attention for 1 of 1 lines" in capsys.readouterr().out
