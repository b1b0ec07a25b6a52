"""The card that these tests need, or a stand-in for it.

With ATTNKERN_REHEARSE=1 they run on the CPU at toy size, triton in its interpreter and cuda on the host shim. That
checks the tests themselves, and says nothing about a card. It leaves out those that could not fail without one.
"""

import os
from dataclasses import replace

import pytest
import torch

REHEARSAL = os.environ.get("ATTNKERN_REHEARSE") == "1"
DEVICE = "cpu" if REHEARSAL else "cuda"
BFLOAT16 = torch.bfloat16

needs_card = [] if REHEARSAL else [pytest.mark.gpu]
never_rehearsed = pytest.mark.gpu


def size(real, toy):
    return toy if REHEARSAL else real


def sized(case):
    if not REHEARSAL:
        return case
    return replace(case, batch=min(case.batch, 2), rows=min(case.rows, 3), keys=min(case.keys, 19))


def randn(*shape, dtype=BFLOAT16):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def synchronize():
    if not REHEARSAL:
        torch.cuda.synchronize()


def captured(function):
    """A function that replays a CUDA graph of `function` and returns a copy of its result."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()  # compiles and loads the kernels
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()

    def replay():
        graph.replay()
        return result.clone()

    return replay
