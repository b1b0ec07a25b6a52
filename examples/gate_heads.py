"""From one backward pass: how much the loss depends on each head's gate (Michel et al. 2019) and on its temperature."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkern

tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").requires_grad_(False)

ids = tokenizer("When Mary and John went to the store, John gave a drink to Mary", return_tensors="pt").input_ids
gates, sharpness = (
    torch.ones(model.config.n_layer, 1, model.config.n_head, 1, 1, requires_grad=True) for _ in range(2)
)

# A gate multiplies a head's output. Its sharpness, 1 / temperature, multiplies its scores.
edits = {
    layer: [
        attnkern.Output(gates[layer], "multiply"),
        attnkern.Compose(attnkern.GroupMap(sharpness[layer]), "multiply"),
    ]
    for layer in range(model.config.n_layer)
}
with attnkern.intervene(model, edits):
    loss = model(ids, labels=ids).loss

by_gate, by_sharpness = (x[:, 0, :, 0, 0] for x in torch.autograd.grad(loss, [gates, sharpness]))
for name, gradient in (("gate", by_gate), ("sharpness", by_sharpness)):
    layer, head = divmod(gradient.abs().argmax().item(), gradient.shape[1])
    print(f"The loss depends most on the {name} of head {layer}.{head}: {gradient[layer, head]:+.3f}")
