import dataclasses

import pytest
import torch

from attnkern._core.errors import InputError
from attnkern._decoding import output, translate
from attnkern._decoding.packing import batches
from attnkern._decoding.rules import read_rules, unused_penalties
from attnkern._decoding.seq2seq.network import take_apart
from attnkern.probing._engine import PAPER_KINDS, Experiment
from attnkern.probing._transformer import TransformerEngine, check_against_model
from tests.models import EOS, SEQ2SEQ, START, build
from tests.probing.stepwise import step_by_step
from tests.probing.translators import sources, translator

ALL = Experiment(layers=(0, 1, 2))
SOURCES = sources([7, 3, 12, 1, 5, 9, 2, 6])


def run(model, experiment=ALL, inputs=SOURCES, cap=10, batch_size=8, backend="auto"):
    network = take_apart(model)
    rules = read_rules(model.generation_config, cap, network.positions)
    outcomes = dict(TransformerEngine(network, rules, experiment, backend).run(inputs, batch_size))
    return [outcomes[index] for index in range(len(inputs))]


def assert_agrees(model, experiment=ALL, inputs=SOURCES, cap=10):
    """Every winner is compared, not only whether it is the original token."""
    outcomes = run(model, experiment, inputs, cap)
    for source, outcome in zip(inputs, outcomes, strict=True):
        assert (outcome.tokens, outcome.winners) == step_by_step(model, source, experiment, cap)
    return outcomes


def share_preserved(outcomes, kind):
    flags = [a == b for outcome in outcomes for a, b in zip(outcome.tokens, outcome.winners[kind], strict=True)]
    return sum(flags) / len(flags)


def ending_early(model):
    """Make its commonest token an end token too, so that translations leave the batch at different steps."""
    seen = [set(outcome.tokens[1:]) - {outcome.tokens[0]} for outcome in run(model)]
    model.generation_config.eos_token_id = [EOS, max(range(48), key=lambda token: sum(token in s for s in seen))]
    return model


@pytest.mark.parametrize("family", SEQ2SEQ)
def test_agrees_with_the_plain_loop(family):
    scaled = {} if "t5" in family else {"scale_embedding": True}
    outcomes = assert_agrees(ending_early(translator(family, **scaled)))
    assert len({len(outcome.tokens) for outcome in outcomes}) >= 3
    for kind in PAPER_KINDS:
        assert 0.05 < share_preserved(outcomes, kind) < 0.97, kind


@pytest.mark.parametrize("family", ["t5", "marian"])
@pytest.mark.parametrize(("layers", "heads"), [((2,), None), ((0,), None), ((0, 2), (1, 2)), ((1, 2), (3,))])
def test_chosen_layers_and_heads(family, layers, heads):
    model, inputs = translator(family), SOURCES[:3]
    outcomes = assert_agrees(model, Experiment(layers, heads, seed=5), inputs)
    assert outcomes != run(model, dataclasses.replace(ALL, seed=5), inputs)
    assert share_preserved(outcomes, "zero_out") < 1


@pytest.mark.parametrize("family", ["t5", "marian"])
def test_a_translation_that_outgrows_its_cache(family, monkeypatch):
    monkeypatch.setattr(translate, "_FIRST_CAPACITY", 2)
    assert max(len(outcome.tokens) for outcome in assert_agrees(ending_early(translator(family)))) > 4


@pytest.mark.parametrize("family", ["t5", "marian"])
def test_batch_size_order_and_backend_change_nothing(family, monkeypatch):
    model = ending_early(translator(family))
    inputs = sources([4, 70, 9, 1, 4, 13, 6, 2, 30, 5], seed=3)
    expected = run(model, inputs=inputs, batch_size=64)
    assert run(model, inputs=inputs, batch_size=1) == expected
    assert run(model, inputs=inputs[::-1], batch_size=3) == expected[::-1]
    assert run(model, inputs=inputs, backend="reference") == expected
    monkeypatch.setattr(output, "_MOST_LOGITS", 5 * 48)
    assert run(model, inputs=inputs) == expected


def test_the_seed_moves_only_random_permute():
    model = translator("marian")
    first, second = run(model), run(model, dataclasses.replace(ALL, seed=1))
    moved = {k for a, b in zip(first, second, strict=True) for k in PAPER_KINDS if a.winners[k] != b.winners[k]}
    assert moved == {"random_permute"}


RULES = {
    "bad words": lambda seen: {"bad_words_ids": [[seen[0]], [EOS]]},
    "bad phrases": lambda seen: {"bad_words_ids": [seen[:2], seen[1:4]]},
    "suppressed": lambda seen: {"suppress_tokens": seen[:2]},
    "suppressed first": lambda seen: {"begin_suppress_tokens": seen[:1]},
    "suppressed after forced": lambda seen: {"forced_bos_token_id": seen[0], "begin_suppress_tokens": seen[1:2]},
    "no repeat 1": lambda seen: {"no_repeat_ngram_size": 1},
    "no repeat 2": lambda seen: {"no_repeat_ngram_size": 2},
    "no copy": lambda seen: {"encoder_no_repeat_ngram_size": 1},
    "min length": lambda seen: {"eos_token_id": seen[:2], "min_length": 4},
    "min new tokens": lambda seen: {"eos_token_id": seen[:2], "min_new_tokens": 4},
}


@pytest.mark.parametrize("name", RULES)
def test_bans_hold_in_both_passes(name, monkeypatch):
    monkeypatch.setattr(output, "_MOST_LOGITS", 7 * 48)  # bans must follow their rows into each chunk
    model, inputs = translator("bart"), SOURCES[:3]
    free = run(model, inputs=inputs)
    model.generation_config.update(**RULES[name](free[0].tokens))
    assert assert_agrees(model, inputs=inputs) != free


def test_forced_tokens_and_cut_translations():
    model = ending_early(translator("marian"))
    ends = model.generation_config.eos_token_id
    assert {(o.cut, o.tokens[-1] in ends) for o in run(model, cap=4)} == {(True, False), (False, True)}

    model.generation_config.update(forced_bos_token_id=7, forced_eos_token_id=EOS)
    outcomes = assert_agrees(model, cap=5)
    assert {outcome.cut for outcome in outcomes} == {True, False}
    for outcome in outcomes:
        assert outcome.tokens[0] == 7
        assert outcome.cut == (len(outcome.tokens) == 5)
        assert outcome.forced == [True, False, False, False, True][: len(outcome.tokens)]
    assert [outcome.forced for outcome in run(model, cap=2)] == [[True, True]] * len(SOURCES)


def test_the_cap_and_the_penalties_of_a_generation_config():
    config = build("marian").generation_config
    assert read_rules(config, None, None).max_new_tokens == 256
    assert unused_penalties(config) == []
    config.update(max_length=512, repetition_penalty=1.2)
    assert [read_rules(config, None, limit).max_new_tokens for limit in (None, 128)] == [511, 128]
    assert unused_penalties(config) == ["repetition_penalty"]
    with pytest.raises(InputError, match="only 128 positions"):
        read_rules(config, 129, 128)


def test_nothing_is_computed_twice_or_for_padding():
    model = ending_early(translator("marian"))
    rows = {}

    def count(name):
        return lambda module, args: rows.update({name: rows.get(name, 0) + args[0].shape[:-1].numel()})

    for name, module in model.model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(count(name))
    tokens = sum(len(outcome.tokens) for outcome in run(model, Experiment(layers=(1,))))
    assert rows["encoder.layers.0.fc1"] == rows["decoder.layers.2.encoder_attn.v_proj"] == sum(map(len, SOURCES))
    assert rows["decoder.layers.0.fc1"] == rows["decoder.layers.1.self_attn.q_proj"] == tokens
    assert rows["decoder.layers.1.fc1"] == rows["decoder.layers.2.fc1"] == 8 * tokens


def test_batches_are_bounded_in_rows_and_in_padded_tokens():
    assert list(batches([2, 50, 3, 10, 9, 1, 1], 3, 20)) == [[1], [3, 4], [2, 0, 5], [6]]


@pytest.mark.parametrize("family", SEQ2SEQ)
def test_a_model_that_is_not_the_sum_of_its_parts_is_refused(family):
    model = translator(family)
    check_against_model(take_apart(model), model, SOURCES[0], START, "auto")
    model.lm_head.register_forward_hook(lambda module, args, logits: logits * 1.01)
    with pytest.raises(InputError, match="another model"):
        check_against_model(take_apart(model), model, SOURCES[0], START, "auto")


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_model_of_another_kind_is_refused(family):
    with pytest.raises(InputError, match=f"'{family}' model"):
        take_apart(build(family))


def test_a_model_without_its_output_layer_is_refused():
    with pytest.raises(InputError, match="BartModel cannot translate"):
        take_apart(build("bart").model)


def test_scores_that_are_not_finite_are_an_error():
    model = translator("t5")
    model.lm_head.weight.data[9, 0] = torch.nan
    with pytest.raises(InputError, match="finite"):
        run(model)


@pytest.mark.parametrize("family", ["t5", "marian"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(family, dtype):
    model = translator(family)
    expected = run(model, cap=2)
    model.to(dtype)
    if family == "t5" and dtype == torch.float16:  # as from_pretrained leaves it
        for name, module in model.named_modules():
            if name.endswith(".wo"):
                module.float()
    check_against_model(take_apart(model), model, SOURCES[0], START, "auto")
    pairs = zip(run(model, cap=2), expected, strict=True)
    same = [a.winners[kind][0] == b.winners[kind][0] for a, b in pairs for kind in PAPER_KINDS]
    assert sum(same) > 0.8 * len(same)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["t5", "marian"])
def test_the_gpu_agrees_with_the_cpu(family):
    model = ending_early(translator(family))
    expected = run(model)
    assert run(model.cuda()) == expected
