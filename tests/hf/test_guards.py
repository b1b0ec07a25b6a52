"""A block is never silently without effect."""

import copy
import pickle
import warnings

import pytest
import torch
import transformers as tf
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close

import attnkern
from attnkern import Counterfactual
from attnkern._models.hf.sites import attention_modules
from tests.models import CLOSE, batch, build


@pytest.fixture
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def test_whisper_stays_changed_when_it_asks_for_timestamps():
    sizes = {f"{side}_{x}": n for side in ("encoder", "decoder") for x, n in (("layers", 1), ("attention_heads", 2))}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 2}
    config = tf.WhisperConfig(
        **sizes, **tokens, vocab_size=48, d_model=16, num_mel_bins=4, max_source_positions=16, init_std=0.5,
        begin_suppress_tokens=None,
    )  # fmt: skip
    model, audio = tf.WhisperForConditionalGeneration(config).eval(), torch.randn(1, 4, 32)
    model.generation_config = tf.GenerationConfig(**tokens, alignment_heads=[[0, 0]], no_timestamps_token_id=47)
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}

    def logits(**more):
        return torch.stack(model.generate(audio, **options, **more)["logits"]).flatten()

    plain = logits()
    with attnkern.intervene(model, "only_max"):
        changed = logits()
        assert_close(logits(return_token_timestamps=True), changed, **CLOSE)
        assert_close(logits(), changed, **CLOSE)
    assert not torch.allclose(plain, changed, **CLOSE)


@pytest.mark.parametrize("family", ["marian", "llama"])
def test_a_block_follows_a_switch_of_the_attention_function(family):
    model, inputs = attnkern.patch(build(family)), batch(family, (5, 5), (4, 4))
    with attnkern.intervene(model, Counterfactual("only_max", heads=[1]), "decoder", layers=[-1]):
        expected = model(**inputs).logits
        for name in ("eager", "sdpa"):
            model.set_attn_implementation(name)
            assert_close(model(**inputs).logits, expected, **CLOSE)
    assert model.config._attn_implementation == "sdpa"
    assert not torch.allclose(model(**inputs).logits, expected, **CLOSE)


def test_an_unpatched_model_that_was_compiled_before_follows_the_blocks():
    model, inputs = build("bert", num_hidden_layers=1, attn_implementation="sdpa"), batch("bert")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with torch.no_grad():
        plain = compiled(**inputs).logits
        with attnkern.intervene(model, Counterfactual("only_max", heads=[1], queries=slice(2, None))):
            assert_close(compiled(**inputs).logits, model(**inputs).logits, **CLOSE)
            assert not torch.allclose(model(**inputs).logits, plain, **CLOSE)
        assert torch.equal(compiled(**inputs).logits, plain)
    torch.compiler.reset()


def test_a_replaced_forward_raises():
    model = build("llama")
    attention_modules(model, "decoder")[1].forward = lambda hidden_states, **_: (hidden_states, None)
    with pytest.raises(RuntimeError, match="ran without attnkern's"), attnkern.intervene(model, "uniform", "decoder"):
        model(**batch("llama"))


def test_a_block_whose_modules_never_run_says_so(no_warnings):
    other = attnkern.patch(build("bert", num_hidden_layers=1))
    with attnkern.intervene(other, "uniform"), torch.no_grad():  # which must not silence the checks of another model
        torch.compile(other, backend="eager")(**batch("bert"))
    torch.compiler.reset()
    model, inputs = build("marian"), batch("marian")
    duplicate, encoded = copy.deepcopy(model), model.get_encoder()(inputs["input_ids"], inputs["attention_mask"])
    with pytest.raises(RuntimeError, match="made before the block"), attnkern.intervene(model, "uniform", "encoder"):
        model(**inputs, encoder_outputs=encoded)
    with pytest.warns(UserWarning, match="did nothing") as caught, attnkern.intervene(model, "uniform", "encoder"):
        duplicate(**inputs)
    assert caught[0].filename == __file__
    with attnkern.intervene(model, "uniform", "cross"):
        model(**inputs, encoder_outputs=encoded)


def nest(model, outer, inner, inner_layer=1):
    with (
        attnkern.intervene(model, Counterfactual("zero_out", heads=outer), "decoder", layers=[1]),
        attnkern.intervene(model, Counterfactual("zero_out", heads=inner), "decoder", layers=[inner_layer]),
    ):
        weights = model(**batch("gpt2", (5, 5)), output_attentions=True).attentions[1]
    return [head for head in range(4) if not weights[:, head].any()]


def test_an_inner_block_keeps_the_outer_ones_heads(no_warnings):
    model = build("gpt2")
    assert nest(model, [3], [2]) == [2, 3]
    assert nest(model, None, [2]) == [0, 1, 2, 3]
    assert nest(model, [3], [2], inner_layer=0) == [3]


def test_a_block_leaves_no_hooks_and_its_copies_are_free():
    model = build("llama")
    with attnkern.intervene(model, "uniform", "decoder"):
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert not any(x._forward_hooks or x._forward_pre_hooks for x in model.modules())
    for other in copies:
        other.set_attn_implementation("sdpa")
        other(**batch("llama"))
        assert other.config._attn_implementation == "sdpa"


def test_blocks_and_layers_share_one_compiled_graph(no_warnings):
    model, counter = attnkern.patch(build("bert")), CompileCounter()
    for layer in model.bert.encoder.layer:
        layer.compile(fullgraph=True, backend=counter)
    for _ in range(2):
        with attnkern.intervene(model, "uniform", "encoder"), torch.no_grad():
            model(**batch("bert"))
    assert counter.frame_count == 1
    torch.compiler.reset()
