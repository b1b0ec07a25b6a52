import pytest
import torch

from attnkern.backends.select import load

GPU = "cuda" if torch.cuda.is_available() else "cpu"  # where triton runs: without a card, in its interpreter


@pytest.fixture(params=["cpu", "triton"])
def fused(request):
    """The name of a backend that has both passes, with new tensors going to its device."""
    yield from _on_device(request.param)


@pytest.fixture(params=["reference", "cpu", "triton"])
def backend(request):
    yield from _on_device(request.param)


def pytest_generate_tests(metafunc):
    if "_each_instruction_set" in metafunc.fixturenames:
        metafunc.parametrize("_each_instruction_set", load("cpu").instruction_sets(), indirect=True)


@pytest.fixture
def _each_instruction_set(request, monkeypatch):
    monkeypatch.setattr(load("cpu"), "_chosen", load("cpu")._choose(request.param))


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def _on_device(name):
    if name == "triton" and GPU == "cuda":
        with torch.device("cuda"):
            yield name
    else:
        yield name
