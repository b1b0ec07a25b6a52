"""`attnkern tune` on a pretended card: real kernels, interpreted or on the host, and a clock that the test sets."""

import json

import pytest
import torch

import attnkern
from attnkern._machine import tune as tuning
from attnkern._machine.trials import Trial
from attnkern.backends import plan as _plan
from attnkern.backends import select, tuned
from attnkern.backends.tuned import Size
from attnkern.cli import main
from tests.backends.cuda_kernel import host

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="make gpu-check tunes the card itself")

CPU = torch.device("cpu")
CARD = {"card": "Card", "triton": "1"}
TRIAL = Trial("plain", "float16", 16, 20, 24, heads=1)


def reload():
    tuned.load.cache_clear()
    _plan.forget()


@pytest.fixture
def used(monkeypatch, tmp_path):
    """Pretends that the CPU is a card, and lists the tiles of each kernel that is planned."""
    from attnkern.backends._triton import tiling

    monkeypatch.setenv("ATTNKERN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tuned, "machine", lambda device: CARD)
    monkeypatch.setattr(tuning, "_HEADS", 1)
    monkeypatch.setattr(tuning, "SHAPES", {"short": [(20, 24, 2, "padded")], "decoding": []})
    monkeypatch.setattr(tiling, "neighbours", lambda tiles: [tiles._replace(block_n=size) for size in (16, 32)])
    chosen, choose = {}, tiling.choose

    def noted(kernel, *args):
        chosen[kernel] = choose(kernel, *args)
        return chosen[kernel]

    monkeypatch.setattr(tiling, "choose", noted)
    reload()
    yield chosen
    reload()


def tune(length="short"):
    return tuning.tune(["float16"], [16], ["plain"], [length], [1], CPU)


def set_clock(monkeypatch, seconds):
    def time_of(run, device):
        run()
        return seconds()

    monkeypatch.setattr(tuning, "time_of", time_of)


def forward_tiles(used):
    reload()
    TRIAL.runner(TRIAL.inputs(CPU), "triton", backward=True)()
    return used["forward"].block_n


def test_the_fastest_tiles_are_stored_and_used_on_that_card_alone(used, monkeypatch):
    set_clock(monkeypatch, lambda: {16: 8, 32: 9}.get(used["forward"].block_n, 10))
    assert tune()
    assert (forward_tiles(used), used["queries"].block_n) == (16, 64)
    monkeypatch.setattr(tuned, "machine", lambda device: CARD | {"triton": "2"})
    assert forward_tiles(used) == 64


def test_tiles_that_are_wrong_or_barely_faster_do_not_win(used, monkeypatch, capsys):
    from attnkern.backends._triton import Forward

    right = Forward.__call__

    def wrong(self, call, outputs, stats):
        right(self, call, outputs, stats)
        outputs[0].mul_(1.1 if used["forward"].block_n == 16 else 1)

    monkeypatch.setattr(Forward, "__call__", wrong)
    set_clock(monkeypatch, lambda: {16: 1, 32: 9.9}.get(used["forward"].block_n, 10))
    assert tune()
    assert "forward: the table's tiles stay (1 of 2 others failed their check)" in capsys.readouterr().out
    assert forward_tiles(used) == 64


def test_an_untuned_kernel_that_is_wrong_is_a_problem(used, monkeypatch, capsys):
    from attnkern.backends._triton import Forward

    monkeypatch.setattr(Forward, "__call__", lambda self, call, outputs, stats: 1 / 0)
    assert not tune()
    assert "PROBLEM: the untuned kernel raised ZeroDivisionError" in capsys.readouterr().out


def test_auto_takes_cuda_where_it_won(used, monkeypatch):
    host.serve_cuda_backend(monkeypatch)
    monkeypatch.setattr(tuning, "CUDA_SIZES", [Size(1, 1, 8), Size(1, 1, 32)])
    times = iter([5, 10, 9.5, 10])  # cuda's and triton's, at each size
    set_clock(monkeypatch, lambda: next(times))
    assert tune("decoding")
    reload()
    monkeypatch.setattr(select, "resolve", lambda *args: "triton")
    for keys in (7, 20):
        key = torch.randn(1, 1, keys, 16, dtype=torch.float16)
        attnkern.attention(key[:, :, :1], key, key)
    assert [plan.backend for plan in _plan.plans.values()] == ["cuda", "auto"]
    monkeypatch.undo()
    host.forget_backends()


def test_a_file_of_version_0_1_0_still_serves(used):
    key = (
        "forward: Work(arithmetic='half', width=16, aligned=True, fixed_rows=True, length='short', terms=(), "
        "causal=False, padded=True, dropout=False, compose='', kinds=('plain',), top=False, moves='', grouped=False, "
        "packed=False, extras=())"
    )
    about, cuda = CARD | {"attnkern": "0.1.0"}, {"float16, width 16, group 1, compose": [[8, 1, 32]]}
    tuned.path(about).parent.mkdir()
    stored = {"format": 1, "machine": about, "tiles": {key: [64, 16, 64, 4, 2, True, 1]}, "cuda": cuda}
    tuned.path(about).write_text(json.dumps(stored))
    assert forward_tiles(used) == 16


def test_a_size_is_a_win_only_if_every_smaller_one_is():
    sizes = [Size(8, rows, keys) for rows in (1, 4) for keys in (32, 128)]
    assert tuning.winning_boxes(dict(zip(sizes, [True, True, True, False], strict=True))) == sizes[1:3]
    assert tuning.winning_boxes(dict(zip(sizes, [True, False, True, True], strict=True))) == sizes[2:3]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text[:20], "JSONDecodeError"),
        (lambda text: "[]", "TypeError"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "has format 2"),
        (lambda text: text.replace("Card", "Other"), "another card"),
        (lambda text: json.dumps(json.loads(text) | {"tiles": {"x": [24, 64, 64, 4, 2, False, 1]}}), "no tile sizes"),
    ],
)
def test_an_unusable_cache_is_named_and_the_table_serves(damage, reason, used):
    path = tuned.path(CARD)
    path.parent.mkdir()
    path.write_text(damage(tuned.dumps(tuned.Tuned({}, {}), CARD)))
    with pytest.warns(UserWarning, match=f"ignores {path}.*{reason}"):
        assert forward_tiles(used) == 64


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "no NVIDIA card"), (["--mode", "plain", "multiply"], "--mode must be one of"), (["--width=0"], "--width")],
)
def test_the_command_says_why_it_cannot_run(arguments, message, capsys):
    assert main(["tune", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_the_clock_times_one_call(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(tuning.time, "perf_counter", lambda: now[0])
    assert tuning.time_of(lambda: now.__setitem__(0, now[0] + 2**-10), CPU) == 2**-10
