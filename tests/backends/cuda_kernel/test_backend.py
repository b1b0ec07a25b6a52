"""The Python side of the cuda backend: refusals, devices, streams and gradients."""

import contextlib
import os
import sys
from types import SimpleNamespace

import pytest
import torch

import attnkern
from attnkern.backends import select
from tests.backends.cuda_kernel import host
from tests.cases import Case, check

CARD = torch.device("cuda", 1)


@pytest.fixture
def backend(on_host, monkeypatch):
    """The module as it ships, on a pretended machine whose current card is number 0."""
    current = [0]

    @contextlib.contextmanager
    def device(chosen):
        current.append(getattr(chosen, "index", chosen))
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 700 + index, raising=False)
    return host.import_file("as_shipped._cuda", on_host.__file__)


@pytest.mark.parametrize("index", [0, 1])
def test_it_launches_on_the_tensors_card_and_that_cards_stream(index, backend):
    launches = []
    kernel = SimpleNamespace(
        launch=lambda call, outputs, stream: launches.append((torch.cuda.current_device(), stream))
    )
    backend._kernels = SimpleNamespace(Forward=lambda *args: kernel)
    call = SimpleNamespace(query=SimpleNamespace(get_device=lambda: index))
    backend.prepare_forward(call, [], None)(call, [], None)
    assert launches == [(index, 700 + index)]
    assert torch.cuda.current_device() == 0


def test_refusals_give_their_reason(backend, monkeypatch):
    def old_driver():
        raise RuntimeError("CUDA driver version is insufficient")

    assert backend.refusal(CARD, torch.float16) is None
    assert "not on cpu" in backend.refusal(torch.device("cpu"), torch.float16)
    backend._kernels = SimpleNamespace(load_kernels=old_driver)
    assert "driver version" in backend.refusal(CARD, torch.float16)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "this card is sm_75" in backend.refusal(CARD, torch.float16)


def test_a_missing_extension_is_explained(on_host, monkeypatch):
    monkeypatch.setitem(sys.modules, host.EXTENSION, None)
    with pytest.raises(ImportError, match="built without its CUDA extension"):
        host.import_file("as_shipped._cuda", on_host.__file__)


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="tests/gpu checks this on a card")
@pytest.mark.parametrize(
    "case",
    [
        Case("multiply-scores", rows=1, bias="HTS", mask="padding", dropout_p=0.3),
        Case("random_permute", rows=2, chosen=(1,), mask="holes"),
        Case("zero_out_max", rows=1, weights=True),
        Case(batch=1, rows=1, stats=("entropy", "received"), sinks=True),
        Case(batch=1, rows=2, stats=("top_keys", "pooled"), key_weights="H"),
    ],
)
def test_gradients_come_from_triton(case, on_host):
    check(case, "cuda")


def test_backward_without_triton_says_so(on_host, monkeypatch):
    x = torch.randn(1, 1, 2, 8, requires_grad=True)
    output = attnkern.attention(x, x, x, backend="cuda")
    with monkeypatch.context() as patch:
        patch.setattr(select, "refusal", lambda *args: "it could not be loaded")
        with pytest.raises(RuntimeError, match="gradients from the triton backend, but it could not be loaded"):
            output.sum().backward()
