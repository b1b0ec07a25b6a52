"""Seeded random edits, and the check that statistics and edits leave the bits of all else as they were."""

import random
from dataclasses import replace

import torch

from attnkern._core.stats import NAMES
from tests.cases import COUNTERFACTUALS, _flags, _positions, evaluate, random_edit, tensors_of

MODES = [*COUNTERFACTUALS, "frozen", "average-scores", "replace-scores", "average-weights", "replace-weights"]
MODES += 2 * [f"{op}-{on}" for op in ("add", "multiply") for on in ("scores", "weights")]
NEUTRAL = {"add": 0.0, "multiply": 1.0}


def partial_edit(seed, draw=random_edit, names=NAMES, **options):
    """A case from `draw` whose edit mostly spares some heads or rows, with some of `names` to read beside it."""
    rng, mode = random.Random(f"bits {seed}"), MODES[seed % len(MODES)]
    case = replace(draw(seed, **options), mode=mode, weights=False, flags=rng.choice(["", "T", "S", "TS"]))
    case = replace(case, also=case.also if "-" not in mode else None, sinks=rng.random() < 0.3)
    if mode.split("-")[0] in NEUTRAL:
        case = replace(case, table=(rng.choice([2, 3, 45]), rng.choice([1, 2, 8])))
    chosen = tuple(rng.sample(range(case.heads), rng.randint(1, max(1, case.heads - 1))))
    return replace(case, chosen=chosen, stats=tuple(rng.sample(names, rng.randint(1, 3))), groups=rng.choice([2, 45]))


def check_same_bits(case, backend, device="cpu"):
    """Returns how many rows the edit spared."""
    reading, case = case, replace(case, stats=())
    tensors = tensors_of(replace(case, mode=case.mode if "-" in case.mode else None), device)
    spared = torch.ones(case.batch, case.heads, case.rows, dtype=torch.bool, device=device)
    spared[:, list(case.chosen)] = False
    op = case.mode.split("-")[0]
    if op in NEUTRAL:
        tensors["map"][..., ::2, :] = NEUTRAL[op]
        spared |= (_positions(case, "queries", case.rows, 0, case.table[0], device) % 2 == 0)[:, None]
    elif "-" not in case.mode and "T" in case.flags:
        spared |= ~_flags(case, "T", device)[:, None]

    plain, edited = (evaluate(replace(case, mode=mode), tensors, backend) for mode in (None, case.mode))
    assert torch.equal(edited[spared], plain[spared]), f"the edit moved what it does not name in {case}"
    if case.mode == "frozen":
        assert torch.equal(edited, plain), f"frozen moved a weight in {case}"
    for mode, expected in ((None, plain), (case.mode, edited)):
        found = evaluate(replace(reading, mode=mode), tensors, backend).output
        assert torch.equal(found, expected), f"statistics moved the output under {mode} in {reading}"
    return int(spared.sum())
