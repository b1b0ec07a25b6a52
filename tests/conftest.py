import importlib
import os
import re

import pytest
import torch

from attnkern.backends import _buffers, plan
from attnkern.report import _figures

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when triton is first imported
    importlib.import_module("tests.triton_interpreter")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


# Beside the tests that are slow or download a model, these need a compiler, a browser or LaTeX, or trace with Dynamo.
HEAVY = re.compile(r"cuda_kernel/|stand_in/|tests/tools/|browser|latex|clang|sanitize|compil|hazards|packaging|_ranks_")


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if HEAVY.search(item.nodeid) or item.get_closest_marker("slow") or item.get_closest_marker("pretrained"):
            item.add_marker(pytest.mark.heavy)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA card"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _no_tuning(tmp_path_factory):
    """What the user has tuned is neither read nor overwritten."""
    os.environ["ATTNKERN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _no_plans():
    """A plan from an earlier test would keep its instruction set, and go round what this one has patched."""
    plan.forget()


@pytest.fixture(autouse=True)
def _poison_buffers(monkeypatch):
    """Whatever a kernel fails to write shows up as NaN."""
    empty = _buffers.empty

    def poisoned(*args, **kwargs):
        buffer = empty(*args, **kwargs)
        return buffer.fill_(torch.nan if buffer.is_floating_point() else -1)

    monkeypatch.setattr(_buffers, "empty", poisoned)


@pytest.fixture(autouse=True, scope="session")
def _no_figures():
    """A run's figures take a second to draw, and hundreds of tests make a run. Ask for `figures` to get them."""
    real = _figures.render
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_figures, "render", lambda drawing: [])
        yield real


@pytest.fixture
def figures(_no_figures, monkeypatch):
    monkeypatch.setattr(_figures, "render", _no_figures)


@pytest.fixture
def matmul():
    """torch's switch for TF32, which is put back afterwards."""
    before = torch.backends.cuda.matmul.fp32_precision
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.fp32_precision = before
