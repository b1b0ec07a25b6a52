"""Activation patching: give each head in turn the output that it had on another prompt, and see which ones matter."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkern

tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")

clean = tokenizer("When Mary and John went to the store, John gave a drink to", return_tensors="pt")
corrupted = tokenizer("When Mary and John went to the store, Mary gave a drink to", return_tensors="pt")


def mary_less_john() -> torch.Tensor:
    mary, john = model(**corrupted, logits_to_keep=1).logits[0, -1, tokenizer.encode(" Mary John")]
    return mary - john


with torch.no_grad(), attnkern.record(model, "output", layers=[7, 8, 9]) as log:
    model(**clean)

patches = {layer: attnkern.Output(found.output) for layer, found in log.items()}
exact = attnkern.scan(model, mary_less_john, patches)
estimated = attnkern.scan(model, mary_less_john, patches, method="gradient")  # one pass, to first order

for row in exact.table().sort_by([("effect", "descending")]).slice(0, 4).to_pylist():
    print(f"head {row['layer']}.{row['head']} restores {row['effect']:+.2f}")
exact.plot().figure.savefig("patching.png")
