"""Ranks, and runs that an earlier version stored."""

import json
import runpy
import shutil
from pathlib import Path

import pytest

from attnkern._core import interventions
from attnkern._core.errors import InputError
from attnkern.probing import _engine, _options, probe
from attnkern.probing._prober import Prober
from tests.probing.translators import fixed_t5

# 20 lines: three windows at a batch size of 1.
LINES = [" ".join(["a", "cat", "sat", "on", "my", "mat"][n % 4 : 2 + n % 5]) for n in range(20)]
FILES = ("tokens.jsonl", "skipped.jsonl", "summary.json", "report.html", "run.json")
OLD_RUN = Path(__file__).with_name("unfinished_0.1.0")


@pytest.fixture
def run(tmp_path, monkeypatch):
    model, tokenizer = fixed_t5()

    def run(out, rank=0, world=1, **options):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world))
        options = {"tokenizer": tokenizer, "target_lang": "en", "max_new_tokens": 3, "batch_size": 1, **options}
        return probe(model, LINES, out=tmp_path / out, progress=False, **options)

    return run


@pytest.fixture
def windows(monkeypatch):
    """The first line of each window that is computed."""
    original, seen = Prober.run, []

    def noted(self, window, *rest):
        seen.append(window[0].number)
        return original(self, window, *rest)

    monkeypatch.setattr(Prober, "run", noted)
    return seen


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name[0] != "."}


def test_ranks_in_any_order_give_the_files_of_one(run, windows):
    expected = contents(run("one", kinds="uniform,random_permute").folder)
    assert set(FILES) <= set(expected)
    for order, firsts in (((0, 1), [1, 17, 9]), ((2, 1, 0), [17, 9, 1])):
        windows.clear()
        *early, last = (run(str(order), rank, len(order), kinds="uniform,random_permute") for rank in order)
        assert windows == firsts
        assert not any(result.summary for result in early)
        assert contents(last.folder) == expected


def test_one_process_takes_up_what_ranks_left(run, windows, tmp_path):
    for rank in (1, 2):
        run("run", rank, 3, kinds="uniform")
    (tmp_path / "run/part-17-20.json").write_text("damaged")
    (tmp_path / "run/part-3-18.json").write_text("{}")
    windows.clear()
    result = run("run", kinds="uniform")
    assert windows == [1, 17]
    assert [record["line"] for record in result.sentences()] == [n for n, line in enumerate(LINES, 1) if line]
    assert not list(result.folder.glob("part-*"))


def test_overwriting_discards_parts_and_is_refused_under_torchrun(run):
    run("run", 1, 2, kinds="uniform")
    with pytest.raises(InputError, match="one rank would discard"):
        run("run", 0, 2, overwrite=True)
    assert all(
        list(record["preserved"]) == ["only_max"] for record in run("run", kinds="only_max", overwrite=True).sentences()
    )


def test_a_folder_that_is_emptied_during_the_run_is_an_error(run, tmp_path, monkeypatch):
    original = Prober.run

    def emptying(self, window, *rest):
        for name in FILES if window[0].number > 9 else ():
            (tmp_path / "run" / name).unlink(missing_ok=True)
        return original(self, window, *rest)

    monkeypatch.setattr(Prober, "run", emptying)
    with pytest.raises(InputError, match="lost results"):
        run("run", kinds="uniform")


def test_a_new_kind_can_be_asked_for_but_does_not_join_the_default(monkeypatch):
    """A run stores its kinds, so a default that grew would stop every older run from resuming."""
    stored = json.loads((OLD_RUN / "run.json").read_text())["settings"]["kinds"]
    monkeypatch.setattr(interventions, "COUNTERFACTUALS", (*interventions.COUNTERFACTUALS, "a_later_kind"))
    engine = runpy.run_path(_engine.__file__)  # as they would be imported beside the longer table
    options = runpy.run_path(_options.__file__)
    assert list(engine["PAPER_KINDS"]) == stored
    assert [list(options["select_kinds"](default)) for default in (None, "all")] == [stored, stored]
    assert options["select_kinds"]("a_later_kind,uniform") == ("uniform", "a_later_kind")


def test_a_run_that_version_0_1_0_left_unfinished_resumes(run, windows, tmp_path):
    folder = shutil.copytree(OLD_RUN, tmp_path / "old")
    before = (folder / "tokens.jsonl").read_bytes()
    resumed = run("old")
    assert windows == [9, 17]
    assert (folder / "tokens.jsonl").read_bytes().startswith(before)
    fresh = run("new")
    for old, new in zip(map(json.loads, before.splitlines()), fresh.sentences(), strict=False):
        assert old.items() < new.items()
    for unit in ("tokens", "words"):
        assert resumed.summary[unit]["preserved"] == fresh.summary[unit]["preserved"]
