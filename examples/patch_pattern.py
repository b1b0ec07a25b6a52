"""Give three heads the attention pattern that they had on another sentence, and see how far the answer moves."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkern

tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")

MOVERS = {9: [6, 9], 10: [0]}  # the name-mover heads of each layer
donor = tokenizer("When Mary and John went to the store, John gave a drink to", return_tensors="pt")
batch = tokenizer("When Mary and John went to the store, Mary gave a drink to", return_tensors="pt")


@torch.no_grad()
def mary_less_john() -> float:
    mary, john = model(**batch).logits[0, -1, tokenizer.encode(" Mary John")]
    return (mary - john).item()


with torch.no_grad(), attnkern.record(model, "weights", layers=list(MOVERS)) as log:
    model(**donor)

unchanged = mary_less_john()
patches = {n: attnkern.Compose(log[n].weights, "replace", heads, on="weights") for n, heads in MOVERS.items()}
with attnkern.intervene(model, patches):
    patched = mary_less_john()
print(f"Mary's logit less John's: {unchanged:.3f} unchanged, and {patched:.3f} with the donor's patterns")
