import csv
import io

import pytest

from attnkern.report._latex import to_latex
from attnkern.report._tables import Cell, Column, Table, figure, to_csv


@pytest.mark.parametrize(
    ("value", "written"),
    [
        *((text, f"'{text}") for text in ("=SUM(A1)", "+1", "-1+2", "@x", " =1")),
        *((text, text) for text in ("<pad>", "\\input{x}", "%", "_", 'a,"b"', "بيت")),
        ("\t=1", "\\t=1"),
        ("a\rb\n", "a\\rb\\n"),
        (-1.5, "-1.5"),
        (0.1 + 0.2, "0.3"),
        (None, ""),
    ],
)
def test_a_spreadsheet_gets_text_as_text_and_numbers_as_numbers(value, written):
    assert list(csv.reader(io.StringIO(to_csv(["a", "b"], [{"a": value, "b": 1}])))) == [["a", "b"], [written, "1"]]


@pytest.mark.parametrize(
    ("text", "typeset"),
    [
        ("\\input{x}", r"\textbackslash{}input\{x\}"),
        ("50% a_b & #1 $2", r"50\% a\_b \& \#1 \$2"),
        ("<pad>", r"\textless{}pad\textgreater{}"),
        ("^^5c~", r"\textasciicircum{}\textasciicircum{}5c\textasciitilde{}"),
        ("[1]*", "{[}1{]}{*}"),
        ("---", "-{}-{}-"),
        ("▁a\n", r"\textvisiblespace{}a\textbackslash{}n"),
    ],
)
def test_latex_gets_text_as_text_in_every_place(text, typeset):
    table = Table(text, [Column(text, group=text)], [[Cell(text, detail=text)]], [text], subject=text)
    assert to_latex("name", [table]).count(typeset) == 7


def test_a_loss_that_rounds_to_zero_keeps_its_sign():
    assert [figure(value, "+.1f") for value in (-0.02, -0.06, 0.02, None)] == ["−0.0", "−0.1", "+0.0", "-"]
    assert [figure(value, "+.1f") for value in (-0.0, 0.3 - (0.1 + 0.2))] == ["+0.0", "+0.0"]
