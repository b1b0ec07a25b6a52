"""Which sentence of the prompt does each sentence of a generated answer attend to?"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkern

tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")

batch = tokenizer("Here is a story. Mia keeps bees in Oslo. Her brother Tom repairs old clocks.", return_tensors="pt")
ids = model.generate(**batch, max_new_tokens=20, do_sample=False, pad_token_id=tokenizer.eos_token_id)

# The answer's sentences are known only once it is written, so one more pass reads the whole text.
labels, (sentences,) = attnkern.span_labels(tokenizer, ids, by="sentence")
labels[:, 0] = 0  # the first token is where heads rest, so leave it out of its sentence
with torch.no_grad(), attnkern.record(model, "pooled", groups=labels, query_groups=labels) as log:
    model(ids)

pooled = torch.stack([found.pooled[0] for found in log.values()]).mean((0, 1))[1:, 1:]
shares = pooled / pooled.sum(1, keepdim=True)  # [sentence that looks, sentence that is looked at]
for number in range(3, len(sentences)):
    source = shares[number, :3].argmax()
    print(f"{sentences[number]!r} gives {shares[number, source]:.0%} to {sentences[source]!r}")
