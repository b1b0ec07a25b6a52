from pathlib import Path

import pytest

HERE = Path(__file__).parent
RELEASES = {"038a42b": HERE, "16f82dd": HERE / "16f82dd"}  # by commit, since both give their version as 0.1.0


@pytest.fixture(params=RELEASES)
def release(request):
    """The folder of what one release stored."""
    return RELEASES[request.param]
