"""Draw a family, padding, a cache, a way of generating, a dtype and edits.

What the edits name is held to plain eager code, and everything else to the bits that it has without the blocks.
"""

import contextlib
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import attnkern
from attnkern import Compose, Counterfactual, GroupMap, Output
from tests.blocks import eager
from tests.blocks.runs import modules_of
from tests.models import CLOSE, DECODERS, HEADS, PAD, VOCAB, build, prompts

SEEDS = range(int(os.environ.get("ATTNKERN_DRAWS", 60)))
LONGEST = 16
WAYS = {
    "greedy": {},
    "samples": {"do_sample": True, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "drafts": {"prompt_lookup_num_tokens": 3},
}
CACHES = {"dynamic": {}, "static": {"cache_implementation": "static"}, "none": {"use_cache": False}}


class Drawn:
    """Edits of layer 1, the last, and the same in plain code on `[B, H, T, ...]`."""

    def __init__(self, rng, batch):
        self.rng, self.batch, self.repeats = rng, batch, 1
        self.edits, self.on_scores, self.on_weights, self.on_outputs = [], [], [], []
        self.named = torch.zeros(batch, HEADS, LONGEST, dtype=torch.bool)
        for kind in rng.sample(["knockout", "emphasize", "table", "dense", "zero", "output"], rng.randint(1, 3)):
            heads = sorted(rng.sample(range(HEADS), rng.randint(1, HEADS)))
            getattr(self, kind)(heads, torch.isin(torch.arange(HEADS), torch.tensor(heads))[None, :, None, None])

    def positions(self):
        """As a user gives them, and as flags `[B, LONGEST]`."""
        if self.rng.random() < 0.4:
            start = self.rng.randint(1, 8)
            given = slice(start, self.rng.choice([None, start + 3]), self.rng.choice([None, 2]))
            flags = torch.zeros(1, LONGEST, dtype=torch.bool)
            flags[:, given] = True
        else:
            given = torch.rand(self.rng.choice([1, self.batch]), self.rng.randint(4, LONGEST)) < 0.4
            flags = eager.padded(given, LONGEST)
        return given, flags.expand(self.batch, -1)

    def fit(self, x, like):
        x = x if len(x) == 1 else x.repeat_interleave(len(like) // len(x), 0)
        return x[:, :, : like.shape[2], : like.shape[3]]

    def add(self, edit, map_, on_heads, rows):
        self.edits.append(edit)
        self.on_scores.append(lambda x: x + self.fit(torch.where(on_heads, map_, 0), x))
        self.named |= on_heads[..., 0] & rows[:, None]

    def knockout(self, heads, on_heads):
        (queries, rows), (keys, columns) = self.positions(), self.positions()
        columns = columns[:, None, None]
        if self.rng.random() < 0.3:
            keys = torch.rand(self.batch, HEADS, 6) < 0.4
            columns = F.pad(keys, (0, LONGEST - 6))[:, :, None]
        cut = torch.where(rows[:, None, :, None] & columns, -torch.inf, 0)
        self.add(attnkern.knockout(queries, keys, heads), cut, on_heads, rows)

    def emphasize(self, heads, on_heads):
        keys, columns = self.positions()
        shift = columns[:, None, None] * torch.tensor(3.0).log()
        self.add(attnkern.emphasize(keys, 3, heads), shift, on_heads, torch.ones(1, LONGEST, dtype=torch.bool))

    def table(self, heads, on_heads):
        table, (queries, keys) = torch.randn(3, 4), (torch.randint(n, (self.batch, LONGEST)) for n in (3, 4))
        table[0] = 0
        map_ = table[queries[:, :, None], keys[:, None, :]][:, None]
        self.add(Compose(GroupMap(table, queries, keys), heads=heads), map_, on_heads, queries > 0)

    def dense(self, heads, on_heads):
        rows = self.positions()[1]
        map_ = torch.randn(self.batch, HEADS, LONGEST, LONGEST) * rows[:, None, :, None]
        self.add(Compose(map_, heads=heads), map_, on_heads, rows)

    def zero(self, heads, on_heads):
        (queries, rows), (keys, columns) = self.positions(), self.positions()
        cut = on_heads & rows[:, None, :, None] & columns[:, None, None]
        self.edits.append(Counterfactual("zero_out", heads, queries=queries, keys=keys))
        self.on_weights.append(lambda p: p.masked_fill(self.fit(cut, p), 0))
        self.named |= on_heads[..., 0] & rows[:, None]

    def output(self, heads, on_heads):
        (queries, rows), value = self.positions(), torch.randn(self.batch, HEADS, LONGEST, 8)
        self.edits.append(Output(value[:, heads], "add", heads, queries))
        self.on_outputs.append(lambda x: x + self.fit(value * (on_heads & rows[:, None, :, None]), x))
        self.named |= on_heads[..., 0] & rows[:, None]

    @contextlib.contextmanager
    def blocks(self, model, site, nested):
        with contextlib.ExitStack() as stack:
            for edits in self.edits if nested else [self.edits]:
                stack.enter_context(attnkern.intervene(model, edits, site, layers=[1]))
            yield

    def in_plain_code(self, model, site):
        def apply(changes):
            def change(layer, x):
                for each in changes if layer == 1 else ():
                    x = each(x)
                return x

            return change

        return eager.edited(
            model, modules_of(model, site), *map(apply, (self.on_scores, self.on_weights, self.on_outputs))
        )


def draw(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    family = rng.choice(["gpt2", "t5", "marian", *DECODERS])
    implementation = rng.choice(["eager", "attnkern", *(() if family in ("gemma2", "gpt_oss") else ("sdpa",) * 2)])
    way = rng.choice(list(WAYS))
    cache = "dynamic" if way == "drafts" else rng.choice(list(CACHES))
    lengths = (7,) if way == "drafts" else rng.choice([(7, 7), (7, 4), (2, 7, 5)])
    inputs, model = prompts(family, lengths, seed=seed), build(family, attn_implementation=implementation)
    if way == "drafts":
        inputs["input_ids"] = inputs["input_ids"][:, [0, 1, 2, 0, 1, 3, 0]]
    site = rng.choice(["decoder", "cross"]) if model.config.is_encoder_decoder else "decoder"
    ends = [1, *rng.sample(range(3, VOCAB), rng.choice([0, 4]))]
    if way == "drafts":  # transformers 5.17 stops at once if its first draft holds an end token
        ends = [end for end in ends if end == 1 or end not in inputs["input_ids"]]
    options = {"max_new_tokens": 6, "eos_token_id": ends, **WAYS[way], **CACHES[cache]}
    return rng, model, site, inputs, options, Drawn(rng, len(lengths))


def whole_pass(model, inputs, returned, ends):
    """The arguments of one pass over what `generate` returned, and which of its positions are tokens that it ran."""
    inputs = {name: x.repeat_interleave(len(returned) // len(x), 0) for name, x in inputs.items()}
    prompt = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    going = torch.isin(returned[:, prompt:], torch.tensor(ends)).cumsum(1) == 0
    if model.config.is_encoder_decoder:
        return {**inputs, "decoder_input_ids": returned[:, :-1]}, F.pad(going, (1, 0), value=True)[:, :-1]
    mask = F.pad(inputs["attention_mask"], (0, returned.shape[1] - prompt - 1), value=1)
    whole = {"input_ids": returned[:, :-1], "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    return whole, torch.cat([inputs["attention_mask"].bool(), going[:, :-1]], 1)


@pytest.mark.filterwarnings("ignore:an intervention singles out none")
@pytest.mark.parametrize("seed", SEEDS)
@torch.no_grad()
def test_what_is_named_is_as_in_eager_code(seed):
    rng, model, site, inputs, options, drawn = draw(seed)
    groups, heads = torch.randint(3, (drawn.batch, LONGEST)), sorted(rng.sample(range(HEADS), rng.choice([2, HEADS])))
    stats = ["entropy", "mass", "received", "pooled", "weights", "output", "value"]
    recording = attnkern.record(model, stats, site, heads={1: heads}, groups=groups, query_groups=groups)
    torch.manual_seed(seed)
    with drawn.blocks(model, site, nested=rng.random() < 0.5), recording as log:
        returned = model.generate(**inputs, **options)
    torch.manual_seed(seed)
    with drawn.in_plain_code(model, site) as seen:
        uncached = {
            name: x for name, x in options.items() if name not in ("cache_implementation", "prompt_lookup_num_tokens")
        }
        assert torch.equal(returned, model.generate(**inputs, **{**uncached, "use_cache": False}))
        whole, real = whole_pass(model, inputs, returned, options["eos_token_id"])
        model(**whole, use_cache=False)

    found, (softmax, applied), (output, value) = (
        log[1],
        (x[:, heads] for x in seen[1]),
        (x[:, heads] for x in seen.outputs[1]),
    )
    assert torch.equal(found.query_mask, real)
    assert torch.equal(found.key_mask, real if site == "decoder" else whole["attention_mask"].bool())
    softmax = softmax * real[:, None, :, None]
    labels = F.one_hot(groups.repeat_interleave(len(real) // len(groups), 0), 3).float()[:, None]
    mass = softmax @ labels[:, :, : softmax.shape[3]]
    by_query = {"entropy": eager.entropy(softmax), "mass": mass, "weights": applied, "output": output}
    for name, expected in by_query.items():
        assert_close(
            getattr(found, name).transpose(1, 2)[real],
            expected.transpose(1, 2)[real],
            **CLOSE,
            msg=lambda x, name=name: f"{name}: {x}",
        )
    assert_close(found.received, softmax.sum(2), **CLOSE)
    assert_close(found.pooled, labels[:, :, : real.shape[1]].mT @ mass, **CLOSE)
    assert_close(found.value.transpose(1, 2)[found.key_mask], value.transpose(1, 2)[found.key_mask], **CLOSE)


@pytest.mark.filterwarnings("ignore:an intervention singles out none")
@pytest.mark.parametrize("seed", SEEDS)
@torch.no_grad()
def test_the_rest_keeps_its_bits(seed):
    rng, model, site, inputs, options, drawn = draw(seed + 1000)
    model = model.to(rng.choice([torch.float32, torch.bfloat16, torch.bfloat16, torch.float16]))

    def generate():
        torch.manual_seed(seed)
        return model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)

    plain = generate()
    with attnkern.record(model, ["entropy", "top_key", "received"], site, heads=rng.choice([None, [2]])):
        assert_close(generate().logits, plain.logits, rtol=0, atol=0)

    # The same tokens in the same steps, with and without the edits: what reaches each layer's output projection.
    whole, _ = whole_pass(model, inputs, plain.sequences[:: options.get("num_return_sequences", 1)], [PAD])
    steps = (1, 1) if "use_cache" in options else rng.choice([(1, 1, 1), (2, 1)])

    def heads_outputs():
        seen, length, cache = [[], []], whole.get("decoder_input_ids", whole["input_ids"]).shape[1], None
        ends = sorted({max(length - sum(steps[n:]), 1) for n in range(len(steps) + 1)})
        with contextlib.ExitStack() as stack:
            for module, outputs in zip(modules_of(model, site), seen, strict=True):
                layer = next(
                    getattr(module, x) for x in ("o_proj", "out_proj", "c_proj", "o", "dense") if hasattr(module, x)
                )
                stack.enter_context(layer.register_forward_pre_hook(lambda _, args, into=outputs: into.append(args[0])))
            for start, end in zip([0, *ends], ends, strict=False):
                names = ["decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids", "position_ids"]
                part = {**whole, **{name: whole[name][:, start:end] for name in names}}
                if not model.config.is_encoder_decoder:
                    part["attention_mask"] = whole["attention_mask"][:, :end]
                cache = model(**part, past_key_values=cache, use_cache=True).past_key_values
        return [torch.cat(x, 1).unflatten(2, (HEADS, -1)).transpose(1, 2) for x in seen]

    before = heads_outputs()
    with drawn.blocks(model, site, nested=rng.random() < 0.5):
        inside = heads_outputs()
    unnamed = ~drawn.named[:, :, : before[1].shape[2]]
    assert torch.equal(inside[0], before[0])
    assert torch.equal(inside[1][unnamed], before[1][unnamed])
    assert_close(heads_outputs(), before, rtol=0, atol=0)
