"""Today's families match eager attention, and no `[T, S]` mask reaches the kernels."""

import copy

import pytest
import torch
import transformers as tf
from torch.testing import assert_close
from transformers import masking_utils

import attnkern
from attnkern._core.call import Packed
from attnkern._models.hf import masks as _masks
from tests.models import CLOSE, DECODERS, batch, build, kernel_calls, prompts, sentences, unpadded

STEPS = {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}


def pair(family, **settings):
    eager = build(family, **settings)
    return eager, attnkern.patch(copy.deepcopy(eager))


def assert_compact(calls):
    masks = [x["attn_mask"].mask if isinstance(x["attn_mask"], Packed) else x["attn_mask"] for x in calls]
    assert masks
    assert all(mask is None or mask.shape[-2] == 1 for mask in masks)


@pytest.mark.parametrize("family", [*DECODERS, "t5gemma"])
def test_logits_and_gradients_match_eager_past_the_window(family):
    inputs, results = batch(family, (11, 3, 7), (9, 6, 2)), []
    with kernel_calls() as calls:
        for model in pair(family):
            logits = unpadded(model(**inputs).logits, inputs)
            logits.log_softmax(-1)[:, 5].mean().backward()
            results.append((logits, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}))
    assert_close(results[1], results[0], **CLOSE)
    assert_compact(calls)


@pytest.mark.parametrize("family", [*DECODERS, "t5gemma"])
@pytest.mark.parametrize(
    ("cache", "lengths"), [(None, (7, 3, 5)), (None, (2, 1)), ("static", (7, 3)), ("static", (2, 1))]
)
def test_cached_generation_matches_eager(family, cache, lengths):
    with kernel_calls() as calls:
        expected, found = (
            x.generate(**prompts(family, lengths), **STEPS, cache_implementation=cache) for x in pair(family)
        )
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, **CLOSE)
    assert_compact(calls)


@pytest.mark.parametrize("kind", [tf.DynamicCache, tf.StaticCache])
def test_several_tokens_at_a_time_into_a_sliding_cache(kind):
    (eager, model), ids = pair("gemma2"), sentences((12, 12))[0]
    cache = kind(config=model.config, **({"max_cache_len": 16} if kind is tf.StaticCache else {}))
    with torch.no_grad(), kernel_calls() as calls:
        parts = [model(x, past_key_values=cache).logits for x in ids.split([1, 2, 3, 1, 5], 1)]
    assert_close(torch.cat(parts, 1), eager(ids).logits, **CLOSE)
    assert_compact(calls)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("by_positions", [True, False])
def test_packed_sentences_stay_apart(family, by_positions):
    (eager, model), parts = pair(family), sentences((12,))[0].split([6, 1, 5], 1)
    collate = tf.DataCollatorWithFlattening(return_flash_attn_kwargs=not by_positions)
    inputs = {**collate([{"input_ids": part[0]} for part in parts]), "use_cache": not by_positions}
    expected = torch.cat([eager(part).logits for part in parts], 1)
    with kernel_calls() as calls:
        found = model(**inputs).logits
    assert_close(found, expected, **CLOSE)
    assert_compact(calls)


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text"])
def test_a_decoder_that_is_configured_to_look_ahead(family):
    eager, model = pair(family, use_bidirectional_attention=True)
    ids = sentences((9, 9))[0]
    assert_close(model(ids).logits, eager(ids).logits, **CLOSE)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_the_returned_weights_are_capped_and_leave_the_sink_its_share(family):
    expected, found = (x(sentences((9, 9))[0], output_attentions=True).attentions for x in pair(family))
    assert_close(found, expected, **CLOSE)


def test_a_window_compiles_as_one_graph():
    (eager, model), inputs = pair("gemma2"), batch("gemma2")
    with torch.no_grad():
        found = torch.compile(model, fullgraph=True, backend="eager")(**inputs, use_cache=False).logits
    assert_close(unpadded(found, inputs), unpadded(eager(**inputs).logits, inputs), **CLOSE)
    torch.compiler.reset()


@pytest.mark.parametrize("combine", [masking_utils.and_masks, masking_utils.or_masks])
def test_an_unknown_rule_gets_its_dense_mask(combine):
    rule = combine(masking_utils.sliding_window_causal_mask_function(3), lambda batch, head, query, key: key % 2 == 0)
    request = {"batch_size": 1, "q_length": 6, "kv_length": 6, "mask_function": rule}
    expected = masking_utils.sdpa_mask(**request, allow_is_causal_skip=False)
    assert torch.equal(_masks.build(**request, config=tf.MistralConfig()), expected)
