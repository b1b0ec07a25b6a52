"""Writes a release's map store and injected model. Run it once, in an empty folder, with that release on the path."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers as tf

import attnkern
from attnkern.attribution import attribute, open_maps

SOURCES = ["the dog sees", "", "the café", "dog the café sees", "sees dog"]  # model-written
TARGETS = ["der Hund sieht", "der", "das Café", "Hund sieht", "sieht der Hund"]

torch.manual_seed(0)
words = ["<pad>", "</s>", "<unk>", "a", *sorted({word for line in SOURCES + TARGETS for word in line.split()})]
pieces = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
pieces.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
pieces.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=pieces, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")
shape = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_decoder_layers": 1, "num_heads": 2}
model = tf.T5ForConditionalGeneration(tf.T5Config(vocab_size=len(words), decoder_start_token_id=0, **shape)).eval()
model.save_pretrained("teacher")
tokenizer.save_pretrained("teacher")

Path("text.en").write_text("\n".join(SOURCES) + "\n", encoding="utf-8")
Path("text.de").write_text("\n".join(TARGETS) + "\n", encoding="utf-8")
methods = ["attention", "saliency"]
attribute("teacher", "text.en", "text.de", method=methods, target_lang="de", shard_size=2, out="maps")
fields = ("line", "source_ids", "target_ids", "flags")
expected = {
    method: [{name: getattr(x, name) for name in fields} | {"map": x.map.tolist()} for x in open_maps("maps", method)]
    for method in methods
}

attnkern.inject(model, op="multiply", site="encoder", heads=[1], layers=[1], rows="target")
attnkern.inject(model, op="average", site="cross", on="weights")
model.save_pretrained("injected")
first = open_maps("maps", "attention")[0]
ids = {"input_ids": torch.tensor([first.source_ids]), "labels": torch.tensor([first.target_ids])}
expected["logits"] = model(**ids, attribution=[first.map]).logits.tolist()
Path("expected.json").write_text(json.dumps(expected) + "\n")
