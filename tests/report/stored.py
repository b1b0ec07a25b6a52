"""Folders as the probe and the sweep leave them, made without a model."""

import base64
import csv
import json
import zlib
from html.parser import HTMLParser

import numpy as np

KINDS = ["random_permute", "uniform", "zero_out_max"]
AWKWARD = ["<pad>", "<script>", "</script>", "<!--", "=SUM(A1)", "\\input{x}", "%", "_", '"><img>', "{{7*7}}", "$x$"]


def sentence(line=1, text="Das Haus", kept=None, source="The house", **fields):
    """A token for each word, and the end token. Long words are content words. `kept` gives steps by kind."""
    words = text.split()
    tokens, columns = [*(f"▁{word}" for word in words), "</s>"], [*source.split(), "</s>"]
    preserved = {kind: [step in (kept or {}).get(kind, ()) for step in range(len(tokens))] for kind in KINDS}
    weights = np.zeros((1 + len(KINDS), len(tokens), len(columns)))
    for plane, step in np.ndindex(weights.shape[:2]):
        weights[plane, step, (plane + step) % len(columns)] = 1 / (plane + 1)
    return {
        "line": line, "source": source, "translation": text, "cut": False, "source_tokens": columns, "tokens": tokens,
        "pieces": [*(" " * bool(step) + word for step, word in enumerate(words)), ""],
        "words": list(range(len(tokens))),
        "classes": [*("content" if len(word) > 3 else "function" for word in words), "function"],
        "forced": [False] * len(tokens),
        "preserved": preserved,
        "replaced_by": {kind: [None if flag else f"▁{kind}!" for flag in flags] for kind, flags in preserved.items()},
        "logprob": [-0.5] * len(tokens),
        "logprob_change": {kind: [-0.25 if flag else -2.0 for flag in flags] for kind, flags in preserved.items()},
        "attention": packed(weights),
        **fields,
    }  # fmt: skip


def searched(record, removed, found):
    """The record, with a search that preserved the steps `found`, and `removed` by removing the top key alone."""
    steps, weights = range(len(record["tokens"])), np.zeros((2, len(record["tokens"]), len(record["source_tokens"])))
    weights[0, :, -1], weights[1, :, -2:] = 1, [0.36, 0.64]
    for kind, kept in (("top_removed", removed), ("search", found)):
        record["preserved"][kind] = [step in kept for step in steps]
        record["replaced_by"][kind] = [None if step in kept else "▁other" for step in steps]
        record["logprob_change"][kind] = [-1.0 for _ in steps]
    return record | {
        "search": {"attention": packed(weights), "steps": [7 if step in found else None for step in steps]}
    }


def packed(weights):
    return base64.b64encode(zlib.compress((255 * weights**0.5).round().astype(np.uint8).tobytes())).decode()


def settings(**changes):
    return {
        "dtype": "float32", "prefix": "", "source_lang": "en", "target_lang": "de", "layers": [0, 1], "heads": [0, 1],
        "kinds": KINDS, "seed": 0, "max_source_tokens": 9, "decoding": {"max_new_tokens": 9}, "unused_penalties": [],
        **changes,
    }  # fmt: skip


def probe_folder(folder, sentences, name="a name", skipped=(), **changes):
    folder.mkdir(exist_ok=True)
    (folder / "skipped.jsonl").write_text("".join(json.dumps({"line": x, "reason": "blank"}) + "\n" for x in skipped))
    count = len(skipped)
    with (folder / "tokens.jsonl").open("w") as file:
        for record in sentences:
            print(json.dumps(record), file=file)
            count += 1
    manifest = {
        "format_version": 1,
        "command": "probe",
        "inputs": dict.fromkeys(["model", "source", "function_words", "reference"], name),
        "settings": settings(**changes),
        "environments": [{"backend": "cpu", "device": "cpu", "versions": {"torch": "2"}}],
        "progress": {"lines": count, "total": count},
        "logs": {log: (folder / log).stat().st_size for log in ("tokens.jsonl", "skipped.jsonl")},
    }
    (folder / "run.json").write_text(json.dumps(manifest))
    return folder


def cell(method, bleu, seed=0, p=0.001, **changes):
    guidance = {"op": "multiply", "site": "encoder", "rows": "source", "on": "scores", "normalise": "minmax"}
    guidance |= {"heads": "all", "layers": "all"}
    if method == "none":
        guidance, p = dict.fromkeys(guidance), None
    elif changes.get("site") == "cross":
        guidance["rows"] = None
    uses = {"none": "no", "generated": "no", "diagonal": "length", "random": "length"}.get(method, "yes")
    return {
        "name": f"{method}.seed{seed}", "method": method, **guidance, "seed": seed,
        "status": "done" if bleu is not None else "pending", "error": None, "uses_reference": uses,
        "bleu": bleu, "chrf": bleu and 2 * bleu, "epochs": 8, "bleu_p": p, "chrf_p": p, "bleu_interval": 1.0, **changes,
    }  # fmt: skip


def task(cells, name="en-de", entropy=None):
    return {
        "name": name, "teacher": name, "source_lang": "en", "target_lang": "de", "size": "tiny", "head_count": 4,
        "pairs": {"train": 12000, "valid": 100, "test": 100}, "skipped_test_lines": 1, "decoding": "greedy",
        "signatures": {"bleu": "nrefs:1|tok:13a"}, "entropy": entropy or {}, "cells": cells,
    }  # fmt: skip


def sweep_summary(*tasks, title="A study"):
    return {"format_version": 1, "command": "sweep", "title": title, "versions": {"torch": "2"}, "tasks": list(tasks)}


def sweep_folder(folder, *tasks, **changes):
    (folder / "summary.json").write_text(json.dumps(sweep_summary(*tasks, **changes)))
    return folder


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    @property
    def structure(self):
        return [(tag, list(attrs)) for tag, attrs in self.tags]
