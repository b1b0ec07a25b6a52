"""Whole training runs, patched against unpatched."""

import copy
import gc
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import attnkern
from tests.models import CLOSE, PAD, START, VOCAB, WIDTH, build, sentences


class Translator(nn.Module):
    """`nn.Transformer` behind the arguments of a Hugging Face model."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Parameter(torch.randn(8, WIDTH))
        self.transformer = nn.Transformer(WIDTH, 4, 2, 2, 48, dropout=0.0, activation="gelu", batch_first=True)
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, input_ids, attention_mask, labels):
        previous = F.pad(labels[:, :-1].clamp(min=PAD), (1, 0), value=START)
        source, target = (self.tokens(x) + self.positions[: x.shape[1]] for x in (input_ids, previous))
        states = self.transformer(
            source, target, tgt_mask=torch.ones(target.shape[1], target.shape[1]).triu(1).bool(),
            src_key_padding_mask=attention_mask == 0, memory_key_padding_mask=attention_mask == 0,
        )  # fmt: skip
        return {"loss": F.cross_entropy(self.head(states).flatten(0, 1), labels.flatten())}


def trainable(family):
    """All use GELU. With ReLU, rounding can flip a unit's gradient, and two right runs then drift apart."""
    if family == "torch":
        return Translator()
    settings = {"initializer_factor": 1.0, "feed_forward_proj": "gelu"} if family == "t5" else {"init_std": 0.1}
    return build(family, **settings).train()


def copy_task(seed):
    ids, mask = sentences((7, 3, 7, 3), seed=seed)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def gradients(model, inputs):
    model.zero_grad()
    model(**inputs)["loss"].backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize("family", ["marian", "t5", "torch"])
def test_fifty_steps_give_the_same_losses(family):
    plain, curves = trainable(family), []
    for model in (attnkern.patch(copy.deepcopy(plain)), plain):
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True), []
        for step in range(50):
            loss = model(**copy_task(step % 3))["loss"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        curves.append(losses)
    assert curves[0] == pytest.approx(curves[1], rel=1e-4)
    assert curves[0][-1] < 0.7 * curves[0][1]


@pytest.mark.parametrize("family", ["marian", "t5", "torch"])
def test_autocast_is_as_accurate_as_unpatched(family):
    plain = trainable(family)
    exact, errors = gradients(plain, copy_task(0)), []
    for model in (attnkern.patch(copy.deepcopy(plain)), plain):
        errors.append((gradients(Autocast(model), copy_task(0)) - exact).norm())
    assert 0 < errors[0] < 2 * errors[1]


class Autocast(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return self.model(**inputs)


def test_deterministic_algorithms():
    model, inputs = injected_job()
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(gradients(model, inputs), gradients(model, inputs))
    finally:
        torch.use_deterministic_algorithms(False)


def injected_job():
    maps = torch.rand(4, 7, 7, generator=torch.Generator().manual_seed(0))
    return attnkern.inject(trainable("t5"), heads=[0, 2]), {**copy_task(0), "attribution": maps}


def jobs():
    torch.manual_seed(0)
    return [injected_job(), (attnkern.patch(Translator()), copy_task(0))]


def run_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=2), world_size=2, rank=rank)
    found = []
    for model, inputs in jobs():
        parallel = nn.parallel.DistributedDataParallel(model)
        for _ in range(2):  # DDP reports a parameter that got no gradient only at the next step
            result = gradients(parallel, {name: x.chunk(2)[rank] for name, x in inputs.items()})
        found.append(result)
    torch.save(found, f"{folder}/{rank}.pt")
    # If DDP is the last to hold the group, it waits with the GIL for gloo's threads, which may be waiting for the GIL.
    del parallel
    gc.collect()
    dist.destroy_process_group()


def test_two_ddp_ranks_match_one_process(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", f"from tests.hf.test_training import run_rank; run_rank({rank}, {str(tmp_path)!r})"],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    expected = [gradients(model, inputs) for model, inputs in jobs()]
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, **CLOSE)
