"""The probe as its definition reads: one sentence, one step and one counterfactual at a time, in plain PyTorch."""

import base64
import copy
import zlib
from typing import NamedTuple

import torch
import transformers as tf

from attnkern._core.hashing import derangement
from attnkern.probing._engine import sentence_seed


def unpack_attention(record):
    """`[1 + kinds, T, S]`, read as docs/formats.md says."""
    levels = torch.tensor(list(zlib.decompress(base64.b64decode(record["attention"]))))
    return (levels.view(-1, len(record["token_ids"]), len(record["source_ids"])) / 255) ** 2


def changed_weights(kind, scores, seed):
    """`[H, S]` from one query's scores."""
    p, n = scores.softmax(-1), scores.shape[1]
    top = torch.nn.functional.one_hot(scores.argmax(-1), n).bool()
    if kind == "zero_out" or (kind == "zero_out_max" and n == 1):
        return torch.zeros_like(p)
    if n == 1:
        return p
    order = derangement(torch.tensor([seed]), torch.ones(1, 1, 1, n, dtype=torch.bool)).flatten()
    return {
        "random_permute": p[:, order],
        "uniform": torch.full_like(p, 1 / n),
        "zero_out_max": scores.masked_fill(top, -torch.inf).softmax(-1),
        "last_state": torch.eye(n)[-1].expand_as(p),
        "only_max": top.float(),
        "keep_max_uniform": torch.where(top, p, (1 - p.amax(-1, keepdim=True)) / (n - 1)),
    }[kind]


def changed_within(kind, scores, weights, columns, seed):
    """`[H, S]`: the kind acts on `columns` as if they were the whole row, and they keep their total weight."""
    changed, columns = weights.clone(), list(columns)
    if columns:
        changed[:, columns] = weights[:, columns].sum(1, keepdim=True) * changed_weights(kind, scores[:, columns], seed)
    return changed


def _attention(module, query, key, value, mask, *, scaling, position_bias=None, change=None, **_):
    scores = query @ key.mT * scaling
    for term in (position_bias, mask):
        scores = scores if term is None else scores + term
    weights = scores.softmax(-1).clone()
    if change is not None:
        change(module, scores, weights)
    return (weights @ value).transpose(1, 2), weights


tf.AttentionInterface.register("plain_loop", _attention)
tf.AttentionMaskInterface.register("plain_loop", tf.AttentionMaskInterface()["eager"])


class Steps(NamedTuple):
    """The tensors have the original first, then each kind."""

    tokens: list[int]
    winners: torch.Tensor  # [1 + kinds, T]
    logprobs: torch.Tensor  # [1 + kinds, T], of the tokens
    attention: torch.Tensor  # [1 + kinds, T, S]


def judged(tokens, logits, attention):
    """From each step's logits `[1 + kinds, vocabulary]` and weights `[1 + kinds, S]`."""
    logits = torch.stack(logits, 1)
    return Steps(
        tokens, logits.argmax(-1), logits.log_softmax(-1)[:, range(len(tokens)), tokens], torch.stack(attention, 1)
    )


def plain_seq2seq(model):
    """A copy that takes `change=`, and its cross-attention modules."""
    model = copy.deepcopy(model)
    for part in model.modules():
        if hasattr(part, "config"):
            part.config._attn_implementation = "plain_loop"
    return model, [m for name, m in model.named_modules() if name.endswith(("encoder_attn", "EncDecAttention"))]


def step_by_step(model, source, experiment, max_new_tokens, **generation):
    """The tokens that `generate` gives, and for each kind the winner of each step."""
    steps = transformer_steps(model, source, experiment, max_new_tokens, **generation)
    return steps.tokens, dict(zip(experiment.kinds, steps.winners[1:].tolist(), strict=True))


@torch.no_grad()
def transformer_steps(model, source, experiment, max_new_tokens, reference=None, columns=None, **generation):
    """A step reruns the whole prefix with only its last position changed, so the earlier ones are the original ones.

    The batch holds the sentence, and a copy of it for each kind.
    """
    ids, bans = torch.tensor([source]), []

    def steer(prefix, scores):  # generate() calls it after its own rules
        bans.append(scores.isneginf())
        return scores if reference is None else torch.eye(scores.shape[1])[None, reference[len(bans) - 1]]

    generated = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, num_beams=1,
        do_sample=False, use_cache=False, logits_processor=[steer], **generation,
    )  # fmt: skip
    model, cross = plain_seq2seq(model)
    heads = slice(None) if experiment.heads is None else list(experiment.heads)
    seed, rows, applied = sentence_seed(experiment.seed, source), 1 + len(experiment.kinds), []

    def change(module, scores, weights):
        if any(module is cross[layer] for layer in experiment.layers):
            for row, kind in enumerate(experiment.kinds, 1):
                before = scores[row, heads, -1], weights[row, heads, -1]
                weights[row, heads, -1] = changed_within(kind, *before, columns or range(len(source)), seed)
            applied.append(weights[:, heads, -1])

    logits, attention = [], []
    for step, banned in enumerate(bans):
        prefix = generated[:, : step + 1].expand(rows, -1)
        found = model(ids.repeat(rows, 1), decoder_input_ids=prefix, use_cache=False, change=change).logits
        logits.append(found[:, -1].masked_fill(banned, -torch.inf))
        attention.append(torch.cat(applied, 1).mean(1))
        applied.clear()
    return judged(generated[0, 1:].tolist(), logits, attention)


@torch.no_grad()
def lstm_steps(weights, source, experiment, max_new_tokens, reference=None):
    """The paper's equations, on a saved LSTM's weights and none of its code. Ids 2 and 3 start and end."""

    def cell(name, suffix, x, state):
        gates = sum(weights[f"{name}.weight_{part}_l0{suffix}"] @ y + weights[f"{name}.bias_{part}_l0{suffix}"]
                    for part, y in (("ih", x), ("hh", state[0])))  # fmt: skip
        entry, keep, new, exit_ = gates.chunk(4)
        memory = keep.sigmoid() * state[1] + entry.sigmoid() * new.tanh()
        return exit_.sigmoid() * memory.tanh(), memory

    def read(name, suffix, xs):
        states = [(torch.zeros(xs.shape[1] // 2),) * 2]
        for x in xs:
            states.append(cell(name, suffix, x, states[-1]))
        return torch.stack([hidden for hidden, _ in states[1:]]), states[-1]

    encoded, states = weights["source_embedding.weight"][source], []
    for layer in range(2):
        forward, first = read(f"encoder.{layer}", "", encoded)
        backward, second = read(f"encoder.{layer}", "_reverse", encoded.flip(0))
        encoded = torch.cat([forward, backward.flip(0)], 1)
        states.append([torch.cat(pair) for pair in zip(first, second, strict=True)])

    tokens, logits, attention, seed = [2], [], [], sentence_seed(experiment.seed, source)
    while tokens[-1] != 3 and len(tokens) <= max_new_tokens:
        s = weights["target_embedding.weight"][tokens[-1]]
        for layer in range(2):
            states[layer] = cell(f"decoder.{layer}", "", s, states[layer])
            s = states[layer][0]
        scores = (encoded @ weights["attention.weight"].T @ s)[None]
        attention.append(torch.cat([scores.softmax(-1), *(changed_weights(k, scores, seed) for k in experiment.kinds)]))
        contexts = attention[-1] @ encoded
        attentional = (torch.cat([contexts, s.expand_as(contexts)], 1) @ weights["combine.weight"].T).tanh()
        logits.append(attentional @ weights["output.weight"].T + weights["output.bias"])
        logits[-1][:, [0, 2]] = -torch.inf
        tokens.append(int(logits[-1][0].argmax()) if reference is None else reference[len(tokens) - 1])
    return judged(tokens[1:], logits, attention)


def assert_effects(entry, steps):
    """A record's, or a sweep cell's, flags and changes are the loop's."""
    assert list(entry["preserved"].values()) == (steps.winners[1:] == steps.winners[0]).tolist()
    _assert_close(list(entry["logprob_change"].values()), steps.logprobs[1:] - steps.logprobs[0])


def assert_record(record, steps, name):
    """`name` gives a token's name from its id."""
    assert record["token_ids"] == steps.tokens
    assert_effects(record, steps)
    _assert_close([record["logprob"]], steps.logprobs[:1])
    own, *changed = ([name(token) for token in row] for row in steps.winners.tolist())
    assert own == [new or old for new, old in zip(record.get("predicted", own), record["tokens"], strict=True)]
    for stored, winners in zip(record["replaced_by"].values(), changed, strict=True):
        assert stored == [None if new == old else new for new, old in zip(winners, own, strict=True)]
    expected = steps.attention * ~torch.tensor(record["forced"])[:, None]
    assert (unpack_attention(record).sqrt() - expected.sqrt()).abs().max() < 0.51 / 255


def _assert_close(stored, expected):
    found = torch.tensor([[torch.nan if x is None else x for x in row] for row in stored])
    torch.testing.assert_close(found, expected.where(expected.isfinite(), torch.nan), atol=3e-4, rtol=0, equal_nan=True)
