"""The store: its size, its reader, and runs that are killed, starved of disk or spread over ranks."""

import errno
import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import pytest
import safetensors.torch
import torch

from attnkern._core.errors import InputError
from attnkern._runs.shards import shard_path
from attnkern.attribution import open_maps
from attnkern.cli import main
from tests.attribution.teachers import corpus
from tests.damage import refused, zero_block

ROOT = Path(__file__).parents[2]
TWO = ["attention", "gradient_shap"]

# Dies with the third shard written to its draft and not yet renamed.
KILLED = """
import os, signal, sys
from pathlib import Path
from attnkern.cli import main
replace = Path.replace
def die(draft, path):
    return os.kill(os.getpid(), signal.SIGKILL) if "shard-000002" in str(path) else replace(draft, path)
Path.replace = die
main(sys.argv[1:])
"""


def shards(folder):
    return {path.name: safetensors.torch.load_file(path) for path in sorted(folder.glob("shard-*"))}


def assert_same_store(folder, clean):
    torch.testing.assert_close(shards(folder), shards(clean), rtol=0, atol=0)
    assert open_maps(folder, "attention").summary == open_maps(clean, "attention").summary


def python(*arguments):
    environment = {**os.environ, "OMP_NUM_THREADS": str(torch.get_num_threads())}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.fixture
def command(marian_folder, tmp_path):
    """The arguments for four shards, up to the folder's name. The folder `clean` holds their result."""
    for name, lines in zip(("source", "target"), corpus(11), strict=True):
        (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")
    arguments = [
        "attribute", "--model", str(marian_folder), "--source", str(tmp_path / "source"), "--target",
        str(tmp_path / "target"), "--method", TWO[0], "--method", TWO[1], "--samples", "2", "--shard-size", "3",
        "--device", "cpu", "--no-progress", "--out",
    ]  # fmt: skip
    assert main([*arguments, str(tmp_path / "clean")]) == 0
    return arguments


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_maps(command, tmp_path):
    out = tmp_path / "killed"
    assert python("-c", KILLED, *command, str(out)).returncode == -signal.SIGKILL
    kept = {path: path.stat().st_mtime_ns for path in out.glob("shard-*")}
    assert len(kept) == 2
    with pytest.raises(InputError, match="not finished"):
        open_maps(out, "attention")
    assert main([*command, str(out)]) == 0
    assert all(path.stat().st_mtime_ns == time for path, time in kept.items())
    assert not list(out.glob("*.partial"))
    assert_same_store(out, tmp_path / "clean")


def test_a_full_disk_loses_one_shard(command, tmp_path, monkeypatch, capsys):
    out = tmp_path / "full"

    def fsync(descriptor):
        if len(list(out.glob("shard-*"))) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert main([*command, str(out)]) == 1
    assert "the disk is full" in capsys.readouterr().err
    assert len(shards(out)) == 3
    assert not list(out.glob("*.partial"))
    assert main([*command, str(out)]) == 0
    assert_same_store(out, tmp_path / "clean")


@pytest.mark.slow
def test_two_ranks_under_torchrun_give_the_same_maps(command, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    done = python(*launcher, "-m", "--", "attnkern", *command, str(tmp_path / "ranks"))
    assert done.returncode == 0, done.stderr
    assert_same_store(tmp_path / "ranks", tmp_path / "clean")


def test_a_rank_takes_only_its_share_and_one_process_can_finish(command, tmp_path, monkeypatch, capsys):
    out = tmp_path / "share"
    with monkeypatch.context() as patch:
        patch.setenv("RANK", "1")
        patch.setenv("WORLD_SIZE", "2")
        assert main([*command, str(out)]) == 0
        assert main([*command, str(out), "--overwrite"]) == 1
    assert "This rank's share" in capsys.readouterr().out
    assert list(shards(out)) == ["shard-000001.safetensors", "shard-000003.safetensors"]
    assert main([*command, str(out)]) == 0
    assert_same_store(out, tmp_path / "clean")


@pytest.mark.parametrize("fault", ["missing", "damaged", "belongs to another run"])
def test_a_bad_shard_is_named_and_computed_again(run, fault):
    folder, clean = (run(*corpus(4), out=name, shard_size=2).folder for name in ("maps", "clean"))
    path = shard_path(folder, 1)
    content = {"damaged": path.read_bytes()[:-9], "belongs to another run": shard_path(folder, 0).read_bytes()}
    path.unlink() if fault == "missing" else path.write_bytes(content[fault])
    maps = open_maps(folder)
    assert maps[0].line == 1  # only the shard that is asked for is read
    with pytest.raises(InputError, match=f"shard-000001.safetensors (is )?{fault}"):
        maps[2]
    assert_same_store(run(*corpus(4), shard_size=2).folder, clean)


def test_a_different_run_is_refused_unless_it_overwrites(run):
    folder = run(*corpus(4), shard_size=1).folder
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="differs in source, target"):
        run(*corpus(4, seed=1), shard_size=1)
    with filelock.FileLock(folder / ".rank.0.lock"), pytest.raises(InputError, match="another process"):
        run(*corpus(2), overwrite=True)
    assert len(open_maps(folder)) == 4
    run(*corpus(2), overwrite=True)
    assert (len(open_maps(folder)), len(shards(folder)), (folder / "notes.txt").read_text()) == (2, 1, "mine")


def test_a_cell_takes_four_bytes(run):
    maps = open_maps(run(*corpus(100)).folder)
    cells = sum(one.map.numel() for one in maps)
    ids = sum(len(one.source_ids) + len(one.target_ids) for one in maps)
    content = shard_path(maps.folder, 0).read_bytes()
    header = 8 + int.from_bytes(content[:8], "little")
    assert header < 1024
    assert len(content) - header == 4 * cells + 4 * ids + 13 * len(maps)


def test_the_reader_is_a_sequence(run):
    maps = open_maps(run(*corpus(7), TWO, shard_size=3).folder, "attention")
    assert [one.line for one in maps] == [maps[index].line for index in range(7)] == list(range(1, 8))
    assert (maps[-1].line, [one.line for one in maps[2:5]]) == (7, [3, 4, 5])
    assert torch.equal(pickle.loads(pickle.dumps(maps))[4].map, list(maps)[4].map)
    torch.testing.assert_close(maps[4].map.sum(1), torch.ones(len(maps[4].target_ids)))
    assert {"model", "tokenizer", "source", "target", "reduce", "seed"} <= set(maps.summary["settings"])
    with pytest.raises(IndexError):
        maps[7]


def test_what_cannot_be_opened_says_why(run, tmp_path):
    folder = run(*corpus(1), TWO).folder
    for arguments, message in [((tmp_path,), "holds no maps"), ((folder,), "Say which"), ((folder, "x"), "no 'x'")]:
        with pytest.raises(InputError, match=message):
            open_maps(*arguments)
    for content, message in [
        (json.dumps({"format_version": 2}), "newer attnkern"),
        ("{", "damaged"),
        ("[]", "damaged"),
    ]:
        (folder / "summary.json").write_text(content)
        with pytest.raises(InputError, match=message):
            open_maps(folder, "attention")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "give --source and --method"), (["--from-inseq", "a.json", "--steps", "3"], "--steps does not apply")],
)
def test_the_command_names_what_is_missing_or_out_of_place(arguments, message, tmp_path, capsys):
    assert main(["attribute", "--model", "m", "--out", str(tmp_path), *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("at", [0, 0.5, 1])
@pytest.mark.parametrize("checksum", [True, False], ids=["now", "0.1.0"])
def test_zeros_inside_a_shard_are_noticed(run, checksum, at):
    text = corpus(40, shortest=6)
    folder, clean = (run(*text, out=name).folder for name in ("maps", "clean"))
    path = shard_path(folder, 0)
    if not checksum:
        with safetensors.safe_open(path, "pt") as file:
            metadata = {name: value for name, value in file.metadata().items() if name != "crc32"}
        path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes()), metadata))
    assert len(list(open_maps(folder))) == 40
    zero_block(path, at)
    for read in (list, lambda maps: maps[0]):
        with pytest.raises(InputError, match=r"shard-000000\.safetensors is damaged"):
            read(open_maps(folder))
    assert_same_store(run(*text).folder, clean)


def test_overwrite_is_refused_while_any_rank_is_at_work(run):
    folder = run(*corpus(2)).folder
    with filelock.FileLock(folder / ".rank.3.lock"), refused(folder, "another process"):
        run(*corpus(2), overwrite=True)
