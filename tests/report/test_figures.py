import base64
import re
import shutil
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

from attnkern.probing import open_probe
from attnkern.report import _figures, _probe_sweep, report
from attnkern.report._probe_figures import drawings
from attnkern.report._probe_tables import SHEETS
from tests.report.stored import AWKWARD, Page, cell, probe_folder, sentence, sweep_folder, task
from tests.report.test_probe import swept

RELEASED = Path(__file__).parents[1] / "released"
pytestmark = pytest.mark.usefixtures("figures")


@pytest.fixture(autouse=True)
def _close():
    yield
    pyplot.close("all")


def a_sweep(folder):
    folder.mkdir()
    cells = [cell("none", 20.0), cell("layer_gradient_x_activation", 20.1, p=0.4), cell("attention", 30.0)]
    return sweep_folder(folder, task(cells, entropy={"attention": [1.0, 2.0, 2.5]}))


RUNS = {
    "probe": (
        lambda folder: probe_folder(folder, swept([None]), sweep="layers"),
        {"preservation_tokens", "preservation_words", "logprob_change", "sweep"},
    ),
    "sweep": (a_sweep, {"ranking.en-de", "entropy.en-de"}),
    "store": (lambda folder: shutil.copytree(RELEASED / "maps", folder), {"agreement", "entropy"}),
    "LSTM": (lambda folder: shutil.copytree(RELEASED / "trained/lstm", folder), {"loss"}),
}


@pytest.mark.parametrize(("make", "names"), RUNS.values(), ids=RUNS)
def test_each_figure_fits_a_column_and_the_page_holds_every_file(make, names, tmp_path, monkeypatch):
    drawn, one_column = [], matplotlib.figure.Figure.savefig
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *a, **k: (one_column(*a, **k), drawn.append(a[0])))
    folder = make(tmp_path / "run")
    with matplotlib.rc_context({"font.size": 30, "text.usetex": True, "savefig.bbox": "tight"}):  # a user's own
        page = Page(report(folder).read_text("utf-8"))
    assert {path.name for path in folder.glob("figures/*")} == {f"{x}.{end}" for x in names for end in ("pdf", "svg")}
    for path in folder.glob("figures/*.pdf"):
        assert re.search(rb"/MediaBox \[ 0 0 218\.16 ", path.read_bytes())  # 7.7 cm
        assert b"/Type3" not in path.read_bytes()
    for picture in drawn[::2]:
        texts = [text for text in picture.findobj(matplotlib.text.Text) if text.get_text()]
        assert {text.get_fontsize() for text in texts} <= {7, 8}
        box, (width, height) = picture.get_tightbbox(), picture.get_size_inches()
        assert min(box.x0, box.y0, width - box.x1, height - box.y1) > -0.01

    offered = {x["download"]: base64.b64decode(x["href"].partition(",")[2]) for _, x in page.tags if "download" in x}
    files = [*folder.glob("figures/*"), *folder.glob("tables/*"), *folder.glob("results.csv")]
    assert offered == {path.name: path.read_bytes() for path in files}


def test_bars_and_cells_hold_the_tables_figures(tmp_path):
    summary = open_probe(probe_folder(tmp_path, swept([None]), sweep="layers")).summary
    draw = drawings(summary, {name: build(summary) for name, build in SHEETS.items()})
    [axes] = (picture := draw["preservation_words"]()).axes
    names = [label.get_text() for label in axes.get_yticklabels()]
    for bars, label in zip(axes.containers, picture.legends[0].texts[:2], strict=True):
        widths = {names[round(bar.get_center()[1])]: round(bar.get_width()) for bar in bars}
        assert (label.get_text(), widths["uniform"], widths["zero_out_max"]) in [
            ("whole function words", 33, 0),
            ("whole content words", 33, 0),
        ]
    assert np.round(draw["sweep"]().axes[0].lines[0].get_xdata()).tolist() == [100, 33]
    assert _figures.render(lambda: _probe_sweep.chart(summary | {"sweep": []})) == []


def test_a_tokens_pair_of_heat_maps(tmp_path):
    result = open_probe(probe_folder(tmp_path, [sentence(3, kept={"uniform": [0]})]))
    left, right, _ = result.plot(3, 1, "zero_out_max").axes
    before, after = (axes.collections[0].get_array() for axes in (left, right))
    assert np.array_equal(before, np.eye(3))
    assert after.round(2).ravel().tolist() == pytest.approx([1, 0, 0, 0, 0.25, 0, 0, 0, 1])
    assert left.collections[0].get_clim() == right.collections[0].get_clim()
    assert [label.get_text() for label in right.get_xticklabels()] == ["The", "house", "</s>"]
    assert [label.get_text() for label in right.get_yticklabels()] == ["Das", "zero_out_max!", "</s>"]
    assert left.get_title() == "original gives “Haus”\np(Haus) = 0.61"
    assert right.get_title() == "zero_out_max gives “zero_out_max!”\np(Haus) = 0.082"
    assert result.plot(3, 0).axes[1].get_title().startswith("uniform gives “Das”")  # the part that preserved it


def test_a_heat_map_keeps_text_as_text_and_long_sentences_labels_apart(tmp_path):
    text = " ".join([*AWKWARD, "$\\frac$"] * 5)
    picture = open_probe(probe_folder(tmp_path, [sentence(text=text, source=text)])).plot(1, -1)
    picture.draw_without_rendering()
    for labels in (picture.axes[0].get_xticklabels(), picture.axes[0].get_yticklabels()):
        assert [label.get_text() for label in labels] == [*text.split(), "</s>"]
        boxes = [label.get_window_extent() for label in labels]
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((2, 0), "line 2 is not in"), ((1, 3), "tokens 0 to 2"), ((1, 2), "was forced"), ((1, 0, "only_max"), "one of")],
)
def test_what_cannot_be_plotted_is_named(arguments, message, tmp_path):
    result = open_probe(probe_folder(tmp_path, [sentence(1, forced=[False, False, True]), sentence(3)]))
    with pytest.raises(ValueError, match=message):
        result.plot(*arguments)
