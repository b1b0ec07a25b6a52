import re
from pathlib import Path

import pytest


@pytest.mark.pretrained
def test_the_examples_in_the_manual_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(blocks) >= 6
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {"__name__": "manual"})
