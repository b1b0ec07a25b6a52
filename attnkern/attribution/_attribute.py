"""The two ways to fill a store: computing the maps, and importing Inseq's."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from attnkern._core.call import BACKENDS
from attnkern._core.errors import InputError, check_choices, check_counts
from attnkern._decoding.loading import check_one_device, resolve_model
from attnkern._decoding.teacher import Teacher
from attnkern._decoding.twins import for_gradients
from attnkern._runs.methods import METHODS, REDUCTIONS
from attnkern._runs.ranks import rank_device
from attnkern._runs.runs import MANIFEST, Json, read_manifest
from attnkern.attribution._inseq import Inseq
from attnkern.attribution._job import AttributionJob
from attnkern.attribution._methods import AttributionEngine
from attnkern.attribution._native import NativeEngine
from attnkern.attribution._result import AttributionResult
from attnkern.attribution._saved import SavedEngine
from attnkern.corpus.pairs import PAPER, Filters, Pairs, open_pairs
from attnkern.corpus.sentences import Source

_SHARD_SIZE = 128

PathLike = str | os.PathLike[str]


@torch.inference_mode(False)  # which also turns gradients on inside a caller's no_grad
def attribute(
    model: PathLike | torch.nn.Module,
    source: Source,
    target: Source | None = None,
    *,
    method: str | Sequence[str],
    out: PathLike,
    tokenizer: Any = None,
    prefix: str | None = None,
    source_lang: str = "en",
    target_lang: str | None = None,
    reduce: str = "mean",
    generate: bool = False,
    max_new_tokens: int | None = None,
    paper_filters: bool = False,
    min_tokens: int | None = None,
    max_tokens: int | None = None,
    max_ratio: float | None = None,
    max_distance: float | None = None,
    max_length: int | None = None,
    truncate: bool = False,
    steps: int = 50,
    samples: int = 5,
    seed: int = 0,
    exact_softmax: bool | None = None,
    engine: str = "native",
    inseq_options: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    shard_size: int = _SHARD_SIZE,
    device: str | torch.device | None = None,
    backend: str = "auto",
    overwrite: bool = False,
    progress: bool = True,
) -> AttributionResult:
    """Store, for each pair of sentences, how much each source token mattered to the teacher for each target token.

    Args:
        model: the teacher: a name on the Hugging Face hub, a folder, or a loaded float32 model, which is not changed.
        source: a text file, a table or a named data set (see docs/inputs.md), or the sentences themselves.
        target: their translations, unless `source` holds both sides. With `generate` only the filters read them.
        method: one or more of `METHODS`, or of Inseq's methods if that is the engine.
        out: the store's folder. The same run is resumed there, and a different one is refused.
        tokenizer: a loaded tokenizer, or its name. By default the model's.
        prefix: put before each source. It has no columns in the maps. By default the model's own for the languages.
        source_lang: `"en"`, or the model's own code, such as `"en_XX"`.
        target_lang: likewise. A multilingual model needs it.
        reduce: `"mean"` or `"l2"`, over the hidden axis. Layers and heads are always averaged.
        generate: explain the teacher's own greedy translation in place of `target`.
        max_new_tokens: the length at which that translation is cut. By default the model's, or 256.
        paper_filters: 3, 128 and 1.7 as the defaults of the next three.
        min_tokens: drop a pair with fewer tokens on a side, not counting the prefix and special tokens.
        max_tokens: drop a pair with more.
        max_ratio: drop a pair whose longer side has more than this many times the tokens of the shorter.
        max_distance: drop a pair whose normalised Levenshtein distance is above this.
        max_length: skip a pair with more tokens than this on a side, all counted. By default the model's limit.
        truncate: cut such a side to the limit, keeping its end and language tokens, and flag the map.
        steps: of `integrated_gradients`.
        samples: of `gradient_shap`.
        seed: with each pair's tokens, picks those samples.
        exact_softmax: keep the gradients exact where a probability is near 1. False rounds them as Inseq does. By
            default they are exact, except in resuming a store that was rounded.
        engine: `"native"` or `"inseq"`.
        inseq_options: further arguments of Inseq's method, such as `target_layer`.
        batch_size: the most pairs at a time; memory grows with it. By default 32 on a CPU and 256 on a GPU.
        shard_size: input lines in each file of the store, which is the most work that a kill can lose.
        device: where to load the model. By default the GPU if there is one, and under torchrun the rank's own.
        backend: as in `attnkern.attention`.
        overwrite: discard the run that `out` holds.
        progress: show a progress bar on standard error.

    Raises:
        ValueError: for a file, model or setting that cannot be used, and for a map that would be wrong.
    """
    methods = sorted({method} if isinstance(method, str) else set(method))
    check_choices(reduce=(reduce, REDUCTIONS), engine=(engine, ("native", "inseq")), backend=(backend, BACKENDS))
    _check_methods(methods, engine, inseq_options)
    check_counts(steps=steps, samples=samples, batch_size=batch_size, shard_size=shard_size)
    check_counts(max_length=max_length, max_new_tokens=max_new_tokens)
    if not isinstance(seed, int):
        raise TypeError(f"seed must be an int, not {type(seed).__name__}")
    if exact_softmax and engine != "native":
        raise InputError("`exact_softmax` needs the native engine.")
    limits: Json = dict(min_tokens=min_tokens, max_tokens=max_tokens, max_ratio=max_ratio, max_distance=max_distance)  # noqa: C408
    filters = dataclasses.replace(
        PAPER if paper_filters else Filters(), **{name: limit for name, limit in limits.items() if limit is not None}
    )

    with open_pairs(source, target, languages=(source_lang, target_lang)) as corpus:
        if corpus.target is None and not generate:
            raise InputError("give `target`, or `generate` to explain the teacher's own translations.")
        if corpus.target is None and (max_ratio, max_distance) != (None, None):
            raise InputError("`max_ratio` and `max_distance` compare a source with its target. Give `target`.")
        names, teacher = _load(
            model, tokenizer, device, prefix=prefix, source_lang=source_lang, target_lang=target_lang,
            max_length=max_length, max_new_tokens=max_new_tokens, truncate=truncate,
        )  # fmt: skip
        size = batch_size or (32 if teacher.device.type == "cpu" else 256)
        chosen: AttributionEngine
        if engine == "native":
            chosen = NativeEngine(
                teacher,
                methods,
                size,
                steps=steps,
                samples=samples,
                seed=seed,
                exact_softmax=(overwrite or not _is_rounded(Path(out))) if exact_softmax is None else exact_softmax,
                backend=backend,
            )
        else:
            chosen = Inseq(teacher, methods, steps=steps, samples=samples, seed=seed, options=dict(inseq_options or {}))
        settings = _settings(corpus, teacher, chosen, methods, reduce, generate, filters, shard_size)
        job = AttributionJob(teacher, chosen, filters, settings)
        if generate:
            settings["decoding"] = dataclasses.asdict(teacher.rules)
            translate = functools.partial(teacher.translate, batch_size=size, backend=backend)
            job = dataclasses.replace(job, retarget=translate)
        inputs = {**names, "source": corpus.source.name, "target": corpus.target and corpus.target.name}
        with torch.autocast(teacher.device.type, enabled=False):
            return job.run(corpus, Path(out), inputs, overwrite, progress)


def import_inseq(
    model: PathLike | torch.nn.Module,
    files: PathLike | Iterable[PathLike],
    *,
    out: PathLike,
    tokenizer: Any = None,
    prefix: str | None = None,
    source_lang: str = "en",
    target_lang: str | None = None,
    reduce: str = "mean",
    device: str | torch.device | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> AttributionResult:
    """Store what Inseq's `save()` wrote for one method. Inseq need not be installed.

    The sentences of `files`, in order, are lines 1, 2 and so on. `model` is the one that Inseq explained: the files are
    checked against it. The other arguments are those of `attribute`.
    """
    check_choices(reduce=(reduce, REDUCTIONS))
    paths = [Path(files)] if isinstance(files, str | os.PathLike) else [Path(file) for file in files]
    if not paths:
        raise InputError("give at least one file that Inseq saved.")
    names, teacher = _load(model, tokenizer, device, prefix=prefix, source_lang=source_lang, target_lang=target_lang)
    saved = SavedEngine(teacher, paths)
    with open_pairs(saved.sources, saved.targets) as corpus:
        settings = _settings(corpus, teacher, saved, [saved.method], reduce, not saved.gold, Filters(), _SHARD_SIZE)
        inputs = {**names, "files": [os.fspath(path) for path in paths]}
        return AttributionJob(teacher, saved, Filters(), settings).run(corpus, Path(out), inputs, overwrite, progress)


def _check_methods(methods: Sequence[str], engine: str, inseq_options: Mapping[str, Any] | None) -> None:
    if not methods:
        raise InputError(f"give at least one `method`: {', '.join(METHODS)}.")
    if engine == "native" and (unknown := [method for method in methods if method not in METHODS]):
        raise InputError(
            f"`method` must be one of {', '.join(METHODS)}, not {unknown[0]!r}. Inseq's others need `engine` inseq."
        )
    if engine == "native" and inseq_options:
        raise InputError("`inseq_options` needs `engine` inseq.")


def _is_rounded(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and read_manifest(folder)["settings"].get("exact_softmax") is False


def _load(model: Any, tokenizer: Any, device: str | torch.device | None, **options: Any) -> tuple[Json, Teacher]:
    device = rank_device(device) if isinstance(model, str | os.PathLike) else device
    name, model, tokenizer = resolve_model(model, tokenizer, device, None)
    check_one_device(model)
    names = {"model": name, "tokenizer": tokenizer.name_or_path or type(tokenizer).__name__}
    return names, Teacher(for_gradients(model), tokenizer, **options)


def _settings(
    corpus: Pairs,
    teacher: Teacher,
    engine: AttributionEngine,
    methods: Sequence[str],
    reduce: str,
    generated: bool,
    filters: Filters,
    shard_size: int,
) -> Json:
    return {
        "source": corpus.source.digest,
        "target": corpus.target and corpus.target.digest,
        "lines": corpus.source.lines,
        **teacher.settings,
        "methods": methods,
        "reduce": reduce,
        "generated": generated,
        **engine.settings,
        "filters": dataclasses.asdict(filters),
        "shard_size": shard_size,
    }
