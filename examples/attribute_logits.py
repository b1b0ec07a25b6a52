"""Direct logit attribution: how much each head adds to a logit difference, and from which span of the prompt."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkern

tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").requires_grad_(False)

text, spans = "When Mary and John went to the store, John gave a drink to", ["Mary", "and John", ", John"]
batch = tokenizer(text, return_tensors="pt")
labels, norm, streams = attnkern.token_labels(batch, text, spans), model.transformer.ln_f, []

with (
    attnkern.record(model, "contribution", groups=labels, rows=slice(-1, None)) as log,
    norm.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0][0, -1])),
):
    model(**batch)

# The direction in the residual stream that the logits read, with the last LayerNorm's scale held fixed
mary, john = model.lm_head.weight[tokenizer.encode(" Mary John")]
direction = (mary - john) * norm.weight / (streams[0].var(correction=0) + norm.eps).sqrt()
direction -= direction.mean()

effects = torch.stack([
    torch.einsum("hgd,hdw,w->hg", found.contribution[0, :, 0], attnkern.output_projection(model, layer), direction)
    for layer, found in log.items()
])  # fmt: skip
for index in effects.abs().flatten().topk(5).indices:
    layer, head, span = map(int, torch.unravel_index(index, effects.shape))
    print(f"{effects[layer, head, span]:+.2f}  head {layer}.{head}, from {['the rest', *spans][span]!r}")
