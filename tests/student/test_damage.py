"""A student's files after something else has written to them, and a sweep that is overwritten while it runs."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from attnkern._core.errors import InputError
from attnkern._fitting._loop import _Trainer
from attnkern._runs.metrics import score
from attnkern.student import _job, open_student, sweep
from tests.damage import as_released, refused, zero_block
from tests.student.test_sweep import statuses, study  # noqa: F401


def test_zeros_in_a_checkpoint_are_noticed(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_Trainer, "end_epoch", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(checkpoint_steps=2)
    zero_block(tmp_path / "student/checkpoint.safetensors")
    with refused(tmp_path / "student", r"checkpoint\.safetensors is damaged"):
        run(precision="bfloat16")  # an environment that the manifest has not seen


def test_a_finished_student_must_have_the_files_that_it_wrote(run, tmp_path):
    original = run(epochs=1).folder
    [translations] = (path.relative_to(original) for path in original.glob("translations/*.txt"))
    faults = [
        ("model.safetensors", lambda path: path.unlink(), "is missing"),
        ("model.safetensors", zero_block, "is damaged"),
        ("config.json", lambda path: path.write_text(path.read_text().replace("swish", "relu")), "has been changed"),
        ("teacher_tokenizer/vocab.json", lambda path: path.unlink(), "is missing"),
        (translations, lambda path: path.write_bytes(b"x" + path.read_bytes()), "has been changed"),
    ]
    for number, (name, spoil, message) in enumerate(faults):
        folder = shutil.copytree(original, tmp_path / str(number))
        spoil(folder / name)
        with refused(folder, f"{name}.* {message}"):
            run(str(number), epochs=1)

    as_released(tmp_path / "0")
    with refused(tmp_path / "0", r"model\.safetensors is missing"):
        run("0", epochs=1)
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        open_student(tmp_path / "1")
    weights = {name: 2 * x for name, x in load_file(original / "model.safetensors").items()}
    save_file(weights, original / "model.safetensors", {"format": "pt"})  # as after training it further
    assert open_student(original).model.lm_head.weight.equal(weights["model.decoder.embed_tokens.weight"])


def test_a_student_that_is_trained_again_is_scored_again(run, monkeypatch):
    (run(epochs=1).folder / "student.json").unlink()
    monkeypatch.setattr("attnkern.student._testing.score", lambda *texts: score(*texts) | {"bleu": -1})
    assert run(epochs=1).summary["test"]["bleu"] == -1


def test_translations_that_are_made_again_are_compared_again(run, monkeypatch):
    baseline = run("baseline", method="none", epochs=1).folder
    first = run(epochs=1, baseline=baseline)
    (first.folder / first.summary["test"]["translations"]).unlink()
    monkeypatch.setattr("attnkern.student._testing.paired_bootstrap", lambda *_: {"bleu_p": -1})
    assert run(epochs=1, baseline=baseline).summary["test"]["baseline"]["bleu_p"] == -1


@pytest.mark.parametrize("content", ["", '{"line": 4, "reason": "blank"}\n'])
def test_a_stores_list_of_skipped_lines_cannot_change_the_pairs(run, toy, tmp_path, content):
    maps = shutil.copytree(toy["test_maps"], tmp_path / "maps")
    (maps / "skipped.jsonl").write_text(content)
    with refused(tmp_path, r"skipped\.jsonl is damaged"):
        run(method="none", test_maps=maps)


def test_a_sweep_fails_the_cell_whose_weights_are_lost_until_they_return(study, tmp_path):  # noqa: F811
    def run():
        return sweep(path, out=tmp_path / "out", progress=False)

    path = study({"method": "none"})
    before = run().summary
    weights = tmp_path / "out/en-de/students/none.seed-0/model.safetensors"
    weights.rename(tmp_path / "aside")
    assert "model.safetensors is missing" in run().failed["en-de/none.seed-0"]
    (tmp_path / "aside").rename(weights)
    assert run().summary == before


@pytest.mark.parametrize("overwriting", [False, True])
def test_overwrite_is_refused_beside_a_running_sweep(study, tmp_path, monkeypatch, overwriting):  # noqa: F811
    path, out, fit, attempts = study({"method": "none"}), tmp_path / "out", _job.fit, []

    def meanwhile(*args, **kwargs):
        with refused(out, "another process is writing"):
            sweep(path, out=out, overwrite=True, progress=False)
        attempts.append("refused")
        return fit(*args, **kwargs)

    monkeypatch.setattr(_job, "fit", meanwhile)
    assert statuses(sweep(path, out=out, overwrite=overwriting, progress=False)) == {"none.seed-0": "done"}
    assert attempts == ["refused"]
