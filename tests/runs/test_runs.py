import json

import pytest

from attnkern._core.errors import InputError
from attnkern._runs.runs import open_run, read_log


def start(folder, command="probe", **options):
    return open_run(folder, command, {"layers": (1, 2)}, inputs={}, logs=["log.jsonl"], outputs=["out.txt"], **options)


@pytest.fixture
def folder(tmp_path):
    with start(tmp_path / "run") as run:
        run.commit({"log.jsonl": [{"n": 1}, {"n": 2}]}, {"lines": 2}, {"backend": "cpu"})
    return tmp_path / "run"


def test_only_what_was_committed_survives(folder):
    with (folder / "log.jsonl").open("a") as file:
        file.write('{"n":3}\n{"n"')
    with start(folder) as run:
        assert run.progress == {"lines": 2}
        run.commit({"log.jsonl": [{"n": 4}]}, {"lines": 4}, {"backend": "triton"})
    assert [entry["n"] for entry in read_log(folder / "log.jsonl")] == [1, 2, 4]
    assert run.manifest["environments"] == [{"backend": "cpu"}, {"backend": "triton"}]


def test_one_writer_at_a_time(folder):
    with start(folder), pytest.raises(InputError, match="another process"), start(folder, overwrite=True):
        pass
    assert len(list(read_log(folder / "log.jsonl"))) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", json.dumps({"format_version": 2}), "newer attnkern"),
        ("run.json", '{"format_version": 1', "damaged"),
        ("run.json", '{"format_version": 1}', "damaged"),
        ("run.json", "[]", "damaged"),
        ("log.jsonl", "", "lost results"),
    ],
)
def test_a_damaged_or_newer_run_is_left_alone_until_overwritten(folder, name, content, message):
    (folder / name).write_text(content)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=message), start(folder):
        pass
    assert (folder / name).read_text() == content
    with start(folder, overwrite=True) as run:
        assert run.progress == {}
    assert list(read_log(folder / "log.jsonl")) == []
    assert (folder / "notes.txt").read_text() == "mine"


def test_files_of_others_are_not_replaced(folder, tmp_path):
    with pytest.raises(InputError, match="a run of `attnkern probe`"), start(folder, "train"):
        pass
    (tmp_path / "out.txt").write_text("mine")
    with pytest.raises(InputError, match=r"already holds out\.txt"), start(tmp_path):
        pass
    with pytest.raises(InputError, match="cannot write to"), start(tmp_path / "out.txt" / "run"):
        pass
    assert (tmp_path / "out.txt").read_text() == "mine"
