import pytest

from attnkern._core.errors import InputError
from attnkern.corpus.pairs import PAPER, Filters, TextPair, open_pairs


def test_lines_stay_aligned_across_blanks_and_odd_separators(tmp_path):
    (tmp_path / "a").write_bytes("\ufeffone\u2028two\r\n\r\nthree".encode())
    (tmp_path / "b").write_text("eins\tzwei\nleer\ndrei\n", encoding="utf-16")
    with open_pairs(tmp_path / "a", tmp_path / "b") as pairs:
        assert list(pairs) == [(1, "one\u2028two", "eins\tzwei"), (2, "", "leer"), (3, "three", "drei")]


def test_the_target_is_optional():
    with open_pairs(["a", "b"], None) as pairs:
        assert list(pairs) == [(1, "a", None), (2, "b", None)]


def test_unequal_lengths_are_refused():
    with pytest.raises(InputError, match=r"has 3 lines .* has 2, so line 3"), open_pairs(list("abc"), list("ab")):
        pass


@pytest.mark.parametrize(
    ("lengths", "reason"),
    [
        ([3, 3], None), ([3, 2], "min_tokens"), ([128, 128], None), ([128, 129], "max_tokens"), ([10, 17], None),
        ([10, 18], "max_ratio"), ([18, 10], "max_ratio"), ([5], None),
    ],
)  # fmt: skip
def test_the_papers_limits(lengths, reason):
    assert PAPER.drops(TextPair(1, "a", "b"), lengths) == reason


def test_distance_is_edits_over_the_longer_text():
    pair = TextPair(1, "kitten", "sitting")  # 3 / 7
    assert Filters(max_distance=0.43).drops(pair, [1, 1]) is None
    assert Filters(max_distance=0.42).drops(pair, [1, 1]) == "max_distance"


@pytest.mark.parametrize(
    "limits",
    [{"min_tokens": 0}, {"min_tokens": 5, "max_tokens": 4}, {"max_ratio": 0.5}, {"max_distance": float("nan")}],
)
def test_senseless_limits_are_refused(limits):
    with pytest.raises(InputError, match=next(iter(limits))):
        Filters(**limits)
