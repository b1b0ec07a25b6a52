"""The search: what it stores is replayed in plain loops that take one step at a time."""

import pytest
import torch

from attnkern._core.errors import InputError
from attnkern.probing import probe
from tests.models import START
from tests.probing.language_models import byte_tokenizer, language_model, plain_copy
from tests.probing.stepwise import plain_seq2seq
from tests.probing.test_faithful import lstm
from tests.probing.translators import marian_tokenizer, translator

TEXTS = ["The cat sat on the hill.", "A dog", "Two men are here."]
NUMBERS = ["3 14 15 9 26 5 35", "8 9 7", "2", "32 38 4 6 26 43"]


@pytest.fixture
def run(tmp_path):
    def run(model, source=TEXTS, out="run", **options):
        options = {"search": 6, "max_new_tokens": 5, "target_lang": "en", "kinds": "zero_out_max", **options}
        return probe(model, source, out=tmp_path / out, progress=False, **options)

    return run


def seq2seq_step(model):
    """A function of a record, a step and `change(layer, weights [H, S], allowed)`, that gives the step's logits."""
    plain, cross = plain_seq2seq(model)

    def logits(record, step, change):
        def at_last_position(module, scores, weights):
            if module in cross:
                change(cross.index(module), weights[0, :, -1], torch.ones(weights.shape[-1], dtype=torch.bool))

        ids, prefix = torch.tensor([record["source_ids"]]), torch.tensor([[START, *record["token_ids"][:step]]])
        return plain(ids, decoder_input_ids=prefix, use_cache=False, change=at_last_position).logits[0, -1]

    return logits


def causal_step(model):
    plain = plain_copy(model)

    def logits(record, step, change):
        def at_last_position(layer, scores, weights, allowed):
            change(layer, (weights := weights.clone())[0, :, -1], allowed)
            return weights

        ids = torch.tensor([record["source_ids"] + record["token_ids"][:step]])
        return plain(ids, attention_mask=torch.ones_like(ids), use_cache=False, change=at_last_position).logits[0, -1]

    return logits


def lstm_step(model):
    def logits(record, step, change):
        ids = torch.tensor([record["source_ids"]])
        keys, values, state = model.encode(ids, ids < 0)
        for token in [model.start, *record["token_ids"][:step]]:
            query, hidden, state = model.advance(torch.tensor([token]), None, state)
        change(0, weights := (query @ keys[0].T).softmax(-1), ids[0] >= 0)
        return model.predict(hidden, weights @ values[0])[0].index_fill(0, torch.tensor(model.banned), -torch.inf)

    return logits


@torch.no_grad()
def assert_replays(result, logits):
    outcomes = {
        replay_step(result, logits, record, step)
        for record in result.sentences()
        for step in range(len(record["tokens"]))
    }
    assert (True, False) not in outcomes
    assert (False, True) in outcomes  # the search finds what removing the keys does not


def replay_step(result, logits, record, step):
    """Whether the token is preserved with the top keys removed, and by the search."""
    settings, token = result.summary["settings"], record["token_ids"][step]
    heads, forbidden, removed = settings["heads"] or slice(None), {}, {}
    keys = slice(*record["sentence_span"]) if settings.get("keys") == "sentence" else slice(len(record["source_ids"]))

    def read(layer, weights, allowed):
        if layer in settings["layers"]:
            p = weights[heads, keys] * allowed[keys]
            top = p.topk(min(settings["forbid"], p.shape[1])).indices
            forbidden[layer] = torch.zeros_like(p, dtype=torch.bool).scatter(1, top, True) | ~allowed[keys]
            rest = p.masked_fill(forbidden[layer], 0)
            removed[layer] = rest / rest.sum(1, keepdim=True).clamp(min=1e-30)

    def replay(row, shares, tolerance):
        def change(layer, weights, allowed):
            if layer in shares:
                weights[heads, keys] = weights[heads, keys].sum(1, keepdim=True) * shares[layer]

        log_p = logits(record, step, change).log_softmax(0)
        stored = record["logprob"][step] + record["logprob_change"][row][step]
        assert stored == pytest.approx(float(log_p[token]), abs=tolerance)
        assert record["preserved"][row][step] == (log_p.argmax() == token)

    logits(record, step, read)
    replay("top_removed", removed, 0.03)  # the probe rounds these weights to float16
    found = result.found(record, step)
    assert record["preserved"]["search"][step] == (found is not None)
    if found is not None:
        shares = {layer: torch.from_numpy(weights) for layer, weights in found}
        assert list(shares) == settings["layers"]
        for layer, share in shares.items():
            assert not share[forbidden[layer]].any()
            assert share.min() >= 0
            torch.testing.assert_close(share.sum(1), (~forbidden[layer]).any(1).float(), atol=1e-3, rtol=0)
        replay("search", shares, 5e-4)
    return record["preserved"]["top_removed"][step], found is not None


def attentive_lstm():
    model = lstm().eval()
    model.attention.weight.detach().mul_(8)
    model.combine.weight.detach()[:, 16:] *= 0.2  # the decoder's own state
    return model


@pytest.mark.parametrize("forbid", [1, 3])
def test_an_lstm(run, forbid):
    model = attentive_lstm()
    result = run(model, NUMBERS, forbid=forbid, batch_size=1, max_new_tokens=10)  # 8 steps are searched at a time
    assert_replays(result, lstm_step(model))
    if forbid == 1:
        assert all(x["preserved"]["top_removed"] == x["preserved"]["zero_out_max"] for x in result.sentences())


def test_the_search_is_adam_on_one_steps_scores(run):
    model, taken = attentive_lstm(), []
    for record in run(model, NUMBERS[:2], search=12).sentences():
        for step, token in enumerate(record["token_ids"]):
            if record["preserved"]["top_removed"][step]:
                continue
            scores = torch.zeros(1, len(record["source_ids"]), requires_grad=True)
            optimiser, wins = torch.optim.Adam([scores], 0.5), []

            def change(layer, weights, allowed, scores=scores):
                weights.detach_().copy_(scores.masked_fill(weights == weights.max(), -torch.inf).softmax(1))

            for _ in range(13):
                logits = lstm_step(model)(record, step, change)
                wins.append(bool(logits.argmax() == token))
                [scores.grad] = torch.autograd.grad(-logits.log_softmax(0)[token], scores)
                optimiser.step()
            taken.append(wins.index(True) if any(wins) else None)
            assert record["search"]["steps"][step] == taken[-1]
    assert any(taken)


@pytest.mark.parametrize(
    ("family", "options"),
    [("t5", {"forbid": 2}), ("marian", {"layers": "0,2", "heads": "1,3", "keys": "sentence", "prefix": "Do it: "})],
)
def test_an_encoder_decoder(run, tmp_path, family, options):
    tokenizer = marian_tokenizer(tmp_path)
    with torch.inference_mode(family == "t5"):
        model = translator(family, vocab_size=len(tokenizer))
        result = run(model, tokenizer=tokenizer, **options)
    assert_replays(result, seq2seq_step(model))
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt_oss", {"keys": "all", "template": "{source}"}),  # sinks, a window, and a first step on a changed key
        ("llama", {"layers": 1, "heads": "0,3", "forbid": 2}),
        ("lfm2", {"forbid": 2}),  # a hybrid, which runs one step at a time
    ],
)
def test_a_decoder_only_model(run, family, options):
    model = language_model(family)
    result = run(model, tokenizer=byte_tokenizer(), **{"template": "Say: {source}\n>", **options})
    assert_replays(result, causal_step(model))


def test_forced_tokens_are_not_searched_and_bans_hold(run, tmp_path):
    tokenizer = marian_tokenizer(tmp_path)
    model = translator("marian", vocab_size=len(tokenizer))
    model.generation_config.update(forced_bos_token_id=7, no_repeat_ngram_size=1)
    result = run(model, tokenizer=tokenizer, forbid=3)
    for record in result.sentences():
        assert result.found(record, 0) is None
        assert all(winner not in record["tokens"][:step] for step, winner in enumerate(record["replaced_by"]["search"]))


def test_a_search_is_part_of_the_run_and_bad_options_are_named(run):
    model = lstm()
    with pytest.raises(InputError, match="made no search"):
        run(model, NUMBERS, search=None).found(1, 0)
    with pytest.raises(InputError, match="differs in search, forbid"):
        run(model, NUMBERS)
    with pytest.raises(InputError, match="Give `search` too"):
        run(model, NUMBERS, search=None, forbid=2)
