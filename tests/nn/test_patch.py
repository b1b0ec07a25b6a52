import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attnkern
from attnkern import Counterfactual

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:enable_nested_tensor")

PADDING = torch.arange(7) >= torch.tensor([7, 2, 4])[:, None]
MASKS = {
    "src_key_padding_mask": PADDING,
    "memory_key_padding_mask": PADDING,
    "tgt_key_padding_mask": PADDING[:, :5],
    "tgt_mask": torch.ones(5, 5).triu(1).bool(),
}


def transformer(layers=2, dropout=0.0, batch_first=True, **settings):
    return nn.Transformer(16, 4, layers, layers, 32, dropout, batch_first=batch_first, **settings)


def sequences(batch_first=True):
    return [torch.randn(3, length, 16).transpose(0, int(not batch_first)) for length in (7, 5)]


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_transformer_matches_unpatched(batch_first, norm_first, training):
    model = transformer(batch_first=batch_first, norm_first=norm_first).train(training)
    patched, tensors = attnkern.patch(copy.deepcopy(model)), sequences(batch_first)
    assert sum(type(x) is attnkern.nn.MultiheadAttention for x in patched.modules()) == 6
    with torch.set_grad_enabled(training):
        for masks in (MASKS, {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(5)}):
            assert_close(patched(*tensors, **masks), model(*tensors, **masks))


def test_patching_keeps_objects_hooks_and_other_models():
    model, other, seen = nn.ModuleList([nn.MultiheadAttention(16, 4)]), nn.MultiheadAttention(16, 4), []
    module, parameters = model[0].requires_grad_(False).eval(), list(model.parameters())
    module.register_forward_hook(lambda *_: seen.append(1))
    assert attnkern.patch(attnkern.patch(model)) is model
    assert model[0] is module
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    x = torch.randn(2, 1, 16)
    assert not module(x, x, x, counterfactual="zero_out")[1].any()
    assert (seen, module.training, type(other)) == ([1], False, nn.MultiheadAttention)
    assert type(attnkern.patch(other)) is attnkern.nn.MultiheadAttention


@pytest.mark.parametrize("site", ["encoder", "decoder", "cross"])
@pytest.mark.parametrize("training", [False, True])
def test_intervene_reaches_each_site_despite_the_fast_paths(site, training):
    model, tensors = transformer().train(training), sequences()
    silenced = copy.deepcopy(model)
    layer = (silenced.encoder if site == "encoder" else silenced.decoder).layers[1]
    with torch.no_grad():
        (layer.multihead_attn if site == "cross" else layer.self_attn).out_proj.weight[:, 4:8] = 0  # head 1
        plain = model(*tensors, **MASKS)
        with attnkern.intervene(model, Counterfactual("zero_out", heads=[1]), site, layers=[-1]):
            assert_close(model(*tensors, **MASKS), silenced(*tensors, **MASKS))
        assert_close(model(*tensors, **MASKS), plain)


@pytest.mark.parametrize("route", ["assigned", "deepcopy", "pickle"])
def test_an_encoder_never_bypasses_our_module(route, monkeypatch):
    layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True)
    x = sequences()[0]
    plain = nn.TransformerEncoder(layer, 2).eval()
    if route == "assigned":
        ours = attnkern.nn.MultiheadAttention(16, 4, batch_first=True)
        ours.load_state_dict(layer.self_attn.state_dict())
        layer.self_attn = ours
        encoder = nn.TransformerEncoder(layer, 2).eval()
    else:
        encoder = attnkern.patch(copy.deepcopy(plain))
        encoder = copy.deepcopy(encoder) if route == "deepcopy" else pickle.loads(pickle.dumps(encoder))

    calls = []
    monkeypatch.setattr(
        "attnkern.nn._multihead.attention", lambda *a, **k: calls.append(1) or attnkern.attention(*a, **k)
    )
    with torch.no_grad():
        assert_close(*(model(x, src_key_padding_mask=PADDING)[~PADDING] for model in (encoder, plain)))
    assert len(calls) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout_and_the_counterfactual(reentrant):
    model, gradients = transformer(1, dropout=0.3), []
    source, target = (x.requires_grad_() for x in sequences())
    for run in (model, lambda *x: checkpoint(model, *x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        model.zero_grad()
        with attnkern.intervene(model, "zero_out_max"):
            output = run(source, target)
        output.sin().sum().backward()
        gradients.append([p.grad for p in model.parameters()])
    assert_close(*gradients)


def test_compiles_as_one_graph_on_a_padded_batch():
    model, tensors = attnkern.patch(transformer(1)), sequences()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with attnkern.intervene(model, "keep_max_uniform"):
        outputs = [run(*tensors, **MASKS, tgt_is_causal=True) for run in (compiled, model)]
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(x.sin().sum(), list(model.parameters())) for x in outputs))
    torch.compiler.reset()


def test_refusals():
    class Own(nn.MultiheadAttention):
        pass

    model = nn.ModuleDict({"plain": nn.MultiheadAttention(16, 4), "own": Own(16, 4)})
    with pytest.raises(ValueError, match="own is a Own, a subclass"):
        attnkern.patch(model)
    assert type(model.plain) is nn.MultiheadAttention
    with pytest.raises(ValueError, match="holds no"):
        attnkern.patch(nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        attnkern.patch("t5-small")
    with pytest.raises(ValueError, match="compose= directly"), attnkern.intervene(model.plain, "uniform"):
        pass
    with (
        pytest.raises(ValueError, match="it has 'encoder'"),
        attnkern.intervene(transformer().encoder, "uniform", "cross"),
    ):
        pass


def test_libraries_load_only_when_they_are_needed():
    script = """
import sys, attnkern
assert "torch" not in sys.modules and set(attnkern.__all__) <= set(dir(attnkern))
import torch
x = torch.ones(1, 1, 2, 4)
first_use = torch.compile(lambda x: attnkern.attention(x, x, x), fullgraph=True, backend="eager")
assert torch.allclose(first_use(x), x)
model = attnkern.patch(torch.nn.Transformer(8, 2, 1, 1, 8, batch_first=True))
with attnkern.intervene(model, "uniform"):
    model(torch.ones(1, 2, 8), torch.ones(1, 2, 8))
assert "transformers" not in sys.modules
assert all(getattr(attnkern, name) for name in attnkern.__all__) and callable(attnkern.hf.load)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32, 0.0, batch_first=True), 2)


def test_shared_layers_and_two_towers_are_refused_by_number():
    shared = encoder()
    shared.layers[1] = shared.layers[0]
    towers = [nn.ModuleDict({"text": encoder(), "image": encoder()}), nn.ModuleList([encoder(), encoder()])]
    for model, message in ((shared, "shares attention"), *((x, "2 stacks") for x in towers)):
        with pytest.raises(ValueError, match=message), attnkern.intervene(model, "uniform", "encoder", layers=-1):
            pass


def test_a_sequential_numbers_its_stacks_in_turn():
    model, x = nn.Sequential(nn.Linear(16, 16), encoder(), encoder()), sequences()[0]
    silenced = copy.deepcopy(model)
    nn.init.zeros_(silenced[2].layers[0].self_attn.out_proj.weight)
    with attnkern.intervene(model, "zero_out", "encoder", layers=[2]):
        assert_close(model(x), silenced(x))


def test_a_modules_own_counterfactual_beats_the_blocks():
    model, x = encoder(), sequences()[0]
    with attnkern.intervene(model, "zero_out", "encoder"):
        assert_close(model.layers[0].self_attn(x, x, x, counterfactual="uniform")[1], torch.full((3, 7, 7), 1 / 7))


def test_a_model_with_a_config_of_its_own():
    class Settings(dict):
        __getattr__ = dict.__getitem__

    model = encoder()
    model.config = Settings()
    assert type(attnkern.patch(model).layers[0].self_attn) is attnkern.nn.MultiheadAttention
