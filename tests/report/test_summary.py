import io

import numpy as np
import pytest

from attnkern.report._bootstrap import Ratios
from attnkern.report._summary import summarise
from tests.report.stored import KINDS, sentence, settings

PIECES = {
    "line": 3, "cut": False, "forced": [True, False, False, False, False], "words": [0, 1, 2, 2, 3],
    "tokens": ["de_DE", "▁Das", "▁Ha", "us", "</s>"], "pieces": ["", "Das", " Ha", "us", ""],
    "classes": ["function", "function", "content", "content", "function"],
    "preserved": {
        "random_permute": [True, False, True, False, False],
        "uniform": [True, True, False, False, False],
        "zero_out_max": [True, True, False, True, False],
    },
}  # fmt: skip


def by_class(function, content, both):
    return {"function": function, "content": content, "all": both}


def test_counts_of_tokens_and_of_whole_words():
    summary = summarise([PIECES], [], settings())
    assert summary["forced_tokens"] == 1
    assert summary["tokens"]["counted"] == by_class(2, 2, 4)
    assert summary["tokens"]["preserved"]["random_permute"] == by_class(0, 1, 1)
    assert summary["tokens"]["preserved"]["aggregate"] == by_class(1, 2, 3)
    assert summary["words"]["counted"] == by_class(2, 1, 3)
    assert summary["words"]["preserved"]["random_permute"] == by_class(0, 0, 0)
    assert summary["words"]["preserved"]["aggregate"] == by_class(1, 1, 2)
    assert summary["top"]["words"]["aggregate"]["content"]["count"] == [["Haus", 1, 1]]
    assert summary["tokens"]["intervals"]["uniform"] == by_class(None, None, None)  # one sentence gives no interval
    assert "logprob_change" not in summary


def test_function_words_are_also_counted_without_punctuation_and_the_end_token():
    record = sentence(text="in , 's der Stadt .", kept={"uniform": [0, 1, 4, 5, 6]})
    found = summarise([record], [], settings())["without_punctuation"]["words"]
    assert (found["counted"], found["preserved"]["uniform"]) == ({"function": 3}, {"function": 1})
    assert "without_punctuation" not in summarise([record], [], settings(function_words=None))


def test_a_reference_token_that_the_model_would_not_choose_is_left_out_with_its_word():
    summary = summarise([{**PIECES, "predicted": [None, None, "▁Ge", None, None]}], [], settings(reference="digest"))
    assert summary["mispredicted_tokens"] == 1
    assert summary["tokens"]["counted"] == by_class(2, 1, 3)
    assert summary["tokens"]["preserved"]["random_permute"] == by_class(0, 0, 0)
    assert summary["words"]["counted"] == by_class(2, 0, 2)


def test_several_permutations_add_rows_and_move_none():
    summary = summarise([{**PIECES, "permutations_preserved": [4, 0, 3, 0, 1]}], [], settings(permutations=4))
    assert summary["tokens"]["preserved"] == {
        **summarise([PIECES], [], settings())["tokens"]["preserved"],
        "random_permute_mean": by_class(0.25, 0.75, 1),
        "random_permute_any": by_class(1, 1, 2),
        "aggregate_any": by_class(2, 2, 4),
    }
    assert "random_permute_mean" not in summary["words"]["preserved"]
    assert summary["words"]["preserved"]["aggregate_any"] == by_class(2, 1, 3)


def test_the_mean_change_is_over_the_counted_tokens_that_have_one():
    changed = {**PIECES, "logprob_change": {kind: [0.0, -1.0, -4.0, None, -2.0] for kind in KINDS}}
    changes = summarise([changed, PIECES], [], settings())["logprob_change"]
    assert changes["counted"]["uniform"] == by_class(2, 1, 3)
    assert changes["mean"]["uniform"] == by_class(-1.5, -4, pytest.approx(-7 / 3, abs=1e-4))


def test_each_cell_of_a_sweep_has_its_own_counts():
    def with_cells(line):
        parts = [sentence(kept={"uniform": [0]}), sentence(kept={"uniform": [1], "zero_out_max": [2]})]
        cells = [{"layer": 1, "head": head, **part} for head, part in enumerate(parts)]
        return sentence(line, sweep=cells)

    first, second = summarise(map(with_cells, [1, 2]), [], settings(sweep="heads"))["sweep"]
    assert (first["head"], first["preserved"]["aggregate"]) == (0, by_class(2, 0, 2))
    assert (second["head"], second["preserved"]["aggregate"]) == (1, by_class(2, 2, 4))
    assert second["logprob_change"]["uniform"] == by_class(-2, -0.25, pytest.approx(-4.25 / 3, abs=1e-4))


def test_coverage_ranks_only_what_was_seen_more_than_twenty_times():
    seen = {"Haus": (30, 100), "Baum": (20, 21), "Hund": (20, 20), "Berg": (0, 50)}
    sentences = [
        sentence(text=word, kept={"uniform": [0] * (time < kept)})
        for word, (kept, times) in seen.items()
        for time in range(times)
    ]
    top = summarise(sentences, [], settings())["top"]["tokens"]
    assert top["uniform"]["content"]["count"] == [["▁Haus", 30, 100], ["▁Baum", 20, 21], ["▁Hund", 20, 20]]
    assert top["uniform"]["content"]["coverage"] == [["▁Baum", 20, 21], ["▁Haus", 30, 100]]
    assert top["zero_out_max"]["content"] == top["uniform"]["function"] == {"count": [], "coverage": []}


def test_intervals_resample_sentences_and_not_tokens():
    """All the tokens of a sentence share their fate, so there are 400 independent draws and not 4,000."""
    sentences = [sentence(text="Haus " * 10, kept={"uniform": range(11 * (line % 2))}) for line in range(400)]
    first, again, other = (summarise(sentences, [], settings(seed=seed))["tokens"] for seed in (0, 0, -1))
    half_width = 196 * (0.25 / 400) ** 0.5
    assert first["intervals"]["uniform"]["content"] == pytest.approx([50 - half_width, 50 + half_width], abs=0.7)
    assert first["intervals"] == again["intervals"] != other["intervals"]
    assert first["share_intervals"]["content"] == pytest.approx([1000 / 11] * 2, abs=1e-3)


def test_every_resample_has_as_many_sentences_as_the_corpus():
    ratios = Ratios(io.BytesIO(), (1,))
    for _ in range(600):  # two blocks and part of a third
        ratios.add(np.array([[1.0], [0.0]]))
    assert ratios.resampled(seed=0)[:, 0, 0].tolist() == [600] * 1000
