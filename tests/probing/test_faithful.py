"""The differentiable counterfactual logits, against loops that change one step at a time, and the loss on them."""

import math
import runpy
import sys
from pathlib import Path

import pytest
import torch

import attnkern
from attnkern._fitting._loss import summed_loss
from attnkern.probing import counterfactual_logits, faithfulness_loss
from attnkern.probing._engine import PAPER_KINDS, Experiment
from attnkern.probing._lstm.model import LSTMTranslator, Shape
from attnkern.probing._lstm.moses import SPECIAL, Vocabulary
from tests.models import START, build, sentences
from tests.probing.language_models import language_model, last_logits, plain_copy
from tests.probing.stepwise import changed_within, plain_seq2seq
from tests.probing.translators import translator

SEED, LENGTHS = 5, [9, 4]
LABELS = torch.tensor([[7, 20, 9, 1], [11, 1, -100, -100]])


def assert_same(model, plain, found, expected):
    """The logits of the labelled steps, and every gradient of a random sum of them."""
    found = torch.stack([found[0], *found[1].values()], 2)[LABELS >= 0]
    expected = torch.stack(expected)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)
    direction = torch.randn(found.shape, generator=torch.Generator().manual_seed(0))
    for one, logits in ((model, found), (plain, expected)):
        one.zero_grad()
        logits.backward(direction)
    for (name, weight), other in zip(model.named_parameters(), plain.parameters(), strict=True):
        if other.grad is not None:
            tolerance = 1e-4 * max(float(other.grad.abs().max()), 1)
            torch.testing.assert_close(weight.grad, other.grad, atol=tolerance, rtol=0, msg=name)


@pytest.mark.parametrize(
    ("family", "layers", "first"), [("t5", (0, 1, 2), 0), ("marian", (0, 2), 2), ("m2m_100", (1,), 1)]
)
def test_an_encoder_decoder(family, layers, first):
    model, (ids, mask) = translator(family), sentences(LENGTHS)
    keys = (torch.arange(9) >= first) & mask.bool() if first else None
    found = counterfactual_logits(model, ids, LABELS, mask, kinds=PAPER_KINDS, keys=keys, layers=layers, seed=SEED)
    assert model.config._attn_implementation == "eager"

    (plain, cross), expected = plain_seq2seq(model), []

    def change(module, scores, weights):
        if any(module is cross[layer] for layer in layers):
            for row, kind in enumerate(PAPER_KINDS, 1):
                before = scores[row, :, -1].detach(), weights[row, :, -1].detach()
                weights[row, :, -1] = changed_within(kind, *before, range(first, scores.shape[-1]), SEED)

    for row, step in (LABELS >= 0).nonzero().tolist():
        source, prefix = ids[row, : LENGTHS[row]].repeat(8, 1), torch.tensor([[START, *LABELS[row, :step]]] * 8)
        expected.append(plain(source, decoder_input_ids=prefix, use_cache=False, change=change).logits[:, -1])
    assert_same(model, plain, found, expected)


@pytest.mark.parametrize(("family", "left", "first"), [("gpt2", False, 0), ("gemma2", True, 1), ("gpt_oss", False, 2)])
def test_a_decoder_only_model(family, left, first):
    model, (ids, mask) = language_model(family), sentences(LENGTHS, left=left)
    keys = (mask.cumsum(1) > first) & mask.bool() if first else None
    found = counterfactual_logits(model, ids, LABELS, mask, kinds=PAPER_KINDS, keys=keys, seed=SEED)
    plain, expected = plain_copy(model), []
    for row, step in (LABELS >= 0).nonzero().tolist():
        text = [*ids[row][mask[row] == 1].tolist(), *LABELS[row, :step].tolist()]
        expected.append(last_logits(plain, text, range(first, LENGTHS[row]), Experiment((0, 1)), SEED)[0])
    assert_same(model, plain, found, expected)


@torch.no_grad()
def test_a_mask_that_depends_on_the_tokens_is_each_kinds_own():
    model, (ids, _) = language_model("doge"), sentences([9])
    _, changed = counterfactual_logits(model, ids, LABELS[:1], kinds=["uniform"], layers=0)
    text = torch.cat([ids, LABELS[:1, :-1]], 1)
    columns = torch.arange(text.shape[1])[None]
    with attnkern.intervene(
        model, attnkern.Counterfactual("uniform", queries=columns == 11, keys=columns < 9), "decoder", layers=[0]
    ):
        expected = model(text, use_cache=False).logits[:, -1]
    torch.testing.assert_close(changed["uniform"][:, -1], expected, atol=2e-4, rtol=1e-4)


def lstm():
    words = Vocabulary([*SPECIAL, *map(str, range(44))])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = LSTMTranslator(Shape(16, 2, 0.0), words, words, "de", "en")
    for weight in (model.attention.weight, model.combine.weight, model.output.weight):
        weight.detach().mul_(8)  # so that attention matters, and some terms of the loss reach their cap
    return model


def test_a_translator():
    model, plain, (ids, mask), expected = lstm(), lstm(), sentences(LENGTHS), []
    found = counterfactual_logits(model, ids, LABELS, mask, kinds=PAPER_KINDS, seed=SEED)
    for row, length in enumerate(LENGTHS):
        keys, values, state = plain.encode(ids[row, None, :length], torch.zeros(1, length, dtype=torch.bool))
        for token in [plain.start, *LABELS[row][LABELS[row] >= 0][:-1]]:
            query, hidden, state = plain.advance(torch.tensor([token]), None, state)
            scores = query @ keys[0].T
            before = scores.detach(), scores.detach().softmax(-1)
            weights = [scores.softmax(-1), *(changed_within(x, *before, range(length), SEED) for x in PAPER_KINDS)]
            expected.append(plain.predict(hidden.expand(8, -1), torch.cat(weights) @ values[0]))
    assert_same(model, plain, found, expected)


def test_the_loss_on_a_worked_example():
    logits = torch.tensor([[[0.8, 0.2], [0.5, 0.5]]]).log()
    changed = {"zero_out_max": [0.5, 0.5], "uniform": [0.01, 0.99], "random_permute": [0.25, 0.75]}
    changed = {kind: torch.tensor([[p, p]]).log().requires_grad_() for kind, p in changed.items()}
    loss = faithfulness_loss(logits, changed, torch.tensor([[1, -100]]))  # the model prefers token 0
    assert loss.item() == pytest.approx(math.log(5) - 0.568 * math.log(2) - 0.285 * 2.5 - 0.142 * math.log(4))
    weak = faithfulness_loss(logits, changed, torch.tensor([[1, -100]]), strength=0.2)
    assert weak.item() - math.log(5) == pytest.approx(0.2 * (loss.item() - math.log(5)))
    loss.backward()
    assert [bool(x.grad.any()) for x in changed.values()] == [True, False, True]


@pytest.mark.parametrize("objective", ["faithful", "entropy"])
def test_the_lstm_trains_on_the_stated_loss(objective):
    model, plain, (ids, mask) = lstm(), lstm(), sentences(LENGTHS)
    model.objective, model.strength = objective, 0.3
    found = summed_loss(model(ids, LABELS.clamp(min=0), LENGTHS, [4, 2]), 0.0) / 6
    logits, changed = counterfactual_logits(plain, ids, LABELS, mask, seed=0)
    expected = faithfulness_loss(logits, changed, LABELS, strength=0.3)
    if objective == "entropy":
        expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), LABELS.flatten())
        for row, length in enumerate(LENGTHS):
            keys, _, state = plain.encode(ids[row, None, :length], torch.zeros(1, length, dtype=torch.bool))
            for token in [plain.start, *LABELS[row][LABELS[row] >= 0][:-1]]:
                query, _, state = plain.advance(torch.tensor([token]), None, state)
                expected = expected + 0.04 * torch.distributions.Categorical(logits=query[0] @ keys[0].T).entropy() / 6
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(loss, list(x.parameters())) for x, loss in ((model, found), (plain, expected)))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


class Noisy(LSTMTranslator):
    def predict(self, hidden, context):
        return super().predict(torch.nn.functional.dropout(hidden, 0.3, self.training), context)


def noisy(family):
    if family == "lstm":
        model = lstm()
        model.__class__ = Noisy
        return model
    rates = {"dropout": 0.2, "attention_dropout": 0.3}
    return build(family, **{"t5": {"dropout_rate": 0.2}, "gpt2": {"attn_pdrop": 0.3, "resid_pdrop": 0.2},
                            "m2m_100": {**rates, "decoder_layers": 4, "decoder_layerdrop": 0.5}}[family])  # fmt: skip


@pytest.mark.parametrize("family", ["t5", "m2m_100", "gpt2", "lstm"])
def test_in_train_mode_all_passes_share_one_dropout_and_the_next_call_draws_another(family):
    model, (ids, mask) = noisy(family).train(), sentences(LENGTHS)
    torch.manual_seed(0)
    draws = [counterfactual_logits(model, ids, LABELS, mask, keys=mask < 0, seed=0) for _ in range(3)]
    for logits, changed in draws:
        for same in changed.values():  # no key is flagged, so no weight changes
            torch.testing.assert_close(same, logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(draws[0][0], draws[1][0], atol=0.01)
    faithfulness_loss(*draws[0], LABELS).backward()
    logits, changed = counterfactual_logits(model, ids, LABELS, mask, kinds=["zero_out"])
    assert not torch.allclose(logits, changed["zero_out"], atol=0.01)


def test_each_call_draws_a_new_permutation():
    model, (ids, mask) = lstm(), sentences(LENGTHS)
    first, second = (counterfactual_logits(model, ids, LABELS, mask)[1] for _ in range(2))
    assert [kind for kind in first if not torch.equal(first[kind], second[kind])] == ["random_permute"]


def test_what_would_give_wrong_numbers_is_refused():
    ids, mask = sentences(LENGTHS)
    with pytest.raises(NotImplementedError, match="side by side"):
        counterfactual_logits(language_model("lfm2"), ids, LABELS, mask)
    model = language_model("gpt2")
    with pytest.raises(ValueError, match="prompts go in input_ids"):
        counterfactual_logits(model, ids, LABELS.flip(1), mask)
    with pytest.raises(ValueError, match="with no token"):
        counterfactual_logits(model, ids, LABELS, 1 - mask)
    with pytest.raises(ValueError, match="would not reach them"), attnkern.intervene(model, "uniform", "decoder"):
        counterfactual_logits(model, ids, LABELS, mask)
    model.transformer.register_forward_pre_hook(
        lambda _, x, rest: (x, {**rest, "position_ids": None}), with_kwargs=True
    )
    with pytest.raises(NotImplementedError, match="its logits would differ"):
        counterfactual_logits(model, ids, LABELS, mask)
    model = build("t5").train()
    with pytest.raises(ValueError, match=r"keys must be bool \[2, 9\]"):
        counterfactual_logits(model, ids, LABELS, keys=mask)
    with pytest.raises(ValueError, match="but there are logits for uniform"):
        faithfulness_loss(*counterfactual_logits(model, ids, LABELS, kinds=["uniform"]), LABELS)
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    with pytest.raises(ValueError, match="gradient_checkpointing_disable"):
        counterfactual_logits(model, ids, LABELS, mask)
    with pytest.raises(ValueError, match="padded on the right"):
        counterfactual_logits(lstm(), ids, LABELS, mask.flip(1))


@pytest.mark.pretrained
def test_the_example_lowers_its_loss(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("en").write_text("The house is small.\n")
    Path("de").write_text("Das Haus ist klein.\n")
    monkeypatch.setattr(sys, "argv", ["example", "en", "de", "--steps", "2", "--out", "tuned"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/train_faithful_t5.py"))
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0]
    assert Path("tuned/model.safetensors").exists()
