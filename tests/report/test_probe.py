import json
import re
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from attnkern.cli import main
from attnkern.probing import ProbeResult
from attnkern.probing._result import OUTPUTS, finish
from attnkern.report import report
from attnkern.report._probe_text import spans
from tests.report.stored import AWKWARD, Page, probe_folder, read_csv, searched, sentence

RELEASED = Path(__file__).with_name("released")


def swept(heads):
    kept = [{"uniform": [0, 1, 2]}, {"uniform": [0]}]
    cells = [{"layer": layer, "head": head, **sentence(kept=kept[layer])} for layer in (0, 1) for head in heads]
    return [sentence(line, kept={"uniform": [line % 3]}, sweep=cells) for line in (1, 2, 3)]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("[!.]*.*")}


def test_the_command_writes_what_the_probe_wrote(tmp_path, capsys, figures):
    finish(probe_folder(tmp_path, swept([0, 1]), sweep="heads"))
    written = contents(tmp_path)
    # No translation is caught in a loop, and only two tables have columns of the paper's.
    kept = ("tables/sh", "tables/pres", "tables/without_punctuation.")
    unwritten = {name for name in OUTPUTS if "without_" in name and not name.startswith(kept)}
    assert set(written) == {*OUTPUTS, "run.json", "tokens.jsonl", "skipped.jsonl"} - unwritten
    for name in OUTPUTS:
        (tmp_path / name).unlink(missing_ok=name in unwritten)
    assert main(["report", str(tmp_path)]) == 0
    assert str(tmp_path / "report.html") in capsys.readouterr().out
    assert contents(tmp_path) == written


def test_a_run_of_the_first_release_opens_unchanged_and_without_torch(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "run")
    command = [sys.executable, "-X", "importtime", "-m", "attnkern", "report", str(folder)]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[2])
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"torch", "transformers"}
    assert contents(RELEASED).items() < contents(folder).items()
    summary = json.loads((folder / "summary.json").read_bytes())
    rows = read_csv(folder / "tables/preservation.csv")
    assert len(rows) == 2 * 8 * 3
    for row in rows:
        assert int(row["preserved"]) == summary[row["unit"]]["preserved"][row["kind"]][row["class"]]
        assert int(row["counted"]) == summary[row["unit"]]["counted"][row["class"]]
    assert "1 blank line skipped: line 2" in (folder / "report.html").read_text("utf-8")
    stored = ProbeResult(folder, summary)
    assert "aggregate" in repr(stored)
    assert "aggregate" in stored._repr_html_()


def test_the_tables_give_the_figures_beside_the_papers(tmp_path):
    result = finish(probe_folder(tmp_path, [sentence(1, kept={"uniform": [0, 1]}), sentence(2)]))
    rows = {(row["unit"], row["kind"], row["class"]): row for row in read_csv(tmp_path / "tables/preservation.csv")}
    row = rows["tokens", "aggregate", "function"]
    assert [row[name] for name in ("percent", "low", "high", "paper")] == ["25.0", "0.0", "50.0", "68"]
    typeset = (tmp_path / "tables/preservation.tex").read_text()
    [aggregate, _] = [line for line in typeset.splitlines() if line.startswith(r"\textbf{aggregate}")]
    assert re.findall(r"\d+\.?\d*(?=\}|,|\{)", aggregate)[:4] == ["25.0", "0.0", "50.0", "50.0"]
    assert r"& \textbf{68} & \textbf{21} \\" in aggregate
    printed = {line.split()[0]: line.split()[1:] for line in reversed(str(result).splitlines()) if line}
    assert printed["aggregate"] == printed["uniform"] == ["25.0", "50.0", "33.3"] * 2
    assert {"25.0 ", "[0.0, 50.0]", "68"} <= set(Page(result._repr_html_()).texts)


def test_an_empty_class_and_an_empty_run(tmp_path):
    result = finish(probe_folder(tmp_path / "one", [sentence(text="da")]))
    assert "0.0         -" in str(result)
    assert finish(probe_folder(tmp_path / "none", [])).summary["sentences"]["probed"] == 0


@pytest.mark.parametrize("heads", [[None], [0, 1]])
def test_the_heat_map_is_deepest_where_fewest_tokens_survive(heads, tmp_path):
    result = finish(probe_folder(tmp_path, swept(heads), sweep="heads" if heads[0] == 0 else "layers"))
    rows = [row for row in read_csv(tmp_path / "tables/sweep.csv") if (row["kind"], row["class"]) == ("uniform", "all")]
    assert [(row["layer"], round(float(row["percent"]))) for row in rows[:: len(heads)]] == [("0", 100), ("1", 33)]
    shades = [attrs["style"] for tag, attrs in Page(result._repr_html_()).tags if tag == "td" and "style" in attrs]
    assert ("background: rgb(var(--low) / 0.33)" if heads == [None] else "background: rgb(var(--low) / 0.50)") in shades
    assert "Per cent of all tokens preserved" in str(result)
    assert f"matters most in layer 1{', head 0' * (heads != [None])}: " in str(result)


def test_a_layer_sweep_has_intervals_and_marks_the_kinds_that_read_the_other_way(tmp_path):
    def record(line):
        flags = [[True] * 3, [line % 2 == 0] * 3]
        cells = [{"layer": n, "head": None, "preserved": {"uniform": x, "only_max": x}} for n, x in enumerate(flags)]
        return sentence(
            line, sweep=cells, preserved=cells[0]["preserved"], logprob_change=dict.fromkeys(kinds, [0] * 3)
        )

    kinds = ["uniform", "only_max"]
    finish(probe_folder(tmp_path, map(record, range(400)), kinds=kinds, sweep="layers"))
    last = read_csv(tmp_path / "tables/sweep.csv")[-1]
    assert [float(last[name]) for name in ("low", "percent", "high")] == pytest.approx([45.1, 50, 54.9], abs=0.7)
    typeset = (tmp_path / "tables/sweep.tex").read_text()
    assert (r"only\_max\dag{}" in typeset, "reads the other way" in typeset) == (True, True)


def test_a_search_adds_its_rows_and_its_weights(tmp_path):
    records = [searched(sentence(line, kept={"uniform": [0]}), removed=[2], found=[1, 2]) for line in (1, 2)]
    result = finish(probe_folder(tmp_path, records, search=20, forbid=3))
    counts = {row: found["all"] for row, found in result.summary["words"]["preserved"].items()}
    assert [counts[row] for row in ("aggregate", "top_removed", "search", "aggregate_search")] == [2, 2, 4, 6]
    assert "from 50.0% to 100.0% of function words and from 0.0% to 100.0% of content" in " ".join(str(result).split())
    assert result.attention(1, "search")[0].tolist() == pytest.approx([0, 0.36, 0.64])
    assert result.to_pandas().groupby("kind").preserved.sum().to_dict() == counts
    assert result.plot(1, 1).axes[1].get_title().startswith("search gives “Haus”")


def test_users_text_stays_text(tmp_path):
    def written(name, words):
        text = " ".join(words)
        record = sentence(text=text, source=text, kept={"uniform": range(99)}, classes=["content"] * (len(words) + 1))
        result = finish(probe_folder(tmp_path / name, [record], name=text, prefix=text, reference="digest"))
        return Page((result.folder / "report.html").read_text("utf-8")), Page(result._repr_html_())

    for awkward, plain in zip(written("awkward", AWKWARD), written("plain", "abcdefghijk"), strict=True):
        assert awkward.structure == plain.structure
        assert f"{' '.join(AWKWARD)} in float32" in awkward.texts
    listed = {row["text"] for row in read_csv(tmp_path / "awkward/tables/top.csv") if row["unit"] == "words"}
    assert listed == {*AWKWARD, "'=SUM(A1)", "</s>"} - {"=SUM(A1)"}
    assert not [path for path in tmp_path.glob("awkward/tables/*.tex") if "\\input" in path.read_text("utf-8")]


def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr("attnkern.report._html._PACK", 5)
    monkeypatch.setattr("attnkern.report._bootstrap._BLOCK", 10)

    def peak(count):
        record = sentence(source="w" * 20_000)
        folder = probe_folder(tmp_path / str(count), ({**record, "line": line} for line in range(count)))
        tracemalloc.start()
        try:
            report(folder)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    report(probe_folder(tmp_path / "first", []))  # compiles the templates
    assert peak(200) < peak(20) + 500_000  # the page grows by 4 MB


def test_a_rank_that_ends_early_has_no_results_to_show(tmp_path):
    result = ProbeResult(tmp_path, {})
    assert "The last rank to finish" in repr(result)
    assert result._repr_html_() is None


def test_spans():
    assert spans([0, 1, 2, 5, 7, 8]) == "0-2,5,7-8"
