"""A program written against a release keeps working."""

import json

import pytest

from tests.released.surface import RECORD, breaks, describe


def test_every_released_name_argument_and_flag_is_as_it_was():
    assert list(breaks(json.loads(RECORD.read_text()), describe())) == []


OLD = {"x": {"position": 0}, "y": {"default": "1", "choices": ["a", "b"]}}


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (None, ["f is gone"]),
        ({"x": OLD["x"]}, ["f has lost y"]),
        ({**OLD, "x": {"position": 1}}, ["f has changed the position of x"]),
        ({**OLD, "y": {"default": "2", "choices": ["a"]}}, ["f has changed the default and choices of y"]),
        ({**OLD, "z": {}}, ["f now needs z"]),
        ({"x": {"position": 0, "default": "0"}, "y": {"default": "1", "choices": "abc"}, "z": {"default": "0"}}, []),
    ],
)
def test_a_break_is_told_from_an_addition(new, expected):
    assert list(breaks({"f": OLD}, {"f": new})) == expected
