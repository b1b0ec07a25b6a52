"""The memory that a two-layer model of each family adds while it records `entropy` and `received` on a long input.

The input is padded, and longer than the window. Writes model-memory-DEVICE.csv.
"""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import torch
import transformers

import attnkern
from bench import _measure

WIDTH, HEADS, PADDING = 128, 4, 5
_SIZES = {
    "vocab_size": 256, "hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": 2,
    "num_attention_heads": HEADS, "num_key_value_heads": 2, "head_dim": WIDTH // HEADS,
    "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2,
}  # fmt: skip
_WINDOW = {"sliding_window": 512}
_ONE_SLIDING_LAYER = {**_WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {**_ONE_SLIDING_LAYER, "use_sliding_window": True},
    "qwen3": {**_ONE_SLIDING_LAYER, "use_sliding_window": True},
    "mistral": _WINDOW,
    "gemma2": _ONE_SLIDING_LAYER,
    "gemma3_text": _ONE_SLIDING_LAYER,
    "phi3": _WINDOW,
    "olmo2": {},
    "gpt_neox": {},
    "gpt_oss": {**_ONE_SLIDING_LAYER, "num_local_experts": 2, "num_experts_per_tok": 1},
    "t5gemma": _ONE_SLIDING_LAYER,
}


def build(family: str) -> Any:
    settings = {**_SIZES, **FAMILIES[family]}
    if family == "t5gemma":
        config = transformers.T5GemmaConfig(encoder=settings, decoder=dict(settings), vocab_size=256)
    else:
        config = transformers.AutoConfig.for_model(family, **settings)
    return attnkern.patch(transformers.AutoModel.from_config(config).eval())


@torch.no_grad()
def record(model: Any, length: int) -> list[attnkern.AttentionLog]:
    """A log for each site of the model."""
    ids = torch.randint(3, 256, (1, length), device=model.device)
    mask = (torch.arange(length, device=model.device) >= PADDING).long()[None]
    inputs, sites = {"input_ids": ids, "attention_mask": mask}, ["decoder"]
    if model.config.is_encoder_decoder:
        inputs |= {"decoder_input_ids": ids, "decoder_attention_mask": mask}
        sites += ["encoder", "cross"]
    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(attnkern.record(model, ["entropy", "received"], site)) for site in sites]
        model(**inputs, use_cache=False)
    return logs


def check(family: str, logs: list[attnkern.AttentionLog], length: int) -> None:
    """Each unpadded query gives out a weight of 1, less what a sink takes, over at most `length` keys."""
    for found in (log[layer] for log in logs for layer in (0, 1)):
        given_out = found.received.sum(-1) / (length - PADDING)
        is_right = ((given_out > (0.9 if family == "gpt_oss" else 0.999)) & (given_out < 1.001)).all()
        if not is_right or not 0 < found.entropy.max() <= torch.tensor(length).log():
            raise SystemExit(f"the statistics of {family} are wrong")


def added_mib(family: str, length: int, device: torch.device) -> str:
    model, logs = build(family).to(device), []
    record(model, 64)  # so that what is loaded on first use does not count
    added = _measure.peak_mib(lambda: logs.extend(record(model, length)), device)
    if not added:
        raise SystemExit("the memory in use cannot be measured on this system")
    check(family, logs, length)
    return added


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("bench/results"), metavar="DIR")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--length", type=int, default=16384)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    options = parser.parse_args()
    torch.manual_seed(0)
    _measure.return_freed_memory()
    rows = []
    for family in options.families:
        added = added_mib(family, options.length, options.device)
        print(f"{family:<12} adds {added} MiB", flush=True)
        rows.append({
            "family": family, "added_mib": added, "length": options.length, "width": WIDTH, "heads": HEADS,
            "hardware": _measure.hardware(options.device), "threads": torch.get_num_threads(),
            "torch": torch.__version__, "transformers": _measure.version("transformers"),
        })  # fmt: skip
    _measure.write_csv(options.out / f"model-memory-{options.device.type}.csv", rows)


if __name__ == "__main__":
    main()
