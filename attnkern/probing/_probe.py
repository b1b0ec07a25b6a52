"""The whole job, from a corpus to a finished folder."""

import hashlib
import itertools
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from attnkern._errors import InputError, check_counts
from attnkern._interventions import check_name
from attnkern._runs import FORMAT_VERSION, Json, Run, open_run, read_log, write_json, write_text
from attnkern.backends._select import NAMES
from attnkern.corpus._corpus import SAMPLE, Corpus, Source, open_corpus
from attnkern.hf._languages import language_of
from attnkern.hf._loading import evaluating, resolve_model
from attnkern.probing._result import REPORT, SKIPPED, SUMMARY, TOKENS, ProbeResult
from attnkern.probing._selection import Selection, select_kinds
from attnkern.probing._study import Study
from attnkern.probing._summary import summarise
from attnkern.probing._words import FunctionWords
from attnkern.report._html import render

DEFAULT_MODEL = "google-t5/t5-small"

# Lines are sorted by length, and saved, in windows of this many batches.
_WINDOW = 8


def probe(
    model: str | os.PathLike[str] | torch.nn.Module = DEFAULT_MODEL,
    source: Source | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    prefix: str | None = None,
    source_lang: str = "en",
    target_lang: str | None = None,
    function_words: str | os.PathLike[str] | None = None,
    layers: Selection = None,
    heads: Selection = None,
    kinds: str | Sequence[str] | None = None,
    seed: int = 0,
    max_new_tokens: int | None = None,
    max_source_tokens: int | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    dtype: str | None = None,
    backend: str = "auto",
    overwrite: bool = False,
    progress: bool = True,
) -> ProbeResult:
    """Translate greedily, and test each generated token against each counterfactual of the cross-attention.

    Args:
        model: a name on the Hugging Face hub, a folder, or a loaded model, which is used where and as it is.
        source: a text file with a sentence on each line, or the sentences themselves. By default a small sample.
        out: the run's folder. By default one under `runs/`, named after the model and the settings. The same run is
            resumed there, and a different one is refused.
        tokenizer: a loaded tokenizer, or its name. By default the model's.
        prefix: put before each sentence as it stands. By default what the model states for the two languages.
        source_lang: `"en"`, or the model's own code, such as `"eng_Latn"`.
        target_lang: likewise. It also picks the list of function words. Only the default model has a default, `"de"`.
        function_words: a file of function words, in place of the bundled list.
        layers: the decoder layers to change: indices, a slice, or text such as `"last"` or `"0,2-4"`. By default all.
        heads: the heads to change in each of them, given in the same way.
        kinds: the counterfactuals. By default all seven.
        seed: with each sentence's tokens, picks the derangement of `random_permute`.
        max_new_tokens: the length at which a translation is cut. By default the model's, or 256.
        max_source_tokens: a longer sentence is skipped and reported. By default the model's limit.
        batch_size: sentences translated together. By default 64 on a CPU and 256 on a GPU.
        device: where to load the model. By default the GPU if there is one.
        dtype: `"float32"`, the default, `"bfloat16"` or `"float16"`.
        backend: as in `attnkern.attention`.
        overwrite: discard the run that `out` holds.
        progress: show a progress bar on standard error.

    Raises:
        ValueError: for a file, model or setting that cannot be used. The message says what to do.
    """
    check_name("backend", backend, NAMES)
    check_counts(batch_size=batch_size, max_new_tokens=max_new_tokens, max_source_tokens=max_source_tokens)
    if not isinstance(seed, int):
        raise TypeError(f"seed must be an int, not {type(seed).__name__}")
    chosen_kinds = select_kinds(kinds)
    if target_lang is None and model != DEFAULT_MODEL:
        raise InputError("give --target-lang, the language that the model translates into, such as de.")
    if source is None and language_of(source_lang) != "en":
        raise InputError(f"the bundled sentences are English. Give --source with sentences in {source_lang!r}.")
    target_lang = "de" if target_lang is None else target_lang
    words = FunctionWords(target_lang, function_words)

    with open_corpus(SAMPLE if source is None else source) as corpus:
        name, loaded, tokenizer = resolve_model(model, tokenizer, device, dtype)
        with evaluating(loaded):
            study = Study(
                loaded, tokenizer, words, prefix=prefix, source_lang=source_lang, target_lang=target_lang,
                layers=layers, heads=heads, kinds=chosen_kinds, seed=seed, max_new_tokens=max_new_tokens,
                max_source_tokens=max_source_tokens, backend=backend,
            )  # fmt: skip
            settings = {"source": corpus.digest, **study.settings}
            inputs = {
                "model": name,
                "source": "the bundled, model-written sample" if source is None else corpus.name,
                "function_words": None if function_words is None else os.fspath(function_words),
            }
            folder = _default_folder(name, settings) if out is None else Path(out)
            with open_run(
                folder, "probe", settings, inputs=inputs, logs=[TOKENS, SKIPPED], outputs=[SUMMARY, REPORT],
                overwrite=overwrite,
            ) as run:  # fmt: skip
                size = batch_size or (64 if study.environment["device"] == "cpu" else 256)
                _work_through(corpus, study, run, size, progress)
                return _finish(run)


def _default_folder(model: str, settings: Json) -> Path:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    label = re.sub(r"[^\w.-]", "_", Path(model).name, flags=re.ASCII)[:64]
    return Path("runs", f"probe-{label}-{digest[:8]}")


def _work_through(corpus: Corpus, study: Study, run: Run, batch_size: int, progress: bool) -> None:
    done = run.progress.get("lines", 0)
    if progress and done == corpus.lines:
        print(f"{run.folder} already holds this run. Pass --overwrite to compute it again.", file=sys.stderr)
        return
    if progress and done:
        print(f"Resuming {run.folder} after line {done:,}.", file=sys.stderr)
    lines = itertools.islice(corpus, done, None)
    label = f"Probing on the {study.environment['backend']} backend"
    # Lines finish a batch at a time, so only the overall mean rate says anything.
    with tqdm(desc=label, total=corpus.lines, initial=done, unit="line", smoothing=0, disable=not progress) as bar:
        while window := list(itertools.islice(lines, _WINDOW * batch_size)):
            probed, skipped = study.run(window, batch_size, bar.update)
            run.commit({TOKENS: probed, SKIPPED: skipped}, {"lines": window[-1].number}, study.environment)


def _finish(run: Run) -> ProbeResult:
    manifest, folder = run.manifest, run.folder
    summary = {
        "format_version": FORMAT_VERSION,
        **{name: manifest[name] for name in ("command", "inputs", "settings", "environments")},
        **summarise(read_log(folder / TOKENS), read_log(folder / SKIPPED), manifest["settings"]["kinds"]),
    }
    write_json(folder / SUMMARY, summary)
    write_text(folder / REPORT, render(summary, read_log(folder / TOKENS)))
    if summary["sentences"]["probed"] == 0:
        limit = manifest["settings"]["max_source_tokens"]
        raise InputError(f"no sentence fits in {limit} tokens, so none was probed. Put one sentence on each line.")
    return ProbeResult(folder, summary)
