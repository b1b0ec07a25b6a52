"""Flags, labels and maps are read by column of the whole sequence, whatever part of it a call covers."""

import gc
import weakref

import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import attnkern
from attnkern import Compose, Counterfactual, GroupMap
from tests.blocks import eager
from tests.blocks.runs import LENGTH, STEPS, flags, generate, modules_of
from tests.models import CLOSE, DECODERS, HEADS, batch, build, prompts, sentences

QUERIES, KEYS = flags([4, 6, 7, 9], [5, 8]), flags([3, 5, 6, 8], [2, 4, 7], length=20)  # too short, and too long
KNOCKOUT = attnkern.knockout(QUERIES, KEYS)
either_cache = pytest.mark.parametrize("cache", [None, "static"])


def knocked_out(layer, x):
    return eager.knocked_out(x, QUERIES, KEYS)


def assert_generates_as_eager(family, intervention, site, options, **edits):
    model = build(family)
    with attnkern.intervene(model, intervention, site):
        found, whole = generate(model, family, **options)
    with torch.no_grad(), eager.edited(model, modules_of(model, site), **edits):
        assert_close(found, model(**whole).logits[:, -STEPS:], **CLOSE)
    assert not torch.allclose(found, model(**whole).logits[:, -STEPS:], atol=1e-2)


@pytest.mark.parametrize("family", ["gpt2", *DECODERS])
@either_cache
def test_a_knockout_goes_on_into_generated_tokens(family, cache):
    assert_generates_as_eager(family, KNOCKOUT, "decoder", {"cache_implementation": cache}, scores=knocked_out)


@pytest.mark.parametrize("family", ["t5", "marian", "t5gemma"])
@pytest.mark.parametrize("site", ["encoder", "decoder", "cross"])
@either_cache
def test_each_site_of_an_encoder_decoder(family, site, cache):
    queries, keys = flags([1, 3], [2]), flags([0, 2], [1, 4])
    knockout, options = attnkern.knockout(queries, keys), {"cache_implementation": cache}
    assert_generates_as_eager(family, knockout, site, options, scores=lambda _, x: eager.knocked_out(x, queries, keys))


@either_cache
def test_a_counterfactual_on_some_queries_and_keys(cache):
    def weights(layer, p):
        cut = QUERIES[:, :, None] & KEYS[:, None, :LENGTH]
        p[:, 1] = p[:, 1].masked_fill(cut, 0)
        return p

    zeroed = Counterfactual("zero_out", heads=[1], queries=QUERIES, keys=KEYS)
    assert_generates_as_eager("gemma2", zeroed, "decoder", {"cache_implementation": cache}, weights=weights)


@either_cache
@pytest.mark.parametrize("shape", [(2, LENGTH, LENGTH), (1, HEADS, 15, 12), (2, 1, LENGTH)])
def test_a_dense_map(cache, shape):
    map_ = torch.randn(shape)
    laid = (map_ if map_.dim() == 4 else map_[:, None])[..., :LENGTH, :LENGTH]
    options = {"cache_implementation": cache, **({"max_cache_len": 16} if cache else {})}
    assert_generates_as_eager("gemma2", Compose(map_), "decoder", options, scores=lambda _, x: x + laid)


@pytest.mark.parametrize(("shape", "axis"), [((1, LENGTH - 1, 20), "queries"), ((1, 20, LENGTH - 1), "keys")])
def test_a_dense_map_that_does_not_reach_raises(shape, axis):
    model, message = build("mistral"), f"covers {LENGTH - 1} {axis} and does not reach position {LENGTH - 1}"
    with pytest.raises(ValueError, match=message), attnkern.intervene(model, Compose(torch.zeros(shape))):
        generate(model, "mistral")


def test_samples_share_their_sentences_flags_and_table():
    table = torch.randn(2, HEADS, 2, 2)

    def scores(layer, x):
        for row in range(4):
            x[row] += table[row // 2][:, QUERIES[row // 2, :, None].long(), KEYS[row // 2, None, :LENGTH].long()]
        return x

    options = {"do_sample": True, "num_return_sequences": 2}
    assert_generates_as_eager("mistral", Compose(GroupMap(table, QUERIES, KEYS)), "decoder", options, scores=scores)


def test_beams_share_their_sentences_flags():
    model, inputs = build("mistral"), prompts("mistral", (7, 5))
    options = {"max_new_tokens": STEPS, "num_beams": 3, "return_dict_in_generate": True, "output_scores": True}
    with attnkern.intervene(model, KNOCKOUT):
        found = model.generate(**inputs, **options)
    queries, keys = (x.repeat_interleave(3, 0) for x in (QUERIES, KEYS))
    with eager.edited(model, modules_of(model, "decoder"), lambda _, x: eager.knocked_out(x, queries, keys)):
        expected = model.generate(**inputs, **options, use_cache=False)
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.sequences_scores, expected.sequences_scores, **CLOSE)


def test_flags_for_another_batch_raise():
    model = build("llama")
    with pytest.raises(ValueError, match=r"has 2 rows, but .* a batch of 3"), attnkern.intervene(model, KNOCKOUT):
        model(**batch("llama"))


@pytest.mark.parametrize("kind", [tf.DynamicCache, tf.StaticCache])
def test_a_cache_that_was_filled_before_the_block(kind):
    model, ids = attnkern.patch(build("gemma2")), sentences((12, 12))[0]
    cache = kind(config=model.config, **({"max_cache_len": 16} if kind is tf.StaticCache else {}))
    with torch.no_grad():
        model(ids[:, :2], past_key_values=cache)
        with attnkern.intervene(model, KNOCKOUT):
            parts = [model(x, past_key_values=cache).logits for x in ids[:, 2:].split([1, 3, 1, 5], 1)]
    with eager.edited(model, modules_of(model, "decoder"), knocked_out):
        assert_close(torch.cat(parts, 1), model(ids).logits[:, 2:], **CLOSE)


def test_a_part_of_a_model_works_until_a_cache_hides_the_positions():
    model, ids = attnkern.patch(build("llama")), sentences((9, 9))[0]
    with attnkern.intervene(model, KNOCKOUT, layers=[1]):
        expected = model(ids).logits
    with attnkern.intervene(model.model.layers[1], KNOCKOUT):
        assert_close(model(ids).logits, expected)
        with pytest.raises(NotImplementedError, match="pass the whole model"):
            generate(model, "llama")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("family", "site"), [("mistral", "decoder"), ("marian", "cross")])
@pytest.mark.parametrize("implementation", ["sdpa", "attnkern"])
def test_checkpointing_replays_a_map_after_its_block(family, site, reentrant, implementation):
    model = build(family, attn_implementation=implementation).train()
    inputs = {**batch(family, (7, 7), (7, 7)), "use_cache": False}
    table = torch.randn(2, 2, requires_grad=True)

    def gradients():
        with attnkern.intervene(model, Compose(GroupMap(table, QUERIES, KEYS)), site):
            loss = model(**inputs).logits.square().mean()
        gc.collect(0)
        loss.backward()
        found = [x.grad for x in (table, *model.parameters()) if x.grad is not None]
        model.zero_grad()
        table.grad = None
        return found

    expected = gradients()
    assert expected[0].shape == table.shape
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(), expected, **CLOSE)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_closed_block_does_not_keep_its_map(reentrant):
    model, map_ = attnkern.patch(build("llama")).train(), torch.randn(1, 7, 7)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with attnkern.intervene(model, Compose(map_)):
        loss = model(**batch("llama"), use_cache=False).logits.sum()
    loss.backward()
    left = weakref.ref(map_)
    del map_, loss
    gc.collect()
    assert left() is None
    assert not any(x._forward_pre_hooks for x in model.modules())


@pytest.mark.parametrize("dense", [False, True])
def test_compiled_steps_into_a_static_cache(dense):
    model, ids = attnkern.patch(build("llama", num_hidden_layers=1)), sentences((9, 9))[0]
    cache, compiled = tf.StaticCache(model.config, 12), torch.compile(model, fullgraph=True, backend="eager")
    edit = Compose(knocked_out(0, torch.zeros(2, 1, 9, 9))) if dense else KNOCKOUT
    with torch.no_grad(), attnkern.intervene(model, edit):
        model(ids[:, :6], past_key_values=cache)
        steps = [compiled(ids[:, [step]], past_key_values=cache).logits for step in (6, 7, 8)]
        if dense:
            with pytest.raises(RuntimeError, match="does not reach"):
                compiled(ids[:, [0]], past_key_values=cache)
    torch.compiler.reset()
    with eager.edited(model, modules_of(model, "decoder"), knocked_out):
        assert_close(torch.cat(steps, 1), model(ids).logits[:, 6:], **CLOSE)


@pytest.mark.parametrize(
    ("edit", "axis"),
    [
        (attnkern.knockout(flags([7]), flags([1])), "queries"),
        (attnkern.emphasize(torch.zeros(1, 7, dtype=torch.bool), 2), "keys"),
    ],
)
def test_flags_that_meet_no_position_warn(edit, axis):
    model, message = build("llama"), f"none of the {axis} that ran in its block, at positions 0 to 6"
    with pytest.warns(UserWarning, match=message) as caught, attnkern.intervene(model, edit):
        model(**batch("llama"))
    assert caught[0].filename == __file__
