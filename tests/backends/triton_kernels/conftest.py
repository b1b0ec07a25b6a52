import importlib.util

import pytest
import torch

import tests.triton_interpreter  # noqa: F401

if importlib.util.find_spec("triton") is None:  # it exists for Linux only
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def device():
    """The card if there is one, and otherwise the CPU, through the interpreter."""
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels that were launched."""
    from attnkern.backends._triton import _forward

    names = []
    kernel_type = type(_forward.forward_kernel)
    run = kernel_type.run

    def recorded(self, *args, **kwargs):
        names.append(self.__name__)
        return run(self, *args, **kwargs)

    monkeypatch.setattr(kernel_type, "run", recorded)
    return names
