import json

import pytest

from attnkern.report import report
from attnkern.report._probe_text import describe
from attnkern.report._repeats import repeats_itself
from tests.report.stored import probe_folder, read_csv, sentence


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", False),
        ("Ein " + "sehr " * 4 + "altes Haus", False),
        ("Ein " + "sehr " * 5 + "altes Haus", True),
        ("ja , " * 4, False),
        ("ja , " * 5, True),
        ("und ein roter Hut " * 2, False),
        ("Er hat " + "und ein roter Hut " * 3, True),
        ("der Hund , der Mann , der Hut , der Baum , der Weg , der See", False),
    ],
)
def test_what_counts_as_a_loop(text, expected):
    assert repeats_itself(text.split()) is expected


def test_two_loops_among_60_are_named_and_the_rates_are_also_given_without_them(tmp_path):
    records = [sentence(line, "Das Haus ist klein", {"uniform": [0]}) for line in range(1, 61)]
    for line in (7, 31):
        records[line - 1] = sentence(line, "Hund " * 39, {"uniform": range(40)})
    page = report(probe_folder(tmp_path, records)).read_text(encoding="utf-8")
    summary = json.loads((tmp_path / "summary.json").read_bytes())

    def rate(table):
        rows = read_csv(tmp_path / f"tables/{table}.csv")
        [row] = (x for x in rows if (x["unit"], x["kind"], x["class"]) == ("tokens", "uniform", "all"))
        return float(row["percent"])

    assert rate("preservation") == pytest.approx(100 * (58 + 80) / (290 + 80))
    assert rate("without_repeats") == 20
    for text in (page, describe(summary)):
        assert "2 translations caught in a loop that repeats, with 80 of the 370 tokens: lines 7, 31" in text
        assert "without the 2 translations" in text
