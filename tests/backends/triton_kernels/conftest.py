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
    """The names of the kernels that were launched, with "merge" for the launch that ends a split."""
    from attnkern.backends._triton.launch import Launcher

    names, launch = [], Launcher.__call__

    def recorded(self, *args):
        merges = self.kernel.__name__ == "forward_kernel" and args[-3].value
        names.append("merge" if merges else self.kernel.__name__)
        launch(self, *args)

    monkeypatch.setattr(Launcher, "__call__", recorded)
    return names


@pytest.fixture
def small_tiles(monkeypatch):
    """Short sentences take the paths of long ones: loops over interior tiles, their lists, and split keys."""
    from attnkern.backends._triton import passes, tiling

    choose = tiling.choose

    def small(kernel, device, work):
        tiles = choose(kernel, device, work)
        if kernel == "merge" or work.moves == "strided":
            return tiles
        return tiles._replace(block_m=16, block_n=16, warps=4, loops=1 if kernel in ("weights", "term") else 2)

    monkeypatch.setattr(tiling, "choose", small)
    monkeypatch.setattr(passes, "SPLITS_ABOVE", 32)
    monkeypatch.setattr(passes, "LEAST_SPLIT", 32)
