"""A model of one's own: the example in the docs."""

import contextlib

import pytest
import torch

from attnkern._core.errors import InputError
from attnkern.probing import probe
from attnkern.probing._engine import PAPER_KINDS, sentence_seed
from tests.probing.stepwise import assert_record, changed_weights, judged
from tests.test_docs import run_examples


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("example")):
        return run_examples("docs/own-models.md")


@pytest.fixture
def model(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return example["GRUTranslator"]()


@torch.no_grad()
def one_at_a_time(model, source, steps):
    """The example feeds its context back in, and must be given the original one."""
    keys, values, state = model.encode(torch.tensor([source]), torch.zeros(1, len(source), dtype=torch.bool))
    tokens, logits, attention, contexts = [model.start], [], [], torch.zeros_like(values[:, 0])
    while tokens[-1] != model.end and len(tokens) <= steps:
        query, hidden, state = model.advance(torch.tensor(tokens[-1:]), contexts[:1], state)
        scores = query @ keys[0].T
        changed = [changed_weights(kind, scores, sentence_seed(0, source)) for kind in PAPER_KINDS]
        attention.append(torch.cat([scores.softmax(-1), *changed]))
        contexts = attention[-1] @ values[0]
        logits.append(model.predict(hidden.expand(len(contexts), -1), contexts))
        logits[-1][:, model.banned] = -torch.inf
        tokens.append(int(logits[-1][0].argmax()))
    return judged(tokens[1:], logits, attention)


def test_the_example_agrees_with_the_plain_loop(example, model):
    assert example["result"].summary["sentences"]["probed"] == 2
    for weight in model.parameters():  # so that the context matters
        weight.detach().mul_(4)
    texts = ["ein Hund", "die Katze schläft", "Katze", "der Hund schläft ein", "die ein der Katze Hund"]
    records = list(probe(model, texts, max_new_tokens=8, progress=False).sentences())
    assert len({len(record["tokens"]) for record in records}) > 1
    assert not all(flag for record in records for flag in record["preserved"]["uniform"])
    for record in records:
        assert_record(record, one_at_a_time(model, record["source_ids"], 8), model.target_vocabulary.__getitem__)


def test_a_cut_source_keeps_its_end_token(model):
    [record] = probe(model, ["die Katze schläft ein"], max_source_tokens=3, truncate=True).sentences()
    assert (record["source_tokens"], record["source_cut"]) == (["die", "Katze", "</s>"], 5)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"predict": lambda hidden, context: hidden}, {}, r"predict must return its logits as a tensor \[1, 9\]"),
        ({"advance": lambda tokens, context, state: (context[0], context, state)}, {}, "advance must return its query"),
        ({"encode": lambda source, padding: (None, None, None)}, {}, "encode must return its keys .* not NoneType"),
        ({"source_ids": lambda text: [99]}, {}, "source_ids gave token 99"),
        ({"end": 99}, {}, "start, end or banned"),
        ({"target_lang": None}, {}, "`target_lang`"),
        ({}, {"reference": ["a dog"]}, "must define target_ids"),
        ({}, {"device": "cpu"}, "used as it is"),
    ],
)
def test_a_mistake_is_named(model, changes, options, message):
    vars(model).update(changes)
    with pytest.raises(InputError, match=message):
        probe(model, ["ein Hund"], progress=False, **options)
