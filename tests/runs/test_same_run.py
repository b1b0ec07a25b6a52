"""A model with the same weights and vocabulary may still be another model."""

import json
import shutil

import accelerate
import pytest
import torch

from attnkern._core.errors import InputError
from attnkern._decoding.behaviour import config_settings
from attnkern.attribution import attribute
from attnkern.probing import probe
from attnkern.student import sweep, train
from tests.attribution.teachers import corpus, marian_tokenizer
from tests.damage import as_released, edit_json, refused
from tests.models import SEQ2SEQ, batch, build
from tests.probing.translators import translator
from tests.student.test_sweep import HEAD

SOURCES, TARGETS = corpus(4)
STUDIES = {
    "probe": lambda model, **options: probe(model, SOURCES, target_lang="de", max_new_tokens=3, **options),
    "attribute": lambda model, **options: attribute(
        model, SOURCES, TARGETS, method="attention", shard_size=2, **options
    ),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return marian_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def model(tokenizer):
    return translator("marian", vocab_size=len(tokenizer), tie_word_embeddings=False)


@pytest.fixture
def saved(model, tokenizer, tmp_path):
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture(params=STUDIES)
def run(request, tmp_path):
    return lambda model, **options: STUDIES[request.param](model, out=tmp_path / "run", progress=False, **options)


def test_another_activation_is_another_run_and_another_dropout_is_not(run, saved, model, tokenizer):
    first = run(saved)
    edit_json(saved / "config.json", dropout=0.5, use_cache=False, transformers_version="5.99.0")
    assert run(saved).summary == run(model, tokenizer=tokenizer).summary == first.summary
    edit_json(saved / "config.json", activation_function="relu")
    with refused(first.folder, r"a different run: it differs in config\.activation_function"):
        run(saved)


def test_a_changed_module_is_another_run(run, model, tokenizer):
    folder = run(model, tokenizer=tokenizer).folder
    model.model.encoder.layers[0].fc2.register_forward_hook(lambda module, x, y: 0 * y)
    with refused(folder, "a different run: it differs in sample_output"):
        run(model, tokenizer=tokenizer)


def test_other_rules_of_the_tokenizer_are_another_run(run, saved):
    folder = run(saved).folder
    shutil.copy(saved / "target.spm", saved / "source.spm")
    with refused(folder, "a different run: it differs in token_ids"):
        run(saved)


def test_rounding_is_not_another_run(run, saved):
    path = run(saved).folder / "run.json"
    extra = json.loads(path.read_bytes())["extra_settings"]
    edit_json(path, extra_settings=extra | {"sample_output": [x + 1e-3 for x in extra["sample_output"]]})
    assert run(saved).summary


def test_a_store_without_the_record_resumes_and_is_held_to_it_from_then_on(saved, tmp_path):
    def run():
        return STUDIES["attribute"](saved, out=tmp_path / "maps", progress=False)

    as_released(folder := run().folder)
    for name in ("summary.json", "shard-000001.safetensors"):
        (folder / name).unlink()
    assert run().summary["pairs"] == 4
    edit_json(saved / "config.json", scale_embedding=True)
    with refused(folder, "a different run"):
        run()


def test_a_student_knows_which_teacher_made_its_maps(saved, tmp_path):
    def maps(name):
        return STUDIES["attribute"](saved, out=tmp_path / name, progress=False).folder

    def student(**options):
        shape = {"width": 8, "feed_forward": 8, "layers": 1}
        return train(
            saved, SOURCES, TARGETS, out=tmp_path / "student", shape=shape, epochs=1, progress=False, **options
        )

    folder = student(maps=(before := maps("before"))).folder
    edit_json(saved / "config.json", activation_function="relu")
    after = maps("after")
    with refused(folder, "a different run"):
        student(maps=after)
    with refused(folder, r"differ in config\.activation_function"):
        student(maps=before, test_source=SOURCES, test_target=TARGETS, test_maps=after)


def test_a_sweep_knows_its_teacher(saved, tmp_path):
    (tmp_path / "pairs.tsv").write_text("en\tde\n" + "".join(map("{}\t{}\n".format, *corpus(13))), encoding="utf-8")
    (tmp_path / "study.toml").write_text(HEAD.replace("TEACHER", str(saved)) + '[[grid]]\nmethod = "none"\n')
    sweep(tmp_path / "study.toml", out=tmp_path / "out", progress=False)
    edit_json(saved / "config.json", activation_function="relu")
    with refused(tmp_path / "out/en-de", "a different run"):
        sweep(tmp_path / "study.toml", out=tmp_path / "out", progress=False)


def other_value(value):
    if isinstance(value, str):
        return "silu"
    return not value if isinstance(value, bool) else 2 * value or 1


@pytest.mark.parametrize("family", SEQ2SEQ)
@torch.no_grad()
def test_every_field_of_a_config_that_changes_the_logits_is_recorded(family):
    model, inputs = build(family), batch(family, (40, 3, 5))
    expected, tried = model(**inputs).logits, []
    for name, value in model.config.to_dict().items():
        if name.startswith("_") or not isinstance(value, int | float | str):
            continue
        try:
            config = type(model.config).from_dict(model.config.to_dict() | {name: other_value(value)})
            other = type(model)(config).eval()
            other.load_state_dict(model.state_dict())
            found = other(**inputs, return_dict=True).logits
        except Exception:  # no model with these weights has that value
            continue
        if not torch.allclose(found, expected, atol=1e-3, rtol=1e-3):
            tried.append(name)
            assert config_settings(config) != config_settings(model.config), name
    assert tried


def test_an_offloaded_model_is_refused_in_one_line(run, model, tokenizer, tmp_path):
    accelerate.disk_offload(model, tmp_path / "offloaded", execution_device="cpu")
    with pytest.raises(InputError, match=r"^this model is offloaded: .* without device_map\.$"):
        run(model, tokenizer=tokenizer)
    with pytest.raises(InputError, match="is offloaded"):
        train(model, SOURCES, TARGETS, tokenizer=tokenizer, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
