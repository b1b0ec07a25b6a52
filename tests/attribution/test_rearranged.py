"""The passes that are rearranged for a CPU, against the plain ones that a GPU runs, both in float64."""

import pytest
import torch

from attnkern._decoding.teacher import Teacher
from attnkern._decoding.tokens import Pair
from attnkern.attribution import _backward, _native, _parts, _zeroing
from attnkern.attribution._native import NativeEngine
from tests.models import SEQ2SEQ
from tests.probing.translators import translator

METHODS = ["input_x_gradient", "layer_gradient_x_activation", "deeplift", "value_zeroing"]
TOLERANCE = 1e-5  # of each row's largest value. T5's norm takes its variance in float32 whatever the dtype.
# With heads of 8, the first pair's queries and keys are multiplied in one order, and the second's in the other.
PAIRS = [
    Pair(line, [*range(4, 3 + sources), 1], [*range(20, 19 + targets), 1], range(0))
    for line, (sources, targets) in enumerate([(11, 9), (3, 4), (1, 1), (2, 6)], 1)
]


@pytest.fixture
def teacher(marian):
    def teacher(family, **settings):
        relu = {} if family in ("t5", "mt5") else {"activation_function": "relu"}
        return Teacher(translator(family, vocab_size=len(marian[1]), **relu | settings).double(), marian[1])

    return teacher


def scores(teacher, batch_size=32, methods=METHODS, threshold=0.0):
    engine = NativeEngine(teacher, methods, batch_size, threshold=threshold, exact_softmax=True, backend="reference")
    return {(one.pair.line, one.method): one.values.flatten(1) for one in engine.scores(PAIRS)}


def plain(teacher, methods=METHODS):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_native, "is_plain", lambda network: False)
        return scores(teacher, methods=methods)


def error(found, expected):
    assert found.keys() == expected.keys()
    rows = [
        (found[key] - values).abs().amax(1) / values.abs().amax(1).clamp(min=1e-300) for key, values in expected.items()
    ]
    return float(torch.cat(rows).max())


def gather_up_to(share, monkeypatch):
    for module in (_backward, _zeroing):
        monkeypatch.setattr(module, "MOST_ACTIVE", share)


@pytest.mark.parametrize("family", SEQ2SEQ)
def test_every_branch_gives_the_plain_result(family, teacher, monkeypatch):
    teacher = teacher(family)
    assert _parts.is_plain(teacher.network)
    expected = plain(teacher)
    for share in (0, 1):
        gather_up_to(share, monkeypatch)
        assert error(scores(teacher), expected) < TOLERANCE
    monkeypatch.setattr(_backward, "_TOGETHER", 3)
    assert error(scores(teacher, batch_size=1), expected) < TOLERANCE  # which splits the first pair's steps


def test_few_active_units_are_gathered_and_many_are_not(teacher):
    teacher = teacher("marian")
    blocks = [layer.feed_forward for layer in (*teacher.network.encoder.layers, *teacher.network.decoder.layers)]
    blocks[0].inputs[0].bias.sub_(2)
    blocks[-1].inputs[0].bias.sub_(2)
    blocks[1].inputs[0].bias.sub_(100)  # none is active
    blocks[-2].inputs[0].bias.sub_(100)
    assert error(scores(teacher), plain(teacher)) < TOLERANCE
    assert ["_by_unit" in vars(block.output) for block in blocks] == [True, True, False, True, True]


@pytest.mark.parametrize("method", ["saliency", "value_zeroing"])
def test_the_comparison_sees_a_lost_unit(method, teacher, monkeypatch):
    teacher = teacher("t5")
    gather_up_to(1, monkeypatch)
    _parts.by_unit(teacher.network.decoder.layers[1].feed_forward.output)[0] = 0
    assert error(scores(teacher, methods=[method]), plain(teacher, [method])) > 100 * TOLERANCE


@pytest.mark.parametrize("name", ["1.EncDecAttention.o", "2.layer_norm", "2.DenseReluDense", "2"])
def test_a_hooked_module_is_called_and_not_rearranged(name, marian, teacher):
    unhooked = teacher("t5")
    model = teacher("t5").model
    model.get_submodule(f"decoder.block.1.layer.{name}").register_forward_hook(lambda module, x, y: y.flip(-1))
    hooked = Teacher(model, marian[1])
    assert not _parts.is_plain(hooked.network)
    NativeEngine(hooked, ["saliency"], 1, backend="reference").check(PAIRS[0])
    assert error(scores(hooked, methods=["saliency"]), scores(unhooked, methods=["saliency"])) > 0.1


def test_small_distances_keep_their_digits_in_float32(marian):
    """Near the threshold of 1e-5, where 1 − cosine in float32 would be 1% off."""
    model = translator("t5", vocab_size=len(marian[1]))
    for block in model.decoder.block:
        block.layer[1].EncDecAttention.o.weight.data *= 0.02
    found, expected = (
        scores(Teacher(model.to(dtype), marian[1]), methods=["value_zeroing"])
        for dtype in (torch.float32, torch.float64)
    )
    assert error(found, expected) < 2e-4
    kept = scores(Teacher(model, marian[1]), methods=["value_zeroing"], threshold=1e-5)[1, "value_zeroing"]
    assert 0 < kept.count_nonzero() < kept.numel()
