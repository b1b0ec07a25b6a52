"""`probe`: from a user's model, text and options to a job."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from attnkern._core.errors import InputError, check_counts
from attnkern._core.interventions import check_name
from attnkern._core.selection import Selection
from attnkern._decoding.loading import DTYPES, evaluating, pick_device, resolve_model
from attnkern._decoding.seq2seq.languages import language_of
from attnkern._runs.checksums import digest
from attnkern._runs.ranks import rank_device
from attnkern._runs.runs import Json
from attnkern.corpus.pairs import Pairs, open_pairs
from attnkern.corpus.sentences import SAMPLE, Source, open_corpus
from attnkern.probing._job import ProbeJob
from attnkern.probing._lstm.saved import holds_lstm, load_lstm
from attnkern.probing._options import Options, select_kinds
from attnkern.probing._prober import Prober
from attnkern.probing._result import ProbeResult
from attnkern.probing._translator import Translator
from attnkern.probing._words import FunctionWords

DEFAULT_MODEL = "google-t5/t5-small"


@torch.inference_mode(False)  # a search takes gradients
@torch.no_grad()
def probe(
    model: str | os.PathLike[str] | torch.nn.Module = DEFAULT_MODEL,
    source: Source | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    reference: Source | None = None,
    tokenizer: Any = None,
    prefix: str | None = None,
    template: str | None = None,
    chat: bool = False,
    stop: str | Sequence[str] = (),
    source_lang: str | None = None,
    target_lang: str | None = None,
    function_words: str | os.PathLike[str] | None = None,
    keys: str | None = None,
    layers: Selection = None,
    heads: Selection = None,
    kinds: str | Sequence[str] | None = None,
    seed: int = 0,
    permutations: int = 1,
    sweep: str | None = None,
    search: int | None = None,
    forbid: int | None = None,
    max_new_tokens: int | None = None,
    max_source_tokens: int | None = None,
    truncate: bool = False,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    dtype: str | None = None,
    backend: str = "auto",
    overwrite: bool = False,
    progress: bool = True,
) -> ProbeResult:
    """Translate greedily, and test each generated token against each counterfactual of its attention to the source.

    Args:
        model: a name on the Hugging Face hub; the folder of such a model or of `train_lstm`; or a loaded Hugging Face
            model or `Translator`, which is used where and as it is.
        source: a text file, a table or a named data set, or the sentences themselves. By default a small sample.
        out: the run's folder. By default one under `runs/`, named after the model and the settings. The same run is
            resumed there, and a different one is refused.
        reference: translations to follow in place of the model's own. It may name the same table as `source`.
        tokenizer: a loaded tokenizer, or its name. By default the model's.
        prefix: put before each sentence as it stands. By default what the model states for the two languages.
        template: for a decoder-only model, the prompt, with `{source}` where the sentence goes.
        chat: make that prompt a user's message in the tokenizer's chat template.
        stop: one or more texts that end such a model's answer, as its end token does.
        source_lang: `"en"`, or the model's own code, such as `"eng_Latn"`. By default a `Translator`'s, or `"en"`.
        target_lang: likewise. It also picks the list of function words. By default a `Translator`'s, or `"de"` for
            the default model.
        function_words: a file of function words, in place of the bundled list. With no list, rates are not split.
        keys: `"sentence"` changes only the weights on the sentence's own tokens, and keeps their total. `"all"` also
            changes those on a prefix, a template and special tokens. By default `"sentence"` for a decoder-only model,
            and `"all"` for any other.
        layers: the decoder layers to change: indices, a slice, or text such as `"last"` or `"0,2-4"`. By default all.
        heads: the heads to change in each of them, given in the same way.
        kinds: the counterfactuals. By default all seven.
        seed: with each sentence's tokens, picks the derangement of `random_permute`.
        permutations: how many derangements to try on each token. They are those of `seed`, `seed + 1` and so on.
        sweep: `"layers"` or `"heads"`: also change each of the chosen ones alone.
        search: also search for weights that keep each token, for up to this many steps of Adam. 20 are enough.
        forbid: how many of each head's top keys those weights may not use. By default 1.
        max_new_tokens: the length at which a translation is cut. By default the model's, or 256.
        max_source_tokens: a longer sentence is skipped and reported. By default the model's limit.
        truncate: cut such a sentence, or a reference over `max_new_tokens`, and report that.
        batch_size: sentences translated together. By default 64 on a CPU and 256 on a GPU.
        device: where to load the model. By default the GPU if there is one, and under torchrun the rank's own.
        dtype: `"float32"`, the default, `"bfloat16"` or `"float16"`.
        backend: as in `attnkern.attention`.
        overwrite: discard the run that `out` holds.
        progress: show a progress bar on standard error.

    Returns:
        The result. Under torchrun, its summary is empty on a rank that ends while others are still at work.

    Raises:
        ValueError: for a file, model or setting that cannot be used. The message says what to do.
    """
    check_counts(batch_size=batch_size)
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    if name is not None:
        device = rank_device(device)
        if holds_lstm(Path(name)):
            check_name("dtype", dtype or "float32", DTYPES)
            model = load_lstm(name).to(pick_device(device), getattr(torch, dtype or "float32"))
            device = dtype = None
    source_lang, target_lang = _languages(model, source_lang, target_lang)
    if source is None and language_of(source_lang) != "en":
        raise InputError(f"the bundled sentences are English. Give `source` with sentences in {source_lang!r}.")
    options = Options(
        prefix=prefix, source_lang=source_lang, target_lang=target_lang, layers=layers, heads=heads,
        kinds=select_kinds(kinds), seed=seed, permutations=permutations, sweep=sweep, max_new_tokens=max_new_tokens,
        max_source_tokens=max_source_tokens, truncate=bool(truncate), backend=backend,
        template=template, chat=bool(chat), stop=(stop,) if isinstance(stop, str) else tuple(stop or ()), keys=keys,
        search=search, forbid=forbid,
    )  # fmt: skip
    words = FunctionWords(target_lang, function_words)

    with _open_text(source, reference, options) as corpus:
        if not isinstance(model, Translator):
            name, model, tokenizer = resolve_model(model, tokenizer, device, dtype, causal=True)
        elif tokenizer is not None:
            raise InputError("this model makes its own tokens, so it takes no `tokenizer`.")
        elif device is not None or dtype is not None:
            raise InputError("a loaded model is used as it is. Call model.to() in place of giving device or dtype.")
        assert isinstance(model, torch.nn.Module)
        with evaluating(model):
            prober = Prober(model, tokenizer, words, options)
            settings = {"source": corpus.source.digest, **prober.settings}
            inputs: Json = {
                "model": name or type(model).__name__,
                "source": "the bundled, model-written sample" if source is None else corpus.source.name,
                "function_words": None if function_words is None else os.fspath(function_words),
            }
            if corpus.target is not None:
                settings["reference"], inputs["reference"] = corpus.target.digest, corpus.target.name
            folder = _default_folder(inputs["model"], settings) if out is None else Path(out)
            size = batch_size or (64 if prober.environment["device"] == "cpu" else 256)
            return ProbeJob(corpus, prober, folder, settings, prober.extra_settings(corpus), inputs, size).run(
                overwrite, progress
            )


def _languages(model: object, source: str | None, target: str | None) -> tuple[str, str | None]:
    if isinstance(model, Translator):
        for side, given, stated in (("source", source, model.source_lang), ("target", target, model.target_lang)):
            if given and stated and language_of(given) != language_of(stated):
                raise InputError(f"this model's {side} language is {stated!r}, but `{side}_lang` is {given!r}.")
        source, target = source or model.source_lang, target or model.target_lang
    return "en" if source is None else source, "de" if target is None and model == DEFAULT_MODEL else target


@contextlib.contextmanager
def _open_text(source: Source | None, reference: Source | None, options: Options) -> Iterator[Pairs]:
    languages = options.source_lang, options.target_lang
    if reference is None:  # even where the source is a table that holds one
        with open_corpus(SAMPLE if source is None else source, language=languages[0], into=languages[1]) as corpus:
            yield Pairs(corpus, None)
    elif source is None:
        raise InputError("`reference` needs `source`, the sentences that it translates.")
    else:
        with open_pairs(source, reference, languages=languages) as pairs:
            yield pairs


def _default_folder(model: str, settings: Json) -> Path:
    label = re.sub(r"[^\w.-]", "_", Path(model).name, flags=re.ASCII)[:64]
    return Path("runs", f"probe-{label}-{digest(settings)[:8]}")
