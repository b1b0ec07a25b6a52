import pytest
import torch

from attnkern._core.errors import InputError
from attnkern._core.interventions import head_flags
from attnkern._core.selection import resolve_indices, select_indices


@pytest.mark.parametrize(
    ("selection", "expected"),
    [("all", range(6)), (None, range(6)), ("last", [5]), ("4, 0-2,1", [0, 1, 2, 4]), ("-2", [4]), (0, [0]),
     ([3, -1], [3, 5]), (slice(None, None, 2), [0, 2, 4]), ("even", [0, 2, 4]), ("0,odd", [0, 1, 3, 5]),
     (slice(4, 99), [4, 5])],
)  # fmt: skip
def test_selections(selection, expected):
    assert select_indices("layers", selection, 6) == tuple(expected)


@pytest.mark.parametrize("selection", ["6", "-7", "", "3-1", "0-6", "0-999999999", "first", "1,,2", [], slice(6, 9)])
def test_bad_selections(selection):
    with pytest.raises(InputError, match="`layers`"):
        select_indices("layers", selection, 6)


@pytest.mark.parametrize("selection", [{1: [2, 3]}, [True, False], torch.tensor([True, False])])
def test_selections_that_only_look_right(selection):
    with pytest.raises(TypeError, match=r"must hold .*indices"):
        select_indices("heads", selection, 6)


def test_minus_one_is_the_last_for_the_kernels_the_models_and_the_studies():
    assert head_flags((-1, 0), 4) == [1, 0, 0, 1]
    assert resolve_indices("layers", [-1, 0], 4) == list(select_indices("layers", "-1,0", 4)) == [0, 3]
