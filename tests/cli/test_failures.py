"""Every command ends each failure with one line that gives the next step, and keeps what it had finished."""

import errno
import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch

from tests.cli.commands import COMMANDS, PAIRS, TEACHER, results

WITH_A_MODEL = [command for command in COMMANDS if command != "lstm"]


def assert_fails(outcome, message, status=1):
    assert outcome[0] == status
    assert re.match(f"attnkern: .*{message}", outcome[1]), outcome[1]
    assert len(outcome[1]) < 500


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def no_permission():
    raise OSError(errno.EACCES, os.strerror(errno.EACCES), "out")


def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    try:
        signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, before)


MISHAPS = {
    "a full disk": (full_disk, 1, "(?i:make room)"),
    "no permission": (no_permission, 1, "Permission denied"),
    "no memory": (lambda: torch.empty(1 << 60, dtype=torch.uint8), 1, "out of memory.*batch.size"),
    "Ctrl-C": (ctrl_c, 130, "interrupted.*same command"),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_run_survives_each_mishap_and_ends_as_an_undisturbed_one_from_a_table(command, attnkern, monkeypatch):
    saves, plan = [], {}

    def fsync(descriptor):
        saves.append(descriptor)
        if len(saves) in plan:
            plan.pop(len(saves))()

    monkeypatch.setattr(os, "fsync", fsync)
    rows = [("German", "English"), *(pair[::-1] for pair in PAIRS)]
    Path("text.csv").write_text("A title\n" + "\n".join(map(";".join, rows)), encoding="utf-16")
    assert attnkern(command, "whole", "text.csv", None)[0] == 0
    whole = len(saves)

    for index, (mishap, status, message) in enumerate(MISHAPS.values()):
        saves.clear()
        plan[1 if index else whole * 2 // 3] = mishap
        assert_fails(attnkern(command), message, status)
        assert not list(Path("out").rglob("*.partial"))
    saves.clear()
    assert attnkern(command)[0] == 0
    assert len(saves) < whole - 1
    assert results(command, "out") == results(command, "whole")

    manifest = Path("out/run.json")
    sound = json.loads(manifest.read_text())
    for content, message in [("{", "damaged.*--overwrite"), (json.dumps({**sound, "format_version": 99}), "upgrade")]:
        manifest.write_text(content)
        for reader in (command, "report") if command == "probe" else (command,):
            assert_fails(attnkern(reader), message)
        assert manifest.read_text() == content
    assert results(command, "out") == results(command, "whole")
    manifest.write_text("{")
    assert attnkern(command, more=["--overwrite"])[0] == 0


@pytest.mark.parametrize("command", WITH_A_MODEL)
def test_a_model_that_cannot_be_used(command, attnkern, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    Path("gpt").mkdir()
    Path("gpt/config.json").write_text('{"model_type": "gpt2"}')
    shutil.copytree(TEACHER, "cut")
    os.truncate("cut/model.safetensors", 100)
    for model, message in {
        "nobody/nothing": "Check the name and the network",
        "./missing": "no such folder. Check the path",
        "text.en": "it is a file",
        "gpt": "Give a whole folder" if command == "probe" else "needs an encoder-decoder",
        "cut": "Give a whole folder",
    }.items():
        assert_fails(attnkern(command, model=model), message)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_folder_that_cannot_be_written_and_text_that_cannot_be_read(command, attnkern):
    assert_fails(attnkern(command, "text.de/out"), "cannot write to .*Choose another --out")
    Path("latin.en").write_bytes("the dog\ncafé\n".encode("latin-1"))
    assert_fails(attnkern(command, source="latin.en"), "latin.en, line 2 is not UTF-8 text. Save")


def test_a_report_of_nothing(attnkern):
    assert_fails(attnkern("report", "missing"), "Give the folder that a command")


def test_a_fault_of_our_own_keeps_its_traceback(attnkern, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: [][0])
    with pytest.raises(IndexError):
        attnkern("attribute")
