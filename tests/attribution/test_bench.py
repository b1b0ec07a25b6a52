from tests.attribution.teachers import need_inseq

need_inseq()
from bench.attribution import put_row, until_slower  # noqa: E402


def test_the_search_for_inseqs_batch_size_stops_after_the_first_slower_one():
    assert until_slower({4: 3.0, 8: 2.0, 16: 2.5}.__getitem__, [4, 8, 16, 32]) == {4: 3.0, 8: 2.0, 16: 2.5}


def test_a_rerun_replaces_only_its_own_row(tmp_path):
    for method, speedup in (("saliency", 1), ("attention", 2), ("saliency", 3)):
        put_row(tmp_path / "times.csv", {"method": method, "speedup": speedup})
    assert (tmp_path / "times.csv").read_text() == "method,speedup\nsaliency,3\nattention,2\n"
