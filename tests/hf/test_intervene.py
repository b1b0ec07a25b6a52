import copy

import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import attnkern
from attnkern import Counterfactual
from attnkern._models.hf.sites import attention_modules
from tests.models import CLOSE, FAMILIES, SEQ2SEQ, batch, build, prompts

WEIGHTS = {"encoder": "encoder_attentions", "decoder": "decoder_attentions", "cross": "cross_attentions"}


def gradients(model):
    found = [p.grad for p in model.parameters() if p.grad is not None]
    model.zero_grad()
    return found


@pytest.mark.parametrize("family", SEQ2SEQ)
@pytest.mark.parametrize("site", WEIGHTS)
def test_only_the_chosen_site_layer_and_heads_change(family, site):
    model, inputs = build(family), batch(family)
    with attnkern.intervene(model, Counterfactual("zero_out", heads=[1, 2]), site, layers=[-1]):
        output = model(**inputs, output_attentions=True)
    for where, name in WEIGHTS.items():
        sums = torch.stack(output[name]).sum(-1).mean((1, 3))  # [layer, head]
        expected = torch.ones(2, 4)
        expected[1, 1:3] = float(where != site)
        assert_close(sums, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_uniform_equals_eager_attention_with_equal_scores(family):
    site = "cross" if family in SEQ2SEQ else "encoder" if family == "bert" else "decoder"
    model, eager, inputs = build(family), build(family), batch(family, (6, 6) if site == "decoder" else (6, 3), (4, 2))
    with torch.no_grad():
        for module in attention_modules(eager, site).values():
            query = next(getattr(module, x) for x in ("q", "q_proj", "query", "c_attn") if hasattr(module, x))
            for parameter in query.parameters():
                parameter[..., :32] = 0
    with attnkern.intervene(model, "uniform", site):
        assert_close(model(**inputs).logits, eager(**inputs).logits, **CLOSE)
    assert_close(model(**inputs).logits, build(family)(**inputs).logits, **CLOSE)


@pytest.mark.parametrize("kind", ["last_state", "random_permute", "zero_out_max"])
@pytest.mark.parametrize("site", ["decoder", "cross"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_cached_generation_equals_teacher_forcing(kind, site, cache):
    model, inputs = build("t5"), prompts("t5")
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    with attnkern.intervene(model, kind, site):
        output = model.generate(**inputs, **options, cache_implementation=cache)
        forced = model(**inputs, decoder_input_ids=output.sequences[:, :-1]).logits
    assert_close(torch.stack(output.logits, 1), forced, **CLOSE)


def test_beams_share_their_sentences_seed():
    model, inputs, seeds = build("marian"), prompts("marian"), torch.tensor([5, 6, 7])
    options = {"max_new_tokens": 4, "num_beams": 2, "return_dict_in_generate": True, "output_scores": True}
    with attnkern.intervene(model, Counterfactual("random_permute", seed=seeds)):
        together = model.generate(**inputs, **options).sequences_scores
    for index, seed in enumerate(seeds.tolist()):
        with attnkern.intervene(model, Counterfactual("random_permute", seed=seed)):
            alone = model.generate(**{name: x[index, None] for name, x in inputs.items()}, **options)
        assert_close(alone.sequences_scores[0], together[index], **CLOSE)


def test_blocks_nest_and_end_with_an_error():
    model, inputs = build("marian"), batch("marian")
    plain = attnkern.patch(model)(**inputs).logits
    with attnkern.intervene(model, "uniform"):
        outer = model(**inputs).logits
        with pytest.raises(KeyError), attnkern.intervene(model, "only_max"):  # noqa: PT012
            inner = model(**inputs).logits
            raise KeyError
        assert torch.equal(model(**inputs).logits, outer)
        duplicate = copy.deepcopy(model)
    with attnkern.intervene(model, "only_max"):
        assert torch.equal(model(**inputs).logits, inner)
    assert not torch.allclose(outer, plain)
    assert torch.equal(model(**inputs).logits, plain)
    assert torch.equal(duplicate(**inputs).logits, plain)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward_in_a_block", [False, True])
def test_checkpointing_replays_each_forward_as_it_ran(reentrant, backward_in_a_block):
    model, inputs = attnkern.patch(build("marian")).train(), {**batch("marian"), "use_cache": False}

    def run():
        loss = model(**inputs).logits.square().mean()
        with attnkern.intervene(model, "zero_out_max"):
            with attnkern.intervene(model, "only_max", layers=[0]):
                loss = loss + model(**inputs).logits.square().mean()
            loss = loss + model(**inputs).logits.square().mean()
        if backward_in_a_block:
            with attnkern.intervene(model, "uniform"):
                loss.backward()
        else:
            loss.backward()
        return gradients(model)

    expected = run()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(run(), expected, **CLOSE)


def test_a_compiled_model_follows_the_blocks():
    model, inputs = attnkern.patch(build("bert", num_hidden_layers=1)), batch("bert")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with torch.no_grad():
        plain = compiled(**inputs).logits
        for kind in ("uniform", "only_max"):
            with attnkern.intervene(compiled, kind, "encoder"):
                assert_close(compiled(**inputs).logits, model(**inputs).logits, **CLOSE)
        assert_close(compiled(**inputs).logits, plain)
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("family", "arguments", "error", "message"),
    [
        ("bert", {"site": "cross"}, ValueError, "no attention at site='cross'; it has 'encoder'"),
        ("gpt2", {"site": "encoder"}, ValueError, "it has 'decoder'"),
        ("t5", {"site": "self"}, ValueError, "unknown site"),
        ("t5", {"layers": [2]}, ValueError, "0 to 1"),
        ("t5", {"layers": [-3]}, ValueError, "0 to 1"),
        ("t5", {"layers": slice(0, 6)}, ValueError, "0 to 1"),
        ("t5", {"layers": []}, ValueError, "selects none"),
        ("t5", {"layers": "all"}, TypeError, "integer layer"),
        ("t5", {"layers": [True, False]}, TypeError, "integer layer"),
        ("t5", {"counterfactual": "flat"}, ValueError, "unknown counterfactual"),
        ("t5", {"counterfactual": Counterfactual("uniform", heads=[4])}, ValueError, "heads are 0 to 3"),
    ],
)
def test_a_bad_selection_raises_and_changes_nothing(family, arguments, error, message):
    model = build(family)
    with pytest.raises(error, match=message), attnkern.intervene(model, **{"counterfactual": "uniform", **arguments}):
        pass
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("layers", [[-1, 0], (0, 2, 2), slice(None, None, 2), torch.tensor([2, 0]), range(0, 3, 2)])
def test_layers_are_numbered_from_zero_in_order(layers):
    model = build("marian", encoder_layers=3)
    stack = model.model.encoder.layers
    assert list(attention_modules(model, "encoder", layers).items()) == [(i, stack[i].self_attn) for i in (0, 2)]


def test_a_composite_of_two_models():
    encoder = build("bert").config
    decoder = build("gpt2", add_cross_attention=True).config
    model = tf.EncoderDecoderModel(tf.EncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)).eval()
    inputs = batch("marian")
    expected = model(**inputs).logits
    with attnkern.intervene(model, "zero_out"):
        assert not any(x.any() for x in model(**inputs, output_attentions=True).cross_attentions)
        assert not torch.allclose(model(**inputs).logits, expected, **CLOSE)
    assert_close(model(**inputs).logits, expected, **CLOSE)


def test_sites_do_not_depend_on_what_a_model_is_called():
    bart = build("bart")
    for name in ("decoder", "cross_attn"):
        for site in WEIGHTS:
            assert attention_modules(torch.nn.ModuleDict({name: bart}), site) == attention_modules(bart, site)


def test_torchs_layers_and_transformers_are_numbered_together():
    first, bert = torch.nn.TransformerEncoderLayer(32, 4, 8, 0.0, batch_first=True), build("bert")
    x, inputs = torch.randn(2, 3, 32), batch("bert")
    before = first(x), bert(**inputs).logits
    with attnkern.intervene(torch.nn.ModuleList([first, bert]), "zero_out", "encoder", layers=[0]):
        assert not torch.allclose(first(x), before[0], **CLOSE)
        assert_close(bert(**inputs).logits, before[1], **CLOSE)


def test_layers_compile_one_by_one():
    model, inputs = attnkern.patch(build("bert")), batch("bert")
    with attnkern.intervene(model, "only_max", "encoder"):
        expected = model(**inputs).logits
        for layer in model.bert.encoder.layer:
            layer.compile(fullgraph=True, backend="eager")
        assert_close(model(**inputs).logits, expected, **CLOSE)
    torch.compiler.reset()


def test_layers_compiled_one_by_one_still_give_their_weights():
    model, inputs = attnkern.patch(build("gpt2")), {**batch("gpt2"), "use_cache": False, "output_attentions": True}
    expected = model(**inputs).attentions
    for layer in model.transformer.h:
        layer.compile(backend="eager")
    assert_close(model(**inputs).attentions, expected, **CLOSE)
    torch.compiler.reset()
