"""Fine-tune t5-small, English to German, so that counterfactual attention changes its predictions more often.

python examples/train_faithful_t5.py train.en train.de --out runs/faithful-t5
attnkern probe --model runs/faithful-t5 --target-lang de --keys sentence
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from attnkern.probing import counterfactual_logits, faithfulness_loss

MODEL, PREFIX = "google-t5/t5-small", "translate English to German: "

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("source", type=Path, help="English sentences, one on each line")
parser.add_argument("target", type=Path, help="their German translations")
parser.add_argument("--out", required=True, help="the folder to save the model in")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch-size", type=int, default=8)
options = parser.parse_args()

sides = (path.read_text(encoding="utf-8").removesuffix("\n").split("\n") for path in (options.source, options.target))
pairs = [pair for pair in zip(*sides, strict=True) if all(pair)]
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForSeq2SeqLM.from_pretrained(MODEL).to(device)
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
prefix_length = len(tokenizer.tokenize(PREFIX.strip()))

torch.manual_seed(0)
for step in range(1, options.steps + 1):
    sources, targets = zip(*(pairs[index] for index in torch.randperm(len(pairs))[: options.batch_size]), strict=True)
    batch = tokenizer([PREFIX + text for text in sources], text_target=targets, padding=True, return_tensors="pt")
    batch = batch.to(device)
    labels = batch.labels.masked_fill(batch.labels == tokenizer.pad_token_id, -100)
    # Change the weights on the sentence, and leave those on the prefix and the end token.
    sentence = batch.attention_mask.bool() & (batch.input_ids != tokenizer.eos_token_id)
    sentence[:, :prefix_length] = False

    logits, changed = counterfactual_logits(model, batch.input_ids, labels, batch.attention_mask, keys=sentence)
    loss = faithfulness_loss(logits, changed, labels)
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")

model.save_pretrained(options.out)
tokenizer.save_pretrained(options.out)
