import pytest
import torch

GPU = "cuda" if torch.cuda.is_available() else "cpu"  # where triton runs: without a card, in its interpreter


@pytest.fixture(params=["cpu", "triton"])
def fused(request):
    """The name of a backend that has both passes, with new tensors going to its device."""
    yield from _on_device(request.param)


@pytest.fixture(params=["reference", "cpu", "triton"])
def backend(request):
    yield from _on_device(request.param)


def _on_device(name):
    if name == "triton" and GPU == "cuda":
        with torch.device("cuda"):
            yield name
    else:
        yield name
