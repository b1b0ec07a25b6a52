import pytest

from tests.backends.cuda_kernel import host


@pytest.fixture
def on_host(monkeypatch):
    yield host.serve_cuda_backend(monkeypatch)
    host.forget_backends()
