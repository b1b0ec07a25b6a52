"""The mean, the table and the plot of a log."""

import csv

import pytest
import torch
from matplotlib.figure import Figure
from torch.testing import assert_close

import attnkern
from tests.blocks.runs import flags
from tests.models import batch, build

GROUPS = torch.tensor([[0, 1, 1, 0]])
TOKENS = [["=1+1", " -x", 'a,"b"', "line\nbreak"], ["@home", "猫", "<pad>", "<pad>"]]


@pytest.fixture(scope="module")
def log():
    """Of two sentences, of 4 and 2 tokens."""
    model = build("bert")
    with attnkern.record(model, ["entropy", "top_key", "mass", "received"], heads=[1, 3], groups=GROUPS) as log:
        model(**batch("bert", (4, 2)))
    return log


def test_the_table_has_a_row_for_each_layer_head_and_unpadded_position(log):
    rows = log.table(tokens=TOKENS).to_pylist()
    places = [(x["layer"], x["sentence"], x["head"], x["position"]) for x in rows]
    assert places == [(n, b, h, t) for n in (0, 1) for b in (0, 1) for h in (1, 3) for t in range((4, 2)[b])]
    for row in rows:
        found, place = log[row["layer"]], (row["sentence"], row["head"] // 2, row["position"])
        assert row["token"] == TOKENS[row["sentence"]][row["position"]]
        assert [row["mass_0"], row["mass_1"]] == found.mass[place].tolist()
        assert all(row[name] == getattr(found, name)[place].item() for name in ("entropy", "top_key", "received"))


def test_the_mean_leaves_out_padding_and_what_is_not_chosen(log):
    x = log[1].entropy
    assert_close(log.mean("entropy")[1], (x[0].sum(1) + x[1, :, :2].sum(1)) / 6)
    assert_close(log.mean("entropy", where=flags([1, 2]))[1], (x[0, :, 1] + x[0, :, 2] + x[1, :, 1]) / 3)
    assert_close(log.mean("received"), torch.ones(2, 2))
    assert set(log.table(where=flags([1, 2]))["position"].to_pylist()) == {1, 2}


def test_tokens_stay_text_in_a_spreadsheet(log, tmp_path):
    log.to_csv(tmp_path / "log.csv", ["entropy"], tokens=TOKENS)
    with (tmp_path / "log.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["token"] for row in rows} == {"'=1+1", "' -x", 'a,"b"', "line\nbreak", "'@home", "猫"}
    assert torch.equal(torch.tensor([float(row["entropy"]) for row in rows[:4]]), log[0].entropy[0, 0])


def test_the_plot_shows_layers_by_heads(log):
    ax = log.plot("mass", group=1, ax=Figure().subplots())
    assert_close(torch.tensor(ax.images[0].get_array().tolist()), log.mean("mass")[..., 1])
    assert (ax.get_xlabel(), [x.get_text() for x in ax.get_xticklabels()]) == ("head", ["1", "3"])
    assert (ax.get_ylabel(), [x.get_text() for x in ax.get_yticklabels()]) == ("layer", ["0", "1"])


def test_several_sequences_and_the_keys_of_a_cross_attention():
    model = build("marian")
    with attnkern.record(model, ["entropy", "received"], layers=[1], heads=[0]) as log:
        model(**batch("marian", (4, 2), (1, 3)))
        model(**batch("marian", (5,), (2,)))
    table = log.table(tokens=[[["a"] * 3] * 2, [["b", "c"]]]).to_pydict()
    assert (table["sequence"], table["token"]) == ([0, 0, 0, 0, 1, 1], [*"aaaabc"])
    assert "received" not in table
    assert log.mean("entropy").item() == pytest.approx(sum(table["entropy"]) / 6)
    keys = log.table(["received"]).to_pydict()
    assert keys["position"] == [0, 1, 2, 3, 0, 1, 0, 1, 2, 3, 4]
    assert sum(keys["received"]) == pytest.approx(6)
    with pytest.raises(ValueError, match="by itself"):
        log.table(["entropy", "received"])


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda log: log[2], KeyError, r"has layers \[0, 1\]"),
        (lambda log: log.mean("lse"), ValueError, "'lse' was not recorded"),
        (lambda log: log.mean("top_key"), ValueError, "no mean"),
        (lambda log: log.mean("entropy", where=flags([9])), ValueError, "no position is left"),
        (lambda log: log.plot("mass"), ValueError, "needs group="),
        (lambda log: log.plot("mass", group=2), ValueError, "0 to 1"),
        (lambda log: log.table(tokens=TOKENS[0][:2]), ValueError, "a list of strings for each"),
        (lambda log: log.table(tokens=[["a"], ["b"]]), ValueError, "does not reach position 3"),
    ],
)
def test_a_bad_question_raises(log, use, error, message):
    with pytest.raises(error, match=message):
        use(log)
