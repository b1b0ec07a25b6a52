"""A pytest plugin for runs with xdist: a worker whose CUDA context has died ends, and xdist starts another.

After one illegal access, every later CUDA call in a process fails. That would bury the result of each later test.
"""

import os

import pytest
import torch


@pytest.fixture(autouse=True)
def _end_worker_with_dead_context():
    yield
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)  # the test's own report has been sent by now
