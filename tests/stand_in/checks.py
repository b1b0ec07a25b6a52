"""Every study on the stand-in device, against the same study on the CPU. test_stand_in.py runs this file."""

import copy
import dataclasses
import itertools
import sys
from collections import Counter

import pytest
import torch

import attnkern
from attnkern._core.errors import InputError
from attnkern._decoding.transfer import download, upload
from attnkern._fitting._loop import _Trainer
from attnkern.attribution import METHODS, attribute, open_maps
from attnkern.probing import _train, probe, train_lstm
from attnkern.probing._lstm import model as _lstm
from attnkern.student import open_student, sweep, train
from tests.attribution.teachers import corpus, marian_tokenizer, need_inseq
from tests.models import CAUSAL, SEQ2SEQ, build, prompts
from tests.probing.translators import translator
from tests.same_results import assert_same_losses, assert_same_maps, assert_same_records
from tests.stand_in import device
from tests.stand_in.device import DEVICE
from tests.student.test_sweep import HEAD

SOURCES, TARGETS = corpus(16, longest=4)
SHAPE = {"width": 16, "feed_forward": 32, "layers": 2}
BOTH = ("cpu", DEVICE)

pytestmark = pytest.mark.filterwarnings(
    "ignore:Recommended. pip install sacremoses", "error:attnkern is using its slow"
)


@pytest.fixture(scope="module", autouse=True)
def _installed():
    device.install()


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return marian_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def teacher(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    translator("marian", vocab_size=len(tokenizer), tie_word_embeddings=False).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def run(tmp_path):
    """Calls a study quietly, in a new folder unless `out` names one."""
    names = map(str, itertools.count())
    return lambda study, *args, out=None, **options: study(
        *args, out=tmp_path / (out or next(names)), progress=False, **options
    )


@pytest.fixture(scope="module")
def maps(teacher, tmp_path_factory):
    out = tmp_path_factory.mktemp("maps")
    return attribute(teacher, SOURCES, TARGETS, method="attention", out=out, device="cpu", progress=False).folder


@pytest.fixture
def student(run, teacher, maps):
    options = {"maps": maps, "shape": SHAPE, "epochs": 1, "batch_size": 4, "device": DEVICE}
    return lambda **changes: run(train, teacher, SOURCES, TARGETS, **{**options, **changes})


@pytest.fixture
def lstm(run, monkeypatch):
    monkeypatch.delitem(sys.modules, "sacremoses", raising=False)  # which only the LSTM needs
    small = dataclasses.replace(_train.SIZES["small"], shape=_lstm.Shape(16, 2, 0.1), least_count=1)
    monkeypatch.setitem(_train.SIZES, "small", small)
    options = {"source_lang": "en", "target_lang": "de", "epochs": 1, "batch_size": 4, "device": DEVICE}
    return lambda **changes: run(train_lstm, SOURCES, TARGETS, **{**options, **changes})


def waits_of(work):
    """How often each place waited."""
    device.waits.clear()
    work()
    return Counter(device.waits)


def assert_waits_grow_by(count, work, less, more):
    """What `work` does once, such as loading a model, cancels."""
    added = waits_of(lambda: work(more))
    added.subtract(waits_of(lambda: work(less)))
    assert added.total() == count, +added


# The device itself

FAULTS = {
    "arithmetic": lambda x: x + torch.ones(3),
    "a product": lambda x: torch.ones(2, 3) @ x,
    "a list of tensors": lambda x: torch.cat([x, torch.ones(3)]),
    "a mask": lambda x: x.masked_fill(torch.ones(3, dtype=torch.bool), 0),
    "ids": lambda x: torch.nn.functional.embedding(torch.tensor([0]), x[None]),
    "indices into the host": lambda x: torch.ones(3)[x.long()],
    "a sum on the host": lambda x: torch.zeros(()).add_(x.sum()),
    "a generator": lambda x: x.normal_(generator=torch.Generator()),
    "numpy": lambda x: x.numpy(),
}
WAITS = {
    "item": (1, lambda x: x[0].item()),
    "tolist": (1, lambda x: x.tolist()),
    "if": (1, lambda x: bool(x.any())),
    "equal": (1, lambda x: torch.equal(x, x)),
    "nonzero": (1, lambda x: x.nonzero()),
    "unique": (1, lambda x: x.unique()),
    "a mask as index": (1, lambda x: x[x > 0]),
    "a list as index": (1, lambda x: x[[0, 2]]),
    "a host tensor as index": (1, lambda x: x[torch.tensor([0, 2])]),
    "a new tensor": (1, lambda x: x.new_tensor([1.0, 2.0])),
    "download": (1, lambda x: download([x, x > 0, x.long()])),
    "upload": (0, lambda x: upload([1, 2], x.device)),
    "arithmetic": (0, lambda x: (x * torch.tensor(2.0)).softmax(0)[x.long()]),
}


@pytest.mark.parametrize("name", FAULTS)
def test_mixed_devices_are_refused(name):
    FAULTS[name](torch.ones(3))
    with pytest.raises((RuntimeError, TypeError), match="device"):
        FAULTS[name](torch.ones(3, device=DEVICE))


@pytest.mark.parametrize("name", WAITS)
def test_waits_are_counted(name):
    count, work = WAITS[name]
    x = torch.ones(3, device=DEVICE)
    assert waits_of(lambda: work(x)).total() == count


def test_a_download_keeps_each_shape_and_dtype():
    matrix = torch.randn(3, 4)
    tensors = [matrix[0] > 0, matrix.T, torch.tensor(2**40), matrix.bfloat16()[:, 1], matrix[:0], matrix[:1, 2]]
    remote = matrix.to(DEVICE)
    moved = [remote[0] > 0, remote.T, tensors[2].to(DEVICE), remote.bfloat16()[:, 1], remote[:0], remote[:1, 2]]
    torch.testing.assert_close(download([*moved, matrix]), [*tensors, matrix], rtol=0, atol=0)


# The probe


@pytest.mark.parametrize(
    "options", [{}, {"reference": TARGETS[:4], "sweep": "heads", "layers": "last", "heads": "0,1", "permutations": 2}]
)
def test_the_probe(run, teacher, options):
    options = {"target_lang": "de", "max_new_tokens": 12, **options}
    expected, found = (run(probe, teacher, SOURCES[:4], device=name, **options) for name in BOTH)
    assert found.summary["sentences"]["probed"] >= 2
    assert found.summary["environments"][0].items() >= {"device": DEVICE, "backend": "triton"}.items()
    assert_same_records(found, expected)


def test_the_probe_in_bfloat16(run, teacher):
    found = run(probe, teacher, SOURCES[:2], target_lang="de", max_new_tokens=4, device=DEVICE, dtype="bfloat16")
    assert (found.summary["sentences"]["probed"], found.summary["settings"]["dtype"]) == (2, "bfloat16")


@pytest.mark.parametrize("family", ["marian", "t5", "m2m_100"])
def test_a_decoding_step_waits_once(run, tokenizer, family):
    model = translator(family, vocab_size=len(tokenizer)).to(DEVICE)
    model.generation_config.update(min_new_tokens=8, no_repeat_ngram_size=2)  # so that every step has bans

    def work(steps):
        run(probe, model, SOURCES[:3], tokenizer=tokenizer, target_lang="de", kinds="uniform", max_new_tokens=steps)

    assert_waits_grow_by(5, work, 3, 8)


def test_a_model_on_two_devices_is_refused(run, tokenizer):
    model = translator("marian", vocab_size=len(tokenizer))
    model.model.decoder.layers.to(DEVICE)
    with pytest.raises(InputError, match="spread over card:0 and cpu"):
        run(probe, model, SOURCES, tokenizer=tokenizer, target_lang="de")
    with pytest.raises(InputError, match="spread over card:0 and cpu"):
        run(attribute, model, SOURCES, TARGETS, tokenizer=tokenizer, method="attention")


# Attribution


def test_every_method(run, teacher):
    options = {"method": METHODS, "steps": 3, "samples": 2, "exact_softmax": True}
    expected, found = (run(attribute, teacher, SOURCES[:3], TARGETS[:3], device=name, **options) for name in BOTH)
    for method in METHODS:
        assert_same_maps(found, expected, method)


def test_maps_of_the_teachers_own_translations(run, teacher):
    options = {"method": "saliency", "generate": True, "max_new_tokens": 5, "reduce": "l2"}
    expected, found = (run(attribute, teacher, SOURCES[:3], device=name, **options) for name in BOTH)
    assert_same_maps(found, expected, "saliency")


def test_inseq_is_given_a_device_that_it_knows(run, teacher, monkeypatch):
    inseq = need_inseq()
    # Its table has "cuda" and no "cuda:0".
    monkeypatch.setitem(inseq.utils.torch_utils.TORCH_BACKEND_DEVICE_MAP, DEVICE, (lambda: True, lambda: True))
    options = {"method": "saliency", "engine": "inseq"}
    expected, found = (run(attribute, teacher, SOURCES[:1], TARGETS[:1], device=name, **options) for name in BOTH)
    assert_same_maps(found, expected, "saliency")


@pytest.mark.parametrize(("family", "attention"), [("marian", "sdpa"), ("t5", "sdpa"), ("m2m_100", "eager")])
def test_a_shard_of_maps_waits_once_for_all_its_batches_and_methods(run, tokenizer, family, attention):
    model = translator(family, vocab_size=len(tokenizer), attn_implementation=attention).to(DEVICE)
    options = {"tokenizer": tokenizer, "method": METHODS, "steps": 2, "samples": 1, "shard_size": 2}
    assert_waits_grow_by(1, lambda pairs: run(attribute, model, SOURCES[:pairs], TARGETS[:pairs], **options), 1, 4)


def test_a_check_that_was_put_off_still_stops_the_shard(run, tokenizer, tmp_path):
    model = translator("marian", vocab_size=len(tokenizer)).to(DEVICE)
    model.lm_head.register_forward_hook(lambda module, x, y: y.flip(-1))
    with pytest.raises(InputError, match="another model"):
        run(attribute, model, SOURCES[:2], TARGETS[:2], tokenizer=tokenizer, method="attention", out="maps")
    assert not list(tmp_path.glob("maps/shard*"))


# Training


def test_a_student_and_its_test(student, maps):
    options = {"site": "cross", "beams": 2, "test_source": SOURCES, "test_target": TARGETS, "test_maps": maps}
    expected, found = (student(device=name, **options) for name in BOTH)
    assert_same_losses(found, expected)
    assert found.summary["test"]["chrf"] == expected.summary["test"]["chrf"]


def test_a_student_resumes_in_bfloat16(student, monkeypatch):
    options, step, taken = {"precision": "bfloat16", "epochs": 2, "checkpoint_steps": 1}, _Trainer.step, []
    whole = student(**options)

    def stop_once(trainer, *rest):
        taken.append(trainer.state.step)
        if len(taken) == 6:
            raise KeyboardInterrupt
        step(trainer, *rest)

    monkeypatch.setattr(_Trainer, "step", stop_once)
    with pytest.raises(KeyboardInterrupt):
        student(out="resumed", **options)
    assert student(out="resumed", **options).summary["epochs"] == whole.summary["epochs"]
    assert taken == [0, 1, 2, 3, 4, 5, 5, 6, 7]
    assert whole.summary["epochs"] != student(epochs=2).summary["epochs"]  # so autocast was at work


@pytest.mark.parametrize("options", [{"method": "none"}, {"site": "encoder"}, {"site": "cross", "heads": "even"}])
def test_a_students_training_step_waits_once(student, options):
    assert_waits_grow_by(3, lambda size: student(batch_size=size, precision="bfloat16", **options), 8, 3)  # of 15 pairs


def test_a_students_decoding_step_waits_once(student, maps):
    loaded = open_student(student(site="cross").folder, DEVICE)
    loaded.model.generation_config.suppress_tokens.append(loaded.model.config.eos_token_id)

    def work(steps):
        loaded.model.generation_config.max_new_tokens = steps
        loaded.translate(SOURCES, [entry.map for entry in open_maps(maps)])

    assert_waits_grow_by(5, work, 3, 8)


def test_the_lstm_trains_and_is_probed(run, lstm):
    expected, found = (lstm(device=name) for name in BOTH)
    assert_same_losses(found, expected)
    expected, found = (run(probe, found.folder, SOURCES[:3], device=name, max_new_tokens=5) for name in BOTH)
    assert_same_records(found, expected)


def test_the_lstms_steps_wait_once(run, lstm):
    assert_waits_grow_by(3, lambda size: lstm(batch_size=size, precision="bfloat16"), 8, 3)
    folder = lstm().folder

    def work(words):
        run(probe, folder, SOURCES[:2], reference=["Hund", "Hund " * words], device=DEVICE)

    assert_waits_grow_by(5, work, 3, 8)


def test_the_lstm_names_the_library_that_it_lacks(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "sacremoses", None)
    with pytest.raises(InputError, match="pip install sacremoses"):
        run(train_lstm, SOURCES, TARGETS, source_lang="en", target_lang="de")


def test_a_sweep(run, teacher, tmp_path):
    for name, lines in (("text.en", SOURCES), ("text.de", TARGETS)):
        (tmp_path / name).write_text("\n".join(lines[:13]), encoding="utf-8")
    head = HEAD.replace("TEACHER", str(teacher)).replace('"pairs.tsv"', '"text.en", target = "text.de"')
    (tmp_path / "study.toml").write_text(head + '[[grid]]\nmethod = ["saliency", "random"]\n')
    found = run(sweep, tmp_path / "study.toml", device=DEVICE, precision="bfloat16")
    assert not found.failed
    assert [cell["precision"] for cell in found.summary["tasks"][0]["cells"]] == ["bfloat16"] * 3


# Interventions


@pytest.mark.parametrize("family", [*SEQ2SEQ, *CAUSAL])
def test_intervene(family):
    def generate(name):
        model, inputs = build(family).to(name), {key: x.to(name) for key, x in prompts(family).items()}
        with attnkern.intervene(model, attnkern.Counterfactual("random_permute", seed=torch.arange(3)), site="decoder"):
            return model.generate(**inputs, max_new_tokens=3, num_beams=2).tolist()

    assert generate(DEVICE) == generate("cpu")


@pytest.mark.parametrize("site", ["encoder", "cross"])
def test_inject_takes_maps_from_the_host(site):
    model, inputs = attnkern.inject(build("marian"), site=site), prompts("marian")
    options = {"attribution": [torch.rand(4, length) for length in (7, 3, 5)], "max_new_tokens": 3}
    found = copy.deepcopy(model).to(DEVICE).generate(**{key: x.to(DEVICE) for key, x in inputs.items()}, **options)
    assert found.tolist() == model.generate(**inputs, **options).tolist()
