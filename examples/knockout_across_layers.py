"""In which layers does the last token read the subject? Cut that edge in a few layers at a time (Geva et al. 2023)."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkern

tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")

text = "The Eiffel Tower is located in the city of"
batch = tokenizer(text, return_tensors="pt")
last, subject = attnkern.token_flags(batch, text, "of"), attnkern.token_flags(batch, text, "Eiffel Tower")


@torch.no_grad()
def chance_of_paris() -> float:
    return model(**batch).logits[0, -1].softmax(-1)[tokenizer.encode(" Paris")].item()


print(f"unchanged:       P(Paris) = {chance_of_paris():.4f}")
chances = {}
for first in range(0, 12, 3):
    with attnkern.intervene(model, attnkern.knockout(last, subject), layers=range(first, first + 3)):
        chances[first] = chance_of_paris()
    print(f"layers {first} to {first + 2:2}:  P(Paris) = {chances[first]:.4f}")
