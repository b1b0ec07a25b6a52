"""Every count that a study's command takes has a limit, which the docs state."""

import argparse
import re
from pathlib import Path

import pytest

from attnkern._core.limits import LIMITS, SHAPE_LIMITS
from attnkern.cli import _attribute, _probe, _train, main

NEEDED = {
    "probe": [],
    "attribute": ["--model", "none", "--source", "none", "--method", "attention", "--out", "out"],
    "train": ["--teacher", "none", "--source", "none", "--out", "out"],
}


def counts():
    commands = argparse.ArgumentParser().add_subparsers()
    for command in (_probe, _attribute, _train):
        command.add(commands)
    found = ((name, x) for name, parser in commands.choices.items() for x in parser._actions)
    return [(name, x.option_strings[0], x.dest) for name, x in found if x.type is int and x.dest != "seed"]


@pytest.mark.parametrize(("command", "flag", "keyword"), counts())
def test_a_count_over_its_limit_is_refused_before_any_work(command, flag, keyword, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main([command, *NEEDED[command], flag, str(LIMITS[keyword] + 1)]) == 1
    assert f"{flag} may be at most {LIMITS[keyword]:,}" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_docs_state_each_limit():
    section = (Path(__file__).parents[2] / "docs/inputs.md").read_text().partition("## Limits on counts")[2]
    rows = re.findall(r"^\| (.*) \| ([\d,]+) \|$", section, re.MULTILINE)
    stated = {name: int(most.replace(",", "")) for names, most in rows for name in re.findall(r"`(\w+)`", names)}
    assert stated == LIMITS | SHAPE_LIMITS
