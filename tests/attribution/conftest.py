import pytest

from attnkern.attribution import attribute
from tests.attribution.teachers import trained_marian


@pytest.fixture(scope="session")
def marian(tmp_path_factory):
    return trained_marian(tmp_path_factory.getbasetemp())[1:]


@pytest.fixture(scope="session")
def marian_folder(tmp_path_factory):
    return trained_marian(tmp_path_factory.getbasetemp())[0]


@pytest.fixture
def run(marian, tmp_path):
    """`attribute` with the trained Marian, into a folder under `tmp_path`."""

    def run(sources, targets, method="attention", out="maps", model=marian[0], tokenizer=marian[1], **options):
        options = {"tokenizer": tokenizer, "method": method, "out": tmp_path / out, "progress": False, **options}
        return attribute(model, sources, targets, **options)

    return run
