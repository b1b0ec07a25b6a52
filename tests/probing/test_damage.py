"""A probe's logs after something else has written to them."""

import json
import shutil

import pytest

from attnkern.probing import probe
from attnkern.probing._prober import Prober
from attnkern.report import report
from tests.damage import as_released, edit_json, refused
from tests.probing.test_job import LINES
from tests.probing.translators import fixed_t5


@pytest.fixture(scope="module")
def run():
    model, tokenizer = fixed_t5()
    options = {"tokenizer": tokenizer, "target_lang": "en", "max_new_tokens": 2, "batch_size": 1, "kinds": "uniform"}
    return lambda out: probe(model, LINES, out=out, progress=False, **options)


@pytest.fixture(scope="module")
def stored(run, tmp_path_factory):
    """A finished run, and one that was stopped before its last window."""
    root, original = tmp_path_factory.mktemp("stored"), Prober.run
    run(root / "finished")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Prober, "run", lambda self, texts, *rest: original(self, texts, *rest) if len(texts) == 8 else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            run(root / "unfinished")
    return root


@pytest.fixture(params=["now", "0.1.0"])
def copy(request, stored, tmp_path):
    def copy(name):
        folder = shutil.copytree(stored / name, tmp_path / name)
        if request.param == "0.1.0":
            as_released(folder)
        return folder

    return copy


def rewrite(folder, change):
    path = folder / "tokens.jsonl"
    path.write_text("".join(change(path.read_text(encoding="utf-8").splitlines(keepends=True))), encoding="utf-8")


def respaced(lines):
    return [json.dumps(json.loads(line)) + "\n" for line in lines]


def flipped(lines):
    """One decision changes, and no byte moves."""
    text = "".join(lines)
    assert '"uniform":[true,' in text
    return text.replace('"uniform":[true,', '"uniform":[null,', 1)


REPEATS = {
    "inserted": lambda lines: [lines[0], *lines],
    "in place of another": lambda lines: [lines[0], lines[0], *lines[2:]],
}


@pytest.mark.parametrize("change", [*REPEATS.values(), lambda lines: [*lines, lines[-1]]], ids=[*REPEATS, "appended"])
def test_a_repeated_line_is_never_counted(run, copy, change):
    rewrite(folder := copy("finished"), change)
    with refused(folder, "twice"):
        report(folder)
    with refused(folder, "twice|lost results"):
        run(folder)


@pytest.mark.parametrize("change", [*REPEATS.values(), respaced], ids=[*REPEATS, "respaced"])
def test_an_unfinished_log_that_was_rewritten_is_left_whole(run, copy, change):
    rewrite(folder := copy("unfinished"), change)
    with refused(folder, "damaged|lost results"):
        run(folder)


def test_a_finished_log_may_have_other_spacing(run, copy, stored):
    rewrite(folder := copy("finished"), respaced)
    before = (folder / "tokens.jsonl").read_bytes()
    report(folder)
    assert run(folder).summary == json.loads((stored / "finished/summary.json").read_bytes())
    assert (folder / "tokens.jsonl").read_bytes() == before


@pytest.mark.parametrize("name", ["finished", "unfinished"])
def test_a_changed_value_is_noticed(run, stored, tmp_path, name):
    rewrite(folder := shutil.copytree(stored / name, tmp_path / name), flipped)
    with refused(folder, "tokens.jsonl is damaged, or has been changed"):
        run(folder)


def test_what_a_kill_left_is_dropped_and_the_log_is_guarded_from_then_on(run, copy, stored):
    rewrite(folder := copy("unfinished"), lambda lines: [*lines, '{"line":17,"sou'])
    run(folder)
    assert (folder / "tokens.jsonl").read_bytes() == (stored / "finished/tokens.jsonl").read_bytes()
    rewrite(folder, flipped)
    with refused(folder, "has been changed"):
        report(folder)


def test_a_changed_part_is_computed_again(run, stored, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("RANK", "1")
        patch.setenv("WORLD_SIZE", "2")
        run(tmp_path)
    edit_json(tmp_path / "part-9-16.json", **{"tokens.jsonl": []})
    run(tmp_path)
    assert (tmp_path / "tokens.jsonl").read_bytes() == (stored / "finished/tokens.jsonl").read_bytes()
