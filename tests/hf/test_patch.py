import copy
import inspect
import pickle

import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import attnkern
from attnkern._models.hf.sites import attention_modules, sites
from tests.models import CAUSAL, CLOSE, FAMILIES, LAYERS, SEQ2SEQ, batch, build, override, prompts, sentences, unpadded

SMALL = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {**SMALL, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3}


def pair(family, **settings):
    eager = build(family, **settings)
    return eager, attnkern.patch(copy.deepcopy(eager))


def calls_of(module, run):
    """The keywords of each call that `module` makes during `run()`."""
    calls = []

    def record(query, key, value, **keywords):
        calls.append(keywords)
        return attnkern.attention(query, key, value, **keywords)

    with override(module, record):
        run()
    return calls


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_match_eager(family):
    inputs = batch(family)
    results = []
    for model in pair(family):
        logits = unpadded(model(**inputs).logits, inputs)
        logits.log_softmax(-1)[:, 5].mean().backward()
        results.append((logits, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}))
    assert_close(results[1], results[0], **CLOSE)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_attention_reaches_the_kernels(family):
    model = attnkern.patch(build(family))
    expected = ("encoder", "decoder", "cross") if family in SEQ2SEQ else ("decoder" if family in CAUSAL else "encoder",)
    assert sorted(site for site, _ in sites(model)) == sorted(expected * LAYERS)
    for site, module in sites(model):
        (call,) = calls_of(module, lambda: model(**batch(family)))
        assert call["attn_mask"].shape[:3] == (3, 1, 1)
        assert call["attn_mask"].dtype == torch.bool
        assert call["is_causal"] == (site == "decoder")


@pytest.mark.parametrize("family", FAMILIES)
def test_no_masks(family):
    inputs = {name: x for name, x in batch(family, (5, 5), (4, 4)).items() if "mask" not in name}
    eager, patched = pair(family)
    assert_close(patched(**inputs).logits, eager(**inputs).logits, **CLOSE)


@pytest.mark.parametrize("family", SEQ2SEQ + CAUSAL)
@pytest.mark.parametrize(
    "options",
    [{}, {"use_cache": False}, {"num_beams": 3, "num_return_sequences": 2}, {"cache_implementation": "static"}],
    ids=["dynamic", "no_cache", "beams", "static"],
)
def test_generation_matches_eager(family, options):
    steps = {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    expected, found = (model.generate(**prompts(family), **steps, **options) for model in pair(family))
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, **CLOSE)


@pytest.mark.parametrize("family", ["t5", "marian", "llama"])
@pytest.mark.parametrize("static", [False, True])
def test_several_tokens_at_a_time_into_a_cache(family, static):
    eager, patched = pair(family)
    ids, _ = sentences((7, 7))
    source, name = ({}, "input_ids") if family == "llama" else (prompts(family, (4, 6)), "decoder_input_ids")
    expected = eager(**source, **{name: ids}).logits

    def new(length):
        return tf.StaticCache(patched.config, max_cache_len=length) if static else tf.DynamicCache()

    cache = new(12) if family == "llama" else tf.EncoderDecoderCache(new(12), new(6))
    source["cache" if "cache" in inspect.signature(patched.forward).parameters else "past_key_values"] = cache
    with torch.no_grad():
        parts = [patched(**source, **{name: x}).logits for x in ids.split([3, 4], 1)]
    assert_close(torch.cat(parts, 1), expected, **CLOSE)


def test_packed_sequences_stay_apart():
    eager, patched = pair("llama")
    ids, _ = sentences((7,))
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3]])
    apart = torch.cat([eager(part).logits for part in ids.split([3, 4], 1)], 1)
    assert_close(patched(ids, position_ids=positions, use_cache=False).logits, apart, **CLOSE)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_users_4d_mask_is_the_whole_truth(rows):
    eager, patched = pair("llama")
    ids, _ = sentences((5, 5))
    mask = torch.randn(2, 1, rows, 5)
    assert_close(patched(ids, attention_mask=mask).logits, eager(ids, attention_mask=mask).logits, **CLOSE)


@pytest.mark.parametrize("masked", [False, True])
def test_a_decoder_told_not_to_be_causal(masked):
    inputs = batch("llama") if masked else {"input_ids": sentences((5, 5))[0]}
    expected, found = (model(**inputs, is_causal=False).logits[:, -3:] for model in pair("llama"))
    assert_close(found, expected, **CLOSE)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_added_cross_attention(family):
    eager, patched = pair(family, add_cross_attention=True, is_decoder=True) if family == "gpt2" else bert_decoders()
    inputs = batch(family)
    source = {"encoder_hidden_states": torch.randn(3, 4, 32), "encoder_attention_mask": sentences((2, 4, 3))[1]}
    expected, found = (unpadded(model(**inputs, **source).logits, inputs) for model in (eager, patched))
    assert_close(found, expected, **CLOSE)
    assert [site for site, _ in sites(patched)] == ["decoder", "cross"] * LAYERS


def bert_decoders():
    config = tf.BertConfig(**SMALL, is_decoder=True, add_cross_attention=True, initializer_range=0.3)
    config._attn_implementation = "eager"
    eager = tf.BertLMHeadModel(config).eval()
    return eager, attnkern.patch(copy.deepcopy(eager))


@pytest.mark.parametrize("family", FAMILIES)
def test_output_attentions_match_eager(family):
    inputs = batch(family)
    expected, found = (model(**inputs, output_attentions=True) for model in pair(family))
    names = [name for name in expected if name.endswith("attentions") and expected[name]]
    assert len(names) == (3 if family in SEQ2SEQ else 1)
    for name in names:
        rows = inputs["decoder_attention_mask" if name[:5] in ("decod", "cross") else "attention_mask"].bool()
        assert len(found[name]) == LAYERS
        for ours, theirs in zip(found[name], expected[name], strict=True):
            assert_close(ours.transpose(1, 2)[rows], theirs.transpose(1, 2)[rows], **CLOSE)


@pytest.mark.parametrize("family", ["gpt2", "marian"])
def test_a_loss_on_the_weights_under_checkpointing(family):
    gradients = []
    for model in pair(family):
        model.train().gradient_checkpointing_enable()
        output = model(**batch(family, (5, 5), (4, 4)), output_attentions=True, use_cache=False)
        weights = output.attentions if family == "gpt2" else output.cross_attentions
        (output.logits.mean() + weights[0].square().mean()).backward()
        gradients.append([p.grad for p in model.parameters() if p.grad is not None])
    assert_close(gradients[1], gradients[0], **CLOSE)


@pytest.mark.parametrize("family", ["marian", "t5", "llama"])
def test_compiles_as_one_graph_on_a_padded_batch(family):
    depths = {"marian": ("encoder_layers", "decoder_layers"), "t5": ("num_layers", "num_decoder_layers")}
    eager, patched = pair(family, **dict.fromkeys(depths.get(family, ["num_hidden_layers"]), 1))
    compiled = torch.compile(patched, fullgraph=True, backend="eager", dynamic=True)
    for inputs in (batch(family), batch(family, (9, 4, 2), (3, 8, 5))):
        with torch.no_grad():
            found = compiled(**inputs, use_cache=False).logits
            assert_close(unpadded(found, inputs), unpadded(eager(**inputs).logits, inputs), **CLOSE)
    torch.compiler.reset()


@pytest.mark.parametrize("family", ["marian", "t5", "gpt2"])
def test_attn_implementation_by_name(family, tmp_path):
    eager = build(family)
    eager.save_pretrained(tmp_path)
    model = type(eager).from_pretrained(tmp_path, attn_implementation="attnkern")
    inputs = batch(family)
    assert_close(unpadded(model(**inputs).logits, inputs), unpadded(eager(**inputs).logits, inputs), **CLOSE)
    for _, module in sites(model):
        assert len(calls_of(module, lambda: model(**inputs))) == 1


@pytest.mark.parametrize("family", ["marian", "t5"])
def test_only_the_given_model_changes(family):
    first = build(family)
    second = type(first)(first.config)
    state = {name: x.data_ptr() for name, x in first.state_dict().items()}
    assert attnkern.patch(first) is first
    assert {module.config._attn_implementation for _, module in sites(first)} == {"attnkern"}
    assert {module.config._attn_implementation for _, module in sites(second)} == {"eager"}
    assert second.config._attn_implementation == "eager"
    assert state == {name: x.data_ptr() for name, x in first.state_dict().items()}
    config = first.config
    assert attnkern.patch(first).config is config


def test_one_stack_alone():
    eager, model = build("marian"), build("marian")
    attnkern.patch(model.get_decoder())
    assert {site for site, x in sites(model) if x.config._attn_implementation == "attnkern"} == {"decoder", "cross"}
    assert_close(model(**batch("marian")).logits, eager(**batch("marian")).logits, **CLOSE)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_stay_patched(duplicate):
    model = duplicate(attnkern.patch(build("t5")))
    assert len(calls_of(attention_modules(model, "cross")[1], lambda: model(**batch("t5")))) == 1


def test_a_wrapper_with_both_kinds_of_attention():
    wrapper = torch.nn.ModuleDict({"body": build("bert"), "pool": torch.nn.MultiheadAttention(32, 4)})
    attnkern.patch(wrapper)
    assert wrapper.body.config._attn_implementation == "attnkern"
    assert type(wrapper.pool) is attnkern.nn.MultiheadAttention


def test_attention_dropout_acts_in_training_only():
    model = attnkern.patch(build("marian", attention_dropout=0.25))
    module = attention_modules(model, "cross")[0]
    assert calls_of(module, lambda: model(**batch("marian")))[0]["dropout_p"] == 0
    assert calls_of(module, lambda: model.train()(**batch("marian")))[0]["dropout_p"] == 0.25


def test_another_family_with_a_sliding_window():
    config = tf.Starcoder2Config(**GROUPED, sliding_window=3, attn_implementation="eager")
    eager = tf.Starcoder2ForCausalLM(config).eval()
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    expected, found = (x.generate(**prompts("llama"), **options) for x in (eager, attnkern.patch(copy.deepcopy(eager))))
    assert_close(found.logits, expected.logits, **CLOSE)


UNSERVED = {
    "more than scaled": lambda **how: tf.SplinterModel(tf.SplinterConfig(**SMALL, **how)),
    "without transformers' AttentionInterface": lambda **how: tf.BloomModel(
        tf.BloomConfig(vocab_size=48, hidden_size=32, n_layer=1, n_head=4, **how)
    ),
}


@pytest.mark.parametrize("reason", UNSERVED)
def test_attention_that_the_kernels_do_not_compute_is_refused(reason):
    model = UNSERVED[reason](attn_implementation="eager")
    with pytest.raises(NotImplementedError, match=reason):
        attnkern.patch(model)
    assert model.config._attn_implementation == "eager"
    with pytest.raises(NotImplementedError, match=reason):
        UNSERVED[reason](attn_implementation="attnkern")(sentences((4,))[0])


@pytest.mark.parametrize("keyword", ["softcap", "s_aux", "head_mask"])
def test_an_unserved_keyword_is_refused(keyword):
    with pytest.raises(NotImplementedError, match=keyword):
        attnkern.patch(build("llama"))(**batch("llama"), **{keyword: torch.ones(4)})


def test_one_layer_that_bypasses_the_interface_is_refused():
    class OwnAttention(torch.nn.Module):
        pass

    model = build("llama")
    model.model.layers[1].self_attn = OwnAttention()
    with pytest.raises(NotImplementedError, match=r"model\.layers\.1\.self_attn"):
        attnkern.patch(model)


@pytest.mark.gpu
@pytest.mark.parametrize("family", SEQ2SEQ + CAUSAL)
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static", "disable_compile": True}], ids=str)
def test_generation_matches_eager_on_a_gpu(family, options):
    inputs = {name: x.cuda() for name, x in prompts(family).items()}
    steps = {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    expected, found = (model.cuda().generate(**inputs, **steps, **options) for model in pair(family))
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, **CLOSE)
