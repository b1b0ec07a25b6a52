"""What a patched model accepts behaves as with eager attention, and the rest is refused."""

import copy

import pytest
import torch
import transformers as tf
from torch.testing import assert_close
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import attnkern
from attnkern._models.hf import keywords as _weights
from attnkern._models.hf.sites import attention_modules
from tests.models import CLOSE, FAMILIES, batch, build, prompts, sentences
from tools import toy_models

LENGTHS = (3, 1, 4)


def patched(family):
    """StableLM's layers keep their keywords from their attention, and so do those of Gemma 3's vision tower."""
    return attnkern.patch(build(family) if family in FAMILIES else toy_models.build(family))


@pytest.mark.parametrize("family", ["t5", "gpt2", "stablelm"])
@pytest.mark.parametrize(
    ("keyword", "error", "remedy"),
    [
        ("counterfactual", TypeError, "intervene"),
        ("compose", TypeError, "inject"),
        ("attribution", ValueError, "inject"),
    ],
)
def test_a_keyword_that_would_be_ignored_raises(family, keyword, error, remedy):
    with pytest.raises(error, match=f"would ignore {keyword}=.*attnkern.{remedy}"):
        patched(family)(**batch(family), **{keyword: "uniform"})


@pytest.mark.parametrize("family", ["bert", "llama"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64])
@pytest.mark.parametrize("rows", [1, 5])
def test_an_integer_4d_mask_is_the_bool_one(family, dtype, rows):
    model, ids = patched(family), sentences((5, 5))[0]
    mask = (torch.rand(2, 1, rows, 5) < 0.6).index_fill(3, torch.tensor(4), True)
    expected = build(family)(ids, attention_mask=torch.where(mask, 0.0, -torch.inf)).logits
    assert_close(model(ids, attention_mask=mask.to(dtype)).logits, expected, **CLOSE)
    with pytest.raises(ValueError, match="only 0 and 1"):
        model(ids, attention_mask=mask.to(dtype) * 100)


def test_a_prompt_that_fills_its_static_cache():
    options = {**prompts("llama"), "max_new_tokens": 1, "cache_implementation": "static"}
    expected, found = (
        x.generate(**options, return_dict_in_generate=True, output_logits=True)
        for x in (build("llama"), patched("llama"))
    )
    assert_close(found.logits, expected.logits, **CLOSE)


def packed(**options):
    ids = sentences((sum(LENGTHS),))[0]
    parts = ids.split(LENGTHS, 1)
    inputs = tf.DataCollatorWithFlattening(**options)([{"input_ids": part[0]} for part in parts])
    del inputs["labels"]
    return inputs, parts


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "stablelm", "gemma3"])
@pytest.mark.parametrize("marker", ["return_flash_attn_kwargs", "return_seq_idx"])
def test_flattened_sentences_stay_apart(family, marker):
    model, (inputs, parts) = patched(family), packed(**{marker: True})
    assert_close(model(**inputs).logits, torch.cat([model(part).logits for part in parts], 1), **CLOSE)


def test_flattened_sentences_compile_and_fill_several_rows():
    model, (inputs, parts) = attnkern.patch(build("llama", num_hidden_layers=1)), packed(return_flash_attn_kwargs=True)
    expected = torch.cat([model(part).logits for part in parts], 1)
    with torch.no_grad():
        assert_close(torch.compile(model, fullgraph=True, backend="eager")(**inputs).logits, expected, **CLOSE)
    torch.compiler.reset()
    inputs.update({name: inputs[name].view(2, 4) for name in ("input_ids", "position_ids")})
    assert_close(model(**inputs).logits, expected.view(2, 4, -1), **CLOSE)


def test_packing_that_cannot_be_kept_apart_raises():
    inputs, _ = packed(return_flash_attn_kwargs=True)
    with pytest.raises(ValueError, match="from 0 to the number of tokens"):
        patched("llama")(**{**inputs, "cu_seq_lens_q": torch.tensor([0, 3, 9])})
    with pytest.raises(ValueError, match="must equal cu_seq_lens_q"):
        patched("llama")(**{**inputs, "cu_seq_lens_k": torch.tensor([0, 2, 4, 8])})
    with pytest.raises(ValueError, match="no filled or static cache"):
        patched("llama")(**inputs, past_key_values=tf.StaticCache(build("llama").config, max_cache_len=12))
    with pytest.raises(ValueError, match="pass position_ids, and no attention_mask"):
        patched("stablelm")(**inputs, attention_mask=torch.ones(1, 8))
    halves = build("bert").config, build("gpt2", add_cross_attention=True).config
    composite = tf.EncoderDecoderModel(tf.EncoderDecoderConfig.from_encoder_decoder_configs(*halves))
    with pytest.raises(ValueError, match="attend to each other; pad them"):
        attnkern.patch(composite)(**inputs, decoder_input_ids=inputs["input_ids"])


def weight_gradients(model, inputs):
    """Those at the returned weights, and at the parameters, of a loss that reads the weights too."""
    output = model(**inputs, output_attentions=True, use_cache=False)
    weights = [x for name in output if name.endswith("attentions") for x in output[name]]
    for x in weights:
        x.retain_grad()
    weights[0].register_hook(lambda gradient: gradient.clamp(min=0))  # as guided backpropagation does
    (output.logits.log_softmax(-1)[..., 5].mean() + weights[-1].square().mean()).backward()
    return [x.grad for x in weights], [p.grad for p in model.parameters() if p.grad is not None]


@pytest.mark.parametrize("family", ["bert", "t5", "gpt2", "llama"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_returned_weights_have_eagers_gradient(family, checkpointing):
    inputs, model = batch(family, (5, 5), (4, 4)), patched(family).train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_close(weight_gradients(model, inputs), weight_gradients(build(family), inputs), **CLOSE)


def test_asking_for_weights_changes_no_output_or_gradient_under_dropout():
    model, results = attnkern.patch(build("marian", attention_dropout=0.3)).train(), []
    for asked in (False, True):
        torch.manual_seed(1)
        logits = model(**batch("marian"), output_attentions=asked).logits
        results.append((logits, torch.autograd.grad(logits.sin().sum(), model.lm_head.weight)))
    assert_close(*results, rtol=0, atol=0)


def test_a_model_that_gathers_its_weights_itself_compiles():
    model = attnkern.patch(toy_models.build("pix2struct").encoder)
    del model.encoder.layer[1:]
    compiled, patches = torch.compile(model, fullgraph=True, backend="eager"), torch.ones(1, 3, 34)
    with torch.no_grad():
        found = compiled(patches, torch.ones(1, 3), output_attentions=True).attentions
    assert_close(found, (torch.full((1, 4, 3, 3), 1 / 3),))
    assert not _weights._asking
    torch.compiler.reset()


def test_what_a_module_will_ask_for_is_refused_before_anything_changes():
    model = build("llama")
    attention = attention_modules(model, "decoder")[1]
    attention.__class__ = Capped
    attention.cap = None
    attnkern.patch(copy.deepcopy(model))
    attention.cap = 30.0
    with pytest.raises(NotImplementedError, match=r"layers\.1\.self_attn, a Capped: it needs soft-capped"):
        attnkern.patch(model)
    assert model.config._attn_implementation == "eager"


class Capped(torch.nn.Module):
    def forward(self, query, key, value):
        function = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
        return function(self, query, key, value, None, softcap=self.cap)
