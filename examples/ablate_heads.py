"""Zero GPT-2's three name-mover heads (Wang et al. 2023), at every position and then at the last one only."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkern

tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")

text = "When Mary and John went to the store, John gave a drink to"
batch = tokenizer(text, return_tensors="pt")
last = attnkern.token_flags(batch, text, "to", occurrence=-1)


@torch.no_grad()
def mary_less_john() -> float:
    mary, john = model(**batch).logits[0, -1, tokenizer.encode(" Mary John")]
    return (mary - john).item()


results = {"unchanged": mary_less_john()}
for name, queries in (("zeroed everywhere", None), ("zeroed at the last position", last)):
    movers = {
        9: attnkern.Counterfactual("zero_out", heads=[6, 9], queries=queries),
        10: attnkern.Counterfactual("zero_out", heads=[0], queries=queries),
    }
    with attnkern.intervene(model, movers):
        results[name] = mary_less_john()

for name, difference in results.items():
    print(f"Mary's logit less John's, {name}: {difference:.3f}")
