"""`site` and `layers` reach the attention that they name, or raise."""

import copy

import numpy as np
import pytest
import torch
import transformers as tf
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import attnkern
from attnkern import Counterfactual
from attnkern._models.hf import source as _source
from attnkern._models.hf.sites import attention_modules, sites
from tests.models import CLOSE, batch, build
from tools import toy_models

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def silenced(model, *projections):
    """A copy in which the attention before each named output projection adds nothing, as under `zero_out`."""
    model = copy.deepcopy(model)
    for name in projections:
        nn.init.zeros_(model.get_submodule(name).weight)
    return model


def assert_zeroes(model, projections, site, layers, part=""):
    inputs = toy_models.inputs(model)
    expected = silenced(model, *projections)(**inputs)[0]
    assert not torch.allclose(model(**inputs)[0], expected, **CLOSE)
    with attnkern.intervene(model.get_submodule(part), "zero_out", site, layers):
        assert_close(model(**inputs)[0], expected, **CLOSE)


def assert_refused(model, message, *selection, error=ValueError):
    with pytest.raises(error, match=message), attnkern.intervene(model, "zero_out", *selection):
        pass


@pytest.mark.parametrize(("site", "name"), [("decoder", "self_attention"), ("cross", "encoder_decoder_attention")])
def test_pix2struct_whose_names_do_not_tell(site, name):
    assert_zeroes(toy_models.build("pix2struct"), [f"decoder.layer.1.{name}.attention.output"], site, [1])


class Misnamed(nn.Module):
    """A decoder layer whose names lie, whose cross-attention comes first, and whose self-attention is not causal."""

    def __init__(self, layer):
        super().__init__()
        self.self_attn, self.cross_attn = layer.encoder_attn, layer.self_attn
        self.cross_attn.is_causal = False

    def forward(self, hidden_states, encoder_hidden_states):
        hidden_states = self.cross_attn(hidden_states)[0]
        return self.self_attn(hidden_states, encoder_hidden_states)[0]


def test_a_site_is_what_a_layer_hands_the_module():
    decoder = build("bart").get_decoder()
    expected = [x for layer in decoder.layers for x in (("cross", layer.encoder_attn), ("decoder", layer.self_attn))]
    decoder.layers = nn.ModuleList(map(Misnamed, decoder.layers))
    assert sites(decoder) == expected


def test_wrappers_and_subclasses_keep_their_sites():
    model = build("t5")
    expected, (first, second) = sites(model), model.decoder.block

    class Logged(type(first.layer[1].EncDecAttention)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    first.layer[1].EncDecAttention.__class__ = Logged
    second.layer[1].EncDecAttention = checkpoint_wrapper(second.layer[1].EncDecAttention)
    second.layer[1] = checkpoint_wrapper(second.layer[1])
    assert sites(model) == expected


class Foreign(nn.Module):
    def forward(self, x, xa=None, mask=None):
        return ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation](self, x, x if xa is None else xa, mask)


class ForeignLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.cross_attn = Foreign(), Foreign()

    def forward(self, x, xa):
        return self.cross_attn(self.attn(x), xa)


def test_a_class_with_other_conventions():
    model = build("bart")
    model.model.decoder.layers = nn.ModuleList([ForeignLayer()])
    assert [site for site, _ in sites(model)] == ["encoder", "encoder", "decoder", "cross"]


@pytest.mark.parametrize("family", ["bart", "t5"])
def test_sites_are_found_without_source(family, monkeypatch):
    model = build(family)
    expected = sites(model)
    monkeypatch.setattr(_source, "_class_nodes", lambda *_: [])
    assert sites(model) == expected


def test_a_hybrids_layers_keep_their_numbers():
    model = toy_models.build("jamba")  # Mamba, attention, Mamba, attention
    for layers, chosen in (([1], [1]), (-1, [3]), (slice(2, None), [3]), (None, [1, 3])):
        assert_zeroes(model, [f"model.layers.{n}.self_attn.o_proj" for n in chosen], "decoder", layers)
    for layers in ([0], [1, 2], slice(0, 1)):
        assert_refused(model, r"layer [02] .* no attention .* layers \[1, 3\] have", "decoder", layers)


def test_an_injection_into_a_hybrid_is_saved_by_rank(tmp_path):
    config = tf.Blip2QFormerConfig(**{**SMALL, "num_hidden_layers": 4}, encoder_hidden_size=32)
    model = tf.Blip2QFormerModel(config).eval()  # layers 0 and 2 have cross-attention
    attnkern.inject(model, site="cross", layers=[2]).save_pretrained(tmp_path)
    assert model.config.attnkern_injection["injections"][0]["layers"] == (1,)
    restored = attnkern.hf.load(tmp_path)
    marked = [name for name, x in restored.named_modules() if vars(x).get("_attnkern_injection")]
    assert marked == ["encoder.layer.2.crossattention.attention"]


def test_layers_that_share_a_module_are_chosen_together():
    albert = toy_models.build("albert")
    for layers in (-1, [0], slice(1, None)):
        assert_refused(albert, "shares attention modules", "encoder", layers)
    assert_zeroes(albert, ["albert.encoder.albert_layer_groups.0.albert_layers.0.attention.dense"], "encoder", range(4))

    llama = toy_models.build("llama")
    llama.model.layers[3].self_attn = llama.model.layers[1].self_attn
    llama.config.use_cache = False
    assert_refused(llama, r"layers \[1\] too", "decoder", -1)
    assert_zeroes(llama, ["model.layers.2.self_attn.o_proj"], "decoder", [2])
    assert_zeroes(llama, ["model.layers.1.self_attn.o_proj"], "decoder", [1, 3])


def test_layers_that_are_not_shared_after_all():
    albert = tf.AlbertModel(tf.AlbertConfig(**SMALL, vocab_size=toy_models.VOCAB, num_hidden_groups=2)).eval()
    last = albert.encoder.albert_layer_groups[1].albert_layers[0].attention
    assert attention_modules(albert, "encoder", -1) == {1: last}
    cut = build("bert", num_hidden_layers=3)
    del cut.bert.encoder.layer[2]
    assert attention_modules(cut, "encoder", -1) == {1: cut.bert.encoder.layer[1].attention.self}


def test_two_towers_are_numbered_apart():
    text = {**SMALL, "vocab_size": toy_models.VOCAB}
    clip = tf.CLIPModel(tf.CLIPConfig(text_config=text, vision_config={**SMALL, "image_size": 8, "patch_size": 4}))
    assert_refused(clip, "2 stacks .* text_model.* and vision_model", "encoder", [0])
    assert len(attention_modules(clip, "encoder")) == 4
    assert attention_modules(clip.vision_model, "encoder", -1) == {1: clip.vision_model.encoder.layers[1].self_attn}
    assert_refused(nn.ModuleList([build("bert"), build("bert")]), "2 stacks", "encoder", [0])


def test_a_stack_of_a_patched_model_can_be_passed_alone():
    model = attnkern.patch(toy_models.build("bert"))
    assert_zeroes(model, ["bert.encoder.layer.2.attention.output.dense"], "encoder", [2], part="bert.encoder")


def test_a_softmax_over_two_sites_is_neither():
    model = toy_models.build("t5gemma2")
    for site in ("decoder", "cross"):
        assert_refused(model, "in one softmax", site)


@pytest.mark.parametrize(
    ("selection", "error", "message"),
    [
        ({1: [3, 2], 0: [0]}, TypeError, r"not be a dict.*heads=\[6, 9\]\), site, layers=\[9\]"),
        ([0, 0, 1, 1], ValueError, r"looks like a mask.*=\[2, 3\]"),
        (torch.tensor([0, 0, 1, 1], dtype=torch.uint8), ValueError, "looks like a mask"),
        (np.array([False, False, True, True]), TypeError, "integer"),
        ([(1, 3)], TypeError, "integer"),
        (b"\x01", TypeError, "indices"),
    ],
    ids=["dict", "flags", "bytes_of_flags", "numpy_flags", "pairs", "bytes"],
)
def test_heads_and_layers_that_only_look_right(selection, error, message):
    model = build("bert", num_hidden_layers=4)
    assert_refused(model, message, "encoder", selection, error=error)
    for name in ("heads", "layers"):
        with pytest.raises(error, match=message):
            attnkern.inject(model, **{name: selection})
    with pytest.raises(error, match=message):
        attnkern.attention(*torch.ones(3, 1, 4, 2, 8), counterfactual=Counterfactual("uniform", heads=selection))
    assert model.config._attn_implementation == "eager"
    model(**batch("bert"))


def test_one_layer_as_a_scalar_tensor():
    model = build("bert")
    assert attention_modules(model, "encoder", torch.tensor(1)) == attention_modules(model, "encoder", [1])
