import pytest

from tests.test_docs import run_examples


@pytest.mark.pretrained
def test_the_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_examples("docs/attribution.md")
    assert "Stored attention for 1 of 1 lines" in capsys.readouterr().out
