import json
import shutil
from pathlib import Path

import pytest

from attnkern.cli import main
from tests.report.stored import cell, sweep_folder, task


def change(name, **fields):
    return lambda folder: (folder / name).write_text(json.dumps(json.loads((folder / name).read_bytes()) | fields))


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def unfinished(command):
    return lambda folder: [change("run.json", command=command)(folder), remove("summary.json")(folder)]


def keep_first_sentence(folder):
    (folder / "tokens.jsonl").write_bytes((folder / "tokens.jsonl").read_bytes().splitlines(keepends=True)[0])


def sweep_without_scores(folder):
    remove("run.json")(folder)
    sweep_folder(folder, task([cell("none", None, status="done")]))


CASES = {
    "missing": (shutil.rmtree, "is not a folder"),
    "empty": (remove("run.json", "summary.json"), "holds no run"),
    "unfinished, first release": (remove("summary.json"), "is not finished: 3 lines are done"),
    "unfinished": (change("run.json", progress={"lines": 3, "total": 9}), "is not finished: 3 of 9 lines are done"),
    "newer": (change("run.json", format_version=2), "newer attnkern"),
    "newer summary": (change("summary.json", format_version=2), "newer attnkern"),
    "bad store": (change("run.json", command="attribute"), "is damaged"),
    "bad student": (change("run.json", command="train"), "is damaged"),
    "unfinished store": (unfinished("attribute"), "is not finished. The same `attnkern attribute`"),
    "unfinished LSTM": (unfinished("train --arch lstm"), "is not finished. The same `attnkern train`"),
    "another command": (change("run.json", command="other"), "which has no report"),
    "bad manifest": (write("run.json", "{"), "run.json is damaged"),
    "bad summary": (write("summary.json", "[]"), "summary.json is damaged"),
    "no manifest": (remove("run.json"), "lost its run.json"),
    "no log": (remove("tokens.jsonl"), "is damaged"),
    "short log": (keep_first_sentence, "hold 2 of the 3 lines"),
    "bad line": (write("tokens.jsonl", '{"line": 1, "sou'), "line 1 is damaged"),
    "bad record": (write("tokens.jsonl", '{"line": 1}'), "is damaged"),
    "bad sweep": (sweep_without_scores, "is damaged"),
}


def test_a_tasks_folder_gives_its_sweeps_report(tmp_path, capsys, monkeypatch):
    folder = shutil.copytree(Path(__file__).parents[1] / "released/trained/sweep", tmp_path / "sweep")
    monkeypatch.chdir(folder / "en-de")
    assert main(["report", "."]) == 0
    assert capsys.readouterr().out == f"Report: {folder / 'report.html'}\n"
    assert main(["report", str(shutil.copytree(folder / "en-de", tmp_path / "alone"))]) == 1
    assert "is one task of a sweep" in capsys.readouterr().err


@pytest.mark.parametrize(("spoil", "message"), CASES.values(), ids=CASES)
def test_a_folder_with_no_report_gets_one_line_and_loses_nothing(spoil, message, tmp_path, capsys):
    folder = shutil.copytree(Path(__file__).with_name("released"), tmp_path / "run")
    (folder / "report.html").write_text("the earlier page")
    spoil(folder)
    before = {path: path.read_bytes() for path in folder.glob("[!.]*")}
    assert main(["report", str(folder)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in folder.glob("[!.]*")} == before
