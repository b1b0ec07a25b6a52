"""Replace the name-mover heads' outputs with their mean over other prompts, which hold no name to move."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkern

tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")

MOVERS = {9: [6, 9], 10: [0]}
batch = tokenizer("When Mary and John went to the store, John gave a drink to", return_tensors="pt")
names = [("Tom", "Anna", "Paul"), ("Lisa", "Mark", "Kate"), ("Sam", "Alice", "David")]
others = tokenizer(
    [f"When {a} and {b} went to the store, {c} gave a drink to" for a, b, c in names], return_tensors="pt"
)


@torch.no_grad()
def mary_less_john() -> float:
    mary, john = model(**batch).logits[0, -1, tokenizer.encode(" Mary John")]
    return (mary - john).item()


with torch.no_grad(), attnkern.record(model, "output", heads=MOVERS) as log:
    model(**others)

# The mean at each position: [1, heads, T, Dv]
means = {n: attnkern.Output(log[n].output.mean(0, keepdim=True), heads=heads) for n, heads in MOVERS.items()}
with attnkern.intervene(model, means):
    ablated = mary_less_john()
print(f"Mary's logit less John's: {mary_less_john():.3f} unchanged, and {ablated:.3f} with the heads at their means")
