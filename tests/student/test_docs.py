import re

import pytest

from attnkern.student._study import read_study
from tests.test_docs import ROOT, run_examples


@pytest.mark.pretrained
def test_the_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("docs/student.md")


@pytest.mark.pretrained
def test_the_example_of_taking_results_out_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("docs/reports.md")["first"].target_tokens[:2] == ["▁Ein", "▁Hund"]
    assert {path.name for path in tmp_path.glob("*.pdf")} == {"haus.pdf", "dog.pdf"}


def test_the_studies_that_the_docs_show_can_be_read(tmp_path):
    (block,) = re.findall(r"^```toml\n(.*?)^```", (ROOT / "docs/student.md").read_text(), re.DOTALL | re.MULTILINE)
    (tmp_path / "study.toml").write_text(block)
    assert len(read_study(tmp_path / "study.toml").cells) == 3 * 2 * 3 + 3
    assert len(read_study(ROOT / "bench/student.toml").cells) == 33
