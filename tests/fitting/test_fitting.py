import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from attnkern._fitting import CHECKPOINT, Dropout, Prediction, Recipe, fit, join
from attnkern._fitting._batches import epoch_batches
from attnkern._fitting._dropout import draws
from attnkern._fitting._loss import summed_loss

RECIPE = Recipe(epochs=3, batch_size=4, learning_rate=0.05, warmup=0.2)


class Bigrams(nn.Module):
    """`fault(call)` runs before each training step, and scales its states."""

    def __init__(self, fault=lambda call: 1):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.dropout, self.fault, self.calls = nn.Embedding(6, 8), Dropout(0.2), fault, 0

    def forward(self, ids, labels):
        self.calls += self.training
        states = self.dropout(self.table(ids)) * (self.fault(self.calls) if self.training else 1)
        return Prediction(states.flatten(0, 1), labels.flatten(), self.table.weight)


class Shifts:
    def __init__(self, shift=1):
        self.ids = torch.randint(6, (18, 3), generator=torch.Generator().manual_seed(0))
        self.labels, self.lengths = (self.ids + shift) % 6, [(3, 3)] * 18

    def batch(self, indices):
        return {"ids": self.ids[indices], "labels": self.labels[indices]}


def run(model, folder, recipe=RECIPE, valid=1):
    folder.mkdir(exist_ok=True)
    options = {"seed": 0, "folder": folder, "group": join("cpu"), "checkpoint_steps": 2, "progress": False}
    return fit(model, Shifts(), Shifts(valid), recipe, **options)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_fused_loss_is_cross_entropy(smoothing):
    states, weight, bias = (torch.randn(size).double().requires_grad_() for size in ((600, 4), (5000, 4), (5000,)))
    labels = torch.randint(5000, (600,))  # three parts
    found = summed_loss(Prediction(states, labels, weight, bias), smoothing)
    expected = F.cross_entropy(F.linear(states, weight, bias), labels, reduction="sum", label_smoothing=smoothing)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(3 * loss, (states, weight, bias)) for loss in (found, expected)))


def test_dropout_drops_its_share_and_ranks_agree_on_it():
    def mask(step, mine):
        dropout = Dropout(0.1)
        dropout.draws = draws(7, step, torch.device("cpu"), 5, mine)
        return dropout(torch.ones(5, 101, 199)[mine])

    whole = mask(0, slice(None))
    assert (whole == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert whole.mean() == pytest.approx(1, abs=0.004)
    assert torch.equal(mask(0, slice(1, 5, 2)), whole[1::2])
    assert not torch.equal(mask(1, slice(None)), whole)


def test_an_epoch_has_each_pair_once_in_batches_of_like_length():
    generator = random.Random(0)
    lengths = [(length, length + generator.randint(0, 2)) for length in generator.choices(range(3, 60), k=2003)]
    batches = epoch_batches(lengths, 8, 0, 0)
    assert sorted(index for batch in batches for index in batch) == list(range(2003))
    padded = sum(len(batch) * max(lengths[index][1] for index in batch) for batch in batches)
    assert padded < 1.03 * sum(source for _, source in lengths)
    assert batches == epoch_batches(lengths, 8, 0, 0) != epoch_batches(lengths, 8, 0, 1)


def test_the_rate_rises_and_falls():
    assert [RECIPE.rate(step, 10) / 0.05 for step in (0, 1, 2, 6, 9)] == pytest.approx([0.5, 1, 1, 0.5, 0.125])
    assert dataclasses.replace(RECIPE, decay=False).rate(9, 10) == 0.05


def test_max_steps_ends_within_an_epoch(tmp_path):
    epochs = run(Bigrams(), tmp_path, dataclasses.replace(RECIPE, max_steps=7))
    assert [epoch["step"] for epoch in epochs] == [5, 7]


def test_early_stopping_keeps_the_best_weights(tmp_path):
    model, valid = Bigrams(), Shifts(3)
    epochs = run(model, tmp_path, dataclasses.replace(RECIPE, epochs=60, patience=2, label_smoothing=0.0), valid=3)
    losses = [epoch["valid_loss"] for epoch in epochs]
    assert losses.index(min(losses)) == len(losses) - 3 < 57
    assert summed_loss(model(valid.ids, valid.labels), 0.0).item() / 54 == pytest.approx(min(losses))


@pytest.mark.parametrize("call", [1, 4, 6, 13])
def test_an_interrupted_run_resumes_bit_for_bit(tmp_path, call):
    def interrupt(count):
        if count == call:
            raise KeyboardInterrupt
        return 1

    clean, resumed = Bigrams(), Bigrams()
    expected = run(clean, tmp_path / "clean")
    with pytest.raises(KeyboardInterrupt):
        run(Bigrams(interrupt), tmp_path / "resumed")
    assert run(resumed, tmp_path / "resumed") == expected
    assert resumed.calls == 15 - {1: 0, 4: 2, 6: 5, 13: 12}[call]
    assert torch.equal(resumed.table.weight, clean.table.weight)


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_checkpoint(tmp_path):
    with pytest.raises(ValueError, match=r"loss of step 8 is not finite.*last good checkpoint"):
        run(Bigrams(lambda call: torch.nan if call == 8 else 1), tmp_path / "broken")
    assert run(Bigrams(), tmp_path / "broken") == run(Bigrams(), tmp_path / "clean")


def test_a_damaged_checkpoint_is_named(tmp_path):
    run(Bigrams(), tmp_path)
    (tmp_path / CHECKPOINT).write_bytes((tmp_path / CHECKPOINT).read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{CHECKPOINT} is damaged"):
        run(Bigrams(), tmp_path)
