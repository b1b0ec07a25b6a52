"""What a block costs the host in decoding, against the unchanged SDPA model. Writes blocks-DEVICE.csv.

The model is a Llama of 16 layers and width 64, so its kernels take next to no time, as a larger model's do on a card.
"""

import argparse
import contextlib
import copy
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import attnkern
from bench import _measure

PROMPT, STEPS = 32, 128


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("bench/results"), metavar="DIR")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=256, num_hidden_layers=16, eos_token_id=None, initializer_range=0.1
    )
    sdpa = transformers.LlamaForCausalLM(config).to(options.device).eval()
    models = {"unpatched": sdpa, "patched": attnkern.patch(copy.deepcopy(sdpa))}
    ids = torch.randint(256, (1, PROMPT), device=options.device)
    flags = torch.arange(PROMPT)[None] // 4 == 2
    blocks: dict[str, Callable[[Any], Any]] = {
        "plain": lambda model: contextlib.nullcontext(),
        "emphasize": lambda model: attnkern.intervene(model, attnkern.emphasize(flags, 4)),
        "record mass": lambda model: attnkern.record(model, "mass", groups=flags),
    }

    def job(block: str, name: str) -> Callable[[], Any]:
        def run() -> Any:
            """Opening the block and reading its log are part of the job."""
            with blocks[block](models[name]) as log:
                tokens = models[name].generate(ids, max_new_tokens=STEPS, do_sample=False)
            return tokens, log.mean("mass") if isinstance(log, attnkern.AttentionLog) else None

        return run

    jobs = {(block, name): job(block, name) for block in blocks for name in models}
    results = {key: run() for key, run in jobs.items()}
    for block in blocks:
        torch.testing.assert_close(results[block, "patched"], results[block, "unpatched"], atol=1e-4, rtol=0)
    if torch.equal(results["emphasize", "patched"][0], results["plain", "patched"][0]):
        raise SystemExit("the edit changed nothing")

    times = _measure.race(jobs, options.device, 0, options.rounds)
    rows = []
    for (block, name), seconds in times.items():
        ratio = statistics.median(x / y for x, y in zip(seconds, times["plain", "unpatched"], strict=True))
        step = 1e3 * statistics.median(seconds) / STEPS
        print(f"{block:<12} {name:<10} {step:6.2f} ms a token {ratio:5.2f}x")
        rows.append({
            "block": block, "model": name, "ms_per_token": f"{step:.3f}", "time_over_sdpa": f"{ratio:.2f}",
            "rounds": len(seconds), "hardware": _measure.hardware(options.device), "torch": torch.__version__,
            "transformers": _measure.version("transformers"),
        })  # fmt: skip
    _measure.write_csv(options.out / f"blocks-{options.device.type}.csv", rows)


if __name__ == "__main__":
    main()
