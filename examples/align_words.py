"""Align a translation's words with the source's, by a translator's norm-weighted cross-attention."""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import attnkern

tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")

PREFIX, LAYERS = "translate English to German: ", [3, 4]
batch = tokenizer(
    PREFIX + "The dog has eaten my bread", text_target="Der Hund hat mein Brot gefressen", return_tensors="pt"
)
source, (source_words,) = attnkern.span_labels(tokenizer, batch.input_ids)
target, (target_words,) = attnkern.span_labels(tokenizer, batch.labels)  # each query is labelled by what it predicts

with (
    torch.no_grad(),
    attnkern.record(model, "pooled", "cross", LAYERS, groups=source, query_groups=target, key_weights="norm") as log,
):
    model(**batch)

skipped = len(PREFIX.split())
scores = sum(found.pooled[0].sum(0) for found in log.values())[1:, 1 + skipped :]  # group 0 holds the end token
alignment = {word: source_words[skipped + best] for word, best in zip(target_words, scores.argmax(1), strict=True)}
print(alignment)
