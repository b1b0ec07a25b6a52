import pytest

from tests.gpu.card import REHEARSAL


@pytest.fixture(autouse=True)
def _stand_in_for_the_card(monkeypatch):
    if not REHEARSAL:
        yield
        return
    from tests.backends.cuda_kernel import host

    host.serve_cuda_backend(monkeypatch)
    yield
    host.forget_backends()


@pytest.fixture(params=["cuda", "triton"])
def backend(request):
    return request.param
