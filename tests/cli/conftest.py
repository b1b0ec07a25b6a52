from pathlib import Path

import pytest

from attnkern.cli import main
from tests.cli.commands import PAIRS, TEACHER, arguments


@pytest.fixture
def attnkern(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds text.en and text.de. Returns its exit status and its last error line."""
    monkeypatch.chdir(tmp_path)
    for code, lines in zip(("en", "de"), zip(*PAIRS, strict=True), strict=True):
        Path(f"text.{code}").write_text("\n".join(lines) + "\n", encoding="utf-8")

    def run(command, out="out", source="text.en", target="text.de", model=TEACHER, more=()):
        given = ["report", out] if command == "report" else arguments(command, out, source, target, model)
        status = main([*given, *more])
        errors = capsys.readouterr().err
        assert "Traceback" not in errors
        return status, (errors.splitlines() or [""])[-1]

    return run
