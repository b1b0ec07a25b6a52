"""A block changes only what it names, and leaves the model as it was."""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from torch import nn
from torch.testing import assert_close
from transformers.masking_utils import flash_attention_mask

import attnkern
from attnkern import Counterfactual
from attnkern._models.hf import shortcuts
from attnkern._models.recorder import Tap
from tests.blocks.runs import flags, generate, modules_of
from tests.models import CLOSE, batch, build, sentences, unpadded

LAST = Counterfactual("uniform", heads=[1], queries=slice(-1, None))


def state(model):
    """Every attribute of every module, with the hooks and the config spelt out."""
    found = [type(tf.modeling_utils.ALL_ATTENTION_FUNCTIONS)]
    for module in model.modules():
        found.append(
            (
                type(module),
                {
                    name: dict(x) if isinstance(x, dict) else id(x)
                    for name, x in vars(module).items()
                    if name not in ("_parameters", "_buffers")
                },
            )
        )
        found.append(copy.deepcopy(vars(module.config)) if hasattr(module, "config") else None)
    return found


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(family, fails):
    model = build(family, attn_implementation="sdpa")
    before = state(model)
    try:
        with attnkern.intervene(model, LAST), attnkern.record(model, "entropy"):
            generate(model, family)
            if fails:
                model(torch.zeros(1, 1))
    except (RuntimeError, ValueError, TypeError):
        assert fails
    assert state(model) == before


def test_a_model_whose_config_asks_for_weights_can_still_be_saved(tmp_path):
    model = build("llama", output_attentions=True)
    with attnkern.record(model, "entropy"):
        assert len(model(**batch("llama")).attentions) == 2
    model.save_pretrained(tmp_path)


def test_the_models_own_attention_runs_only_where_something_is_not_named():
    model, inputs = build("llama", attn_implementation="sdpa"), batch("llama")
    for edit, layers, expected in (
        ("uniform", None, 0),
        ("uniform", [0], 1),
        (LAST, None, 2),
        (attnkern.emphasize(slice(1), 2), None, 0),
    ):
        with (
            mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as sdpa,
            attnkern.intervene(model, edit, layers=layers),
        ):
            model(**inputs)
        assert sdpa.call_count == expected


def test_an_edit_that_multiplies_by_one_names_nothing():
    model, inputs = build("llama", attn_implementation="sdpa").bfloat16(), batch("llama")
    for edit in (attnkern.emphasize(flags([3]), 1), attnkern.Compose(torch.ones(1, 7, 7), "multiply", [2], "weights")):
        with attnkern.intervene(model, edit):
            found = model(**inputs).logits
        assert torch.equal(found, model(**inputs).logits)


def test_the_dropout_of_what_is_not_named_is_drawn_as_before():
    model, ids, results = build("llama", attention_dropout=0.3).train(), sentences((7, 7))[0], []
    for edit in (attnkern.Output(0, "add"), LAST):
        torch.manual_seed(0)
        with attnkern.intervene(model, edit, layers=[0]):
            results.append(model(ids).logits)
    assert torch.equal(results[0][:, :-1], results[1][:, :-1])
    assert not torch.equal(*results)


def test_every_layer_of_an_sdpa_model_gives_its_weights_inside_a_block():
    model, ids = build("gpt2", attn_implementation="sdpa"), sentences((7, 7))[0]
    with attnkern.intervene(model, Counterfactual("zero_out", heads=[1]), layers=[1]):
        found = model(ids, output_attentions=True).attentions
    expected = build("gpt2")(ids, output_attentions=True).attentions
    assert_close(found, (expected[0], expected[1] * torch.tensor([1, 0, 1, 1])[:, None, None]), **CLOSE)


def test_a_layer_that_is_not_named_need_not_be_served():
    class HomeMadeAttention(nn.Module):
        def forward(self, hidden_states, **_):
            return hidden_states, None

    model, inputs = build("llama"), batch("llama")
    model.model.layers[0].self_attn = HomeMadeAttention()
    with attnkern.intervene(model, "zero_out", layers=[1]), attnkern.record(model, "weights", layers=[1]) as log:
        model(**inputs, use_cache=False)
    assert not log[1].weights.any()
    with pytest.raises(NotImplementedError, match="computes attention itself"), attnkern.intervene(model, "zero_out"):
        pass


def like_flash(module, query, key, value, attention_mask, scaling=None, sliding_window=None, **_):
    """FlashAttention's reading of its arguments: a `[B, S]` mask or none, and a diagonal that ends at the last key."""
    written = key.shape[2] if attention_mask is None else attention_mask.shape[1]
    behind = torch.arange(written - query.shape[2], written)[:, None] - torch.arange(written)
    allowed = (behind >= 0) & (behind < (sliding_window or written))
    allowed = allowed if attention_mask is None else allowed & attention_mask[:, None, None].bool()
    output = F.scaled_dot_product_attention(
        query, key[:, :, :written], value[:, :, :written], allowed, scale=scaling, enable_gqa=True
    )
    return output.transpose(1, 2).contiguous(), None


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("cache", [None, "static"])
def test_a_model_on_flash_attentions_masks(family, cache):
    tf.AttentionInterface.register("like_flash", like_flash)
    tf.AttentionMaskInterface.register("like_flash", flash_attention_mask)
    results = []
    for name in ("like_flash", "eager"):
        model = build(family)
        model.config._attn_implementation = name
        with (
            attnkern.intervene(model, attnkern.knockout(slice(4, None), flags([3, 6]), [1, 2])),
            attnkern.record(model, "entropy") as log,
        ):
            logits = generate(model, family, cache_implementation=cache)[0]
        results.append((logits, log.mean("entropy")))
    assert_close(*results, **CLOSE)


def test_a_model_on_flex_attentions_masks():
    from transformers.masking_utils import flex_attention_mask

    tf.AttentionInterface.register("like_flex", pytest.fail)
    tf.AttentionMaskInterface.register("like_flex", flex_attention_mask)
    results, inputs = [], batch("mistral")
    for name in ("like_flex", "eager"):
        model = build("mistral")
        model.config._attn_implementation = name
        with attnkern.intervene(model, "zero_out_max"), torch.compiler.set_stance("force_eager"):
            results.append(unpadded(model(**inputs).logits, inputs))
    assert_close(*results, **CLOSE)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_torchs_layers_keep_their_bits_and_their_class(padded, training):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 8, 0.0, batch_first=True), 2).train(training)
    x, padding = torch.randn(2, 7, 16), torch.arange(7) >= torch.tensor([[7], [4]]) if padded else None
    before = state(model)
    with torch.no_grad():
        plain = model(x, src_key_padding_mask=padding)
        with attnkern.record(model, "entropy"):
            assert torch.equal(model(x, src_key_padding_mask=padding), plain)
        with attnkern.intervene(model, Counterfactual("uniform", queries=slice(2, 3)), layers=[1]):
            changed = (model(x, src_key_padding_mask=padding) != plain).any(2)
    assert torch.equal(changed, flags([2], [2], length=7))
    assert state(model) == before


def test_recording_torchs_layers_leaves_their_dropout_as_it_was():
    model, x = (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 8, 0.2, batch_first=True), 2),
        torch.randn(2, 7, 16),
    )
    torch.manual_seed(1)
    plain = model(x)
    torch.manual_seed(1)
    with attnkern.record(model, "entropy"):
        assert torch.equal(model(x), plain)
    with pytest.raises(NotImplementedError, match="which weights it drops"), attnkern.record(model, "output"):
        model(x)


@pytest.mark.parametrize("implementation", ["sdpa", "attnkern"])
def test_blocks_under_autocast(implementation):
    model = build("llama", attn_implementation=implementation, num_hidden_layers=3)
    with torch.autocast("cpu"):
        plain = generate(model, "llama")[0]
        with attnkern.record(model, "entropy"), attnkern.intervene(model, attnkern.emphasize(slice(9, None), 3)):
            found = generate(model, "llama")[0]
    assert not torch.equal(found[:, -1], plain[:, -1])
    assert_close(found[:, 0], plain[:, 0], atol=0.2, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "gpt_oss"])
def test_sequences_that_are_packed_by_position_alone(family):
    model, ids = build(family), sentences((4, 4))[0]
    inputs = tf.DataCollatorWithFlattening()([{"input_ids": row} for row in ids.tolist()])
    mixes = not torch.allclose(model(**inputs).logits[0], model(ids).logits.flatten(0, 1), **CLOSE)
    assert mixes or family == "bert"  # which some versions of transformers keep apart
    refusal = pytest.raises(ValueError, match="lets attend to each other") if mixes else contextlib.nullcontext()
    with refusal, attnkern.record(model, "entropy"):
        model(**inputs)
    assert_close(attnkern.patch(model)(**inputs).logits[0], model(ids).logits.flatten(0, 1), **CLOSE)
    with attnkern.record(model, "weights") as log:
        model(**inputs)
    assert not log[1].weights[..., 4:, :4].any()
    same = {"input_ids": ids, "position_ids": torch.zeros_like(ids)}  # an ablation of positions, and no packing
    assert_close(model(**same).logits, build(family)(**same).logits, **CLOSE)


def test_a_second_thread_may_run_in_a_block_but_not_open_one():
    model, inputs = build("llama"), batch("llama")

    def open_one():
        with attnkern.record(model, "entropy", layers=[1]):
            pass

    with ThreadPoolExecutor(1) as pool:
        with attnkern.intervene(model, LAST, layers=[0]):
            assert torch.equal(pool.submit(generate, model, "llama").result()[0], generate(model, "llama")[0])
            with pytest.raises(RuntimeError, match="another thread"):
                pool.submit(open_one).result()
        pool.submit(open_one).result()
    assert torch.equal(model(**inputs).logits, build("llama")(**inputs).logits)


def test_two_threads_in_one_block_keep_their_own_positions():
    model, turn = build("llama"), threading.Barrier(2, timeout=60)
    prompts = [sentences((length,), seed=length)[0] for length in (3, 6)]

    def wait(*_):
        turn.wait()

    def run(ids):
        return model.generate(
            ids, max_new_tokens=4, min_new_tokens=4, return_dict_in_generate=True, output_logits=True
        ).logits

    with attnkern.intervene(model, Counterfactual("zero_out", queries=flags([4, 7]))), ThreadPoolExecutor(2) as pool:
        expected = [run(ids) for ids in prompts]
        with modules_of(model, "decoder")[1].register_forward_pre_hook(wait):
            assert_close(list(pool.map(run, prompts)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "marian"])
@pytest.mark.parametrize("cache", [None, "static"])
def test_later_layers_repeat_the_first_ones_launch_with_the_same_results(family, cache, monkeypatch):
    depth = {"gpt2": {"n_layer": 4}, "marian": {"decoder_layers": 4}, "llama": {"num_hidden_layers": 4}}.get(family)
    depth = depth or {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    model, steer = attnkern.patch(build(family, **depth)), attnkern.emphasize(flags([2, 4], [3]), 3, heads=[0, 2])

    def run():
        recording = attnkern.record(model, ["mass", "top_key"], "decoder", groups=slice(1, 3))
        with attnkern.intervene(model, {0: steer, 1: "uniform", 2: steer, 3: steer}, "decoder"), recording as log:
            logits = generate(model, family, cache_implementation=cache)[0]
        return logits, [(x.mass, x.top_key, x.positions) for x in log.values()]

    with mock.patch.object(Tap, "repeat", autospec=True, side_effect=Tap.repeat) as repeat:
        found = run()
    assert repeat.call_count >= 3
    monkeypatch.setattr(shortcuts, "take", lambda *_: None)
    assert_close(found, run(), rtol=0, atol=0)
