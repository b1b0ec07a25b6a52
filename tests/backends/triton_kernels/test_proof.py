"""A variant proves itself before it is trusted. The interpreter stands for a card, and faults are planted in it."""

import logging
import time
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import attnkern
from attnkern._core.stats import NAMES
from attnkern.backends import _auto, plan, select, tuned
from attnkern.backends._triton import card, launch, proof
from tests.cases import Case, check, few_heads, random_case, random_edit, random_ranking

pytestmark = [
    pytest.mark.skipif(not card.INTERPRETED, reason="on a card, every other test makes these proofs"),
    pytest.mark.usefixtures("small_tiles"),
]


def new_process():
    tuned._verdicts.clear()
    _auto._failed.clear()
    plan.forget()


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    """`faults` maps a kernel's name to the stages at which it drops its last program. `runs` lists the launches."""
    state, interpreted = SimpleNamespace(faults={}, runs=[], cache=tmp_path), launch.Launcher._interpreted

    def planted(self, args, stages):
        variant, name = interpreted(self, args, stages), self.kernel.__name__

        def run(programs, args):
            state.runs.append((name, stages))
            variant.launch(programs - (stages in state.faults.get(name, ())), args)

        return variant._replace(launch=run)

    monkeypatch.setenv("ATTNKERN_CACHE", str(tmp_path))
    monkeypatch.setattr(launch.Launcher, "_interpreted", planted)
    monkeypatch.setattr(card, "needs_proof", lambda device: True)
    monkeypatch.setattr(select, "resolve", lambda name, *args: "triton" if name == "auto" else name)
    monkeypatch.setattr(proof, "SIDE", 8)
    new_process()
    yield state
    new_process()


def verdicts(machine):
    return sorted(file.suffix for file in machine.cache.glob("checked-*/*"))


def attend(backend, backward=False, **options):
    generator = torch.Generator().manual_seed(1)
    x = [torch.randn(1, 1, 17, 8, generator=generator).half().requires_grad_(backward) for _ in range(3)]
    if "stats" in options:
        output = attnkern.attention_stats(*x[:2], value=x[2], **options, backend=backend).output
    else:
        output = attnkern.attention(*x, **options, backend=backend)
    return (output, *torch.autograd.grad(output.sum(), x)) if backward else output


def assert_right(backend, **options):
    assert_close(attend(backend, **options), attend("reference", **options), atol=5e-3, rtol=0)


def test_a_variant_is_checked_once_for_each_card_and_set_of_versions(machine, monkeypatch):
    for card_name, launches in (("one", 2), ("one", 1), ("another", 2)):
        monkeypatch.setattr(tuned, "machine", lambda device, name=card_name: {"card": name})
        new_process()
        machine.runs.clear()
        assert_right("triton")
        assert len(machine.runs) == launches
    assert verdicts(machine) == [".right"] * 2


def test_a_variant_that_is_wrong_only_when_pipelined_runs_without(machine):
    machine.faults = {"forward_kernel": [2]}
    assert_right("triton")
    new_process()
    assert_right("triton")
    assert [stages for _, stages in machine.runs] == [2, 1, 1, 1]
    assert verdicts(machine) == [".right", ".wrong"]


@pytest.mark.parametrize("options", [{}, {"stats": ["entropy"]}], ids=["attending", "reading"])
@pytest.mark.parametrize("kernel", ["forward_kernel", "keys_kernel"])
def test_a_variant_that_is_always_wrong_is_refused_and_auto_takes_the_reference(kernel, options, machine):
    machine.faults = {kernel: [1, 2]}
    with pytest.raises(RuntimeError, match="differs from the reference on this card"):
        attend("triton", backward=True, **options)
    new_process()
    with pytest.warns(UserWarning, match="slow reference backend .*differs from the reference"):
        assert_right("auto", backward=True, **options)


def test_the_callers_random_numbers_and_modes_are_left_alone(machine):
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu", dtype=torch.float16):
        attend("triton", counterfactual=attnkern.Counterfactual("random_permute", seed=1))
    assert torch.equal(torch.get_rng_state(), before)
    assert verdicts(machine) == [".right"] * 2


def test_the_check_waits_until_a_capture_is_over(machine, monkeypatch):
    monkeypatch.setattr(card, "is_capturing", lambda device: True)
    with pytest.warns(UserWarning, match="once before the capture"):
        attend("triton")
    assert (len(machine.runs), verdicts(machine)) == (1, [])
    monkeypatch.setattr(card, "is_capturing", lambda device: False)
    attend("triton")
    assert verdicts(machine) == [".right"]


def test_a_cache_that_cannot_be_written_costs_one_check_a_process(machine, monkeypatch):
    (machine.cache / "file").touch()
    monkeypatch.setenv("ATTNKERN_CACHE", str(machine.cache / "file"))
    for _ in range(2):
        plan.forget()
        attend("triton")
    assert len(machine.runs) == 3


SHAPE = {"longest": 20, "widths": (8, 31), "dtypes": (torch.float16, torch.bfloat16)}


@pytest.mark.parametrize(
    "case",
    [
        Case("add-scores", 1, 1, rows=1, keys=1, causal="top_left", bias="TS", dtype=torch.float16),
        Case("add-scores", 1, 2, 1, rows=1, keys=40, table=(2, 2), stats=NAMES, key_weights="H", sinks=True),
        few_heads(random_case(3, **SHAPE)),
        few_heads(random_edit(9, **SHAPE)),
        few_heads(random_ranking(1, **SHAPE)),
    ],
    ids=["one key", "split", "kind", "edit", "ranking"],
)
def test_right_kernels_pass_and_a_pass_that_starts_again_adds_nothing_twice(case, machine):
    with warnings.catch_warnings(action="error"):
        check(case, "triton")
    assert set(verdicts(machine)) == {".right"}


def test_it_says_when_it_is_compiling_and_not_when_the_kernel_is_cached(monkeypatch, caplog):
    kernel = SimpleNamespace(cache_key="", __name__="forward_kernel")
    for slow in (600, 0):
        monkeypatch.setattr(launch, "_SLOW", slow)
        with caplog.at_level(logging.WARNING, "attnkern"), launch._saying_if_slow(kernel):
            for _ in range(200 * (slow == 0)):
                time.sleep(0.01 * (not caplog.messages))
        assert ["compiling forward_kernel" in message for message in caplog.messages] == [True] * (slow == 0)
