"""Model-written texts, tokenizers for them, and what a page holds."""

import base64
import json
import re
import zlib

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tests.models import build

TEXT = "The bridge was closed on Tuesday. Engineers found cracks in it. Ferries will run until the bridge opens."
TARGET = "Die Brücke ist zu. Fähren fahren."
ARABIC = "الجسر مغلق منذ يوم الثلاثاء."
SPECIAL = ["<pad>", "</s>", "<s>", "<unk>"]  # in the order of the tiny models' ids


def words(*texts, ends=False):
    """A token for each word of the texts. With `ends`, a text ends in the end token."""
    known = [*SPECIAL, *dict.fromkeys(f"▁{word}" for text in (TEXT, TARGET, *texts) for word in text.split(" "))]
    inner = Tokenizer(models.WordLevel({token: number for number, token in enumerate(known)}, "<unk>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    if ends:
        inner.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return _wrapped(inner)


def single_bytes():
    known = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({token: number for number, token in enumerate(known)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return _wrapped(inner)


def _wrapped(inner):
    names = dict(zip(("pad_token", "eos_token", "bos_token", "unk_token"), SPECIAL, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=inner, model_input_names=["input_ids", "attention_mask"], **names)


def model_for(family, tokenizer, **settings):
    return build(family, vocab_size=len(tokenizer), **settings)


class Held:
    """Reads a page's data as its script does."""

    def __init__(self, page):
        self.data = json.loads(re.search(r'id="data">(.*?)</script>', page.html)[1])
        self.packs = dict(re.findall(r'id="pack-([\w-]+)">(.*?)</script>', page.html))

    def head(self, layer, head, site=0, version="plain-raw"):
        """Its top weights laid out as `[T, S]`, and its map."""
        found = self.data["sites"][site]
        index = found["heads"].index([layer, head])
        planes = np.frombuffer(zlib.decompress(base64.b64decode(self.packs[f"{site}-{version}-{index}"])), np.uint8)
        values = np.array([1, 2**8, 2**16]) @ planes.reshape(3, -1)
        (rows, down), (columns, across) = ((len(found[x]["groups"]), found[x]["count"]) for x in ("queries", "keys"))
        top = rows * int(found["versions"][version]["topK"][index])
        dense = np.zeros((rows, columns + 1))
        np.put_along_axis(dense, values[:top].reshape(-1, rows).T, values[top : 2 * top].reshape(-1, rows).T, 1)
        return dense[:, 1:] / 10_000, values[2 * top :][: down * across].reshape(down, across) / 10_000
