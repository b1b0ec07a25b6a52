from tools import gpu_static
from tools.gpu_static import Row


def test_a_figure_is_held_to_its_limit():
    assert [Row("", "", ours, 10, 1.3).holds for ours in (13, 13.1)] == [True, False]
    assert [Row("", "", ours, 132).holds for ours in (132, 131)] == [True, False]
    assert [Row("", "", spills, 0, 1).holds for spills in (0, 1)] == [True, False]


def test_a_run_replaces_only_the_rows_of_its_own_version(tmp_path):
    path = tmp_path / "new" / "gpu-static.csv"
    for ours, version in ((1, " on 3.6"), (2, " on 3.9"), (3.456, " on 3.6")):
        gpu_static.write(path, [Row("loop_forward", "plain", ours, 4)], version)
    assert path.read_text().splitlines() == [
        "measure,case,ours,yardstick",
        "loop_forward,plain on 3.9,2,4",
        "loop_forward,plain on 3.6,3.46,4",
    ]
