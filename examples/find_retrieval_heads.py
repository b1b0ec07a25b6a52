"""Find retrieval heads (Wu et al. 2024): as the model copies a fact, their top key is the token being copied."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkern

tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")

filler, needle = "The river runs past the mill. Rain is rare in June. " * 3, "violet walrus trumpet"
text = f"{filler}The secret password is {needle}. {filler}The secret password is"
batch = tokenizer(text, return_tensors="pt")
in_needle = attnkern.token_flags(batch, text, needle)[0]

with attnkern.record(model, "top_key", rows=slice(-1, None)) as log:
    ids = model.generate(
        **batch, max_new_tokens=int(in_needle.sum()), do_sample=False, pad_token_id=tokenizer.eos_token_id
    )[0]

answer = ids[len(in_needle) :]
top_keys = torch.stack([found.top_key[0] for found in log.values()])  # [layers, heads, steps]
copies = torch.isin(top_keys, in_needle.nonzero()) & (ids[top_keys] == answer)
scores = copies.float().mean(2)
print(f"It wrote {tokenizer.decode(answer)!r}.")
for index in scores.flatten().topk(5).indices.tolist():
    layer, head = divmod(index, scores.shape[1])
    print(f"head {layer}.{head} points at the copied token in {scores[layer, head]:.0%} of the steps")
