"""The real compiler and launch path, which need a process of their own, without TRITON_INTERPRET."""

import contextlib
import ctypes
import multiprocessing
import re
import struct
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from tools.gpu_compile_jobs import Job, call, covering


@contextlib.contextmanager
def apart():
    """Runs functions of this module in such a process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict("os.environ", TRITON_INTERPRET="0"):
            pool.submit(int).result()
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture(scope="module")
def compiling():
    with apart() as run:
        yield run


def count_variants(jobs):
    from tools.offline_triton import counting_variants, pretend_card

    with pretend_card(90), counting_variants() as variants:
        for job in jobs:
            call(job)
    return {kernel: len(keys) for kernel, keys in variants.items()}


@pytest.mark.parametrize(("mode", "width"), [("multiply-scores", 64), ("random_permute", 64), ("plain", 500)])
def test_lengths_3_to_128_compile_a_handful_of_variants(mode, width, compiling):
    lengths = [(n, keys) for n in range(3, 129) for keys in (n, 131 - n)]
    jobs = [Job(90, mode, "bf16", width, *pair, mask="padding", dropout=True, learned=True) for pair in lengths]
    counts = compiling(count_variants, jobs)
    assert {"forward_kernel", "queries_kernel", "keys_kernel"} <= counts.keys()
    assert max(counts.values()) <= 4, counts


def test_the_count_of_variants_sees_a_new_width(compiling):
    jobs = [Job(90, width=width, backward=False) for width in (16, 32, 48)]
    assert compiling(count_variants, jobs) == {"forward_kernel": 3}


def precision_after(setting):
    import attnkern
    from tools.offline_triton import counting_variants, pretend_card

    x = torch.empty(1, 1, 4, 16)
    torch.set_float32_matmul_precision(setting)
    with pretend_card(90) as launches, counting_variants():
        attnkern.attention(x, x, x, backend="triton")
    return launches[0].spec.precision.value


@pytest.mark.parametrize(("setting", "precision"), [("high", "tf32"), ("highest", "bf16x6")])
def test_tf32_follows_torch(setting, precision, compiling):
    assert compiling(precision_after, setting) == precision


def refusal_on(device, capability):
    from attnkern.backends import _triton

    _triton.card.capability.cache_clear()
    with mock.patch("torch.cuda.get_device_capability", return_value=capability):
        return _triton.refusal(torch.device(device), torch.bfloat16)


def test_it_refuses_old_cards_and_cpu_tensors(compiling):
    assert compiling(refusal_on, "cuda:0", (8, 0)) is None
    assert "this card is sm_75" in compiling(refusal_on, "cuda:0", (7, 5))
    assert "TRITON_INTERPRET=1" in compiling(refusal_on, "cpu", (9, 0))


def inspect_with(job, tiles):
    from attnkern.backends._triton import tiling
    from tools.gpu_compile import inspect

    with mock.patch.object(tiling, "choose", return_value=tiling.Tiles(*tiles)):
        lines, failures = inspect(job)
    return "\n".join(lines), failures


@pytest.mark.parametrize(
    ("card", "tiles", "complaint"),
    [
        (90, (64, 16, 128, 4, 1), None),
        (90, (32, 16, 128, 2, 1), "uses no HGMMA"),
        (80, (64, 16, 128, 1, 1), "spills registers"),
        (86, (16, 64, 128, 4, 5), "bytes of shared memory"),
        (80, (24, 16, 128, 4, 1), "FAILED to compile"),
    ],
)
def test_gpu_compile_finds_planted_faults(card, tiles, complaint, compiling):
    report, failures = compiling(inspect_with, Job(card, width=128, rows=256, backward=False), tiles)
    assert bool(failures) == (complaint is not None), report
    assert (complaint or "forward_kernel") in report


def test_gpu_compile_covers_every_mode_on_every_card():
    assert len({(job.card, job.mode) for job in covering() if job.backward}) == 3 * 16


def parameters_that_reach_the_driver():
    """For each launch: its programs and parameters as the driver gets them, and as Python gave them."""
    import triton.language as tl

    import attnkern
    from attnkern.backends._triton.launch import Launcher
    from tools.stub_driver import StubDriver

    def flat(x):
        if isinstance(x, tuple):
            return [leaf for part in x for leaf in flat(part)]
        return [] if x is None or isinstance(x, tl.constexpr | str) else [x]

    def spy(self, programs, *args):
        ptx = self.compile(args).asm["ptx"]
        sizes[:] = [int(bits) // 8 for bits in re.findall(r"\.param \.\w(\d+)", ptx.split(".entry")[1].split(")")[0])]
        numbers = [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in flat(args)] + [0, 0]  # Triton's scratch
        codes = ["f" if isinstance(x, float) else {4: "i", 8: "q"}[n] for x, n in zip(numbers, sizes, strict=True)]
        given.append((programs, list(map(struct.pack, codes, numbers))))
        launch(self, programs, *args)

    given, received, sizes, launch = [], [], [], Launcher.__call__
    driver = StubDriver()
    driver.observe(
        lambda count, at: received.append((count, [ctypes.string_at(at[i], n) for i, n in enumerate(sizes)]))
    )
    with mock.patch.object(Launcher, "__call__", spy):
        for batch, keys in ((3, 17), (4, 29)):  # the second is a repeat
            x = [torch.empty(batch, 2, n, 16, dtype=torch.float16, requires_grad=True) for n in (1, keys, keys)]
            compose = attnkern.Compose(torch.empty(batch, 1, keys), "multiply", heads=[1])
            output = attnkern.attention(*x, torch.ones(keys, dtype=torch.bool), 0.1, compose=compose, backend="triton")
            torch.autograd.grad(output, x, output.detach())
    return given, received


def test_the_real_launcher_passes_every_argument_on():
    with apart() as run:  # the stub driver takes a process over
        given, received = run(parameters_that_reach_the_driver)
    assert len(given) == 6
    assert received == given
