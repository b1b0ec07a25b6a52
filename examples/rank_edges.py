"""Rank every head's edges between spans, from one backward pass: the gradient of ones that multiply the weights."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkern

tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")

text = "When Mary and John went to the store, John gave a drink to"
batch = tokenizer(text, return_tensors="pt")
spans = ["Mary", "and John", ", John", "drink to"]
labels, names = attnkern.token_labels(batch, text, spans), ["the rest", *spans]

ones = torch.ones(model.config.n_layer, 1, model.config.n_head, len(names), len(names), requires_grad=True)
maps = [attnkern.GroupMap(table, queries=labels, keys=labels) for table in ones]
with attnkern.intervene(model, {n: attnkern.Compose(x, "multiply", on="weights") for n, x in enumerate(maps)}):
    mary, john = model(**batch).logits[0, -1, tokenizer.encode(" Mary John")]

# To first order, how much of Mary's lead over John each edge accounts for: [layers, heads, query span, key span]
effects = torch.autograd.grad(mary - john, ones)[0][:, 0]
for index in effects.abs().flatten().topk(8).indices:
    layer, head, query, key = map(int, torch.unravel_index(index, effects.shape))
    print(f"{effects[layer, head, query, key]:+.2f}  head {layer}.{head}, from {names[query]!r} to {names[key]!r}")
