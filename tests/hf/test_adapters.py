"""Weight norm, LoRA and Accelerate's hooks on the modules that `patch` and `inject` take."""

import copy

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import attnkern
from tests.models import CLOSE, batch, build, prompts


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32, 0.0, batch_first=True), 2)


def assert_patches(model):
    """Outputs and gradients stay, and `zero_out` in the last layer equals a zeroed input of its output projection."""
    x, patched = torch.randn(2, 5, 16), attnkern.patch(copy.deepcopy(model))
    results = []
    for each in (patched, model):
        learned = [p for p in each.parameters() if p.requires_grad]
        output = each(x)
        results.append((output, torch.autograd.grad(output.sin().sum(), learned)))
    assert_close(*results, **CLOSE)

    last = [module for module in model.modules() if isinstance(module, nn.MultiheadAttention)][-1]
    assert not isinstance(last, attnkern.nn.MultiheadAttention)
    with last.register_forward_hook(lambda module, args, output: (module.out_proj.bias.expand_as(output[0]), None)):
        expected = model(x)
    with attnkern.intervene(patched.eval(), "zero_out", "encoder", layers=-1), torch.no_grad():
        assert_close(patched(x), expected, **CLOSE)
    return patched


def test_weight_norm():
    model = encoder()
    for layer in model.layers:
        parametrizations.weight_norm(layer.self_attn, "in_proj_weight")
    attention = assert_patches(model).layers[0].self_attn
    parametrize.remove_parametrizations(attention, "in_proj_weight")
    assert type(attention) is attnkern.nn.MultiheadAttention


def test_accelerates_hooks():
    model = encoder()
    for layer in model.layers:
        add_hook_to_module(layer.self_attn, ModelHook())
    assert_patches(model)


def test_lora_on_torchs_attention(peft):
    settings = peft.LoraConfig(r=2, target_modules=["self_attn"], init_lora_weights=False)
    assert_patches(peft.get_peft_model(encoder(), settings))


@pytest.mark.parametrize("site", ["encoder", "cross"])
def test_inject_into_a_peft_model(peft, site):
    settings = peft.LoraConfig(r=2, task_type="SEQ_2_SEQ_LM", target_modules=["q", "v"], init_lora_weights=False)
    model, maps = peft.get_peft_model(build("t5"), settings).eval(), {"attribution": torch.rand(3, 6, 7)}
    merged = attnkern.inject(copy.deepcopy(model).merge_and_unload(), site=site)
    assert attnkern.inject(model, site=site) is model

    logits = model(**batch("t5"), **maps).logits
    assert_close(logits, merged(**batch("t5"), **maps).logits, atol=1e-3, rtol=1e-3)  # merging rounds the weights
    options = {**prompts("t5"), **maps, "max_new_tokens": 3, "num_beams": 2}
    assert torch.equal(model.generate(**options), merged.generate(**options))
    logits.sum().backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora_" in name)
    with pytest.raises(ValueError, match="pass attribution="):
        model(**batch("t5"))


def test_virtual_tokens_are_refused(peft):
    model = peft.get_peft_model(build("t5"), peft.PrefixTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=2))
    with pytest.raises(NotImplementedError, match="virtual tokens"):
        attnkern.inject(model, site="cross")


@pytest.mark.parametrize("order", ["inject, adapt", "adapt, inject"])
def test_a_saved_adapter_keeps_the_injection(peft, order, tmp_path):
    settings = peft.LoraConfig(r=2, task_type="SEQ_2_SEQ_LM", target_modules=["q"], init_lora_weights=False)
    build("t5").save_pretrained(tmp_path / "base")
    model, inputs = attnkern.hf.load(tmp_path / "base"), {**batch("t5"), "attribution": torch.rand(3, 6, 7)}
    for step in order.split(", "):
        model = (
            attnkern.inject(model, heads=[1], layers=[1]) if step == "inject" else peft.get_peft_model(model, settings)
        )
    model.eval().save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"attnkern\.hf\.load"):
        peft.PeftModel.from_pretrained(build("t5"), tmp_path / "adapter")
    for options in ({}, {"base": build("t5")}):
        assert torch.equal(attnkern.hf.load(tmp_path / "adapter", **options)(**inputs).logits, model(**inputs).logits)

    peft.get_peft_model(build("t5"), settings).save_pretrained(tmp_path / "baseline")  # the same config, no injection
    peft.PeftModel.from_pretrained(build("t5"), tmp_path / "baseline")
