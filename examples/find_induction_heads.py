"""Find induction heads: on repeated random tokens, they attend to the token after the last occurrence of their own."""

import torch
from transformers import AutoModelForCausalLM

import attnkern

model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")

PERIOD = 24
ids = torch.randint(1000, 20000, (2, PERIOD), generator=torch.Generator().manual_seed(0)).repeat(1, 2)
positions = torch.arange(2 * PERIOD)[None]
repeated = positions >= PERIOD

with torch.no_grad(), attnkern.record(model, "weight_at", at=torch.where(repeated, positions - PERIOD + 1, -1)) as log:
    model(ids)

scores = log.mean("weight_at", where=repeated)  # [layers, heads]
best = [divmod(index, scores.shape[1]) for index in scores.flatten().topk(5).indices.tolist()]
for layer, head in best:
    print(f"head {layer}.{head}: {scores[layer, head]:.2f}")
log.plot("weight_at", where=repeated).figure.savefig("induction_heads.png")
print("Every head's score is in induction_heads.png")
