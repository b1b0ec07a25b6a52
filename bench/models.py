"""What recording and a knockout cost a pretrained language model, against its unchanged SDPA. Writes models-DEVICE.csv.

Each job is one forward pass with no cache and only the last position's logits, so that nothing hides attention's share.
Memory is the peak that a pass adds to what is in use, without the model's weights.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Huge pages spare every contender, and eager attention most, the page faults of fresh memory. torch reads this once.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkern
from bench import _measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(attnkern.__file__).parent / "corpus" / "sample.en.txt"
CHECKED_LENGTH = 192
BASELINE = ("plain", "sdpa")

Results = dict[str, Tensor]
Jobs = dict[tuple[str, str], Callable[[], Results]]  # by job and contender


def jobs(model: Any, ids: Tensor) -> Jobs:
    """The knockout keeps the last quarter of the tokens from attending to the second quarter, in every layer.

    "one head" is that knockout in head 15.3 alone. "unpatched" is the model on its own SDPA.
    """
    quarter = torch.arange(ids.shape[1])[None] * 4 // ids.shape[1]
    queries, keys = quarter == 3, quarter == 1

    def forward(implementation: str, **inputs: Tensor) -> Results:
        model.set_attn_implementation(implementation)
        return {"logits": model(ids, use_cache=False, logits_to_keep=1, **inputs).logits}

    def record(implementation: str) -> Results:
        with attnkern.record(model, "entropy") as log:
            results = forward(implementation)
        return {**results, **{f"entropy of layer {layer}": found.entropy for layer, found in log.items()}}

    def knockout(implementation: str, heads: list[int] | None = None, layers: list[int] | None = None) -> Results:
        with attnkern.intervene(model, attnkern.knockout(queries, keys, heads), layers=layers):
            return forward(implementation)

    def eager_record() -> Results:
        """Hooks reduce each layer's weights at once, which is leaner than `output_attentions`."""
        found = {}

        def keep(module: Any, args: object, output: tuple[Tensor, Tensor]) -> None:
            weights = output[1]
            found[f"entropy of layer {module.layer_idx}"] = -weights.clamp(min=1e-30).log_().mul_(weights).sum(-1)

        hooks = [layer.self_attn.register_forward_hook(keep) for layer in model.model.layers]
        results = forward("eager")
        for hook in hooks:
            hook.remove()
        return {**results, **found}

    def eager_knockout() -> Results:
        forbidden = (queries.T & keys) | torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
        return forward("eager", attention_mask=torch.where(forbidden, -torch.inf, 0.0)[None, None].to(ids.device))

    return {
        BASELINE: lambda: forward("sdpa"),
        ("entropy", "patched"): lambda: record("attnkern"),
        ("entropy", "unpatched"): lambda: record("sdpa"),
        ("entropy", "eager"): eager_record,
        ("knockout", "patched"): lambda: knockout("attnkern"),
        ("knockout", "unpatched"): lambda: knockout("sdpa"),
        ("one head", "unpatched"): lambda: knockout("sdpa", [3], [15]),
        ("knockout", "eager"): eager_knockout,
    }


def check(results: dict[tuple[str, str], Results]) -> None:
    """attnkern agrees with eager attention, recording leaves the logits as they were, and the knockout does not."""
    close = {"atol": 2e-3, "rtol": 0}  # float32 rounding through 30 layers
    for job in ("entropy", "knockout"):
        for other in {(job, "unpatched"), (job, "eager")} & results.keys():
            torch.testing.assert_close(results[job, "patched"], results[other], **close)
    plain = results[BASELINE]["logits"]
    torch.testing.assert_close(results["entropy", "unpatched"]["logits"], plain, atol=0, rtol=0)
    if torch.allclose(results["knockout", "patched"]["logits"], plain, **close):
        raise SystemExit("the knockout changed nothing")
    if torch.equal(results["one head", "unpatched"]["logits"], plain):
        raise SystemExit("the knockout of one head changed nothing")


def measure(
    run: Callable[[], Results], device: torch.device, clock: Callable[[], float]
) -> tuple[Results, float, float]:
    """The results, the seconds and the added MiB of one run."""
    kept: list[Any] = []

    def timed() -> None:
        start = clock()
        results = run()
        if device.type == "cuda":
            torch.cuda.synchronize()
        kept.extend([results, clock() - start])

    if not (mib := _measure.peak_mib(timed, device)):
        raise SystemExit("the memory in use cannot be measured on this system")
    return kept[0], kept[1], float(mib)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("bench/results"), metavar="DIR")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=1, help="of all but eager attention, which is slow and runs once")
    parser.add_argument("--no-eager", action="store_true", help="run eager attention only in the check beforehand")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, for one thread on a busy machine")
    options = parser.parse_args()
    if options.rounds < 1 or options.length < CHECKED_LENGTH:
        parser.error(f"--rounds must be at least 1, and --length at least {CHECKED_LENGTH}")
    device, clock = options.device, time.process_time if options.cpu_time else time.perf_counter

    _measure.return_freed_memory()
    model = attnkern.patch(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device))
    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT.read_text("utf-8"), return_tensors="pt").input_ids
    ids = ids.repeat(1, 1 + options.length // ids.shape[1])[:, : options.length].to(device)
    check({name: run() for name, run in jobs(model, ids[:, :CHECKED_LENGTH]).items()})

    runs = {name: run for name, run in jobs(model, ids).items() if name[1] != "eager" or not options.no_eager}
    samples: dict[tuple[str, str], list[tuple[float, float]]] = {name: [] for name in runs}
    results = {}
    quick = [name for name in runs if name[1] != "eager"]
    turns = [name for turn in range(options.rounds) for name in quick[:: -1 if turn % 2 else 1]]
    for name in turns + [name for name in runs if name not in quick]:
        results[name], seconds, mib = measure(runs[name], device, clock)
        samples[name].append((seconds, mib))
    check(results)  # again, at full length

    medians = {name: [statistics.median(x) for x in zip(*found, strict=True)] for name, found in samples.items()}
    rows = []
    for (job, contender), (seconds, mib) in medians.items():
        slower, larger = seconds / medians[BASELINE][0], mib / medians[BASELINE][1]
        print(f"{job:<9} {contender:<10} {seconds:7.2f} s {slower:5.2f}x {mib:7.0f} MiB {larger:6.2f}x")
        rows.append({
            "job": job, "contender": contender, "seconds": f"{seconds:.4g}", "time_over_sdpa": f"{slower:.2f}",
            "added_mib": f"{mib:.1f}", "memory_over_sdpa": f"{larger:.2f}", "rounds": len(samples[job, contender]),
            "clock": "cpu" if options.cpu_time else "wall", "model": MODEL, "length": options.length,
            "hardware": _measure.hardware(device), "threads": torch.get_num_threads(), "torch": torch.__version__,
            "transformers": _measure.version("transformers"),
        })  # fmt: skip
    _measure.write_csv(options.out / f"models-{device.type}.csv", rows)


if __name__ == "__main__":
    main()
