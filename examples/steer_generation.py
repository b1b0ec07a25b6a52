"""Make a model heed one part of its prompt, by multiplying the attention to it at every step, as InstABoost does."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkern

tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")

text = "Mia has lived in Japan and in Italy. Her favourite food is"
batch = tokenizer(text, return_tensors="pt")

answers = {}
for country in ("Japan", "Italy"):
    with attnkern.intervene(model, attnkern.emphasize(attnkern.token_flags(batch, text, country), 4)):
        answers[country] = model.generate(**batch, max_new_tokens=6, do_sample=False)[0, batch.input_ids.shape[1] :]
    print(f"With 4 times the weight on {country}: {text}{tokenizer.decode(answers[country])}")
