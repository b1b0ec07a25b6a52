import pytest
import torch
import torch.nn.functional as F
from torch import nn

from attnkern._decoding import products
from attnkern._decoding.products import Projection, faster, linear, linear_into

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def _on_any_processor(monkeypatch):
    monkeypatch.setattr(products, "_has_avx512", lambda: True)


def operators(run):
    with torch.profiler.profile() as profile:
        result = run()
    return result, {event.key for event in profile.key_averages()}


@pytest.mark.parametrize("shape", [(9, 300), (9, 1, 300), (3, 5, 300)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_onednn_gives_the_same_product(shape, has_bias):
    x, weight = torch.randn(*shape, 2)[..., 0], torch.randn(500, 300)
    bias = torch.randn(500) if has_bias else None
    found, used = operators(lambda: linear(x, weight, bias))
    assert "mkldnn::_linear_pointwise" in used
    expected = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    torch.testing.assert_close(found, expected.float(), rtol=0, atol=1e-4)


def test_a_wide_product_is_written_in_blocks(monkeypatch):
    monkeypatch.setattr(products, "_BLOCK", 1)
    x, weight = torch.randn(9, 200), torch.randn(2100, 200)
    torch.testing.assert_close(
        linear_into(torch.full((9, 2100), torch.nan), x, weight), x @ weight.T, rtol=0, atol=1e-4
    )


def test_gradients_autocast_and_torchs_switch_keep_the_default(monkeypatch):
    x, layer = torch.randn(9, 400), nn.Linear(400, 400)
    Projection(layer)(x).sum().backward()
    assert torch.equal(layer.bias.grad, torch.full((400,), 9.0))
    with torch.no_grad():
        with torch.autocast("cpu"):
            assert Projection(layer)(x).dtype == torch.bfloat16
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
        assert "mkldnn::_linear_pointwise" not in operators(lambda: Projection(layer)(x))[1]


def test_a_layer_that_does_more_is_left_alone():
    plain, hooked, subclass = nn.Linear(2, 2), nn.Linear(2, 2), type("Adapted", (nn.Linear,), {})(2, 2)
    hooked.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert [faster(layer) is layer for layer in (plain, hooked, subclass)] == [False, True, True]
