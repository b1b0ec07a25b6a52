"""Zero each of GPT-2's 144 heads on the indirect-object task, beside plain hooks and TransformerLens. Writes scan.csv.

TransformerLens needs an older transformers than the newest, so `make bench` puts both on `PYTHONPATH` for this alone.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from scipy import stats
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkern
from bench import _measure

MODEL = "openai-community/gpt2"
# Model-written, after the template of Wang et al. 2023. The first name is the answer.
PAIRS = [("Mary", "John"), ("Tom", "Anna"), ("Lisa", "Mark"), ("Paul", "Kate")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("bench/results"), metavar="DIR")
    out = parser.parse_args().out
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    lens = TransformerBridge.boot_transformers(MODEL, device="cpu")
    texts = [f"When {a} and {b} went to the store, {b} gave a drink to" for a, b in PAIRS]
    ids = tokenizer(texts, return_tensors="pt").input_ids
    answers = torch.tensor([tokenizer.encode(f" {a} {b}") for a, b in PAIRS])
    layers, heads = model.config.n_layer, model.config.n_head

    def difference(logits: Tensor) -> Tensor:
        return -logits[:, -1].gather(1, answers).diff().mean()

    def metric() -> Tensor:
        return difference(model(ids, logits_to_keep=1, use_cache=False).logits)

    def each_head(run: Callable[[int, int], Tensor]) -> Tensor:
        with torch.no_grad():
            return torch.stack([run(*cell) for cell in itertools.product(range(layers), range(heads))]).view(
                layers, heads
            )

    def with_a_hook(layer: int, head: int) -> Tensor:
        def zero(module: Any, inputs: tuple[Tensor]) -> None:
            inputs[0].unflatten(2, (heads, -1))[:, :, head] = 0

        with model.transformer.h[layer].attn.c_proj.register_forward_pre_hook(zero):
            return metric()

    def with_the_lens(layer: int, head: int) -> Tensor:
        def zero(z: Tensor, hook: Any) -> Tensor:
            z[:, :, head] = 0
            return z

        hooks = [(f"blocks.{layer}.attn.hook_z", zero)]
        return difference(lens.run_with_hooks(ids, fwd_hooks=hooks, logits_to_keep=1, use_cache=False))

    runs: dict[str, Callable[[], Tensor]] = {
        "attnkern, exact": lambda: attnkern.scan(model, metric, "zero_out", progress=False).values,
        "attnkern, gradient": lambda: attnkern.scan(model, metric, "zero_out", method="gradient").values,
        "plain hooks": lambda: each_head(with_a_hook),
        "TransformerLens": lambda: each_head(with_the_lens),
    }
    with torch.no_grad():
        baseline, _ = metric(), with_the_lens(0, 0)
    runs["attnkern, gradient"]()
    found, seconds = {}, {name: float("inf") for name in runs}
    for name in (*runs, *reversed(runs)):
        start = time.perf_counter()
        found[name] = runs[name]()
        seconds[name] = min(seconds[name], time.perf_counter() - start)
    for name in ("attnkern, exact", "TransformerLens"):
        torch.testing.assert_close(found[name], found["plain hooks"], atol=1e-3, rtol=0)

    rows, truth = [], (found["plain hooks"] - baseline).flatten()
    for name, values in found.items():
        effects = (values - baseline).flatten()
        shared = torch.isin(effects.abs().topk(10).indices, truth.abs().topk(10).indices).sum()
        rows.append({
            "contender": name, "seconds": f"{seconds[name]:.3g}",
            "time_over_exact": f"{seconds[name] / seconds['attnkern, exact']:.3g}",
            "pearson": f"{stats.pearsonr(effects, truth).statistic:.3f}",
            "spearman": f"{stats.spearmanr(effects, truth).statistic:.3f}", "of_the_top_10": int(shared),
            "hardware": _measure.hardware(torch.device("cpu")), "threads": torch.get_num_threads(),
            **{package: _measure.version(package) for package in ("torch", "transformers", "transformer_lens")},
        })  # fmt: skip
        print(*list(rows[-1].values())[:6], sep="\t")
    _measure.write_csv(out / "scan.csv", rows)


if __name__ == "__main__":
    main()
