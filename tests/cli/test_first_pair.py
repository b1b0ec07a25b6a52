from pathlib import Path

import pytest

from attnkern.cli import main
from attnkern.corpus.pairs import open_pairs
from tests.cli.commands import COMMANDS, PAIRS, TEACHER, arguments


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_shows_its_first_pair(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("a.tsv").write_text("de\ten\n\t\n" + "".join(f"{de}\t{en}\n" for en, de in PAIRS), encoding="utf-8")
    assert main(arguments(command, "out", "a.tsv", None, TEACHER)) == 0
    pair = ["First source (a.tsv, line 2): 'the dog sees'", "First target (a.tsv, line 2): 'der Hund sieht'"]
    shown = [line for line in capsys.readouterr().err.splitlines() if line.startswith("First")]
    assert shown == {"probe": pair[:1], "sweep": pair * 3}.get(command, pair)  # a sweep reads three splits

    with open_pairs("a.tsv", languages=("en", "de")):  # a library call prints nothing, also after a command
        assert capsys.readouterr().err == ""


def test_the_text_is_escaped_and_cut(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("A \x1b[2J " + "dog " * 500)
    with caplog.at_level("INFO", "attnkern.corpus"), open_pairs(tmp_path / "a.txt"):
        [message] = caplog.messages
    assert "line 1): 'A \\x1b[2J dog" in message
    assert message.count("dog") < 100
