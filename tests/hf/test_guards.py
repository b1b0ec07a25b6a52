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
from attnkern._patching import scopes
from attnkern.hf._sites import attention_modules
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
def test_a_switch_to_eager_is_undone_and_any_other_raises(family):
    model, inputs = build(family), batch(family)
    with attnkern.intervene(model, "only_max", "decoder", layers=[-1]):
        expected = model(**batch(family, (5, 5), (4, 4))).logits
        model.set_attn_implementation("eager")
        assert_close(model(**batch(family, (5, 5), (4, 4))).logits, expected, **CLOSE)
        model.set_attn_implementation("sdpa")
        with pytest.raises(RuntimeError, match="switched to 'sdpa'"):
            model(**inputs)
    model(**inputs)
    assert model.config._attn_implementation == "sdpa"


def test_a_switch_raises_in_a_compiled_layer():
    model = build("bert")
    with attnkern.intervene(model, "only_max", "encoder"):
        model.set_attn_implementation("sdpa")
        with pytest.raises(RuntimeError, match="switched to 'sdpa'"):
            torch.compile(model.bert.encoder.layer[0].attention, backend="eager")(torch.ones(1, 2, 32))
    torch.compiler.reset()


def test_a_replaced_forward_raises():
    model = build("llama")
    attention_modules(model, "decoder")[1].forward = lambda hidden_states, **_: (hidden_states, None)
    with pytest.raises(RuntimeError, match="ran without attnkern's"), attnkern.intervene(model, "uniform", "decoder"):
        model(**batch("llama"))


def test_a_block_whose_modules_never_run_warns(monkeypatch, no_warnings):
    monkeypatch.setattr(scopes.tally, "misses_some", False)  # an earlier test may have compiled a block
    model, inputs = attnkern.patch(build("marian")), batch("marian")
    encoded = model.get_encoder()(inputs["input_ids"], inputs["attention_mask"])
    with pytest.warns(UserWarning, match="none that it had") as caught, attnkern.intervene(model, "uniform", "encoder"):
        model(**inputs, encoder_outputs=encoded)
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


def test_an_inner_block_warns_of_the_heads_that_it_drops(no_warnings):
    model = build("gpt2")
    for outer, dropped in (([3], r"\[3\]"), (None, r"\[0, 1, 3\]")):
        with pytest.warns(UserWarning, match=f"heads {dropped} get plain attention") as caught:
            assert nest(model, outer, [2]) == [2]
        assert caught[0].filename == __file__
    assert nest(model, [3], slice(2, 4)) == [2, 3]
    assert nest(model, [3], None) == [0, 1, 2, 3]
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
