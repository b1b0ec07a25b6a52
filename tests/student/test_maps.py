import pytest
import torch

from attnkern._runs.map_rows import entropy, normalise
from attnkern.student._maps import _diagonal, _random
from attnkern.student._splits import Example

MAP = torch.tensor([[-1.0, 0.0, 3.0], [2.0, 2.0, 2.0], [0.0, 0.0, 0.0]])


@pytest.mark.parametrize("scale", [1, 1e-9])
def test_rows_are_normalised_over_the_source(scale):
    torch.testing.assert_close(normalise(MAP * scale, "minmax"), torch.tensor([[0, 0.25, 1], [0, 0, 0], [0, 0, 0]]))
    torch.testing.assert_close(normalise(MAP * scale, "sum"), torch.tensor([[-0.25, 0, 0.75], [1 / 3] * 3, [0, 0, 0]]))
    assert torch.equal(normalise(MAP, "none"), MAP)


def test_entropy_is_in_bits_over_rows_that_are_not_constant():
    assert entropy(torch.tensor([[1.0, 5, 5], [2, 2, 2], [0, 0, 9]])) == pytest.approx((1 + 0) / 2)
    assert entropy(torch.ones(2, 3)) is None


def test_the_controls_take_only_the_references_length():
    example, reworded = (Example(1, [4, 5, 6, 7, 1], target, "") for target in ([4, 5, 1], [9, 8, 1]))
    assert _diagonal(example).tolist() == [[1, 0, 0, 0, 0], [0, 0, 1, 0, 0], [0, 0, 0, 0, 1]]
    assert _random(example, 0).shape == (3, 5)
    assert torch.equal(_random(example, 0), _random(reworded, 0))
    assert not torch.equal(_random(example, 0), _random(example, 1))
