"""The LaTeX tables. ATTNKERN_REQUIRE_LATEX=1 makes the absence of pdflatex a failure."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from attnkern.probing._result import finish
from attnkern.report import report
from attnkern.report._latex import to_latex
from attnkern.report._tables import Cell, Column, Table
from tests.report.stored import AWKWARD, cell, probe_folder, sentence, sweep_folder, task
from tests.report.test_probe import swept
from tests.report.test_student import CELLS, ENTROPY

# The type and the columns of ACL's style. Each table's width before it is scaled goes to the log.
DOCUMENT = r"""\documentclass[11pt,twocolumn]{article}
\usepackage[T1]{fontenc}\usepackage{times,booktabs,graphicx}
\setlength{\textwidth}{16cm}\setlength{\columnsep}{0.6cm}
\let\scaled\resizebox\renewcommand{\resizebox}[3]{\sbox0{#3}\typeout{WIDTH \the\wd0}\scaled{#1}{#2}{#3}}
\begin{document}%s\end{document}"""
COLUMN = 219  # points


def test_a_table_has_a_label_names_the_model_and_comes_without_the_paper(tmp_path):
    finish(probe_folder(tmp_path, [sentence(1), sentence(2)], name="org/t5-small", keys="sentence"))
    both, own = ((tmp_path / f"tables/preservation{end}.tex").read_text() for end in ("", "_without_paper"))
    caption = r"\caption{Per cent of whole words preserved, for org/t5-small, en to de, layers 0-1, on the sentence"
    assert re.search(re.escape(caption) + r" alone \(run (\w+)\)\.\}\\label\{tab:preservation-whole-words-\1\}", both)
    assert caption in own
    for mark in ("the paper", "Moradi", "{68}"):
        assert (mark in both, mark in own) == (True, False)
    labels = [
        label for path in tmp_path.glob("tables/*.tex") for label in re.findall(r"label\{.*?\}", path.read_text())
    ]
    assert len(set(labels)) == len(labels) == 8


def test_two_runs_of_one_model_share_no_label_and_no_caption(tmp_path):
    def names(folder):
        texts = [path.read_text() for path in report(folder).parent.glob("tables/*.tex")]
        return {name for text in texts for found in re.findall(r"caption(.*)\\label(.*)", text) for name in found}

    def a_sweep(folder):
        folder.mkdir()
        return sweep_folder(folder, task(CELLS))

    first, second = (names(probe_folder(tmp_path / f"probe{seed}", [sentence()], seed=seed)) for seed in (0, 1))
    third, fourth = (names(a_sweep(tmp_path / name)) for name in ("sweep", "again"))
    assert min(len(first), len(third)) > 8
    assert (first & second, third & fourth) == (set(), set())


def test_a_wide_table_is_split_evenly_and_loses_no_cell():
    columns = [Column("name", text=True), *(Column(f"head {head}") for head in range(20))]
    table = Table("Wide", columns, [[Cell("row"), *(Cell(f"{head}.5") for head in range(20))]])
    rows = re.findall(r"^row & (.*) \\\\$", to_latex("wide", [table]), re.MULTILINE)
    assert [row.count("&") + 1 for row in rows] == [7, 7, 6]
    assert " & ".join(rows) == " & ".join(f"{head}.5" for head in range(20))


@pytest.mark.skipif(not (shutil.which("pdflatex") or os.environ.get("ATTNKERN_REQUIRE_LATEX")), reason="needs pdflatex")
def test_every_table_compiles_and_fits_a_column_in_legible_type(tmp_path):
    tests, text = Path(__file__).parents[1], " ".join(AWKWARD)
    stored = {"probe": "report/released", "maps": "released/maps", "lstm": "released/trained/lstm"}
    folders = [shutil.copytree(tests / path, tmp_path / name) for name, path in stored.items()]
    folders.append(probe_folder(tmp_path / "heads", swept(range(16)), name="heads", sweep="heads"))
    folders.append(probe_folder(tmp_path / "awkward", [sentence(text=text, kept={"uniform": range(99)})], name=text))
    (tmp_path / "sweep").mkdir()
    cells = [*CELLS, cell("layer_gradient_x_activation", 22.0), cell("random", None, status="failed", error=text * 3)]
    entropy = {**ENTROPY, "layer_gradient_x_activation": ENTROPY["saliency"][::-1]}
    folders.append(sweep_folder(tmp_path / "sweep", task(cells, entropy=entropy)))
    files = [path for folder in folders for path in report(folder).parent.glob("tables/*.tex")]
    inputs = "".join(f"\\input{{{path.relative_to(tmp_path)}}}\\clearpage\n" for path in files)
    (tmp_path / "all.tex").write_text(DOCUMENT % inputs)
    done = subprocess.run(["pdflatex", "-interaction=batchmode", "all.tex"], cwd=tmp_path, capture_output=True)
    log = (tmp_path / "all.log").read_text("latin-1")
    assert (done.returncode, re.findall(r"^(?:!|Overfull).*|.*Float too large.*", log, re.MULTILINE)) == (0, [])
    widths = [float(width) for width in re.findall(r"WIDTH ([\d.]+)pt", log)]
    assert len(widths) > len(files)
    assert COLUMN / max(widths) > 0.75
