"""What test_devices.py runs on each rank under torchrun, and once in a single process."""

import os
import sys
from pathlib import Path

import torch
import transformers as tf

import attnkern
from attnkern import Compose, Counterfactual, GroupMap, Output

IDS = torch.tensor([[5, 6, 7, 8, 9, 10], [11, 12, 13, 14, 7, 15]])


def results(model):
    generator = torch.Generator().manual_seed(0)
    table, value = torch.randn(1, 4, 1, 2, generator=generator), torch.randn(1, 2, 1, 8, generator=generator)
    edits = [
        Counterfactual("zero_out", heads=[0]),
        Compose(GroupMap(table, None, IDS == 7), heads=[1, 3]),
        Output(value, "add", [1, 2]),
    ]
    recording = attnkern.record(
        model, ["entropy", "mass", "output"], heads={0: [0], 1: [1, 2, 3]}, groups=IDS == 7, key_weights="norm"
    )
    with torch.no_grad(), attnkern.intervene(model, edits), recording as log:
        steps = model.generate(
            IDS, max_new_tokens=3, min_new_tokens=3, return_dict_in_generate=True, output_logits=True
        )
    found = {"logits": torch.stack(steps.logits)}
    for layer, record in log.items():
        for place, head in enumerate(record.heads):
            found |= {
                f"{name} {layer}.{head}": getattr(record, name)[:, place] for name in ("entropy", "mass", "output")
            }
    for method in ("exact", "gradient"):
        found[method] = attnkern.scan(
            model, lambda: model(IDS).logits[:, -1, 5].mean(), "uniform", method=method
        ).values
    return found


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.distributed.init_process_group("gloo")
    sharded = tf.LlamaForCausalLM.from_pretrained(
        folder, distributed_config=tf.distributed.DistributedConfig(tp_size=2)
    )
    torch.save([results(sharded), results(attnkern.patch(sharded))], folder / f"rank{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
