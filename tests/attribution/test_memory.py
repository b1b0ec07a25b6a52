"""Peak memory, each figure from a process of its own."""

import subprocess
import sys
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest

from attnkern._decoding.teacher import Teacher
from attnkern._decoding.tokens import Pair
from attnkern.attribution import _gradients, _native
from attnkern.attribution._native import NativeEngine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# getrusage would report the parent's peak, which a child inherits.
PEAK = """
import re, sys
from attnkern.attribution import attribute, open_maps
from tests.attribution.teachers import corpus
def peak():
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def peaks_in_mib(script, *arguments):
    command = [sys.executable, "-c", PEAK + script, *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [int(line) / 1024 for line in done.stdout.split()]


@pytest.mark.slow
def test_the_peak_is_the_same_for_200_pairs_and_2000(marian_folder, tmp_path):
    script = """
for count in (200, 2000):
    text = corpus(count, shortest=45, longest=50)  # 2,000 such maps, if they were kept, would take 20 MiB
    attribute(sys.argv[1], *text, method="attention", out=f"{sys.argv[2]}/{count}", device="cpu", progress=False)
    peak()
"""
    few, many = peaks_in_mib(script, marian_folder, tmp_path)
    assert many - few < 12, (few, many)


@pytest.mark.pretrained
@pytest.mark.slow
def test_integrated_gradients_on_128_by_128_stays_under_4_gib(tmp_path):
    """Memory is at most linear in the depth, so two of t5-small's six layers must stay under a third of that."""
    script = """
from transformers import AutoModelForSeq2SeqLM
model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small", num_layers=2, num_decoder_layers=2)
text = ["dog " * 127], ["Hund " * 127]
attribute(model, *text, prefix="", method="integrated_gradients", steps=1, out=sys.argv[1])
assert open_maps(sys.argv[1])[0].map.shape == (128, 128)
peak()
"""
    assert peaks_in_mib(script, tmp_path)[0] < 4096 / 3


def test_long_pairs_take_their_steps_one_at_a_time(marian, monkeypatch):
    """Which is why one step shows the peak of fifty."""
    sizes = []
    monkeypatch.setattr(_gradients, "along_path", lambda batch, *_: sizes.append(len(batch.pairs)) or ())
    list(NativeEngine(Teacher(*marian), ["integrated_gradients"], 32).scores([Pair(1, [5] * 128, [5] * 128, range(0))]))
    assert sizes == [1] * 50


def test_the_points_of_many_steps_take_little_memory(marian, monkeypatch):
    """All of them at once would take 6 MiB, and a matrix of steps by steps 30."""
    weights = Counter()

    def along_path(batch, method, points, differentiate):
        for point in points:
            weights[point.pair.line] += point.weight * 3 * point.alpha**2
        return ()

    monkeypatch.setattr(_gradients, "along_path", along_path)
    monkeypatch.setattr(_native, "Batch", lambda *_: None)
    engine = NativeEngine(Teacher(*marian), ["integrated_gradients"], 32, steps=2000)
    pairs = [Pair(line, [5, 1], [5, 1], range(0)) for line in range(40)]
    _gradients.quadrature(pairs[0], 2)  # imports what it needs
    tracemalloc.start()
    try:
        list(engine.scores(pairs))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**21
    assert list(weights.values()) == pytest.approx([1] * 40)  # the integral of 3x² from 0 to 1
