import pytest

from attnkern.attribution import attribute
from attnkern.student import train
from tests.attribution.teachers import corpus, trained_marian


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    return trained_marian(tmp_path_factory.getbasetemp())[0]


@pytest.fixture(scope="session")
def toy(teacher, tmp_path_factory):
    """The arguments of `train` for a toy student, with `attention` maps. Line 3 of the test text is blank."""
    folder = tmp_path_factory.mktemp("toy")
    options = {
        "teacher": teacher,
        "shape": {"width": 16, "feed_forward": 32, "layers": 1},
        "epochs": 2,
        "batch_size": 8,
    }
    for seed, (split, count) in enumerate((("", 41), ("valid_", 9), ("test_", 7))):
        texts = corpus(count, seed)
        if split == "test_":
            texts[0][2] = ""
        for side, lines in zip(("source", "target"), texts, strict=True):
            options[split + side] = path = folder / f"{split}{side}.txt"
            path.write_text("\n".join(lines), encoding="utf-8")
        options[f"{split}maps"] = attribute(
            teacher, *texts, method="attention", out=folder / f"{split}maps", progress=False
        ).folder
    return options


@pytest.fixture
def run(toy, tmp_path):
    return lambda out="student", **options: train(**{**toy, "progress": False, **options}, out=tmp_path / out)
