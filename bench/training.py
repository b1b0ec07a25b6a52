"""Time a whole Marian training step, patched against eager and SDPA, and write training-DEVICE.csv."""

import argparse
import copy
import statistics
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import MarianConfig, MarianMTModel

import attnkern
from bench import _measure

# Opus-MT's shape, with the vocabulary trimmed. Without dropout every contender has the same loss.
CONFIG = {
    "vocab_size": 8000, "d_model": 512, "encoder_layers": 6, "decoder_layers": 6, "activation_function": "swish",
    "encoder_attention_heads": 8, "decoder_attention_heads": 8, "encoder_ffn_dim": 2048, "decoder_ffn_dim": 2048,
    "dropout": 0.0, "pad_token_id": 0, "decoder_start_token_id": 0, "use_cache": False,
}  # fmt: skip


def step(model: torch.nn.Module, optimiser: torch.optim.Optimizer, batch: dict[str, Tensor]) -> Tensor:
    device = batch["labels"].device.type
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss = model(**batch).loss
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    return loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench/results"), metavar="DIR")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    device = options.device
    sentences, length = 128 if device.type == "cuda" else 16, 32

    torch.manual_seed(0)
    source, target = torch.randint(1, 8000, (2, sentences, length), device=device)
    mask = (torch.arange(length) < torch.randint(length * 3 // 4 + 1, length + 1, (sentences, 1))).to(device)
    batch = {"input_ids": source * mask, "attention_mask": mask.long(), "labels": target}
    eager = MarianMTModel(MarianConfig(**CONFIG, attn_implementation="eager")).to(device).train()
    sdpa = copy.deepcopy(eager)
    sdpa.set_attn_implementation("sdpa")
    contenders = {
        "attnkern": (attnkern.patch(copy.deepcopy(eager)), batch),
        # A map of ones changes nothing, so this loss can be checked too.
        "attnkern_injected": (
            attnkern.inject(copy.deepcopy(eager)),
            {**batch, "attribution": mask[:, None].float().repeat(1, length, 1)},
        ),
        "eager": (eager, batch),
        "sdpa": (sdpa, batch),
    }
    runs = {
        name: partial(step, model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True), inputs)
        for name, (model, inputs) in contenders.items()
    }
    losses = {name: torch.stack([run(), run()]) for name, run in runs.items()}
    for name, loss in losses.items():
        if not torch.allclose(loss, losses["eager"], rtol=5e-3 if device.type == "cuda" else 1e-5):
            raise SystemExit(f"{name} has the losses {loss.tolist()}, and eager {losses['eager'].tolist()}")

    times = _measure.race(runs, device, 5, rounds=7)
    rows = []
    for name, samples in times.items():
        ratio = statistics.median(samples) / statistics.median(times["attnkern"])
        print(f"{name:<18} {statistics.median(samples) * 1e3:8.1f} ms  {ratio:.2f}x")
        rows.append({
            "contender": name, **_measure.summary(samples), "time_over_attnkern": f"{ratio:.2f}",
            "sentences": sentences, "length": length, "hardware": _measure.hardware(device),
            "threads": torch.get_num_threads(), **{name: _measure.version(name) for name in ("torch", "transformers")},
        })  # fmt: skip
    _measure.write_csv(options.out / f"training-{device.type}.csv", rows)


if __name__ == "__main__":
    main()
