"""What a plan hands to the kernels, and the checks of the interpreter itself."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from attnkern.backends import plan, select
from attnkern.backends._triton import card, hazards, launch
from tests.cases import MODES, evaluate, random_case, random_edit, random_reading, tensors_of


def described(x):
    if isinstance(x, torch.Tensor):
        return x.dtype, x.shape, x.stride(), x.data_ptr() % 16 == 0
    return tuple(map(described, x)) if isinstance(x, tuple) else repr(x)


@pytest.mark.parametrize("seed", range(len(MODES)))
def test_a_plan_that_is_reused_launches_what_a_new_one_would(seed, monkeypatch):
    """A backend may fix only what the signature holds. Anything else would show here as a stale argument."""
    launches, rng = [], random.Random(seed)
    monkeypatch.setattr(
        launch.Launcher, "__call__", lambda self, *args: launches.append((self.kernel.__name__, described(args)))
    )
    monkeypatch.setattr("tests.cases._has_clear_winners", lambda *args: True)

    def launched(case):
        launches.clear()
        tensors = tensors_of(case, "cuda" if torch.cuda.is_available() else "cpu")
        leaves = [x.requires_grad_() for x in tensors.values() if x.is_floating_point()]
        output = evaluate(case, tensors, "triton")
        outputs = [x for x in (output if case.stats else [output]) if x is not None and x.requires_grad]
        if outputs:
            torch.autograd.grad(outputs, leaves, [x.detach() for x in outputs], allow_unused=True)
        return list(launches)

    draw = (random_case, random_edit, random_reading)[seed % 3]
    base = draw(seed, widths=(8, 20, 64), dtypes=(torch.float16, torch.float32))
    rows, keys = rng.choice([(3, 40), (16, 512), (128, 128)])
    cases = [
        replace(base, batch=rng.choice([3, 4]), rows=rows + rng.randint(-2, 2), keys=keys + rng.randint(-8, 8))
        for _ in range(30)
    ]
    monkeypatch.setattr(plan, "Plan", made := mock.Mock(wraps=plan.Plan))
    reused = [launched(cases[0])]
    first_made = made.call_count
    reused += map(launched, cases[1:])
    assert made.call_count < len(cases) * first_made
    for case, expected in zip(cases, reused, strict=True):
        plan.forget()
        assert launched(case) == expected, case


@pytest.mark.parametrize("error", [triton.OutOfResources(2, 1, "shared memory"), select.Miscompiled()])
def test_a_kernel_that_is_too_large_or_miscompiled_runs_without_pipelining(error, monkeypatch):
    def require_sound(kernel):
        if kernel.stages > 1:
            raise error

    kernel, runs = mock.Mock(__name__="kernel"), []
    kernel.run = lambda num_stages, **_: mock.Mock(stages=num_stages, run=lambda *args: runs.append(num_stages))
    monkeypatch.setattr(card, "INTERPRETED", False)
    monkeypatch.setattr(hazards, "require_sound", require_sound)
    monkeypatch.setattr(triton.runtime.driver, "_active", mock.Mock())
    launch.Launcher(kernel, torch.device("cpu"), warps=4, stages=3)(1)
    assert runs == [1]


@triton.jit
def copy_one(source, target, read_at, write_at):
    tl.store(target + write_at, tl.load(source + read_at))


@pytest.mark.skipif(not card.INTERPRETED, reason="compute-sanitizer checks this on a card")
@pytest.mark.parametrize(("read_at", "write_at", "action"), [(3, 0, "load"), (-1, 0, "load"), (0, 3, "store")])
def test_the_interpreter_notices_one_element_out_of_bounds(read_at, write_at, action):
    memory = torch.zeros(16)
    copy_one[(1,)](memory[1:4], memory[8:11], 2, 2)
    with pytest.raises(Exception, match=f"a {action} is out of bounds"):
        copy_one[(1,)](memory[1:4], memory[8:11], read_at, write_at)
