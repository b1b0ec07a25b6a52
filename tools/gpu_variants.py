"""Count the kernels that a first session on a card compiles, and the seconds that they take. It needs no card.

    python -m tools.gpu_variants [--untimed]

GPT-2 in float32 and a Llama in bfloat16 generate from prompts of several lengths, under `record` and under a knockout.
"""

import argparse
import contextlib
import os
import tempfile
from collections import Counter
from typing import Any
from unittest import mock

import torch

import attnkern

PROMPTS = (12, 100, 600)  # tokens: one of each class of length, and the last long enough to split its keys
MODELS = ("gpt2", "llama")


def model_named(name: str) -> Any:
    """One layer with the real model's heads, which is all that chooses a variant."""
    import transformers

    shared = {"vocab_size": 64, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    if name == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_inner=64, **shared)).eval()
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    config = transformers.LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1, **heads, **shared)
    return transformers.LlamaForCausalLM(config).bfloat16().eval()


def session(model: Any) -> None:
    for length in PROMPTS:
        ids, positions = torch.ones(1, length, dtype=torch.int64), torch.arange(length + 3)[None]
        knockout = attnkern.knockout(positions >= length // 2, positions < length // 4)
        for block in (attnkern.record(model, "entropy"), attnkern.intervene(model, knockout)):
            with block:
                model.generate(ids, attention_mask=ids, max_new_tokens=3, do_sample=False)


def count(name: str, compiles: bool) -> tuple[Counter[str], float]:
    """The variants of each kernel, and the CPU seconds of the session, the assembler's included."""
    from attnkern.backends import select
    from tools.offline_triton import counting_variants, pretend_card

    model, start = model_named(name), sum(os.times()[:4])
    with (
        pretend_card(90) as launches,
        contextlib.nullcontext() if compiles else counting_variants() as variants,
        mock.patch.object(select, "resolve", return_value="triton"),
    ):
        session(model)
    seconds = sum(os.times()[:4]) - start
    if variants is not None:
        return Counter({kernel: len(keys) for kernel, keys in variants.items()}), seconds
    return Counter({launch.kernel.hash: launch.name for launch in launches}.values()), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--untimed", action="store_true", help="count the variants without compiling them")
    options = parser.parse_args()
    os.environ.pop("TRITON_INTERPRET", None)
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TRITON_CACHE_DIR"] = empty
        for name in MODELS:
            found, seconds = count(name, not options.untimed)
            kernels = ", ".join(f"{number} of {kernel}" for kernel, number in found.items())
            print(f"{name}: {found.total()} variants ({kernels})" + f", {seconds:.0f} s" * (not options.untimed))


if __name__ == "__main__":
    main()
